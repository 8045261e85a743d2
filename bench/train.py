"""Time Switchyard's training beside tuned transformers, taking turns on this machine.

The peer first finds its best precision and settings for each shape; see peer_tuning.py. Every round
then runs each contender once, the peer's runner-up too if that was close, and compares with the
round's fastest peer. Memory is compared with that peer's, and with the least under any setting.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from commands import run
from peer_tuning import HAS_BFLOAT16, Peer, run_peer, tune
from shapes import SHAPES, WARMUP_STEPS, Shape

DTYPE_FLAG = "--training.mixed_precision_param="


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_rss_mb: float
    last_row: dict[str, Any] = field(default_factory=dict)  # Of metrics.jsonl.


def write_job(folder: Path, shape: Shape, steps: int) -> Path:
    """The peer's model, batch and optimiser, on uniformly random tokens as the peer has."""
    ids = np.random.default_rng(1).integers(shape.vocab, size=steps * shape.tokens + 1)
    np.save(folder / "tokens.npy", ids)
    job = {
        "job": {"device": "cpu"},
        "model": {"config": shape.config},
        "data": {"train": str(folder / "tokens.npy")},
        "training": {"steps": steps, "seq_len": shape.seq, "global_batch_size": shape.batch},
        "optimizer": {"lr": 3e-4, "weight_decay": 0.01},
        "lr_scheduler": {"warmup_steps": 0, "min_lr_factor": 1},
        "moe": {"aux_loss_coeff": 0},
        "metrics": {"log_freq": 1},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def run_switchyard(
    binary: str, job: Path, ranks: int, threads: int, flags: Sequence[str] = ()
) -> Result:
    launcher = ["launch", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as out:
        command = [binary, *launcher, "train", str(job), "--job.dump_folder", out, *flags]
        command += [f"--parallelism.expert_parallel_degree={ranks}", "--checkpoint.enable=false"]
        run(command, {"OMP_NUM_THREADS": str(threads)})
        lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[WARMUP_STEPS:]]
    speed = statistics.median(row["tokens_per_second"] for row in rows)
    return Result(speed, rows[-1]["peak_rss_mb"], rows[-1])


def run_transformers(shape: str, peer: Peer, threads: int, steps: int) -> Result:
    report = run_peer(shape, peer, threads, steps)
    return Result(report["tokens_per_second"], report["peak_rss_mb"])


def take_turns(
    contenders: Mapping[str, Callable[[], Result]], rounds: int
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            results[name].append(contender())
            last = results[name][-1]
            figures = f"{last.tokens_per_second:,.0f} tokens/s, {last.peak_rss_mb:,.0f} MiB"
            print(f"  round {number}/{rounds}: {name}: {figures}", file=sys.stderr)
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def speed_ratios(runs: list[Result], base: list[Result]) -> list[float]:
    return [a.tokens_per_second / b.tokens_per_second for a, b in zip(runs, base, strict=True)]


def median_speed(runs: list[Result]) -> float:
    return statistics.median(result.tokens_per_second for result in runs)


def median_memory(runs: list[Result]) -> float:
    return statistics.median(result.peak_rss_mb for result in runs)


def compare(args: argparse.Namespace, shape: str, scratch: Path) -> dict[str, str]:
    """Returns the shape's column of the table."""
    print(f"{shape}:", file=sys.stderr)
    peers, least_memory = tune(shape, args.threads, args.retune)
    column = {"The peer's settings": " or ".join(map(str, peers))}
    if args.rounds == 0:
        return column
    job = write_job(scratch, SHAPES[shape], WARMUP_STEPS + args.steps)
    train = partial(run_switchyard, args.binary, job)
    ours = {dtype: partial(train, 1, args.threads, [DTYPE_FLAG + dtype]) for dtype in args.dtype}
    config, first = SHAPES[shape].config, args.dtype[0]
    if args.two_ranks and (config.get("num_experts") or config["n_routed_experts"]) % 2 == 0:
        each = max(args.threads // 2, 1)
        ours[f"{first}, 2 expert-parallel ranks"] = partial(train, 2, each, [DTYPE_FLAG + first])
    theirs = {
        f"transformers, {p}": partial(run_transformers, shape, p, args.threads, args.steps)
        for p in peers
    }
    results = take_turns({**theirs, **ours}, args.rounds)
    rounds = zip(*(results[name] for name in theirs), strict=True)
    fastest = [max(each, key=lambda r: r.tokens_per_second) for each in rounds]
    least_memory = min(least_memory, *(median_memory(results[name]) for name in theirs))
    column["The peer: tokens/s"] = f"{median_speed(fastest):,.0f}"
    column["The peer: peak MiB (least)"] = f"{median_memory(fastest):,.0f} ({least_memory:,.0f})"
    for name in ours:
        runs, memory = results[name], median_memory(results[name])
        column |= {
            f"{name}: tokens/s": f"{median_speed(runs):,.0f}",
            f"{name}: against the peer": spread(speed_ratios(runs, fastest)),
            f"{name}: peak MiB": f"{memory:,.0f}",
            f"{name}: against the peer's (least)": (
                f"{memory / median_memory(fastest):.2f} ({memory / least_memory:.2f})"
            ),
            f"{name}: MFU": f"{statistics.median(r.last_row['mfu'] for r in runs):.2f}",
        }
    return column


def print_table(columns: Mapping[str, Mapping[str, str]]) -> None:
    print(f"| | {' | '.join(f'`{shape}`' for shape in columns)} |")
    print("|---|" + "--:|" * len(columns))
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--shape", choices=list(SHAPES), nargs="+", default=list(SHAPES))
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        nargs="+",
        default=[*["bfloat16"] * HAS_BFLOAT16, "float32"],
        help="Switchyard's",
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 only tunes the peer")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--threads", type=int, default=2, help="in all, for every contender")
    parser.add_argument("--retune", action="store_true", help="repeat the peer's stored trials")
    parser.add_argument("--two-ranks", action="store_true", help="also time expert parallelism")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_table({shape: compare(args, shape, Path(scratch)) for shape in args.shape})


if __name__ == "__main__":
    main()
