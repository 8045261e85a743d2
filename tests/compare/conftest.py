import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import parity
import pytest
import transformers

transformers.logging.disable_progress_bar()
# These run on the CPU, with more ranks than a machine has GPUs. bench/gpu-check compares on a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also every combination of modes")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["SWITCHYARD_TOKEN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="session")
def binary():
    return str(Path(__file__).parents[2] / "build" / "bin" / "switchyard")


@pytest.fixture(scope="session")
def switchyard(binary):
    """Runs the program, which must succeed, and returns its standard output."""

    def run(*arguments):
        done = subprocess.run(
            [binary, *map(str, arguments)], capture_output=True, timeout=300, check=False
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """A folder with a random model in start/, tokens.npy and job.yaml."""
    folder = tmp_path_factory.mktemp("case")
    parity.make_case(folder, "qwen3_moe", {}, seed=0)
    return folder


@pytest.fixture(scope="session")
def torchtitan():
    """Makes its modules importable without running its __init__, which imports GPU kernels."""
    spec = importlib.util.find_spec("torchtitan")
    sys.modules["torchtitan"] = importlib.util.module_from_spec(spec)
