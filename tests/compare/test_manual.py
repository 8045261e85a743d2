"""Runs the commands of the manual, each page's in order, on a tiny job in a folder of its own."""

import json
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These run the tests themselves, or need a GPU, other machines or a package channel.
LEFT_OUT = re.compile(
    r"^(\./run|ninja|micromamba|sbatch|bench/gpu-check)|node0|build/cuda|--data.train tokens.npy"
)
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A folder of that name stands in.
TURNS = {role: f"{role}: {{content}}\n" for role in ("user", "assistant")}
JOB = {
    "model": {
        "config": {
            "model_type": "qwen3_moe",
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "max_position_embeddings": 1024,
        }
    },
    "data": {"train": "text.txt", "chat_template": TURNS},
    "training": {"steps": 130, "seq_len": 8, "global_batch_size": 4},
    "checkpoint": {"interval": 100},
}


def commands_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [re.sub(r" +# .*", "", line) for line in lines if not LEFT_OUT.search(line)]


@pytest.fixture(scope="module")
def workplace(binary, tmp_path_factory):
    """The files that the pages speak of, after a first run of the job."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "job.yaml").write_text(json.dumps(JOB))
    for name in ("text.txt", "other.txt", "wikitext2-test.txt"):
        (folder / name).write_text((ROOT / "docs/architecture.md").read_text())
    for name in ("build", "configs"):
        (folder / name).symlink_to(ROOT / name)
    subprocess.run([binary, "train", "job.yaml"], cwd=folder, capture_output=True, check=True)
    for name in ("model", HUB_MODEL):
        shutil.copytree(folder / "outputs/run/model", folder / name)
    shutil.copytree(folder / "outputs/run", folder / "outputs/other")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if commands_of(p)], ids=lambda p: p.stem)
def test_every_command_succeeds(binary, workplace, tmp_path, page):
    shutil.copytree(workplace, tmp_path, symlinks=True, dirs_exist_ok=True)
    environment = {**os.environ, "PATH": f"{Path(binary).parent}:{os.environ['PATH']}"}
    for command in commands_of(page):
        if "train configs/quickstart.yaml" in command:
            command += " --training.steps=2 --validation.steps=1 --quantize.recipe=rtn"
        if "geglu_moe" in command:
            command += " --job.dump_folder=outputs/own"
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, env=environment, capture_output=True, timeout=300
        )
        assert done.returncode == 0, f"{command}\n{done.stderr.decode()}"
        assert b"\033[" not in done.stderr or "torchrun" in command, "a pipe gets plain lines"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_and_colour(binary, workplace, tmp_path, no_color):
    screen, terminal = pty.openpty()
    command = [binary, "train", "job.yaml", f"--job.dump_folder={tmp_path}", "--training.steps=1e6"]
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    with subprocess.Popen(command, cwd=workplace, env=environment, stderr=terminal) as job:
        os.close(terminal)
        shown = b""
        while b"training [" not in shown or b"loss: " not in shown:
            shown += os.read(screen, 4096)
        job.kill()
    os.close(screen)
    assert (b"\033[32mloss" in shown) == (not no_color)
