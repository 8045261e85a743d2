"""Time Switchyard's training beside tuned transformers, taking turns on this machine.

For each shape, the peer first tries its settings one at a time and keeps those that help. Every
round then runs each contender once, the peer's runner-up too if that was close, and compares with
the round's fastest peer. Memory is compared with the peer's least under any setting.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from shapes import SHAPES, Shape

WARMUP_STEPS = 2
CLOSE = 0.9
TUNED_GLIBC = {
    "MALLOC_TOP_PAD_": str(1 << 28),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
}
# MKL keeps its fastest code for processors that these functions call Intel's.
AS_INTEL = """extern "C" int mkl_serv_intel_cpu_true() { return 1; }
extern "C" auto mkl_serv_get_cpu_true() { return &mkl_serv_intel_cpu_true; }
extern "C" int mkl_serv_cpuiszen() { return 0; }"""


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_rss_mb: float
    last_row: dict[str, Any] | None = None  # Of metrics.jsonl.


@dataclass(frozen=True)
class Peer:
    compiled: bool = True
    tcmalloc: bool = True
    as_intel: bool = "GenuineIntel" not in Path("/proc/cpuinfo").read_text()
    grouped: bool = True
    sdpa: bool = True

    def __str__(self) -> str:
        words = ["transformers", "compiled" if self.compiled else "eager"]
        words += ["tcmalloc" if self.tcmalloc else "tuned glibc"]
        words += ["MKL's Intel code"] * self.as_intel
        words += ["looped experts"] * (not self.grouped) + ["plain attention"] * (not self.sdpa)
        return ", ".join(words)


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


def run_peer(args: argparse.Namespace, shape: str, shim: Path, peer: Peer) -> Result:
    flags = {
        "shape": shape,
        "mode": "compile" if peer.compiled else "eager",
        "experts": "grouped_mm" if peer.grouped else "eager",
        "attention": "sdpa" if peer.sdpa else "eager",
        "steps": args.steps,
        "warmup": WARMUP_STEPS,
        "threads": args.threads,
    }
    script = str(Path(__file__).with_name("peer_train.py"))
    command = [sys.executable, script, *(f"--{key}={value}" for key, value in flags.items())]
    preloaded = [f"{sys.prefix}/lib/libtcmalloc.so"] * peer.tcmalloc + [str(shim)] * peer.as_intel
    environment = {"LD_PRELOAD": " ".join(preloaded), **({} if peer.tcmalloc else TUNED_GLIBC)}
    report = json.loads(run(command, environment).splitlines()[-1])
    return Result(report["tokens_per_second"], report["peak_rss_mb"])


def tune(measure: Callable[[Peer], Result]) -> tuple[list[Peer], float]:
    """The fastest settings with any close runner-up, and the least memory under any."""
    tried = {Peer(): measure(Peer())}

    def speed(peer: Peer) -> float:
        return tried[peer].tokens_per_second

    # A loop over experts has a new shape for each, so it is tried only eagerly.
    for change in ("as_intel", "tcmalloc", "sdpa", "compiled", "compiled grouped"):
        other = replace(max(tried, key=speed), **dict.fromkeys(change.split(), False))
        if other not in tried:
            tried[other] = measure(other)
    for peer, result in tried.items():
        print(f"  tried {peer}: {result.tokens_per_second:,.0f}, {result.peak_rss_mb:,.0f} MiB")
    best = sorted(tried, key=speed, reverse=True)[:2]
    close = [peer for peer in best if speed(peer) > CLOSE * speed(best[0])]
    return close, min(result.peak_rss_mb for result in tried.values())


def take_turns(
    contenders: Mapping[str, Callable[[], Result]], rounds: int
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            results[name].append(contender())
            speed = results[name][-1].tokens_per_second
            print(f"round {number}/{rounds}: {name}: {speed:,.0f}", file=sys.stderr)
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def speed_ratios(runs: list[Result], base: list[Result]) -> list[float]:
    return [a.tokens_per_second / b.tokens_per_second for a, b in zip(runs, base, strict=True)]


def compare(args: argparse.Namespace, shape: str, scratch: Path, shim: Path) -> None:
    print(f"{shape}:", flush=True)
    peers, least_memory = tune(partial(run_peer, args, shape, shim))
    job = write_job(scratch, SHAPES[shape], WARMUP_STEPS + args.steps)
    ours = partial(run_switchyard, args.binary, job)
    results = take_turns(
        {
            **{str(peer): partial(run_peer, args, shape, shim, peer) for peer in peers},
            "switchyard": partial(ours, 1, args.threads),
            "switchyard, 2 expert-parallel ranks": partial(ours, 2, max(args.threads // 2, 1)),
        },
        args.rounds,
    )
    memory = {name: statistics.median(r.peak_rss_mb for r in results[name]) for name in results}
    for name, runs in results.items():
        speed = statistics.median(r.tokens_per_second for r in runs)
        print(f"  {name}: {speed:,.0f} tokens/s, {memory[name]:,.0f} MiB")
    *of_peers, one, two = results.values()
    theirs = [max(each, key=lambda r: r.tokens_per_second) for each in zip(*of_peers, strict=True)]
    peaks = [1e3 * r.last_row["tflops"] / r.last_row["mfu"] for r in one if r.last_row]
    print(f"  speed against the peer: {spread(speed_ratios(one, theirs))}")
    print(f"  two ranks against one process: {spread(speed_ratios(two, one))}")
    least_memory = min(least_memory, *(memory[str(peer)] for peer in peers))
    print(f"  memory against the peer's least: {memory['switchyard'] / least_memory:.2f}")
    print(f"  FMA peak in GFLOP/s: {spread(peaks)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--shape", choices=list(SHAPES), nargs="+", default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--threads", type=int, default=2, help="in all, for every contender")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, shim = Path(scratch) / "as_intel.cpp", Path(scratch) / "as_intel.so"
        source.write_text(AS_INTEL)
        run(["g++", "-shared", "-fPIC", str(source), "-o", str(shim)], {})
        for shape in args.shape:
            compare(args, shape, Path(scratch), shim)


if __name__ == "__main__":
    main()
