"""The forms that weights come in and go out in, against transformers."""

import json

import numpy as np
import parity
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_text import SEQ, loss_of


def our_loss(switchyard, folder, ids):
    np.save(folder / "ids.npy", ids)
    flags = ["--dataset", folder / "ids.npy", "--seqlen", SEQ, "--json"]
    return json.loads(switchyard("eval", "--model", folder, *flags))["loss"]


def expect_the_same_loss(switchyard, folder, model):
    ids = np.random.default_rng(0).integers(3, 320, 8 * SEQ + 1).tolist()
    assert our_loss(switchyard, folder, ids) == pytest.approx(loss_of(model, ids), rel=1e-5)


def rewrite(folder, tensors, **changes):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "mixtral", "olmoe", "granitemoe"])
def test_stacked_experts_in_bfloat16_shards(switchyard, tmp_path, family):
    parity.make_case(tmp_path, family, {}, seed=3)
    model = parity.load(tmp_path / "start").bfloat16()
    model.save_pretrained(tmp_path / "stacked", max_shard_size="100KB", save_original_format=False)
    index = json.loads((tmp_path / "stacked/model.safetensors.index.json").read_text())
    assert any(name.endswith(".experts.gate_up_proj") for name in index["weight_map"])
    expect_the_same_loss(switchyard, tmp_path / "stacked", parity.load(tmp_path / "stacked"))


def test_deepseeks_fp8(switchyard, tmp_path):
    parity.make_case(tmp_path, "deepseek_v3", {}, seed=4)
    folder, block = tmp_path / "start", [8, 16]
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if "_proj" in name:
            blocks = weight.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales.squeeze((1, 3))
    described = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    rewrite(folder, tensors, quantization_config=described | {"activation_scheme": "dynamic"})
    expect_the_same_loss(switchyard, folder, parity.load(folder))


def test_gpt_osss_mxfp4(switchyard, tmp_path):
    parity.make_case(tmp_path, "gpt_oss", {}, seed=5)
    folder = tmp_path / "start"
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[name + "_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    expect_the_same_loss(switchyard, folder, model.float())


@pytest.mark.parametrize(("dense", "sparse"), [("llama", "mixtral"), ("qwen3", "qwen3_moe")])
def test_an_upcycled_model_is_the_dense_one(switchyard, tmp_path, dense, sparse):
    parity.make_case(tmp_path, dense, {"tie_word_embeddings": True}, seed=6)
    flags = ["--model.upcycle.num_experts=4", "--optimizer.lr=0", "--compile.enable=false"]
    flags += ["--training.steps=1", f"--job.dump_folder={tmp_path / 'out'}"]
    switchyard("train", tmp_path / "job.yaml", *flags)
    before, after = parity.load(tmp_path / "start"), parity.load(tmp_path / "out/model")
    assert after.config.model_type == sparse
    ids = torch.randint(320, (2, SEQ))
    torch.testing.assert_close(after(ids).logits, before(ids).logits)
