"""A flag that auto-round has too must give each layer the scheme that it does there."""

import json

import parity
import pytest
import transformers
from auto_round import AutoRound

LAYERS = 12  # So that one layer's number starts another's.
FLAGS = [
    {"ignore_layers": "layers.1, o_proj"},
    {"ignore_layers": "layers.1.*down", "layer_config": {"proj": {"bits": 8}}},
    {"layer_config": {"(q|k|v)_proj$": "W8A16G32", "layers.1.mlp": {"bits": 2}}},
    {"layer_config": {"layers.[2-4].": {"scheme": "W3A16", "group_size": 32}}, "bits": 8},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": 64, "intermediate_size": 64}
    parity.make_case(folder, "llama", sizes, seed=0)
    return folder


@pytest.mark.parametrize("flags", FLAGS)
def test_layers_get_the_schemes_that_auto_round_gives_them(switchyard, folder, tmp_path, flags):
    words = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in flags.items()]
    words += ["--dataset", folder / "tokens.npy", "--seqlen=8", "--nsamples=2", "--group_size=32"]
    words += ["--recipe=rtn", "--format=fake", "--disable_torch_compile"]
    switchyard("quantize", "--model", folder / "start", "--output_dir", tmp_path, *words)
    ours = parity.load(tmp_path)

    plain = {
        "iters": 0,
        "disable_opt_rtn": True,
        "disable_model_free": True,
        "amp": False,
        "enable_torch_compile": False,
    }
    peer = AutoRound(
        parity.load(folder / "start"),
        transformers.ByT5Tokenizer(),
        group_size=32,
        device_map="cpu",
        **plain,
        **flags,
    )
    _, theirs = peer.quantize()
    report = json.loads((tmp_path / "quantize.json").read_text())
    original = parity.load(folder / "start")
    assert len(theirs) == 7 * LAYERS
    for layer, scheme in theirs.items():
        name = f"{layer}.weight"
        if scheme["bits"] == 16:
            assert ours.get_parameter(name).equal(original.get_parameter(name)), layer
        else:
            assert not ours.get_parameter(name).equal(original.get_parameter(name)), layer
            got = report["exceptions"].get(name, report["settings"]["scheme"])
            assert got == f"W{scheme['bits']}A16G{scheme['group_size']}", layer
