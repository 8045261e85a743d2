"""Test and time Switchyard on a GPU whose machine has the PyTorch wheel and no network.

`prepare` builds bundle/ beforehand, elsewhere. Each call then takes under three minutes, prints a
table and leaves one archive. Without a GPU it rehearses on the CPU, with a tiny model. The exit
status is 1 if a stage fails; speed is reported and not judged.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu import ROOT, Refusal
from gpu.correctness import generated_kernels, parity, tests
from gpu.host import Host, open_host
from gpu.prepare import prepare
from gpu.profiling import profile
from gpu.quantizing import beside_auto_round
from gpu.stages import Call, Stage
from gpu.training import beside_transformers, timed_run

Stages = dict[str, tuple[int, Callable[[Host, Stage], str]]]

# Limits are in seconds, on 16 cores. No stage is expected to reach its own, so a call's stages may
# add up to more than the call. The most telling call comes first.
CORES, CALL_SECONDS = 16, 170
CALLS: dict[str, Stages] = {
    "kernels": {
        "full-size": (70, partial(tests, "Cuda/FullSize.*", "")),
        "generated": (60, generated_kernels),
        "tests": (100, partial(tests, "Cuda/*", "Cuda/FullSize.*:Cuda/GpuTraining.*")),
    },
    "train": {"switchyard": (120, timed_run), "profile": (70, profile)},
    "parity": {
        "parity-bfloat16": (60, partial(parity, "bfloat16")),
        "parity-float32": (50, partial(parity, "float32")),
        "tests-training": (90, partial(tests, "Cuda/GpuTraining.*", "")),
        # Last, since it could hang. A pipeline's messages need a second card.
        "tests-nccl": (40, partial(tests, "NcclOnCuda.*", "*Pipeline")),
    },
    "quantize-eager": {"quantize-eager": (CALL_SECONDS, partial(beside_auto_round, "eager"))},
    "peer-compiled": {"peer-compiled": (CALL_SECONDS, partial(beside_transformers, "compile"))},
    "peer-eager": {"peer-eager": (CALL_SECONDS, partial(beside_transformers, "eager"))},
    "quantize-compiled": {
        "quantize-compiled": (CALL_SECONDS, partial(beside_auto_round, "compile"))
    },
}


def heading(host: Host) -> str:
    machine = host.card or "No GPU: a rehearsal with a tiny model, which says nothing about a GPU"
    return f"{machine}. PyTorch {host.manifest.torch}, source {host.manifest.source[:12]}"


def run_call(name: str, stages: Stages, host: Host, start: float, args: argparse.Namespace) -> bool:
    """Whether it passed. One that is interrupted still leaves its table and its archive."""
    with tempfile.TemporaryDirectory() as scratch:
        call = Call(Path(scratch), start + CALL_SECONDS * args.patience)
        try:
            for stage, (seconds, work) in stages.items():
                call.stage(stage, seconds * args.patience, partial(work, host))
        finally:
            table = f"{heading(host)}\n{call.table()}\n"
            (call.results / "table.txt").write_text(table)
            call.archive(args.logs / f"{name}.tar.gz")
            print(f"\n{table}The logs are in {args.logs / name}.tar.gz\n", flush=True)
    return not call.failed()


def check(args: argparse.Namespace) -> int:
    try:
        args.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"--logs {args.logs} cannot be a folder: {error.strerror}") from None
    start = time.monotonic()  # Unpacking counts towards the first call.
    host = open_host(ROOT / "build" / "gpu-check")
    passed = True
    for name in args.calls:
        stages = {k: v for k, v in CALLS[name].items() if not args.only or k in args.only}
        if stages:
            passed &= run_call(name, stages, host, start, args)
            start = time.monotonic()
    return 0 if passed else 1


def parse_check(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/gpu-check", description=__doc__, epilog="See also `prepare --help`."
    )
    parser.add_argument("calls", nargs="*", metavar="CALL", help=f"of {', '.join(CALLS)}; else all")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="of those calls' stages")
    parser.add_argument("--logs", type=Path, default=ROOT / "outputs" / "gpu-check", metavar="DIR")
    parser.add_argument(
        "--patience",
        type=float,
        default=max(1, CORES / len(os.sched_getaffinity(0))),
        help=f"multiplies every time limit; above 1 by default on fewer than {CORES} cores",
    )
    args = parser.parse_args(words)
    args.calls = args.calls or list(CALLS)
    if unknown := [name for name in args.calls if name not in CALLS]:
        parser.error(f"there is no call '{unknown[0]}'; choose from {', '.join(CALLS)}")
    stages = [stage for name in args.calls for stage in CALLS[name]]
    if unknown := [stage for stage in args.only or [] if stage not in stages]:
        parser.error(f"--only {unknown[0]} is not one of the stages {', '.join(stages)}")
    if not 0 < args.patience < 1e6:
        parser.error(f"--patience {args.patience} must be above 0 and under a million")
    return args


def parse_prepare(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/gpu-check prepare", description="Build for CUDA, and pack that into bundle/."
    )
    parser.add_argument(
        "--build",
        type=lambda folder: Path(folder).resolve(),
        metavar="DIR",
        help="a CMake build against a PyTorch wheel, to update and pack in place of ./run's",
    )
    parser.add_argument(
        "--python-version", default="3.12", help="on the GPU's machine (default %(default)s)"
    )
    return parser.parse_args(words)


def main(words: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if words[:1] != ["prepare"]:
            return check(parse_check(words))
        args = parse_prepare(words[1:])
        prepare(args.build, args.python_version)
        return 0
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
