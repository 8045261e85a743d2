"""Measure how a step's time grows with skewed routing, experts, layers and the batch.

It trains in float32, for which its estimate of memory traffic holds.
"""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from commands import run
from safetensors.numpy import load_file, save_file
from shapes import SHAPES, WARMUP_STEPS
from train import (
    DTYPE_FLAG,
    Result,
    run_switchyard,
    speed_ratios,
    spread,
    take_turns,
    write_job,
)

BRIEF = f"--training.steps={WARMUP_STEPS + 2}"
MANY_EXPERTS = 256
LARGER = {
    f"{MANY_EXPERTS} experts": [f"--model.config.num_experts={MANY_EXPERTS}"],
    "40 layers": ["--model.config.num_hidden_layers=40", BRIEF],
    "80 sequences at once": ["--training={global_batch_size: 80, local_batch_size: 80}", BRIEF],
}


def steered(binary: str, job: Path, folder: Path, factor: float) -> list[str]:
    """The flags for a model that keeps its weights, and in which a quarter of the experts have
    router logits `factor` times as large. Attention adds nothing, so tokens stay unlike."""
    frozen = "--optimizer.lr=1e-12"
    run([binary, "train", str(job), f"--job.dump_folder={folder}", BRIEF, frozen], {})
    file = folder / "model/model.safetensors"
    tensors = {name: np.array(tensor) for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith("mlp.gate.weight"):
            tensor[: len(tensor) // 4] *= factor
        elif name.endswith("o_proj.weight"):
            tensor *= 1e-3
    save_file(tensors, file)
    return [f"--model.path={file.parent}", frozen]


def busiest_quarter(result: Result) -> float:
    loads = np.sort(result.last_row["expert_load"])
    return float(loads[:, -(loads.shape[1] // 4) :].sum() / loads.sum())


def allowance(step_seconds: float, threads: int) -> float:
    """What the extra experts may cost, as a step's time over the base's: each extra weight is
    read by the forward and by the backward, its gradient is written and read for the norm, and
    AdamW reads four numbers and writes three. The speed is that of an addition in place."""
    config = SHAPES["fine"].config
    extra = (MANY_EXPERTS - config["num_experts"]) * config["num_hidden_layers"]
    extra *= 3 * config["hidden_size"] * config["moe_intermediate_size"]
    torch.set_num_threads(threads)
    sums, terms = torch.ones(2, extra)
    seconds_for_three = statistics.median(timeit.repeat(lambda: sums.add_(terms), number=1))
    return 1 + seconds_for_three * 11 / 3 / step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch), SHAPES["fine"], WARMUP_STEPS + 5)
        cases = {
            "even routing": steered(args.binary, job, Path(scratch) / "even", 1),
            "skewed routing": steered(args.binary, job, Path(scratch) / "skewed", 16),
            **LARGER,
            "fine": [],
        }
        ours = partial(run_switchyard, args.binary, job, 1, args.threads)
        results = take_turns(
            {name: partial(ours, [DTYPE_FLAG + "float32", *cases[name]]) for name in cases},
            args.rounds,
        )
    for name, runs in results.items():
        base = "even routing" if "routing" in name else "fine"
        print(
            f"{name}: {statistics.median(r.tokens_per_second for r in runs):,.0f} tokens/s; time "
            f"per token against {base}: {spread(speed_ratios(results[base], runs))}; the busiest "
            f"quarter of the experts gets {busiest_quarter(runs[-1]):.0%}"
        )
    seconds = statistics.median(r.last_row["step_seconds"] for r in results["fine"])
    print(f"memory traffic explains {allowance(seconds, args.threads):.2f} for the extra experts")


if __name__ == "__main__":
    main()
