"""The stage that quantises two blocks of the job's model, beside auto-round.

Only the second is timed. The first pays for compiling, which a model of many blocks does once.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from gpu import ROOT
from gpu.host import Host
from gpu.stages import Failure, Stage, last_report
from gpu.training import train

# Both commands' defaults.
SETTINGS = {"bits": 4, "group-size": 128, "iters": 200, "nsamples": 128, "seqlen": 2048}
REHEARSAL = {"bits": 4, "group-size": 32, "iters": 4, "nsamples": 8, "seqlen": 64}
TARGET_SHARE = 1 / 3


@dataclass(frozen=True)
class Quantized:
    block_seconds: float
    kl: float

    def __str__(self) -> str:
        return f"{self.block_seconds:6.2f} s a block  KL {self.kl:.2e}"


def seconds_between(stage: Stage, announcement: str) -> float:
    """Either program logs a line when it has tuned a block."""
    times = [time for time, line in stage.lines if announcement in line]
    if len(times) != 2:
        raise Failure(f"the log has '{announcement}' {len(times)} times, not once for each block")
    return times[1] - times[0]


def score(host: Host, stage: Stage, folder: Path, model: Path, seqlen: int) -> float:
    """The KL from `model`, on text that neither was calibrated on."""
    held_out = stage.scratch / "held_out.txt"
    held_out.write_text(host.corpus.with_name("validation.txt").read_text()[: 16 * seqlen])
    command = [host.switchyard, "eval", f"--model={folder}", f"--reference={model}", "--json"]
    output = stage.run([*command, f"--dataset={held_out}", f"--seqlen={seqlen}"])
    return float(last_report(output)["kl"])


def beside_auto_round(mode: str, host: Host, stage: Stage) -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if python != host.manifest.python:
        raise Failure(
            f"the bundle's auto-round is for Python {host.manifest.python}: prepare it with "
            f"--python-version {python}"
        )
    two_blocks = ["--model.config.num_hidden_layers=2", "--training.steps=40"]
    model = train(host, stage, "float", two_blocks).folder / "model"
    settings = SETTINGS if host.card else REHEARSAL
    seqlen = settings["seqlen"]
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += [f"--model={model}", f"--device={host.device}", "--format=fake"]

    out = stage.scratch / "quantized"
    command = [host.switchyard, "quantize", *flags, "--eval_nsamples=8"]
    stage.run([*command, f"--dataset={host.corpus}", f"--output_dir={out}"])
    ours = Quantized(seconds_between(stage, "tuned_loss:"), score(host, stage, out, model, seqlen))

    out = stage.scratch / "quantized_by_peer"
    script = [sys.executable, ROOT / "bench" / "peer_quantize.py", *flags]
    script += [f"--text={host.corpus}", f"--out={out}", *["--compile"] * (mode == "compile")]
    try:
        stage.run(["env", f"PYTHONPATH={host.folder / 'python'}", "HF_HUB_OFFLINE=1", *script])
    except Failure as failure:
        raise Failure(f"auto-round: {failure}\nswitchyard {ours}") from None
    seconds = seconds_between(stage, "layers in the block")
    peer = Quantized(seconds, score(host, stage, out, model, seqlen))
    share = ours.block_seconds / peer.block_seconds
    target = host.target(f"{TARGET_SHARE:.2f}", share <= TARGET_SHARE)
    return f"{share:.2f} of auto-round's time{target}\nswitchyard {ours}\nauto-round {peer}"
