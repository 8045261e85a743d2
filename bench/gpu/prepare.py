"""Pack a build into bundle/, for a machine that has only glibc and the PyTorch wheel."""

import gzip
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import ROOT, Refusal
from gpu.bundle import SITE_LINK, Manifest, digest_of_source, version_of_wheel

MOST_BYTES = 64 << 20  # With the source.
PROGRAMS = ["switchyard", "switchyard_tests"]
WHEELS = Path(__file__).with_name("peer-wheels.txt")
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|util|resolv|pthread))\.so")
# As in the build, this is an RPATH, which wins over other CUDA libraries in LD_LIBRARY_PATH. NVRTC
# is opened by name, and found here too.
WHEEL_FOLDERS = ["torch", "nvidia/cu13", "nvidia/nccl", "nvidia/cuda_runtime", "nvidia/cuda_nvrtc"]
RPATH = ":".join(["$ORIGIN/../lib", *(f"$ORIGIN/../{SITE_LINK}/{f}/lib" for f in WHEEL_FOLDERS)])


def call(*command: object, capture: bool = False) -> str:
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        raise Refusal(f"preparing the bundle needs {words[0]}: install it")
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE if capture else None, text=True)
    if done.returncode:
        raise Refusal(f"`{' '.join(words)}` failed with status {done.returncode}")
    return done.stdout or ""


def read_cmake_cache(build: Path) -> dict[str, str]:
    if not (build / "CMakeCache.txt").exists():
        raise Refusal(f"--build {build} has no CMakeCache.txt: name a configured build folder")
    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.M))
    if Path(cache["CMAKE_HOME_DIRECTORY"]).resolve() != ROOT:
        raise Refusal(f"--build {build} builds {cache['CMAKE_HOME_DIRECTORY']}, not this checkout")
    if not Path(cache["SWITCHYARD_LIBTORCH"], "version.py").exists():
        raise Refusal(
            f"{build} was not built against a PyTorch wheel: set SWITCHYARD_LIBTORCH, or LIBTORCH "
            f"for ./run, to a wheel's torch/"
        )
    return cache


def needed_libraries(program: Path, torch: Path) -> dict[str, Path]:
    """By name, all that the loader opens for `program`, less what glibc and the wheel provide."""
    libraries = {}
    for name, path in re.findall(
        r"(\S+) => (.+?)(?: \(0x.*)?$", call("ldd", program, capture=True), re.M
    ):
        if path == "not found":
            raise Refusal(f"{program} needs {name}, which the loader does not find")
        # The build may have found an OpenMP library other than the wheel's.
        in_wheel = Path(path).is_relative_to(torch.parent) or (torch / "lib" / name).exists()
        if not in_wheel and not GLIBC.match(name):
            libraries[name] = Path(path)
    return libraries


def pack(name: str, origin: Path, bundle: Path, cmake: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy, script = Path(scratch, "copy"), Path(scratch, "rpath.cmake")
        shutil.copyfile(origin, copy)
        if name.startswith(("bin/", "lib/")):
            call("strip", "--strip-unneeded", copy)
        if name.startswith("bin/"):
            script.write_text(f"file(RPATH_SET FILE [[{copy}]] NEW_RPATH [[{RPATH}]])")
            call(cmake, "-P", script, capture=True)
        (bundle / name).parent.mkdir(exist_ok=True)
        (bundle / f"{name}.gz").write_bytes(gzip.compress(copy.read_bytes(), 6, mtime=0))


def pack_changed(origins: dict[str, Path], bundle: Path, cmake: str) -> dict[str, str]:
    """Returns the manifest's `files`. Until that is written, the folder is not a bundle."""
    files = {name: f"{path} {path.stat().st_mtime_ns} {RPATH}" for name, path in origins.items()}
    try:
        earlier = Manifest.read(bundle).files
    except Refusal:
        earlier = {}
    bundle.mkdir(exist_ok=True)
    (bundle / "manifest.json").unlink(missing_ok=True)
    for stored in bundle.rglob("*.gz"):
        name = str(stored.relative_to(bundle).with_suffix(""))
        if name not in files or files[name] != earlier.get(name) or not is_whole(stored):
            stored.unlink()
    missing = [name for name in files if not (bundle / f"{name}.gz").exists()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: pack(name, origins[name], bundle, cmake), missing))
    return files


def is_whole(stored: Path) -> bool:
    return subprocess.run(["gzip", "--test", stored], capture_output=True).returncode == 0


def download_wheels(folder: Path, python: str) -> None:
    def state() -> str:
        sizes = sorted((wheel.name, wheel.stat().st_size) for wheel in folder.glob("*.whl"))
        return json.dumps([python, WHEELS.read_text(), sizes])

    stamp = folder / "downloaded.json"
    if stamp.exists() and stamp.read_text() == state():
        return
    shutil.rmtree(folder, ignore_errors=True)
    flags = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    flags += [f"--platform=manylinux2014_{platform.machine()}", f"--requirement={WHEELS}"]
    call(sys.executable, "-m", "pip", "download", *flags, f"--dest={folder}")
    stamp.write_text(state())


def check_size(bundle: Path) -> str:
    listed = call(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", capture=True
    )
    source, packed = (
        sum(path.stat().st_size for path in paths if path.is_file())
        for paths in ([ROOT / name for name in listed.split("\0")], list(bundle.rglob("*")))
    )
    sizes = f"bundle/ is {packed / 2**20:.1f} MiB and the source {source / 2**20:.1f} MiB"
    if source + packed > MOST_BYTES:
        raise Refusal(
            f"{sizes}, together over {MOST_BYTES >> 20}: remove or ignore large untracked files, "
            f"or bundle a build with fewer libraries, such as one with SWITCHYARD_MPI=OFF"
        )
    return sizes


def prepare(build: Path | None, python: str) -> None:
    source = digest_of_source(ROOT)  # First, so that an edit during the build leaves it stale.
    if build is None:
        build = ROOT / "build" / "cuda"
        call(ROOT / "run", "build", "--cuda", *PROGRAMS)
    else:
        cmake = read_cmake_cache(build)["CMAKE_COMMAND"]
        call(cmake, "--build", build, "--target", *PROGRAMS, "corpus")
    cache = read_cmake_cache(build)
    torch, bundle = Path(cache["SWITCHYARD_LIBTORCH"]), ROOT / "bundle"

    origins = {f"corpus/{path.name}": path for path in (build / "corpus").iterdir()}
    for program in PROGRAMS:
        origins[f"bin/{program}"] = build / "bin" / program
        for name, path in needed_libraries(build / "bin" / program, torch).items():
            origins[f"lib/{name}"] = path
    download_wheels(bundle / "wheels", python)
    files = pack_changed(origins, bundle, cache["CMAKE_COMMAND"])
    Manifest(source, version_of_wheel(torch), python, files).write(bundle)
    print(f"{check_size(bundle)}. Git ignores the bundle: take it along with the checkout.")
