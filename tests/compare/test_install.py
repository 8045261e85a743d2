"""The installed program and CMake package, used from outside the checkout."""

import json
import re
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_flags(names):
    return re.findall(rf"-D(?:{names})=\S+", (ROOT / "build/flags").read_text())


def test_an_install_runs_the_quick_start_and_serves_a_cmake_project(tmp_path):
    prefix = tmp_path / "a prefix"
    run(ROOT / "run", "install", "--cpu", prefix)
    program = prefix / "bin/switchyard"
    assert str(ROOT) not in run("ldd", program)
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.yaml")]:
        assert str(ROOT) not in file.read_text(), file

    job = prefix / "share/switchyard/configs/quickstart.yaml"
    brief = ["--training.steps=2", "--validation.steps=1", "--quantize.recipe=rtn"]
    run(program, "launch", "--nproc-per-node=2", "train", job, *brief, cwd=tmp_path)
    assert (tmp_path / "outputs/quickstart/quantized/config.json").exists()

    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja", *build_flags("CMAKE_CXX_COMPILER")]
    run("cmake", "-S", ROOT / "examples/consumer", "-B", tmp_path / "consumer", *flags)
    run("cmake", "--build", tmp_path / "consumer")
    assert "traces: 1, fallbacks: 0" in run(tmp_path / "consumer/own_module")

    # Here, since two tasks of ./run must not check one build at once.
    run(ROOT / "run", "package")
    [index] = (ROOT / "build/channel").glob("linux-*/repodata.json")
    [(name, package)] = json.loads(index.read_text())["packages"].items()
    assert any(each.startswith("libtorch ") for each in package["depends"])
    with tarfile.open(index.with_name(name)) as archive:
        archive.extract("bin/switchyard", tmp_path, filter="data")
    assert "[$ORIGIN/../lib]" in run("readelf", "-d", tmp_path / "bin/switchyard")


def test_fetch_content_brings_the_libraries_and_none_of_the_tests(tmp_path):
    flags = [
        "-GNinja",
        "-DSWITCHYARD_GIT=unused",
        f"-DFETCHCONTENT_SOURCE_DIR_SWITCHYARD={ROOT}",
        *build_flags("CMAKE_CXX_COMPILER|CMAKE_PREFIX_PATH|SWITCHYARD_LIBTORCH"),
    ]
    run("cmake", "-S", ROOT / "examples/consumer", "-B", tmp_path, *flags)
    commands = run("ninja", "-C", tmp_path, "-t", "commands")
    assert "libswitchyard_trainer.a" in commands
    assert "switchyard_tests" not in commands
