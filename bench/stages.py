"""Run the stages of a check, each with a log and a time limit, so that none can hide another."""

import os
import shlex
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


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
    log: Path
    deadline: float
    folder: Path

    def attempt(self, command: Sequence[object]) -> tuple[int, str]:
        """The status and the output of a command. Nothing that it starts outlives it."""
        words = [str(word) for word in command]
        with self.log.open("ab") as log:
            log.write(f"$ {shlex.join(words)}\n".encode())
            log.flush()
            start = log.tell()
            process = subprocess.Popen(
                words,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise Failure("out of time") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, self.log.read_bytes()[start:].decode(errors="replace")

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
    for index, line in enumerate(lines):
        if line.startswith("CMake Error"):
            return " ".join(lines[index + 1 : index + 4])
        if "error:" in line:
            return line
    named = [line for line in lines if "Error: " in line]  # Python may go on after its exception.
    return (named or lines or [f"exit status {status}"])[-1]


class Check:
    def __init__(self, folder: Path, logs: Path, seconds: float) -> None:
        self.folder, self.logs = folder, logs
        self.deadline = time.monotonic() + seconds
        self.rows: list[Row] = []

    def stage(self, name: str, seconds: float, work: Callable[[Stage], str]) -> None:
        """`work` returns what the table should say, or raises Failure or NotRun with it."""
        print(f"==> {name}", file=sys.stderr, flush=True)
        start = time.monotonic()
        stage = Stage(self.logs / f"{name}.log", min(start + seconds, self.deadline), self.folder)
        stage.log.write_text("")
        try:
            verdict, detail = PASSED, work(stage)
        except NotRun as reason:
            verdict, detail = NOT_RUN, str(reason)
        except Failure as reason:
            verdict, detail = FAILED, str(reason)
        except Exception as error:
            verdict, detail = FAILED, f"{type(error).__name__}: {error}"
            with stage.log.open("a") as log:
                traceback.print_exc(file=log)
        if verdict == FAILED:
            tail = stage.log.read_text(errors="replace").splitlines()[-12:]
            print(*(f"    {line[:160]}" for line in tail), sep="\n", file=sys.stderr, flush=True)
        self.rows.append(Row(name, verdict, time.monotonic() - start, detail))

    def failed(self) -> bool:
        return any(row.verdict == FAILED for row in self.rows)

    def table(self) -> str:
        lines = [f"{'stage':18}{'result':9}{'seconds':>7}"]
        lines += [f"{r.stage:18}{r.verdict:9}{r.seconds:7.0f}  {r.detail[:300]}" for r in self.rows]
        return "\n".join(lines)
