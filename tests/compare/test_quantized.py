"""Quantised folders, as transformers loads them with auto-round and with compressed-tensors."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import parity
import pytest
import safetensors.torch
import torch
import transformers

SEQ = 32
W4 = "--scheme=W4A16G32"
MIXED = "--layer_config={q_proj: W8A16G64, layers.1.mlp.experts: W2A16G32}"
SOME_FLOAT = "--ignore_layers=layers.1.self_attn,0.mlp.experts"


def cases(usual, further):
    """The parameters of a test, by name. Those in `further` run with --exhaustive."""
    return [pytest.param(*case, id=name) for name, case in usual.items()] + [
        pytest.param(*case, id=name, marks=pytest.mark.exhaustive) for name, case in further.items()
    ]


@torch.no_grad()
def run(model, tokens):
    ids = torch.from_numpy(np.load(tokens)).long()[:-1].view(-1, SEQ)
    return model(ids).logits.float().log_softmax(-1).numpy()


def load(folder, **options):
    model, info = parity.auto_class(folder).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    # auto-round's loader has no use for GPTQ's index of groups.
    assert all(name.endswith(".g_idx") for name in info["unexpected_keys"])
    return model


def log_probabilities(folder, tokens):
    return run(load(folder), tokens)


def with_auto_round(folder, tokens):
    return run(load(folder, quantization_config=transformers.AutoRoundConfig()), tokens)


def with_compressed_tensors(folder, tokens):
    # It handles only nn.Linear, and transformers stacks its experts; auto-round takes them apart.
    from auto_round.modeling.unfused_moe import apply_model_monkey_patches

    apply_model_monkey_patches(str(folder))
    model = load(folder, dtype=torch.float32)  # With dequantize=True, inputs would stay unrounded.
    model.hf_quantizer.compressor.decompress_model(model)
    # It unpacks 4-bit floats as bfloat16, whatever the model's type.
    return run(torch.nn.Module.float(model), tokens)


def written_by_auto_round(model, tokens, folder, format_, options):
    """Returns the log-probabilities of its rounded model, from before that is packed."""
    from auto_round import AutoRound

    plain = dict(iters=0, disable_opt_rtn=True, disable_model_free=True, enable_torch_compile=False)
    tokenizer = transformers.ByT5Tokenizer()  # It insists on one, and this needs no files.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    quantizer = AutoRound(loaded, tokenizer, device_map="cpu", amp=False, **plain, **options)
    rounded = run(quantizer.quantize()[0], tokens)
    quantizer.save_quantized(str(folder), format=format_)
    return rounded


def divergence(p, q):
    return (np.exp(p) * (p - q)).sum(-1)


def perplexity(log_p, tokens):
    labels = np.load(tokens)[1:]
    return np.exp(-log_p.reshape(len(labels), -1)[np.arange(len(labels)), labels].mean())


@contextmanager
def own_process():
    """Yields a function that makes a call there. auto-round patches transformers' classes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture(scope="module")
def elsewhere():
    with own_process() as call:
        yield call


class Subject:
    """A random model of two layers, and a few tokens to score it on."""

    def __init__(self, switchyard, folder, family, changes=None):
        parity.make_case(folder, family, {"num_hidden_layers": 2, **(changes or {})}, seed=0)
        self.switchyard, self.model = switchyard, folder / "start"
        self.calibration, self.tokens = folder / "tokens.npy", folder / "few.npy"
        np.save(self.tokens, np.load(self.calibration)[: 32 * SEQ + 1])
        self.original = log_probabilities(self.model, self.tokens)

    def quantize(self, folder, *flags):
        source = ["--model", self.model, "--dataset", self.calibration, "--seqlen", SEQ]
        self.switchyard("quantize", *source, "--nsamples=16", *flags, "--output_dir", folder)
        return folder

    def round(self, folder, format_, *flags):
        plain = ["--recipe=rtn", "--disable_torch_compile", "--format", format_]
        return self.quantize(folder / format_, *plain, *flags)

    def score(self, folder):
        flags = ["--dataset", self.tokens, "--seqlen", SEQ, "--reference", self.model]
        return json.loads(self.switchyard("eval", "--model", folder, *flags, "--json"))


@pytest.fixture(scope="module")
def subject(switchyard, tmp_path_factory):
    return Subject(switchyard, tmp_path_factory.mktemp("subject"), "qwen3_moe")


@pytest.mark.parametrize(
    ("format_", "flags"),
    cases(
        {
            "mixed, with the head": ("auto_round", [W4, MIXED, "--quant_lm_head"]),
            "asymmetric, some float": ("auto_round", ["--scheme=W2A16G32", "--asym", SOME_FLOAT]),
            "gptq, mixed, with the head": ("auto_gptq", [W4, MIXED, "--quant_lm_head"]),
        },
        {
            "3 bits, whole rows": ("auto_round", ["--bits=3", "--group_size=-1"]),
            "groups wider than some layers": ("auto_round", ["--scheme=W8A16"]),
            "one expert apart": ("auto_round", [W4, "--layer_config={experts.3: W3A16G32}"]),
            "gptq, some float": ("auto_gptq", ["--scheme=W3A16", SOME_FLOAT]),
        },
    ),
)
def test_auto_round_loads_the_rounded_model(subject, tmp_path, elsewhere, format_, flags):
    folder = subject.round(tmp_path, format_, *flags)
    fake = log_probabilities(subject.round(tmp_path, "fake", *flags), subject.tokens)
    packed = elsewhere(with_auto_round, folder, subject.tokens)
    # The loader computes in 16 bits, which reroutes single tokens: hence the median.
    assert np.median(divergence(fake, packed)) < 1e-4

    ours = subject.score(folder)
    assert ours["kl"] == pytest.approx(divergence(subject.original, fake).mean(), rel=1e-3)
    assert ours["perplexity"] == pytest.approx(perplexity(packed, subject.tokens), rel=0.005)


@pytest.mark.parametrize(
    ("format_", "flags"),
    cases(
        {"asymmetric": ("auto_awq", ["--asym"])},
        {"symmetric": ("auto_awq", [SOME_FLOAT]), "in auto_round": ("auto_round", ["--asym"])},
    ),
)
def test_awq_tensors_decode_to_the_rounded_ones(subject, tmp_path, format_, flags):
    def columns(words):
        nibbles = words.unsqueeze(-1) >> 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) & 15
        return nibbles.flatten(1)

    packed, fake, original = (
        safetensors.torch.load_file(folder / "model.safetensors")
        for folder in (
            subject.round(tmp_path, format_, W4, *flags),
            subject.round(tmp_path, "fake", W4, *flags),
            subject.model,
        )
    )
    for layer in [name.removesuffix("qweight") for name in packed if name.endswith("qweight")]:
        codes = columns(packed.pop(layer + "qweight"))
        zeros = columns(packed.pop(layer + "qzeros")).repeat_interleave(32, 0)
        scales = packed.pop(layer + "scales").float().repeat_interleave(32, 0)
        packed[layer + "weight"] = ((codes - zeros) * scales).T
    assert packed.keys() == fake.keys()
    for name, weight in packed.items():
        assert weight.equal(fake[name]), name
        assert "_proj" in name or weight.equal(original[name]), name


FLOAT_MIX = "--layer_config={q_proj: FP8_STATIC, o_proj: W8A8, layers.1.mlp.experts: FP8_BLOCK}"
FURTHER_SCHEMES = ["W3A16G32", "W4A16", "W4A8G32", "W8A8", "FP8_DYNAMIC", "FP8_STATIC", "FPW8A16"]
FURTHER_SCHEMES += ["FP8_BLOCK", "MXFP4A16", "MXFP8", "NVFP4A16"]


@pytest.mark.parametrize(
    "flags",
    cases(
        {
            "mixed": ([W4, "--asym", FLOAT_MIX, "--quant_lm_head"],),
            "MXFP4": (["--scheme=MXFP4"],),
            "NVFP4": (["--scheme=NVFP4"],),
        },
        {
            "some float": ([W4, SOME_FLOAT],),
            **{name: (["--scheme", name],) for name in FURTHER_SCHEMES},
        },
    ),
)
def test_compressed_tensors_loads_the_rounded_model(subject, tmp_path, elsewhere, flags):
    folder = subject.round(tmp_path, "llm_compressor", *flags)
    theirs = elsewhere(with_compressed_tensors, folder, subject.tokens)
    ours = subject.score(folder)
    assert ours["perplexity"] == pytest.approx(perplexity(theirs, subject.tokens), rel=0.005)
    assert ours["kl"] == pytest.approx(divergence(subject.original, theirs).mean(), rel=0.02)


EXCEPTIONS = {"q_proj": {"bits": 8}, "model.layers.1.self_attn.o_proj": {"bits": 16}}


@pytest.mark.parametrize(
    ("format_", "options"),
    cases(
        {"mixed": ("auto_round", dict(bits=3, layer_config=EXCEPTIONS, quant_lm_head=True))},
        {
            "asymmetric": ("auto_round", dict(bits=2, sym=False)),
            "gptq, mixed": ("auto_gptq", dict(layer_config=EXCEPTIONS)),
            "gptq, asymmetric": ("auto_gptq", dict(bits=2, sym=False)),
            "awq": ("auto_awq", dict(sym=False)),
            "compressed-tensors": ("llm_compressor", {}),
        },
    ),
)
def test_we_load_what_auto_round_wrote(subject, tmp_path, elsewhere, format_, options):
    options = {"group_size": 32, **options}
    theirs = elsewhere(
        written_by_auto_round, subject.model, subject.tokens, tmp_path, format_, options
    )
    expected = divergence(subject.original, theirs).mean()
    assert subject.score(tmp_path)["kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("family", [name for name in parity.FAMILIES if name != "qwen3_moe"])
def test_each_family_is_tuned_and_loads(switchyard, tmp_path, elsewhere, family):
    # Layers that share their selected keys are tuned only on sequences that keep them all.
    changes = {"index_topk": SEQ} if family == "glm_moe_dsa" else {}
    subject = Subject(switchyard, tmp_path, family, changes)
    iters = 200 if family == "minimax_m2" else 20  # Longer steps only change its routing.
    folder = subject.quantize(tmp_path / "out", W4, f"--iters={iters}")
    report = json.loads((folder / "quantize.json").read_text())
    assert all(block["loss"] < block["rtn_loss"] for block in report["blocks"])
    assert not any(region["fallbacks"] for region in report["regions"])

    theirs = divergence(subject.original, elsewhere(log_probabilities, folder, subject.tokens))
    # The loader computes in 16 bits.
    assert subject.score(folder)["kl"] == pytest.approx(theirs.mean(), rel=0.1)
