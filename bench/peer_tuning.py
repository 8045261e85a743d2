"""Running peer_train.py, and finding the settings under which it is fastest.

Each trial is kept in SWITCHYARD_CACHE, under the shape, the processor, the number of threads, the
libraries' versions and peer_train.py's source, so a rerun repeats none.
"""

import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from commands import run
from shapes import SHAPES, WARMUP_STEPS

SCRIPT = Path(__file__).with_name("peer_train.py")
CPU_INFO = Path("/proc/cpuinfo").read_text()
# Without such instructions, PyTorch's bfloat16 is many times slower than its float32.
HAS_BFLOAT16 = bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", CPU_INFO))
PRECISIONS = ["bfloat16", "autocast", "float32"] if HAS_BFLOAT16 else ["float32"]
TRIAL_STEPS = 3
FIRST_SHAPE = "fine"  # On which the settings that depend only on the machine are chosen.
CLOSE = 0.9  # A setting with this share of the best's speed stays in the contest.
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
class Peer:
    precision: str = PRECISIONS[0]
    compiled: bool = False
    tcmalloc: bool = True
    as_intel: bool = "GenuineIntel" not in CPU_INFO
    grouped: bool = True
    sdpa: bool = True

    def __str__(self) -> str:
        words = [self.precision, "compiled" if self.compiled else "eager"]
        words += ["tcmalloc" if self.tcmalloc else "tuned glibc"]
        words += ["MKL's Intel code"] * self.as_intel
        words += ["looped experts"] * (not self.grouped) + ["plain attention"] * (not self.sdpa)
        return ", ".join(words)


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SWITCHYARD_CACHE") or caches / "switchyard") / "bench"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def environment_of(peer: Peer) -> dict[str, str]:
    shim = cache_folder() / f"as_intel-{digest(AS_INTEL)}.so"
    if peer.as_intel and not shim.exists():
        source = shim.with_suffix(".cpp")
        source.write_text(AS_INTEL)
        run(["g++", "-shared", "-fPIC", source, "-o", shim])
    preloaded = [f"{sys.prefix}/lib/libtcmalloc.so"] * peer.tcmalloc + [str(shim)] * peer.as_intel
    return {"LD_PRELOAD": " ".join(preloaded), **({} if peer.tcmalloc else TUNED_GLIBC)}


def run_peer(
    shape: str, peer: Peer, threads: int, steps: int, warmup: int = WARMUP_STEPS
) -> dict[str, Any]:
    """Returns peer_train.py's report."""
    flags = {
        "shape": shape,
        "precision": peer.precision,
        "mode": "compile" if peer.compiled else "eager",
        "experts": "grouped_mm" if peer.grouped else "eager",
        "attention": "sdpa" if peer.sdpa else "eager",
        "steps": steps,
        "warmup": warmup,
        "threads": threads,
    }
    command = [sys.executable, SCRIPT, *(f"--{key}={value}" for key, value in flags.items())]
    return dict(json.loads(run(command, environment_of(peer)).splitlines()[-1]))


def trial(shape: str, peer: Peer, threads: int, retune: bool) -> dict[str, Any]:
    processor = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", CPU_INFO, re.M)[:2]
    libraries = version("torch"), version("transformers"), SCRIPT.read_text()
    key = digest(SHAPES[shape], peer, threads, processor, libraries)
    file = cache_folder() / f"peer-{shape}-{key}.json"
    if retune or not file.exists():
        report = run_peer(shape, peer, threads, TRIAL_STEPS, warmup=1)
        figures = f"{report['tokens_per_second']:,.0f} tokens/s, {report['peak_rss_mb']:,} MiB"
        print(f"  tried on {shape}: {peer}: {figures}", file=sys.stderr)
        file.write_text(json.dumps(report))
    return dict(json.loads(file.read_text()))


def tune(shape: str, threads: int, retune: bool = False) -> tuple[list[Peer], float]:
    """Returns the fastest settings with any close runner-up, and the least memory under any.

    Compiling is dear, so the other settings are tried eagerly, one at a time, and kept if they
    help. A trial is judged by its fastest step, which other work on the machine disturbs least.
    """
    speeds: dict[Peer, float] = {}
    memories: list[float] = []

    def speed(peer: Peer) -> float:
        if peer not in speeds:
            report = trial(shape, peer, threads, retune)
            speeds[peer] = SHAPES[shape].tokens / report["step_seconds_min_max"][0]
            memories.append(report["peak_rss_mb"])
        return speeds[peer]

    changes: list[dict[str, Any]] = [{"sdpa": False}]
    start = Peer()
    if shape == FIRST_SHAPE:
        changes += [{"tcmalloc": False}, {"as_intel": False}]
    else:
        known = tune(FIRST_SHAPE, threads)[0][0]
        start = Peer(tcmalloc=known.tcmalloc, as_intel=known.as_intel)
    starts = sorted((replace(start, precision=each) for each in PRECISIONS), key=speed)
    best = starts[-1]
    for change in changes:
        best = max(best, replace(best, **change), key=speed)
    speed(replace(best, grouped=False))  # A loop has new shapes in each step, so it stays eager.
    for other in starts:
        if speed(other) > CLOSE * speed(starts[-1]):
            speed(replace(best, precision=other.precision, compiled=True))
    first, second = sorted(speeds, key=speed, reverse=True)[:2]
    return [first, second] if speed(second) > CLOSE * speed(first) else [first], min(memories)
