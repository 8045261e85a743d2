"""Measure layouts side by side: their speed on two ranks, and FSDP's memory on a larger model."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from commands import measure
from shapes import SHAPES, WARMUP_STEPS
from train import Result, write_job

LAYOUTS = {
    "one rank, two threads": "",
    "replicate": "data_parallel_replicate_degree: 2",
    "shard": "data_parallel_shard_degree: 2",
    "shard, expert": "expert_parallel_degree: 2",
    "shard, expert, 2 chunks": "expert_parallel_degree: 2, expert_parallel_chunks: 2",
    "tensor, expert": "tensor_parallel_degree: 2, expert_parallel_degree: 2",
    "context, expert": "context_parallel_degree: 2, expert_parallel_degree: 2",
    "pipeline": "pipeline_parallel_degree: 2",
}
# 252M parameters.
LARGE = [
    "--model.config={num_hidden_layers: 16, hidden_size: 512, head_dim: 64, num_experts: 32,"
    " moe_intermediate_size: 300}",
    "--training={steps: 3, global_batch_size: 4}",
    "--activation_checkpoint.mode=full",
]


def train(binary: str, job: Path, ranks: int, flags: list[str]) -> Result:
    """The memory is the largest process's, from its start to the end of the save."""
    launcher = ["launch", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as out:
        command = [binary, *launcher, "train", str(job), "--job.dump_folder", out, *flags]
        command.append("--checkpoint.enable=false")
        peak_mb = measure(command).peak_mb
        rows = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    speeds = [row["tokens_per_second"] for row in rows[WARMUP_STEPS:] or rows[-1:]]
    return Result(statistics.median(speeds), peak_mb)


def compare_speed(binary: str, job: Path, rounds: int, dtype: str) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in LAYOUTS}
    for number in range(1, rounds + 1):
        print(f"round {number}/{rounds}", file=sys.stderr)
        for name, keys in LAYOUTS.items():
            result = train(binary, job, 2 if keys else 1, [f"--parallelism={{{keys}}}", dtype])
            speeds[name].append(result.tokens_per_second)
    alone = next(iter(speeds.values()))
    print(f"{'':26}{'tokens/s':>9}   against one rank: median (range)")
    for name, runs in speeds.items():
        ratios = [speed / base for speed, base in zip(runs, alone, strict=True)]
        print(
            f"{name:26}{statistics.median(runs):9,.0f}   "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def compare_memory(binary: str, job: Path, dtype: str) -> None:
    one, four = (train(binary, job, ranks, [*LARGE, dtype]).peak_rss_mb for ranks in (1, 4))
    print(f"Peak MiB of one process: {one:,.0f}; of a rank in 4-way FSDP: {four:,.0f}")
    print(f"Ratio: {four / one:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 measures only memory")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "auto"], default="float32")
    args = parser.parse_args()
    dtype = f"--training.mixed_precision_param={args.dtype}"
    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch), SHAPES["fine"], WARMUP_STEPS + args.steps)
        if args.rounds > 0:
            compare_speed(args.binary, job, args.rounds, dtype)
        compare_memory(args.binary, job, dtype)


if __name__ == "__main__":
    main()
