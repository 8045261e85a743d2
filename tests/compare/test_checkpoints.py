"""Checkpoints against the safetensors library and transformers."""

import json

import parity
import pytest
import torch
import transformers
from safetensors.torch import load_file


@pytest.fixture(scope="module")
def run(binary, case, tmp_path_factory):
    """The folder of a run on four ranks, and its final weights."""
    folder = tmp_path_factory.mktemp("run")
    flags = ["--parallelism={tensor_parallel_degree: 2, expert_parallel_degree: 2}"]
    flags += ["--compile.enable=false"]
    parity.train_switchyard(parity.launcher(binary, 4), case, folder, flags)
    return folder, parity.weights_of(parity.load(folder / "model"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_transformers_loads_an_export_in_shards(switchyard, run, tmp_path, dtype):
    folder, want = run
    switchyard(
        "export", folder, "--output_dir", tmp_path, "--dtype", dtype, "--max_shard_size=50KB"
    )
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 1
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="auto", output_loading_info=True
    )
    assert not any(found.values()), found
    assert model.dtype == getattr(torch, dtype)
    got = parity.weights_of(model)
    assert got.keys() == want.keys()
    for name, weight in want.items():
        assert torch.equal(got[name].to(model.dtype), weight.to(model.dtype)), name


def test_the_documented_format_gives_the_weights(run):
    folder, _ = run
    checkpoint = folder / "checkpoint" / f"step-{parity.STEPS}"
    tensors = {}
    for file in json.loads((checkpoint / "manifest.json").read_text())["files"]:
        stored = load_file(checkpoint / file["name"]) if file["slices"] else {}
        for s in file["slices"]:
            whole = tensors.setdefault(s["tensor"], torch.full(s["shape"], torch.nan))
            part = whole.narrow(s["dim"], s["first"], s["length"])
            flat = part.flatten()
            flat[s["begin"] : s["begin"] + s["count"]] = stored[s["tensor"]]
            part.copy_(flat.view_as(part))
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    for name, want in load_file(folder / "model" / "model.safetensors").items():
        layer, is_expert, rest = name.partition(".experts.")
        if is_expert:
            expert, _, matrix = rest.partition(".")
            assert torch.equal(tensors[f"weight/{layer}.experts.{matrix}"][int(expert)], want), name
        else:
            assert torch.equal(tensors[f"weight/{name}"], want), name
