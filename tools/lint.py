"""Run every formatter and linter on the whole project. `--fix` reformats first.

clang-tidy is slow on files that include LibTorch. So it gets the build's precompiled header, and a
clean verdict is remembered under a hash of the file, the project headers that it includes, its
flags and the tools' settings.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UNTRACKED = {"build", "outputs"}
SHELL_SCRIPTS = [
    "run",
    ".ci/run",
    "launch/slurm.sbatch",
    "bench/gpu-check",
    "fuzz/run",
    "tools/debian-setup",
]
PROJECT_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
PRECOMPILED = "cmake_pch.hxx"
HAS_CUDA_HALF = re.compile(r"(cuda|nccl)[^/]*$")


def find(*suffixes: str) -> list[str]:
    folders = [p for p in ROOT.iterdir() if p.is_dir() and p.name not in UNTRACKED]
    paths = (p for folder in folders if folder.name[0] != "." for p in folder.rglob("*"))
    return sorted(str(p.relative_to(ROOT)) for p in paths if p.suffix in suffixes)


def passes(*command: str) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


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


def verdict_of(path: str, flags: list[str], settings: str) -> str:
    subject = json.dumps([settings, flags, with_headers(path, {})]).replace(str(ROOT), "")
    return hashlib.sha256(subject.encode()).hexdigest()


def precompile(command: str, output: Path) -> None:
    """Clang's version of the header that `command` has GCC include first."""
    header = next(word for word in shlex.split(command) if word.endswith(PRECOMPILED))
    flags = ["-nostdinc++", *clang_flags(command), "-fpch-instantiate-templates", "-w"]
    subprocess.run(["clang++-22", *flags, "-xc++-header", header, "-o", output], check=True)


def tidy(path: str, flags: list[str], verdict: Path) -> bool:
    done = subprocess.run(
        ["clang-tidy", "--quiet", path, "--", "-nostdinc++", *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    print(f"clang-tidy {path}\n{done.stdout}", end="", flush=True)
    if done.returncode:
        print(done.stderr, end="", flush=True)
        return False
    verdict.touch()
    return True


def cuda_halves(files: list[tuple[str, list[str]]], build: Path) -> Iterator[tuple[str, list[str]]]:
    """The files whose CUDA half the build leaves out, each with flags that bring it in."""
    cuda = (build / "cuda_flags.txt").read_text().splitlines()
    for path, flags in files:
        if not HAS_CUDA_HALF.search(path) or "-DSWITCHYARD_WITH_CUDA" in flags:
            continue
        if "SWITCHYARD_WITH_CUDA" not in "".join(with_headers(path, {}).values()):
            continue
        if cuda:  # LibTorch for CPUs has the CUDA headers, but for one that is generated.
            yield path, [*flags, *cuda, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        else:
            print(f"clang-tidy skips the CUDA half of {path}: CUDA's headers are not installed")


def tidy_all(build: Path, verdicts: Path, only: list[str]) -> bool:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    for batch in [path for path in commands if path.parent.name == "Unity"]:
        members = PROJECT_INCLUDE.findall(batch.read_text())
        commands |= {Path(member).resolve(): commands[batch] for member in members}
    sources = only or find(".cpp")
    if unbuilt := [path for path in sources if ROOT / path not in commands]:
        print("no target builds", *unbuilt)
        return False
    version = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host CPU")[0]
    settings = version + "".join(
        (ROOT / p).read_text() for p in [".clang-tidy", "tests/.clang-tidy"]
    )
    files = [(path, clang_flags(commands[ROOT / path])) for path in sources]
    files += list(cuda_halves(files, build))
    verdicts.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        header = Path(scratch) / "torch.pch"
        jobs = []
        for path, flags in files:
            verdict = verdicts / verdict_of(path, flags, settings)
            if verdict.exists():
                continue
            uses_torch = PRECOMPILED in commands[ROOT / path]
            if uses_torch and not header.exists():
                precompile(commands[(build / "pch.cpp").resolve()], header)
            jobs.append((path, flags + ["-include-pch", str(header)] * uses_torch, verdict))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            clean = list(pool.map(lambda job: tidy(*job), jobs))
    return all(clean)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat the files first")
    parser.add_argument("--build", default="build", help="the folder that CMake has configured")
    parser.add_argument("files", nargs="*", help="the .cpp files for clang-tidy; by default all")
    args = parser.parse_args()
    caches = Path(os.environ["SWITCHYARD_CACHE"])
    cpp, python = find(".cpp", ".h"), find(".py")
    typed = [path for path in python if not path.startswith("tests/")]
    if args.fix:
        passes("clang-format", "-i", *cpp)
        passes("ruff", "format", *python)
    checks = {
        "clang-format": passes("clang-format", "--dry-run", "--Werror", *cpp),
        "shellcheck": passes("shellcheck", *SHELL_SCRIPTS),
        "ruff format": passes("ruff", "format", "--check", *python),
        "ruff": passes("ruff", "check", *python),
        "mypy": passes("mypy", f"--cache-dir={caches / 'mypy'}", *typed),
        "clang-tidy": tidy_all(ROOT / args.build, caches / "clang-tidy", args.files),
    }
    failed = [name for name, ok in checks.items() if not ok]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint is clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
