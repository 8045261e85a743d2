"""The machine that the check runs on, with the bundle unpacked."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gpu import ROOT, Refusal
from gpu.bundle import Manifest, unpack
from gpu.stages import cause


@dataclass(frozen=True)
class Host:
    card: str | None
    folder: Path
    manifest: Manifest

    @property
    def device(self) -> str:
        return "cuda" if self.card else "cpu"

    @property
    def switchyard(self) -> Path:
        return self.folder / "bin" / "switchyard"

    @property
    def corpus(self) -> Path:
        return self.folder / "corpus" / "train.txt"

    def target(self, text: str, is_met: bool) -> str:
        """To follow a figure. The targets are for one H100, and a rehearsal has none."""
        return f" (target {text}: {'met' if is_met else 'MISSED'})" if self.card else ""


def ask_driver() -> str | None:
    """The first GPU's name. With no context, this process holds none of its memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name = ctypes.create_string_buffer(256)
    return None if driver.cuInit(0) or driver.cuDeviceGetName(name, 256, 0) else name.value.decode()


def find_card() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    card = ask_driver()
    # A rehearsal must not pass for a check on a machine that has a card.
    if not card and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        if listed.startswith("GPU "):
            raise Refusal(
                "nvidia-smi lists a GPU that libcuda.so.1 does not offer: put the driver's folder "
                "in LD_LIBRARY_PATH, or set CUDA_VISIBLE_DEVICES= to rehearse on the CPU"
            )
    return card


def open_host(folder: Path) -> Host:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise Refusal(f"{sys.executable} has no PyTorch: set PYTHON to an interpreter that has")
    host = Host(find_card(), folder, unpack(ROOT, Path(torch.origin).parent, folder))
    done = subprocess.run([host.switchyard, "--version"], capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"{host.switchyard} does not start: {cause(done.returncode, done.stderr)}")
    return host
