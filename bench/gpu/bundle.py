"""What a bundle holds, and how it is checked and unpacked on the GPU's machine."""

import gzip
import hashlib
import json
import re
import shutil
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu import Refusal

PREPARE = "run `bench/gpu-check prepare` on a machine with a network, and bring bundle/ along"
# The programs find the wheel's libraries through this link to site-packages, beside their bin/.
SITE_LINK = "site-packages"


@dataclass(frozen=True)
class Manifest:
    source: str  # See digest_of_source().
    torch: str  # LibTorch's C++ interface changes with every version.
    python: str  # What the wheels are for.
    files: dict[str, str]  # Each is stored as NAME.gz. The value tells what it was made from.

    def write(self, bundle: Path) -> None:
        (bundle / "manifest.json").write_text(json.dumps(asdict(self), indent=1))

    @staticmethod
    def read(bundle: Path) -> "Manifest":
        try:
            return Manifest(**json.loads((bundle / "manifest.json").read_text()))
        except (OSError, ValueError, TypeError):
            raise Refusal(f"{bundle} is not a complete bundle: {PREPARE}") from None


def digest_of_source(root: Path) -> str:
    """Covers what is compiled. Scripts, jobs and docs may change without a new bundle."""
    layers = re.findall(r"^switchyard_layer\((\w+)", (root / "CMakeLists.txt").read_text(), re.M)
    files = [path for name in [*layers, "cmake", "tests"] for path in (root / name).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted([root / "CMakeLists.txt", *files]):
        if path.suffix in (".h", ".cpp", ".cmake") or path.name == "CMakeLists.txt":
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def version_of_wheel(torch: Path) -> str:
    """Importing PyTorch would take longer than unpacking the bundle does."""
    version: str = re.findall(r"__version__ = '(.+)'", (torch / "version.py").read_text())[0]
    return version


def extract(bundle: Path, manifest: Manifest, folder: Path) -> None:
    for part in ("bin", "lib", "corpus", "python"):
        shutil.rmtree(folder / part, ignore_errors=True)
        (folder / part).mkdir(parents=True)
    for name in manifest.files:
        (folder / name).write_bytes(gzip.decompress((bundle / f"{name}.gz").read_bytes()))
    for program in (folder / "bin").iterdir():
        program.chmod(0o755)
    for wheel in bundle.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "python")


def unpack(root: Path, torch: Path, folder: Path) -> Manifest:
    """Unpacks root/bundle for the wheel in `torch`. Kernels compiled earlier stay in the cache."""
    bundle = root / "bundle"
    manifest = Manifest.read(bundle)
    if manifest.source != digest_of_source(root):
        raise Refusal(f"{bundle} is stale, since it was built from other source: {PREPARE}")
    if manifest.torch != version_of_wheel(torch):
        raise Refusal(
            f"{bundle} was built against PyTorch {manifest.torch}, not {version_of_wheel(torch)}: "
            f"set PYTHON to an interpreter with that version, or prepare with LIBTORCH set to a "
            f"wheel of this one"
        )
    try:
        extract(bundle, manifest, folder)
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"{bundle} is damaged ({error}): {PREPARE}") from None
    (folder / SITE_LINK).unlink(missing_ok=True)
    (folder / SITE_LINK).symlink_to(torch.parent)
    return manifest
