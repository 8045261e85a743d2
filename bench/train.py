"""Time Switchyard's training beside tuned transformers, interleaved on this machine.

The peer runs eagerly and compiled, each with both tuned allocators. Every round runs each
contender once, and compares Switchyard with that round's fastest peer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from peer_train import SHAPES, Shape

WARMUP_STEPS = 3
ALLOCATORS = {
    "tcmalloc": {"LD_PRELOAD": str(Path(sys.prefix) / "lib" / "libtcmalloc.so")},
    "glibc": {
        "MALLOC_TOP_PAD_": str(1 << 28),
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    },
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_rss_mb: float


def run(command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def write_job(folder: Path, shape: Shape, steps: int) -> Path:
    """The peer's model, batch and optimiser, on uniformly random tokens as the peer has."""
    ids = np.random.default_rng(1).integers(shape.vocab, size=steps * shape.batch * shape.seq + 1)
    np.save(folder / "tokens.npy", ids)
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "moe_intermediate_size": shape.expert_hidden,
        "norm_topk_prob": True,
    }
    job = {
        "job": {"device": "cpu"},
        "model": {"config": config},
        "data": {"train": str(folder / "tokens.npy")},
        "training": {"steps": steps, "seq_len": shape.seq, "global_batch_size": shape.batch},
        "optimizer": {"lr": 3e-4, "weight_decay": 0.01},
        "lr_scheduler": {"warmup_steps": 0, "min_lr_factor": 1},
        "moe": {"aux_loss_coeff": 0},
        "metrics": {"log_freq": 1},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def run_switchyard(binary: str, job: Path, ranks: int, threads: int) -> Result:
    launcher = ["launch", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as out:
        flags = ["--job.dump_folder", out, "--parallelism.expert_parallel_degree", str(ranks)]
        flags.append("--checkpoint.enable=false")
        run([binary, *launcher, "train", str(job), *flags], {"OMP_NUM_THREADS": str(threads)})
        lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[WARMUP_STEPS:]]
    speed = statistics.median(row["tokens_per_second"] for row in rows)
    return Result(speed, rows[-1]["peak_rss_mb"])


def run_peer(args: argparse.Namespace, mode: str, allocator: str) -> Result:
    flags = {
        "shape": args.shape,
        "mode": mode,
        "steps": args.steps,
        "warmup": WARMUP_STEPS,
        "threads": args.threads,
    }
    script = str(Path(__file__).with_name("peer_train.py"))
    command = [sys.executable, script, *(f"--{key}={value}" for key, value in flags.items())]
    report = json.loads(run(command, ALLOCATORS[allocator]).splitlines()[-1])
    return Result(report["tokens_per_second"], report["peak_rss_mb"])


def print_table(results: dict[str, list[Result]]) -> None:
    peers = [runs for name, runs in results.items() if name.startswith("transformers")]
    best = [max(r.tokens_per_second for r in round_) for round_ in zip(*peers, strict=True)]
    print(f"{'':38}{'tokens/s':>9}{'peak MiB':>10}   against the best peer: median (range)")
    for name, runs in results.items():
        ratios = [r.tokens_per_second / peer for r, peer in zip(runs, best, strict=True)]
        speed = statistics.median(r.tokens_per_second for r in runs)
        memory = statistics.median(r.peak_rss_mb for r in runs)
        print(
            f"{name:38}{speed:9,.0f}{memory:10,.0f}   "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--shape", choices=sorted(SHAPES), default="fine")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run")
    parser.add_argument("--threads", type=int, default=2, help="in all, for every contender")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch), SHAPES[args.shape], WARMUP_STEPS + args.steps)
        ours = partial(run_switchyard, args.binary, job)
        contenders: dict[str, Callable[[], Result]] = {"switchyard": partial(ours, 1, args.threads)}
        for mode in ("compile", "eager"):
            for allocator in ALLOCATORS:
                name = f"transformers, {mode}, {allocator}"
                contenders[name] = partial(run_peer, args, mode, allocator)
        if args.threads % 2 == 0:
            contenders["switchyard, 2 expert-parallel ranks"] = partial(ours, 2, args.threads // 2)

        results: dict[str, list[Result]] = {name: [] for name in contenders}
        for number in range(1, args.rounds + 1):
            for name, contender in contenders.items():
                results[name].append(contender())
                speed = results[name][-1].tokens_per_second
                print(f"round {number}/{args.rounds}: {name}: {speed:,.0f}", file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
