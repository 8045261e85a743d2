"""The stages that compare a GPU's results with a reference."""

import re
import shutil
import sys
from pathlib import Path

from gpu import ROOT
from gpu.host import Host
from gpu.stages import Failure, NotRun, Stage, cause
from gpu.training import train

# It generates code for the CPU too, which takes a C++ compiler.
ON_THE_HOST_TOO = "*.ARegionMayComputeOnTheHostToo/*"


def cases_in(output: str, outcome: str) -> list[str]:
    return re.findall(rf"^\[ +{outcome} +\] ([^\s,]+).* \(\d+ ms\)$", output, re.MULTILINE)


def run_tests(stage: Stage, program: Path, has_card: bool, names: str) -> str:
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


def tests(names: str, but: str, host: Host, stage: Stage) -> str:
    has_compiler = shutil.which("c++")
    left_out = but if has_compiler else f"{but}:{ON_THE_HOST_TOO}"
    program = host.folder / "bin" / "switchyard_tests"
    summary = run_tests(stage, program, bool(host.card), f"{names}-{left_out}")
    return summary if has_compiler else f"{summary}, less any that needs a C++ compiler"


def generated_kernels(host: Host, stage: Stage) -> str:
    flags = ["--compile.verify", "--training.steps=1", "--model.config.num_hidden_layers=1"]
    kernels = sum(region["kernels"] for region in train(host, stage, "verified", flags).regions)
    if kernels == 0:
        raise NotRun("no kernel was generated, which on a CPU takes a C++ compiler")
    return f"{kernels} generated kernels agree with eager code"


def parity(dtype: str, host: Host, stage: Stage) -> str:
    script = [sys.executable, ROOT / "tests" / "compare" / "parity.py", host.switchyard]
    output = stage.run([*script, "--dtype", dtype, "--", "--job.device", host.device])
    errors: str = re.findall(r"^agrees: (.*?)(?: \(.*)?$", output, re.MULTILINE)[0]
    return errors
