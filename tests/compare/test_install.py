"""The installed program and CMake package, used from outside the checkout."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_install_runs_the_quick_start_and_serves_a_cmake_project(tmp_path):
    prefix = tmp_path / "a prefix"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    program = prefix / "bin/switchyard"
    assert str(ROOT) not in run("ldd", program)
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.yaml")]:
        assert str(ROOT) not in file.read_text(), file

    job = prefix / "share/switchyard/configs/quickstart.yaml"
    brief = ["--training.steps=2", "--validation.steps=1", "--quantize.recipe=rtn"]
    run(program, "launch", "--nproc-per-node=2", "train", job, *brief, cwd=tmp_path)
    assert (tmp_path / "outputs/quickstart/quantized/config.json").exists()

    compiler = re.search(r"-DCMAKE_CXX_COMPILER=\S+", (ROOT / "build/flags").read_text())
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja", *([compiler[0]] if compiler else [])]
    run("cmake", "-S", ROOT / "examples/consumer", "-B", tmp_path / "consumer", *flags)
    run("cmake", "--build", tmp_path / "consumer")
    assert "traces: 1, fallbacks: 0" in run(tmp_path / "consumer/own_module")
