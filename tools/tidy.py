"""Run clang-tidy quickly on files that include LibTorch.

Such a file gets a precompiled header, and is checked on its own. But four checks read the whole of
that header, which takes four times as long as the rest. They judge only names and syntax, so they
run apart, on many files at once. A clean verdict is remembered under a hash of the file, the
project headers that it includes, its flags and the tools' settings.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
PRECOMPILED = "cmake_pch.hxx"
HAS_CUDA_HALF = re.compile(r"(cuda|nccl)[^/]*$")
ONLY_FOR_CUDA = "tests/cuda/"
SETTINGS = [".clang-tidy", "tests/.clang-tidy", "tests/cuda/stand_in/.clang-tidy"]

BATCHED_CHECKS = [
    "bugprone-assignment-in-if-condition",
    "bugprone-forward-declaration-namespace",
    "bugprone-reserved-identifier",
    "readability-identifier-naming",
]
# Values of --checks, which amends .clang-tidy.
ALL = ""
BATCHED = ",".join(["-*", *BATCHED_CHECKS])
UNBATCHED = ",".join(f"-{name}" for name in BATCHED_CHECKS)
BATCH_SIZE = 24


@dataclass(frozen=True)
class Job:
    """One run of clang-tidy. Each source comes with the file that records its clean verdict."""

    sources: list[tuple[str, Path]]
    flags: list[str]
    checks: str


def with_headers(path: str, seen: dict[str, str]) -> dict[str, str]:
    if path not in seen and (ROOT / path).is_file():
        seen[path] = (ROOT / path).read_text()
        for header in PROJECT_INCLUDE.findall(seen[path]):
            with_headers(header, seen)
    return seen


@cache
def system_flags(compiler: str) -> list[str]:
    search = subprocess.run(
        [compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True
    ).stderr
    folders = search.split("<...> search starts here:")[1].split("End of search list")[0].split()
    # GCC's own headers come after clang's, which have the same names, for the sake of omp.h.
    is_builtin = re.compile(r"/gcc/[^/]+/[^/]+/include(-fixed)?$").search
    return [("-idirafter" if is_builtin(f) else "-isystem") + f for f in folders]


def clang_flags(command: str) -> list[str]:
    """The flags of a GCC command that clang needs. It cannot read GCC's precompiled header."""
    compiler, *words = shlex.split(command)
    flags = [w for w in words if w.startswith(("-D", "-I", "-isystem/", "-std=", "-fopenmp"))]
    flags += [f"-isystem{words[i + 1]}" for i, w in enumerate(words) if w == "-isystem"]
    return flags + system_flags(compiler)


def precompile(command: str, output: Path) -> None:
    """Clang's version of the header that `command` has GCC include first."""
    header = next(word for word in shlex.split(command) if word.endswith(PRECOMPILED))
    flags = ["-nostdinc++", *clang_flags(command), "-fpch-instantiate-templates", "-w"]
    subprocess.run(["clang++-22", *flags, "-xc++-header", header, "-o", output], check=True)


def variants(path: str, flags: list[str], cuda: list[str]) -> Iterator[list[str]]:
    """The flags to check a file with: the build's, and those for CUDA code that it leaves out."""
    if "-DSWITCHYARD_WITH_CUDA" in flags:
        yield flags
        return
    if not path.startswith(ONLY_FOR_CUDA):
        yield flags
        if not HAS_CUDA_HALF.search(path):
            return
        if "SWITCHYARD_WITH_CUDA" not in "".join(with_headers(path, {}).values()):
            return
    has_cudnn = any(Path(flag.removeprefix("-isystem"), "cudnn.h").exists() for flag in cuda)
    if "<cudnn.h>" in (ROOT / path).read_text() and not has_cudnn:
        print(f"clang-tidy skips {path}: cuDNN's headers are not installed")
    elif cuda:  # LibTorch for CPUs has the CUDA headers, but for one that is generated.
        yield [*flags, *cuda, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    else:
        print(f"clang-tidy skips the CUDA code of {path}: CUDA's headers are not installed")


def compile_commands(build: Path) -> dict[Path, str]:
    """The command of each source file. The members of a unity file have that file's."""
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    for unity in [path for path in commands if path.parent.name == "Unity"]:
        members = PROJECT_INCLUDE.findall(unity.read_text())
        commands |= {(ROOT / member).resolve(): commands[unity] for member in members}
    return commands


def verdict_of(path: str, flags: list[str], settings: str) -> str:
    subject = json.dumps([settings, flags, with_headers(path, {})]).replace(str(ROOT), "")
    return hashlib.sha256(subject.encode()).hexdigest()


def plan(files: list[tuple[str, list[str]]], torch: set[str], verdicts: Path) -> list[Job]:
    """The jobs for whatever has no clean verdict. `torch` has the files that use LibTorch."""
    version = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host CPU")[0]
    settings = version + "".join((ROOT / path).read_text() for path in SETTINGS)
    jobs = []
    alike = defaultdict(list)  # Private names differ within a layer, so a batch stays within one.
    for path, flags in files:
        for checks in [UNBATCHED, BATCHED] if path in torch else [ALL]:
            verdict = verdicts / verdict_of(path, flags, settings + checks)
            if verdict.exists():
                continue
            if checks == BATCHED:
                alike[Path(path).parts[0], tuple(flags)].append((path, verdict))
            else:
                jobs.append(Job([(path, verdict)], flags, checks))
    batches = []
    for (_, shared_flags), sources in alike.items():
        for first in range(0, len(sources), BATCH_SIZE):
            batches.append(Job(sources[first : first + BATCH_SIZE], list(shared_flags), BATCHED))
    return batches + jobs  # The longest go first, so that the cores finish together.


def run(job: Job, precompiled: Path) -> bool:
    *others, last = paths = [path for path, _ in job.sources]
    flags = ["-nostdinc++", *job.flags]
    if job.checks != ALL:
        flags += ["-include-pch", str(precompiled)]
    flags += [word for path in others for word in ("-include", str(ROOT / path))]
    done = subprocess.run(
        ["clang-tidy", "--quiet", f"--checks={job.checks}", last, "--", *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    if others and "[clang-diagnostic-error]" in done.stdout:
        # These files do not compile as one, as two programs that each have a main() do not.
        middle = len(paths) // 2
        halves = job.sources[:middle], job.sources[middle:]
        results = [run(Job(half, job.flags, job.checks), precompiled) for half in halves]
        return all(results)
    if done.returncode:
        print(f"clang-tidy {' '.join(paths)}\n{done.stdout}{done.stderr}", end="", flush=True)
        return False
    for _, verdict in job.sources:
        verdict.touch()
    return True


def check(sources: list[str], build: Path, verdicts: Path) -> bool:
    """Whether `sources`, which the folder `build` is configured to compile, are all clean."""
    commands = compile_commands(build)
    if unbuilt := [path for path in sources if ROOT / path not in commands]:
        print("no target builds", *unbuilt)
        return False
    cuda = (build / "cuda_flags.txt").read_text().splitlines()
    files = [
        (path, flags)
        for path in sources
        for flags in variants(path, clang_flags(commands[ROOT / path]), cuda)
    ]
    torch = {path for path in sources if PRECOMPILED in commands[ROOT / path]}
    verdicts.mkdir(parents=True, exist_ok=True)
    jobs = plan(files, torch, verdicts)
    unjudged = {path for job in jobs for path, _ in job.sources}
    print(f"clang-tidy has {len(unjudged)} of {len(sources)} files to check", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        precompiled = Path(scratch) / "torch.pch"
        if unjudged & torch:
            precompile(commands[(build / "pch.cpp").resolve()], precompiled)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            clean = list(pool.map(lambda job: run(job, precompiled), jobs))
    return all(clean)
