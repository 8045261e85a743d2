"""Run the stages of a check, each with a log and a time limit, so that none can hide another."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
LOG_END_BYTES = 1 << 20  # An archive keeps this much of each end of a log.


class Failure(Exception):
    pass


class NotRun(Exception):
    pass


@dataclass(frozen=True)
class Row:
    stage: str
    verdict: str
    seconds: float
    detail: str


@dataclass(frozen=True)
class Stage:
    log: Path  # Other files beside it go into the archive too.
    deadline: float
    scratch: Path  # Shared by the stages of one call.
    lines: list[tuple[float, str]] = field(default_factory=list)  # Each with when it came.
    start: float = field(default_factory=time.monotonic)

    def record(self, lines: Iterable[str]) -> None:
        with self.log.open("a", buffering=1) as log:
            for line in lines:
                self.lines.append((time.monotonic() - self.start, line))
                log.write(f"{self.lines[-1][0]:6.1f}  {line}")

    def attempt(self, command: Sequence[object]) -> tuple[int, str]:
        """The status and the output of a command. Nothing that it starts outlives it."""
        words = [str(word) for word in command]
        self.record([f"$ {shlex.join(words)}\n"])
        first = len(self.lines)
        process = subprocess.Popen(
            words,
            cwd=self.scratch,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        reader = threading.Thread(target=self.record, args=[process.stdout], daemon=True)
        reader.start()
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise Failure("out of time") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            reader.join(5)  # A process that left the group may still hold the pipe.
        return status, "".join(line for _, line in self.lines[first:])

    def run(self, command: Sequence[object]) -> str:
        status, output = self.attempt(command)
        if status:
            raise Failure(cause(status, output))
        return output


def cause(status: int, output: str) -> str:
    """The line that most likely says why a command failed."""
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    for line in lines:
        if "error:" in line:
            return line
    named = [line for line in lines if "Error: " in line]  # Python may go on after its exception.
    return (named or lines or [f"exit status {status}"])[-1]


def last_report(output: str) -> dict[str, Any]:
    """The last line that is a JSON object. Warnings may follow it."""
    report: dict[str, Any] = json.loads(re.findall(r'^\{".*', output, re.MULTILINE)[-1])
    return report


class Call:
    """Some stages with one time limit, one table and one archive."""

    def __init__(self, scratch: Path, deadline: float) -> None:
        self.scratch, self.deadline = scratch, deadline
        self.results = scratch / "results"
        self.results.mkdir()
        self.rows: list[Row] = []

    def stage(self, name: str, seconds: float, work: Callable[[Stage], str]) -> None:
        """`work` returns what the table should say, or raises Failure or NotRun with it."""
        print(f"==> {name}", file=sys.stderr, flush=True)
        deadline = min(time.monotonic() + seconds, self.deadline)
        stage = Stage(self.results / f"{name}.log", deadline, self.scratch)
        try:
            verdict, detail = PASSED, work(stage)
        except NotRun as reason:
            verdict, detail = NOT_RUN, str(reason)
        except Failure as reason:
            verdict, detail = FAILED, str(reason)
        except Exception as error:
            verdict, detail = FAILED, f"{type(error).__name__}: {error}"
            stage.record(traceback.format_exc().splitlines(keepends=True))
        if verdict == FAILED:
            for _, line in stage.lines[-12:]:
                print(f"    {line.rstrip()[:160]}", file=sys.stderr, flush=True)
        self.rows.append(Row(name, verdict, time.monotonic() - stage.start, detail))

    def failed(self) -> bool:
        return any(row.verdict == FAILED for row in self.rows)

    def table(self) -> str:
        lines = [f"{'stage':20}{'result':8}{'seconds':>7}"]
        for row in self.rows:
            first, *more = row.detail.splitlines() or [""]
            lines.append(f"{row.stage:20}{row.verdict:8}{row.seconds:7.0f}  {first[:300]}")
            lines += [f"    {line}" for line in more]
        return "\n".join(lines)

    def archive(self, path: Path) -> None:
        for log in self.results.glob("*.log"):
            if len(text := log.read_bytes()) > 2 * LOG_END_BYTES:
                log.write_bytes(text[:LOG_END_BYTES] + b"\n[...]\n" + text[-LOG_END_BYTES:])
        with tarfile.open(path, "w:gz") as archive:
            archive.add(self.results, path.name.removesuffix(".tar.gz"))
