"""Build against the installed PyTorch with no network, then test and time Switchyard on the GPU.

It needs g++ 12 or later, CMake, Ninja, CUDA's headers, and the bundle/ that `bench/gpu-check
prepare` makes. Without a GPU it rehearses the same steps on the CPU, at a tiny size. The exit
status is 1 if a stage fails; speed is reported and not judged.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stages import Check, Failure, NotRun, Stage, cause

ROOT = Path(__file__).resolve().parent.parent
JOB = ROOT / "configs" / "h100_1b.yaml"
# Limits in seconds, on 16 cores. No stage is expected to reach its own, so they add up to more.
CORES, TOTAL_SECONDS = 16, 580
SECONDS = {
    "build": 300,
    "tests": 150,
    "tests-nccl": 40,
    "parity-float32": 50,
    "parity-bfloat16": 50,
    "switchyard": 80,
    "peer-compiled": 150,
    "peer-eager": 60,
}
TIMED_WINDOWS = 3  # Of metrics.log_freq steps each, after one that warms up.
TINY_MODEL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 32,
}
# In a process of its own, so that this one holds none of the card's memory.
PROBE = """
import importlib.metadata, json, torch
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
peer = importlib.metadata.version("transformers")
print(json.dumps([torch.__path__[0], torch.__version__, peer, card]))
"""


@dataclass(frozen=True)
class Host:
    libtorch: str
    torch: str
    transformers: str
    card: str | None

    @property
    def device(self) -> str:
        return "cuda" if self.card else "cpu"


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    peak_gpu_mb: float | None
    mfu: float | None = None


def refuse(message: str) -> SystemExit:
    print(f"error: {message}", file=sys.stderr)
    return SystemExit(2)


def find_host() -> Host:
    done = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    if done.returncode:
        raise refuse(
            f"{sys.executable} needs PyTorch and transformers; set PYTHON to one that has them "
            f"({cause(done.returncode, done.stderr)})"
        )
    host = Host(*json.loads(done.stdout.splitlines()[-1]))
    # A rehearsal must not pass for a check on a machine that has a card.
    if (
        not host.card
        and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        and shutil.which("nvidia-smi")
    ):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        if listed.startswith("GPU "):
            raise refuse(
                f"nvidia-smi lists a GPU that PyTorch {host.torch} cannot use; match its CUDA to "
                "the driver, or set CUDA_VISIBLE_DEVICES= to rehearse on the CPU"
            )
    return host


def unpack(bundle: Path, prefix: Path) -> None:
    """Files that are there already stay untouched, so that a second build is incremental."""
    remedy = "run `bench/gpu-check prepare` on a machine with a network, and bring bundle/ along"
    archive, sums = bundle / "libraries.tar.gz", bundle / "SHA256SUMS"
    if not archive.exists() or not sums.exists():
        raise Failure(f"there is no bundle: {remedy}")
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if f"{digest}  {archive.name}" not in sums.read_text().splitlines():
        raise Failure(f"{archive.name} does not match its checksum: {remedy}")
    if not (prefix / digest).exists():
        shutil.rmtree(prefix, ignore_errors=True)
        prefix.mkdir(parents=True)
        subprocess.run(["tar", "-xzf", archive, "--no-same-owner", "-C", prefix], check=True)
        (prefix / digest).touch()


def cases_in(output: str, outcome: str) -> list[str]:
    return re.findall(rf"^\[ +{outcome} +\] ([^\s,]+).* \(\d+ ms\)$", output, re.MULTILINE)


def run_tests(stage: Stage, program: Path, has_card: bool, names: str = "*Cuda*") -> str:
    """A crash, or one CUDA error, spoils the later cases of its process: they run again alone."""
    command = [program, "--gtest_color=no", f"--gtest_filter={names}"]
    cases, suite = [], ""
    for line in stage.run([*command, "--gtest_list_tests"]).splitlines():
        if re.match(r"\S+\.(\s|$)", line):
            suite = line.split()[0]
        elif suite and re.match(r"  \w", line):
            cases.append(suite + line.split()[0])
    if not cases:
        raise Failure(f"no test matches {names}")

    status, output = stage.attempt(command)
    passed, skipped = cases_in(output, "OK"), cases_in(output, "SKIPPED")
    if status:
        others = [case for case in cases if case not in passed + skipped]
        failed = [c for c in others if stage.attempt([program, f"--gtest_filter={c}"])[0]]
        if not failed:
            raise Failure(f"each passes alone, but not together: {cause(status, output)}")
        raise Failure(f"{len(failed)} of {len(cases)} failed: {', '.join(failed)}")
    if not skipped:
        return f"{len(passed)} GPU tests"
    reasons = "; ".join(sorted(set(re.findall(r": Skipped\n(.+)", output))))
    summary = f"{len(skipped)} of {len(cases)} skipped: {reasons}"
    raise Failure(summary) if has_card else NotRun(summary)


def write_job(folder: Path, host: Host) -> Path:
    """The shipped job, on uniformly random tokens and without the loss that the peer lacks."""
    import numpy as np  # Both come with transformers, which find_host() has seen by now.
    import yaml

    job: dict[str, Any] = yaml.safe_load(JOB.read_text())
    model, training = job["model"]["config"], job["training"]
    if not host.card:
        model.update(TINY_MODEL)
        training.update(seq_len=64, global_batch_size=2)
        job["metrics"]["log_freq"] = 2
    steps = (1 + TIMED_WINDOWS) * job["metrics"]["log_freq"]
    training.update(steps=steps, mixed_precision_param="bfloat16")
    tokens = steps * training["global_batch_size"] * training["seq_len"] + 1
    np.save(
        folder / "tokens.npy", np.random.default_rng(1).integers(model["vocab_size"], size=tokens)
    )
    job["job"] = {"dump_folder": str(folder / "out"), "device": host.device}
    job["data"] = {"train": str(folder / "tokens.npy")}
    job["optimizer"]["lr"] = float(job["optimizer"]["lr"])  # PyYAML takes 3e-4 for a word.
    job["lr_scheduler"] = {"warmup_steps": 0, "min_lr_factor": 1}
    job["checkpoint"]["enable"] = False
    job["moe"] = {"aux_loss_coeff": 0}
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def describe(speed: Speed, ours: Speed | None) -> str:
    """The peer's MFU is ours in proportion, so that both count FLOPs alike."""
    text = f"{speed.tokens_per_second:9,.0f} tokens/s"
    if ours and ours.mfu is not None:
        text += f"  MFU {ours.mfu * speed.tokens_per_second / ours.tokens_per_second:5.1%}"
    if speed.peak_gpu_mb:
        text += f"  {speed.peak_gpu_mb / 1024:.1f} GiB"
    if ours and ours is not speed:
        text += f"  switchyard is {ours.tokens_per_second / speed.tokens_per_second:.2f} times this"
    return text


class GpuCheck:
    def __init__(self, host: Host, folder: Path, scratch: Path, jobs: int) -> None:
        self.host, self.folder, self.jobs = host, folder, jobs
        self.job = write_job(scratch, host)
        self.broken: set[str] = set()
        self.ours: Speed | None = None

    def stages(self) -> dict[str, Callable[[Stage], str]]:
        return {
            "build": self.build,
            "tests": partial(self.tests, "*Cuda*-NcclOnCuda.*"),
            # Apart, since it could hang. A pipeline's messages need a second card.
            "tests-nccl": partial(self.tests, "NcclOnCuda.*-*Pipeline"),
            "parity-float32": partial(self.parity, "float32"),
            "parity-bfloat16": partial(self.parity, "bfloat16"),
            "switchyard": self.train,
            "peer-compiled": partial(self.peer, "compile"),
            "peer-eager": partial(self.peer, "eager"),
        }

    def program(self, name: str) -> Path:
        path = self.folder / "bin" / name
        if name in self.broken:
            raise NotRun(f"{name} did not build")
        if not path.exists():
            raise Failure(f"there is no {path}: run the build stage too")
        return path

    def build(self, stage: Stage) -> str:
        self.broken = {"switchyard", "switchyard_tests"}
        prefix = self.folder / "deps"
        unpack(ROOT / "bundle", prefix)
        settings = {
            "CMAKE_PREFIX_PATH": prefix,
            "CMAKE_EXE_LINKER_FLAGS": f'-L"{prefix}/lib" -Wl,-rpath,"{prefix}/lib"',
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache" if shutil.which("ccache") else "",
            "SWITCHYARD_LIBTORCH": self.host.libtorch,
            "SWITCHYARD_MPI": "OFF",
        }
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        configured = stage.run(["cmake", "-S", ROOT, "-B", self.folder, "-G", "Ninja", *flags])
        build = ["cmake", "--build", self.folder, "--parallel", self.jobs, "--target"]
        status, output = stage.attempt([*build, *sorted(self.broken), "--", "-k", "0"])
        if status:
            if not stage.attempt([*build, "switchyard"])[0]:
                self.broken.remove("switchyard")
            raise Failure(cause(status, output))
        self.broken.clear()
        return "with CUDA" if "; CUDA ON;" in configured else "without CUDA, as PyTorch is"

    def tests(self, names: str, stage: Stage) -> str:
        return run_tests(stage, self.program("switchyard_tests"), bool(self.host.card), names)

    def parity(self, dtype: str, stage: Stage) -> str:
        script = [sys.executable, ROOT / "tests" / "compare" / "parity.py"]
        flags = ["--dtype", dtype, "--", "--job.device", self.host.device]
        output = stage.run([*script, self.program("switchyard"), *flags])
        return self.labelled(re.findall(r"^agrees: (.*?)(?: \(.*)?$", output, re.MULTILINE)[0])

    def train(self, stage: Stage) -> str:
        stage.run([self.program("switchyard"), "train", self.job])
        lines = (self.job.parent / "out" / "metrics.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in lines[-TIMED_WINDOWS:]]
        speed = statistics.median_low(row["tokens_per_second"] for row in rows)
        mfu = next(row["mfu"] for row in rows if row["tokens_per_second"] == speed)
        self.ours = Speed(speed, rows[-1].get("peak_gpu_mb"), mfu)
        return self.labelled(describe(self.ours, self.ours))

    def peer(self, mode: str, stage: Stage) -> str:
        output = stage.run([sys.executable, ROOT / "bench" / "peer_gpu.py", self.job, mode])
        report = json.loads(re.findall(r'^\{"tokens_per_second".*', output, re.MULTILINE)[-1])
        speed = Speed(report["tokens_per_second"], report["peak_gpu_mb"])
        breaks = f" ({report['graph_breaks']} graph breaks)" if mode == "compile" else ""
        return self.labelled(describe(speed, self.ours) + breaks)

    def labelled(self, text: str) -> str:
        return text if self.host.card else f"CPU rehearsal: {text}"


def report(host: Host, check: Check) -> str:
    versions = f"PyTorch {host.torch}, transformers {host.transformers}"
    if host.card:
        head, foot = f"{host.card}, {versions}, {JOB.relative_to(ROOT)}", ""
    else:
        head = f"No GPU: a rehearsal on the CPU. {versions}"
        foot = (
            "Not run: the tests that need a card, parity on a card, and the 1B model.\n"
            "The speeds are a tiny model's on the CPU, and say nothing about a GPU.\n"
        )
    return f"{head}\n\n{check.table()}\n\n{foot}Logs are in {check.logs}\n"


def parse_args() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="bench/gpu-check", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SECONDS, metavar="STAGE", help=f"of {', '.join(SECONDS)}"
    )
    parser.add_argument("--logs", type=Path, default=ROOT / "outputs" / "gpu-check")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--jobs", type=int, default=cores, help="compilers at once")
    parser.add_argument(
        "--patience",
        type=float,
        default=max(1, CORES / cores),
        help=f"multiplies every time limit; above 1 by default on fewer than {CORES} cores",
    )
    args = parser.parse_args()
    if args.jobs < 1 or not 0 < args.patience < 1e6:
        parser.error("--jobs must be at least 1, and --patience above 0")
    return args


def main() -> int:
    args = parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check = Check(ROOT, args.logs.resolve(), TOTAL_SECONDS * args.patience)
    try:
        check.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise refuse(f"--logs {args.logs} cannot be a folder: {error.strerror}") from None
    host = find_host()
    with tempfile.TemporaryDirectory() as scratch:
        stages = GpuCheck(host, args.build.resolve(), Path(scratch), args.jobs).stages()
        try:
            for name, work in stages.items():
                if not args.only or name in args.only:
                    check.stage(name, SECONDS[name] * args.patience, work)
        except KeyboardInterrupt:
            return 130
        finally:
            (check.logs / "table.txt").write_text(report(host, check))
            print(f"\n{report(host, check)}", end="")
    return int(check.failed())


if __name__ == "__main__":
    sys.exit(main())
