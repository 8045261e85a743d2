"""Run every formatter and linter on the whole project. `--fix` reformats first.

clang-tidy is slow on files that include LibTorch, so a clean verdict is remembered under a hash of
the file, the project headers that it includes, its flags and the tools' settings.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UNTRACKED = {"build", "outputs"}
SHELL_SCRIPTS = ["run", ".ci/run", "launch/slurm.sbatch"]
PROJECT_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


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


def clang_flags(command: str) -> list[str]:
    """The flags of a GCC command that clang needs. It cannot read GCC's precompiled header."""
    compiler, *words = shlex.split(command)
    flags = [w for w in words if w.startswith(("-D", "-I", "-std=", "-fopenmp"))]
    flags += [f"-isystem{words[i + 1]}" for i, w in enumerate(words) if w == "-isystem"]
    search = subprocess.run(
        [compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True
    ).stderr
    folders = search.split("<...> search starts here:")[1].split("End of search list")[0].split()
    # GCC's own headers come after clang's, which have the same names, for the sake of omp.h.
    is_builtin = re.compile(r"/gcc/[^/]+/[^/]+/include(-fixed)?$").search
    return flags + [("-idirafter" if is_builtin(f) else "-isystem") + f for f in folders]


def tidy(path: str, command: str, settings: str, cache: Path) -> bool:
    flags = clang_flags(command)
    subject = json.dumps([settings, flags, with_headers(path, {})]).replace(str(ROOT), "")
    verdict = cache / hashlib.sha256(subject.encode()).hexdigest()
    if verdict.exists():
        return True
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


def tidy_all() -> bool:
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    sources = find(".cpp")
    if unbuilt := [path for path in sources if ROOT / path not in commands]:
        print("no target builds", *unbuilt)
        return False
    version = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host CPU")[0]
    settings = version + "".join(
        (ROOT / p).read_text() for p in [".clang-tidy", "tests/.clang-tidy"]
    )
    cache = Path(os.environ["SWITCHYARD_CACHE"]) / "clang-tidy"
    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda p: tidy(p, commands[ROOT / p], settings, cache), sources))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat the files first")
    cpp, python = find(".cpp", ".h"), find(".py")
    if parser.parse_args().fix:
        passes("clang-format", "-i", *cpp)
        passes("ruff", "format", *python)
    checks = {
        "clang-format": passes("clang-format", "--dry-run", "--Werror", *cpp),
        "shellcheck": passes("shellcheck", *SHELL_SCRIPTS),
        "ruff format": passes("ruff", "format", "--check", *python),
        "ruff": passes("ruff", "check", *python),
        "mypy": passes("mypy", *(p for p in python if not p.startswith("tests/"))),
        "clang-tidy": tidy_all(),
    }
    failed = [name for name, ok in checks.items() if not ok]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint is clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
