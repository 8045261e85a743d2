"""Training under the real torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rows(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children(process):
    path = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return [int(pid) for pid in path.read_text().split()]


def rank_pid(process, rank):
    entry = f"RANK={rank}".encode()
    environments = {pid: Path(f"/proc/{pid}/environ").read_bytes() for pid in children(process)}
    return next(pid for pid, text in environments.items() if entry in text.split(b"\0"))


@pytest.fixture
def train(case):
    return ["train", case / "job.yaml", "--compile.enable=false", "--metrics.log_freq=1"]


@pytest.fixture
def torchrun(binary, train, tmp_path):
    """Starts a job of two ranks that trains into tmp_path/out and logs to tmp_path/log."""

    @contextmanager
    def start(flags=(), settings=()):
        command = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
        command += ["--nproc-per-node=2", f"--master-port={free_port()}", *flags, binary, *train]
        command += ["--parallelism.expert_parallel_degree=2", *settings]
        command += [f"--job.dump_folder={tmp_path / 'out'}"]
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            yield process
        finally:
            if process.poll() is None:
                for pid in children(process):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.kill()
                process.wait()

    return start


def test_torchrun_gives_the_losses_of_one_process(torchrun, switchyard, train, tmp_path):
    with torchrun(["--standalone"]) as process:
        assert process.wait(120) == 0, (tmp_path / "log").read_text()
    switchyard(*train, f"--job.dump_folder={tmp_path / 'alone'}")
    want = [row["loss"] for row in rows(tmp_path / "alone")]
    assert want
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    assert f"threads per rank: {threads} " in (tmp_path / "log").read_text()
    assert [row["loss"] for row in rows(tmp_path / "out")] == pytest.approx(want, rel=1e-5)


def test_torchrun_restarts_a_job_whose_rank_died(torchrun, tmp_path):
    steps = 100
    settings = [f"--training.steps={steps}", "--checkpoint.interval=10"]
    with torchrun(["--max-restarts=1"], settings) as process:
        wait_until(lambda: len(rows(tmp_path / "out")) > 10)
        os.kill(rank_pid(process, 1), signal.SIGKILL)
        assert process.wait(120) == 0, (tmp_path / "log").read_text()
    assert (tmp_path / "log").read_text().count("ranks: 2") == 2
    assert "resuming from" in (tmp_path / "log").read_text()
    assert [row["step"] for row in rows(tmp_path / "out")] == list(range(1, steps + 1))


def test_a_suspended_rank_is_named_and_does_not_hold_torchrun_up(torchrun, tmp_path):
    settings = ["--training.steps=100000", "--comm.train_timeout_seconds=2"]
    with torchrun(settings=settings) as process:
        wait_until(lambda: len(rows(tmp_path / "out")) > 2)
        os.kill(rank_pid(process, 0), signal.SIGSTOP)
        assert process.wait(25) != 0  # torchrun itself would wait 30 s before it kills.
    assert "error: rank 0 stalled" in (tmp_path / "log").read_text()
