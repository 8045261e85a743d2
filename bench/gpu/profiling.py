"""The stage that traces three steps, and sums their time by kernel."""

import json
import re
from collections import defaultdict
from pathlib import Path

from gpu.host import Host
from gpu.stages import Failure, Stage
from gpu.training import train

STEPS, TRACED_STEPS = 43, 3  # The routers have left their initial state by then.
SHOWN = 12
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def summarize(trace: Path, categories: tuple[str, ...]) -> list[str]:
    """A total, and then a line for each name, the costliest first."""
    times: dict[str, list[float]] = defaultdict(list)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") in categories:
            times[event["name"]].append(event["dur"] / 1000)
    if not times:
        raise Failure(f"{trace.name} has no {categories[0]}; the log has the time by operator")
    rows = [("in all, per step", [time for each in times.values() for time in each])]
    rows += sorted(times.items(), key=lambda row: -sum(row[1]))
    return [
        f"{sum(each) / TRACED_STEPS:7.2f} ms {len(each) / TRACED_STEPS:5.0f} calls  {name}"
        for name, each in rows
    ]


def shorten(line: str) -> str:
    """CUTLASS's names run to kilobytes, and differ far from their start."""
    schedule = re.search(r"KernelPtrArray\w*?(Cooperative|Pingpong)", line)
    return f"{line[:70]}... {schedule[1]}" if schedule else line[:100]


def profile(host: Host, stage: Stage) -> str:
    """In a run of its own, so that a profiler that fails cannot spoil the timed one."""
    tracing = f"{{enable_profiling: true, profile_freq: {STEPS}, profiler_active: {TRACED_STEPS}}}"
    run = train(host, stage, "profiled", [f"--training.steps={STEPS}", f"--profiling={tracing}"])
    traces = run.folder / "profile_traces" / f"iteration_{STEPS}"
    if host.card:
        lines = summarize(traces / "rank0_kernels.json", ON_GPU)
    else:
        lines = summarize(traces / "rank0_trace.json", ("operator",))
    stage.log.with_name("kernels.txt").write_text("\n".join(lines) + "\n")
    return "\n".join(map(shorten, lines[: 1 + SHOWN]))
