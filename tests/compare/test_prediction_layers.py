"""Multi-token prediction: against transformers' layer for it, and in vLLM as a draft model."""

import json

import parity
import pytest
import test_quantized as quantized
import torch
import torch.nn.functional as F
import vllm_load
from safetensors.torch import load_file, save_file
from test_served import ODD, shape_of
from transformers.modeling_layers import MtpLayer

COEFFICIENT = 0.3
LAYERS = 2
AFTER_THE_LAST = {
    "enorm.": "model.layers.2.enorm.",
    "hnorm.": "model.layers.2.hnorm.",
    "eh_proj.": "model.layers.2.eh_proj.",
    "post_norm.": "model.layers.2.shared_head.norm.",
    "mtp_block.": "model.layers.2.",
}
UNDER_MTP = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "post_norm.": "mtp.norm.",
    "mtp_block.": "mtp.layers.0.",
}


def stored(tensors, name):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return tensors[name]
    experts, _, projection = name.rpartition(".")
    parts = projection.removesuffix("_proj").split("_")
    count = parity.EXPERTS["num_experts"]
    rows = [[tensors[f"{experts}.{e}.{part}_proj.weight"] for part in parts] for e in range(count)]
    return torch.stack([torch.cat(each) for each in rows])


class Predicting(torch.nn.Module):
    """A folder's model with its prediction layer, which is like the model's last."""

    def __init__(self, folder, family):
        super().__init__()
        self.main = parity.load(folder)
        decoder = self.main.get_decoder()
        self.layer = MtpLayer(
            decoder.config, type(decoder.layers[-1]), type(decoder.norm), LAYERS - 1
        )
        tensors = load_file(folder / "model.safetensors")
        names = UNDER_MTP if family.startswith("qwen") else AFTER_THE_LAST
        for name, value in self.layer.state_dict().items():
            start = name[: name.index(".") + 1]
            value.copy_(stored(tensors, names[start] + name.removeprefix(start)))

    def forward(self, batch):
        decoder, head = self.main.get_decoder(), self.main.lm_head
        seen = {}
        last = decoder.layers[-1]
        with last.register_forward_pre_hook(
            lambda _, __, given: seen.update(given), with_kwargs=True
        ):
            hidden = decoder(batch[:, :-1], use_cache=False).last_hidden_state
        given = [seen[key] for key in ("position_embeddings", "attention_mask", "position_ids")]
        ahead = self.layer(decoder.embed_tokens(batch[:, 1:]), hidden, *given, None)
        return (
            F.cross_entropy(head(hidden).mT, batch[:, 1:]),
            F.cross_entropy(head(ahead[:, :-1]).mT, batch[:, 2:]),
        )


def start_a_layer(switchyard, folder, *flags):
    """Leaves the model in folder/start, with a new prediction layer, in folder/new/model."""
    flags = [f"--mtp.loss_coeff={COEFFICIENT}", "--training.steps=1", *flags]
    flags += ["--compile.enable=false", f"--job.dump_folder={folder / 'new'}"]
    switchyard("train", folder / "job.yaml", *flags)
    return folder / "new/model"


@pytest.mark.parametrize(
    ("family", "split"),
    [("deepseek_v3", "pipeline"), ("glm4_moe", "context"), ("qwen3_5_moe", "tensor")],
)
def test_training_agrees(binary, switchyard, tmp_path, family, split):
    parity.make_case(tmp_path, family, {"num_hidden_layers": LAYERS}, seed=0)
    first = start_a_layer(switchyard, tmp_path)
    model = Predicting(first, family)
    start = parity.weights_of(model)
    terms = []

    def loss_of(model, batch):
        of_next, after_next = model(batch)
        terms.append(after_next.item())
        return of_next + COEFFICIENT * after_next

    want = parity.train_with(model, tmp_path, loss_of)

    out = tmp_path / "out"
    flags = [f"--model.path={first}", f"--mtp.loss_coeff={COEFFICIENT}"]
    flags += [f"--parallelism.{split}_parallel_degree=2", "--activation_checkpoint.mode=full"]
    got = parity.train_switchyard(parity.launcher(binary, 2), tmp_path, out, flags)
    got.weights = parity.weights_of(Predicting(out / "model", family))
    agrees, figures = parity.compare(start, want, got)
    assert agrees, figures
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["mtp"] for row in rows] == pytest.approx(terms, rel=1e-5)


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("vllm"))
    with quantized.own_process() as call:
        yield lambda folder, *more: call(vllm_load.verdict, folder, scratch, *more)


@pytest.mark.parametrize(
    ("family", "format_"),
    [(family, None) for family in ("deepseek_v3", "glm4_moe", "qwen3_5_moe")]
    + [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [
            *(
                (family, None)
                for family in ("glm4_moe_lite", "glm_moe_dsa", "qwen3_next", "qwen3_5")
            ),
            *(
                (family, name)
                for family in ("deepseek_v3", "qwen3_5_moe")
                for name in ("auto_gptq", "auto_awq", "llm_compressor")
            ),
        ]
    ],
)
def test_a_quantised_folder_keeps_the_layer_as_vllms_draft_model(
    switchyard, in_vllm, tmp_path, family, format_
):
    parity.make_case(
        tmp_path, family, {"num_hidden_layers": LAYERS} | shape_of(family, ODD), seed=0
    )
    stage = dict(enable=True, recipe="rtn", nsamples=8, disable_torch_compile=True, format=format_)
    trained = start_a_layer(switchyard, tmp_path, f"--quantize={json.dumps(stage)}")
    folder = tmp_path / "new/quantized"
    written = load_file(folder / "model.safetensors")
    layer = {
        name: tensor
        for name, tensor in load_file(trained / "model.safetensors").items()
        if name.startswith(("mtp.", "model.layers.2."))
    }
    assert layer
    assert all(written[name].equal(tensor) for name, tensor in layer.items())
    for is_draft in (False, True):
        said = in_vllm(folder, is_draft)
        assert said.startswith("ok"), said


@pytest.mark.exhaustive
@pytest.mark.parametrize("format_", ["llm_compressor", "fp8"])
def test_a_carried_layer_with_stacked_experts_loads_too(switchyard, in_vllm, tmp_path, format_):
    family = "qwen3_5_moe"
    parity.make_case(
        tmp_path, family, {"num_hidden_layers": LAYERS} | shape_of(family, 256), seed=0
    )
    source = start_a_layer(switchyard, tmp_path)
    tensors = load_file(source / "model.safetensors")
    experts = "mtp.layers.0.mlp.experts."
    stacks = {
        experts + name: stored(tensors, experts + name) for name in ("gate_up_proj", "down_proj")
    }
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(experts)}
    save_file(others | stacks, source / "model.safetensors")
    flags = ["--recipe=rtn", f"--format={format_}", "--output_dir", tmp_path / "rounded"]
    switchyard("quantize", "--model", source, *flags)
    said = in_vllm(tmp_path / "rounded", True)
    assert said.startswith("ok"), said
