"""How long a save holds training up, beside a plain write, and what an export takes.

python bench/checkpoints.py build/bin/switchyard [--folder ON_THE_DISK_TO_MEASURE]
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from commands import measure

# 54M parameters, with steps that are short beside a save.
JOB = {
    "model": {
        "config": {
            "model_type": "qwen3_moe",
            "hidden_size": 512,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "num_experts": 32,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
        }
    },
    "data": {"train": __file__},
    "training": {
        "steps": 4,
        "seq_len": 32,
        "global_batch_size": 1,
        "mixed_precision_param": "float32",
    },
    "compile": {"enable": False},
}
# How the log gives training's wait under each async_mode.
WAITS = {"disabled": r"step-\d+ in ([\d.]+) s", "async": r"waited ([\d.]+)"}


def time_saves(binary: str, job: Path, folder: Path, mode: str) -> tuple[float, float]:
    """Saves after every step. Returns training's median wait in seconds, and the peak MB."""
    settings = f"--checkpoint={{interval: 1, keep_latest_k: 1, async_mode: {mode}}}"
    done = measure([binary, "train", job, f"--job.dump_folder={folder}", settings])
    return statistics.median(map(float, re.findall(WAITS[mode], done.log))), done.peak_mb


def write_plainly(path: Path, size: int) -> float:
    block = os.urandom(4 << 20)
    start = time.monotonic()
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    seconds = time.monotonic() - start
    path.unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        (folder / "job.yaml").write_text(json.dumps(JOB))
        for mode in WAITS:
            stall, memory = time_saves(args.binary, folder / "job.yaml", folder / mode, mode)
            print(f"async_mode {mode}: training waits {stall:.2f} s, peak {memory:.0f} MB")
        size = sum(path.stat().st_size for path in folder.glob("async/checkpoint/*/*"))
        plain = statistics.median(write_plainly(folder / "plain", size) for _ in range(3))
        print(f"writing and syncing its {size / 2**20:.0f} MB: {plain:.2f} s")
        done = measure(
            [args.binary, "export", str(folder / "async"), f"--output_dir={folder / 'export'}"]
        )
        print(f"export: {done.seconds:.2f} s, peak {done.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
