"""Running the programs that the benchmarks measure."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Finished:
    output: str
    log: str
    seconds: float
    cpu_seconds: float
    peak_mb: float  # Of its largest process. A child's peak starts from its parent's memory.


def measure(
    command: Sequence[object], environment: Mapping[str, str] | None = None, status: int = 0
) -> Finished:
    """Runs a command to its end, and exits with the end of its log unless it has that status."""
    words = list(map(str, command))
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        start = time.perf_counter()
        process = subprocess.Popen(
            words, env={**os.environ, **(environment or {})}, stdout=output, stderr=log
        )
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
        seconds = time.perf_counter() - start
        output.seek(0)
        log.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{' '.join(words)} failed:\n{log.read()[-2000:]}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Finished(output.read(), log.read(), seconds, cpu_seconds, usage.ru_maxrss / 1024)


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    """Returns a command's standard output."""
    return measure(command, environment).output
