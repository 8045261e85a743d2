"""How long a save holds training up, beside a plain write, and what an export takes.

python bench/checkpoints.py build/bin/switchyard [--folder ON_THE_DISK_TO_MEASURE]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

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
    "training": {"steps": 4, "seq_len": 32, "global_batch_size": 1},
    "compile": {"enable": False},
    "checkpoint": {"interval": 1, "keep_latest_k": 1},
}


def run(command: list[str]) -> tuple[str, float, float]:
    """Returns its log, its seconds and its peak memory in MB."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as file:
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=file).pid, 0)
        file.seek(0)
        log = file.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{log[-2000:]}")
    return log, time.monotonic() - start, usage.ru_maxrss / 1024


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
        for mode, pattern in ("disabled", r"step-\d+ in ([\d.]+) s"), ("async", r"waited ([\d.]+)"):
            flags = [f"--job.dump_folder={folder / mode}", f"--checkpoint.async_mode={mode}"]
            log, _, memory = run([args.binary, "train", str(folder / "job.yaml"), *flags])
            stall = statistics.median(map(float, re.findall(pattern, log)))
            print(f"async_mode {mode}: training waits {stall:.2f} s, peak {memory:.0f} MB")
        size = sum(path.stat().st_size for path in folder.glob("async/checkpoint/*/*"))
        plain = statistics.median(write_plainly(folder / "plain", size) for _ in range(3))
        print(f"writing and syncing its {size / 2**20:.0f} MB: {plain:.2f} s")
        _, seconds, memory = run(
            [args.binary, "export", str(folder / "async"), f"--output_dir={folder / 'export'}"]
        )
        print(f"export: {seconds:.2f} s, peak {memory:.0f} MB")


if __name__ == "__main__":
    main()
