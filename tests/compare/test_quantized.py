"""Quantised folders, as transformers and auto-round load them."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import parity
import pytest
import torch
import transformers

SEQ = 32
SCHEMES = {
    "4 bits": ["--scheme=W4A16G32"],
    "2 bits": ["--scheme=W2A16G32", "--ignore_layers=layers.1.self_attn,2.mlp.experts"],
    "3 bits, whole rows": ["--bits=3", "--group_size=-1"],
    "8 bits, groups wider than some layers": ["--scheme=W8A16"],
}


@torch.no_grad()
def log_probabilities(folder, tokens):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    ids = torch.from_numpy(np.load(tokens)).long()[: 32 * SEQ].view(-1, SEQ)
    return model(ids).logits.float().log_softmax(-1).numpy()


def divergence(p, q):
    return (np.exp(p) * (p - q)).sum(-1)


@pytest.fixture(scope="module")
def elsewhere():
    """auto-round patches transformers' classes when it loads, so it gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_packed_model_is_the_rounded_one(switchyard, case, tmp_path, elsewhere, scheme):
    tokens = case / "tokens.npy"
    flags = ["--model", case / "start", "--dataset", tokens, "--seqlen", SEQ, "--iters", 5]
    for format_ in ("auto_round", "fake"):
        output = ["--format", format_, "--output_dir", tmp_path / format_]
        switchyard("quantize", *flags, *SCHEMES[scheme], *output)

    original = log_probabilities(case / "start", tokens)
    fake = log_probabilities(tmp_path / "fake", tokens)
    packed = elsewhere(log_probabilities, tmp_path / "auto_round", tokens)
    # The loader computes in 16 bits, which reroutes single tokens: hence the median.
    assert np.median(divergence(fake, packed)) < 1e-4

    np.save(tmp_path / "few.npy", np.load(tokens)[: 32 * SEQ + 1])
    flags = ["--dataset", tmp_path / "few.npy", "--seqlen", SEQ, "--reference", case / "start"]
    ours = json.loads(switchyard("eval", "--model", tmp_path / "auto_round", *flags, "--json"))
    assert ours["kl"] == pytest.approx(divergence(original, fake).mean(), rel=1e-3)


@pytest.mark.parametrize("family", [name for name in parity.FAMILIES if name != "qwen3_moe"])
def test_each_family_is_tuned_and_loads(switchyard, tmp_path, elsewhere, family):
    parity.make_case(tmp_path, family, {"num_hidden_layers": 2}, seed=0)
    tokens = tmp_path / "tokens.npy"
    flags = ["--model", tmp_path / "start", "--dataset", tokens, "--seqlen", SEQ, "--iters", 20]
    flags += ["--scheme=W4A16G32", "--nsamples=16", "--output_dir", tmp_path / "out"]
    switchyard("quantize", *flags)
    report = json.loads((tmp_path / "out/quantize.json").read_text())
    assert all(block["loss"] < block["rtn_loss"] for block in report["blocks"])
    assert not any(region["fallbacks"] for region in report["regions"])

    np.save(tmp_path / "few.npy", np.load(tokens)[: 32 * SEQ + 1])
    flags = ["--dataset", tmp_path / "few.npy", "--seqlen", SEQ, "--reference", tmp_path / "start"]
    ours = json.loads(switchyard("eval", "--model", tmp_path / "out", *flags, "--json"))
    packed = elsewhere(log_probabilities, tmp_path / "out", tokens)
    theirs = divergence(log_probabilities(tmp_path / "start", tokens), packed).mean()
    assert ours["kl"] == pytest.approx(theirs, rel=0.1)  # The loader computes in 16 bits.
