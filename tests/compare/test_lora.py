"""Adapters against peft: training, the folder that it loads, and the folders that it writes."""

import json
import warnings

import numpy as np
import parity
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"
LAYOUTS = [
    (1, []),
    (2, ["--parallelism.tensor_parallel_degree=2"]),
    (2, ["--activation_checkpoint.mode=full"]),
    (2, ["--parallelism.pipeline_parallel_degree=2"]),
    (2, ["--parallelism.context_parallel_degree=2", "--activation_checkpoint.mode=selective"]),
]
SAVED = "--lora.modules_to_save=[embed_tokens, lm_head, '*norm', gate]"


def adapted(folder, adapter, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(parity.load(folder / "start"), adapter, **options)
    return model


def expect_the_same_model(switchyard, folder, adapter, merged=None):
    """peft over the base, `eval --adapter`, and the merged model."""
    batch = parity.windows(folder)[0]
    np.save(folder / "few.npy", np.load(folder / "tokens.npy")[: batch[:, 1:].numel() + 1])
    with torch.no_grad():
        model = adapted(folder, adapter)
        want = parity.next_token_loss(model, batch).item()
        assert want != pytest.approx(
            parity.next_token_loss(parity.load(folder / "start"), batch).item(), rel=1e-4
        )
        if merged:
            logits = [each(input_ids=batch).logits for each in (model, parity.load(merged))]
            torch.testing.assert_close(*logits, rtol=0, atol=1e-4)
    flags = ["--dataset", folder / "few.npy", "--seqlen", parity.SEQ, "--json"]
    said = switchyard("eval", "--model", folder / "start", "--adapter", adapter, *flags)
    assert json.loads(said)["loss"] == pytest.approx(want, rel=1e-5)


def start_an_adapter(switchyard, folder, *flags):
    """With a B that is not zero, so that every A has a gradient."""
    flags = [*flags, "--training.steps=1", "--compile.enable=false"]
    switchyard("train", folder / "job.yaml", *flags, "--job.dump_folder", folder / "first")
    adapter = folder / "first/adapter"
    tensors = load_file(adapter / WEIGHTS)
    for name, tensor in tensors.items():
        if "lora_B" in name:
            tensors[name] = 0.05 * torch.randn_like(tensor)
    save_file(tensors, adapter / WEIGHTS)
    return adapter


def every_case():
    usual = {"qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe"}
    for index, family in enumerate(parity.FAMILIES):
        ranks, flags = LAYOUTS[index % len(LAYOUTS)]
        if family in ("gemma4", "glm_moe_dsa"):  # These two refuse some layouts.
            ranks, flags = 2, []
        if ranks == 2 and family in ("deepseek_v3", "mixtral", "granitemoe"):
            flags = [*flags, "--parallelism.expert_parallel_degree=2"]
        marks = [] if family in usual else [pytest.mark.exhaustive]
        yield pytest.param(family, ranks, flags, id=family, marks=marks)


@pytest.mark.parametrize(("family", "ranks", "flags"), every_case())
def test_training_agrees_with_peft(binary, switchyard, tmp_path, family, ranks, flags):
    parity.make_case(tmp_path, family, {"num_hidden_layers": 2}, seed=0)
    settings = f"--lora={{r: 3, alpha: 5, use_rslora: {ranks == 1}}}"
    first = start_an_adapter(switchyard, tmp_path, settings)
    model = adapted(tmp_path, first, is_trainable=True)
    want = parity.train_with(model, tmp_path)
    want.weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)

    out = tmp_path / "out"
    flags = [
        f"--lora.path={first}",
        f"--compile.enable={family in parity.TOWERS or ranks == 1}",
        *flags,
    ]
    got = parity.train_switchyard(parity.launcher(binary, ranks), tmp_path, out, flags)
    got.weights = load_file(out / "adapter" / WEIGHTS)
    assert got.weights.keys() == want.weights.keys()
    agrees, figures = parity.compare(load_file(first / WEIGHTS), want, got)
    assert agrees, figures
    expect_the_same_model(switchyard, tmp_path, out / "adapter", out / "model")


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "mixtral", "gemma4"])
def test_peft_loads_the_modules_that_trained_whole(switchyard, tmp_path, family):
    parity.make_case(tmp_path, family, {"num_hidden_layers": 2}, seed=0)
    flags = ["--lora={r: 4, target_modules: self_attn}", SAVED, "--compile.enable=false"]
    out = tmp_path / "out"
    switchyard("train", tmp_path / "job.yaml", *flags, "--job.dump_folder", out)
    expect_the_same_model(switchyard, tmp_path, out / "adapter", out / "model")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(target_modules="all-linear", modules_to_save=["lm_head"])),
        ("qwen3_moe", dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])),
        ("gpt_oss", dict(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])),
    ],
)
def test_eval_takes_what_peft_writes(switchyard, tmp_path, family, settings):
    parity.make_case(tmp_path, family, {"num_hidden_layers": 2}, seed=0)
    config = peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **settings)
    model = peft.get_peft_model(parity.load(tmp_path / "start"), config)
    model.save_pretrained(tmp_path / "theirs")
    expect_the_same_model(switchyard, tmp_path, tmp_path / "theirs")
