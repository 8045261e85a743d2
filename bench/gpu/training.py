"""The stages that train configs/h100_1b.yaml: alone, and beside transformers."""

import json
import math
import shutil
import statistics
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu import ROOT
from gpu.host import Host
from gpu.stages import Failure, Stage, last_report

JOB = ROOT / "configs" / "h100_1b.yaml"
REHEARSAL = [
    "--model.config={vocab_size: 320, hidden_size: 64, num_hidden_layers: 2, head_dim: 16, "
    "num_attention_heads: 4, num_key_value_heads: 2, num_experts: 8, moe_intermediate_size: 32}",
    "--training={seq_len: 64, steps: 100, mixed_precision_param: bfloat16}",
    "--optimizer.lr=0.01",
]
# The usual count, which takes all of attention and not its causal half, makes this MFU 50%.
TARGET_MFU, TARGET_SPEEDUP = 0.43, 1.5


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    mfu: float | None
    peak_gpu_mb: float | None
    loss: float

    def __str__(self) -> str:
        mfu = f"  MFU {self.mfu:5.1%}" if self.mfu else ""
        memory = f"  {self.peak_gpu_mb / 1024:.1f} GiB" if self.peak_gpu_mb else ""
        return f"{self.tokens_per_second:9,.0f} tokens/s{mfu}{memory}  loss {self.loss:.3f}"


@dataclass(frozen=True)
class Run:
    folder: Path
    rows: list[dict[str, Any]]
    regions: list[dict[str, Any]]

    def speed(self) -> Speed:
        """Of the median logged interval. The first two hold the first step and the warm-up."""
        timed = sorted(self.rows[2:], key=lambda row: row["tokens_per_second"])
        median, last = timed[(len(timed) - 1) // 2], self.rows[-1]
        return Speed(
            median["tokens_per_second"], median["mfu"], last.get("peak_gpu_mb"), last["loss"]
        )


def train(host: Host, stage: Stage, name: str, flags: list[str]) -> Run:
    """Runs the job with these changes. Its records go into the archive, even if it fails."""
    folder = stage.scratch / name
    command = [host.switchyard, "train", JOB, *([] if host.card else REHEARSAL)]
    command += [f"--job.dump_folder={folder}", f"--job.device={host.device}"]
    try:
        stage.run([*command, f"--data.train={host.corpus}", "--checkpoint.enable=false", *flags])
    finally:
        if folder.exists():
            weights = shutil.ignore_patterns("model*", ".*")
            shutil.copytree(folder, stage.log.with_name(name), ignore=weights)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    regions = json.loads((folder / "compile.json").read_text())["regions"]
    # Without NVRTC, for one, the job would only warn and be slow.
    reasons = [reason for region in regions for reason in region.get("fallback_reasons", [])]
    if reasons and host.card:
        raise Failure(f"a region was not compiled: {reasons[0]}")
    return Run(folder, rows, regions)


def entropy(text: bytes, context: int) -> float:
    """The least loss of any model that sees only the `context` bytes before the next."""
    runs = Counter(text[i : i + context + 1] for i in range(len(text) - context))
    starts: Counter[bytes] = Counter()
    for run, count in runs.items():
        starts[run[:-1]] += count
    return sum(n * math.log(starts[run[:-1]] / n) for run, n in runs.items()) / runs.total()


def judge_learning(run: Run, host: Host) -> str:
    """The embedding and the head alone learn pairs of bytes. To do better takes attention."""
    context, what = (1, "pairs of bytes") if host.card else (0, "single bytes")
    bar = entropy(host.corpus.read_bytes(), context)
    first, loss = run.rows[0]["loss"], statistics.mean(row["loss"] for row in run.rows[-3:])
    text = f"the loss went from {first:.2f} to {loss:.2f}, and {what} give {bar:.2f}"
    if not loss < bar < first:
        raise Failure(f"it does not learn: {text}\n{run.speed()}")
    return text


def timed_run(host: Host, stage: Stage) -> str:
    run = train(host, stage, "timed", [])
    speed, last = run.speed(), run.rows[-1]
    target = host.target(f"MFU {TARGET_MFU:.0%}", speed.mfu >= TARGET_MFU) if speed.mfu else ""
    return (
        f"{speed}{target}\n{judge_learning(run, host)}\n"
        f"{last['step']} steps; at the last, overload {last['worst_overload']:.2f} and "
        f"{last['idle_experts']} idle experts"
    )


def compare(host: Host, ours: Speed, peer: Speed, has_targets: bool) -> str:
    speedup = ours.tokens_per_second / peer.tokens_per_second
    text = f"{speedup:.2f} times the peer's speed"
    if has_targets:
        text += host.target(f"{TARGET_SPEEDUP}", speedup >= TARGET_SPEEDUP)
    if ours.peak_gpu_mb and peer.peak_gpu_mb:
        memory = ours.peak_gpu_mb / peer.peak_gpu_mb
        text += f", in {memory:.2f} of its memory"
        if has_targets:
            text += host.target("1", memory <= 1)
    return f"{text}\nswitchyard   {ours}\ntransformers {peer}"


def beside_transformers(mode: str, host: Host, stage: Stage) -> str:
    """Both run here and now, since GPUs of one name differ."""
    run = train(host, stage, "baseline", ["--training.steps=40", "--lr_scheduler.min_lr_factor=1"])
    script = [sys.executable, ROOT / "bench" / "peer_gpu.py", run.folder / "config.yaml", mode]
    output = stage.run(["env", "PYTORCH_ALLOC_CONF=expandable_segments:True", *script])
    report = last_report(output)
    ours, speed = run.speed(), report["tokens_per_second"]
    mfu = ours.mfu and ours.mfu * speed / ours.tokens_per_second  # So both count FLOPs alike.
    peer = Speed(speed, mfu, report["peak_gpu_mb"], report["loss"])
    breaks = f", {report['graph_breaks']} graph breaks" if mode == "compile" else ""
    return f"{compare(host, ours, peer, mode == 'compile')}  ({report['version']}{breaks})"
