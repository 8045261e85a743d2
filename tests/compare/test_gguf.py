"""GGUF files, as llama.cpp runs them and the `gguf` package decodes them."""

import json
import random
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import parity
import pytest
import tokenizer_families
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()  # A text that never changes.
LENGTH, WINDOWS = 64, 8
exhaustive = pytest.mark.exhaustive


def seldom(*names):
    return [pytest.param(name, marks=exhaustive) for name in names]


def rope(kind, **rest):
    if kind != "linear":
        rest["original_max_position_embeddings"] = 64
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **rest}}


YARN = rope("yarn")
HYBRID = {"linear_key_head_dim": 16}
# The judge ignores the indexer, yet wants one in each layer. It lacks deepseek32.
UNINDEXED = {"index_topk": 64, "index_topk_freq": 1}
MODELS = [
    ("qwen3_moe", {}),
    ("deepseek_v3", rope("yarn", mscale=0.7, mscale_all_dim=0.7)),
    ("mixtral", rope("linear")),
    ("olmoe", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    ("granitemoe", {"attention_bias": True}),
    ("gpt_oss", {**YARN, "max_position_embeddings": 256}),
    ("llama", {**rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0), "mlp_bias": True}),
    ("qwen3", rope("yarn", attention_factor=1.3)),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen2_moe", {}),
    ("qwen3_next", HYBRID),
    ("qwen3_5", HYBRID),
    ("qwen3_5_moe", HYBRID),
    ("deepseek_v2", {}),
    ("kimi_k25", {"rms_norm_eps": 1e-5}),
    ("glm4_moe", {}),
    ("glm4_moe_lite", {}),
    ("glm_moe_dsa", UNINDEXED),
    ("minimax_m2", {}),
    (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
    ),
    ("gemma4", {}),
]
MORE_MODELS = [
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None, "tie_word_embeddings": True}),
    ("deepseek_v3", {"topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("deepseek_v3", {"first_k_dense_replace": 2, **rope("yarn", mscale=1.0, mscale_all_dim=1.0)}),
    ("granitemoe", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    ("gpt_oss", {**YARN, "max_position_embeddings": 256, "tie_word_embeddings": True}),
    ("llama", {**YARN, "attention_bias": True, "head_dim": 32}),
    ("qwen3_moe", {**YARN, "tie_word_embeddings": True}),
]


def byte_tokenizer():
    """Like Switchyard's own, it has no merges and no pattern."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def make_model(folder, family, changes, tokenizer=None):
    parity.make_case(folder, family, {"num_hidden_layers": 2, **changes}, seed=0)
    (tokenizer or byte_tokenizer()).save(str(folder / "start/tokenizer.json"))
    # Runs of spaces would score one token, and its rounding error, many times over.
    (folder / "text.txt").write_text(" ".join(PROSE.split()))
    return folder


def arguments(folder, format_, output):
    flags = ["--model", folder / "start", "--dataset", folder / "tokens.npy", "--seqlen", 8]
    flags += ["--nsamples=2", "--recipe=rtn", "--disable_torch_compile"]
    return ["quantize", *flags, "--format", format_, "--output_dir", output]


@pytest.fixture
def convert(switchyard, tmp_path):
    def run(folder, mix):
        switchyard(*arguments(folder, f"gguf:{mix}", tmp_path / mix))
        return tmp_path / mix / "model.gguf"

    return run


def check_scores(path, model, text, divergence):
    theirs = llama_cpp.score(path, text, LENGTH, WINDOWS)
    ours = llama_cpp.score_alike(model, theirs.ids)
    assert theirs.perplexity == pytest.approx(ours.perplexity, rel=0.005)
    # A random model's perplexity hides most mistakes. The median, since single tokens reroute.
    assert ours.divergence(theirs).median() < divergence


@pytest.mark.parametrize(
    ("family", "changes"),
    [*MODELS, *(pytest.param(*model, marks=exhaustive) for model in MORE_MODELS)],
)
def test_llama_cpp_runs_each_family(convert, tmp_path, family, changes):
    path = convert(make_model(tmp_path, family, changes), "f16")
    check_scores(path, parity.load(tmp_path / "start"), tmp_path / "text.txt", 1e-5)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fill the blocks of every type."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.03}
    return make_model(tmp_path_factory.mktemp("wide"), "llama", sizes)


@pytest.mark.parametrize("mix", ["q4_k_m", *seldom("q8_0", "q4_0", "q4_1", "q4_k", "q6_k")])
def test_llama_cpp_runs_each_type(switchyard, convert, wide, tmp_path, mix):
    path = convert(wide, mix)
    model = parity.load(wide / "start")
    llama_cpp.load_weights(model, path)
    # llama.cpp rounds the inputs of these types to 8 bits.
    check_scores(path, model, wide / "text.txt", 2e-4)

    for layer, stored in [("0.mlp.up_proj", "0.ffn_up"), ("1.mlp.down_proj", "1.ffn_down")]:
        scheme = llama_cpp.types(path)[f"blk.{stored}.weight"]
        if not (tmp_path / scheme).exists():
            switchyard(*arguments(wide, "fake", tmp_path / scheme), f"--scheme=GGUF:{scheme}")
        name = f"model.layers.{layer}.weight"
        rounded = parity.load(tmp_path / scheme).get_parameter(name)
        assert torch.equal(model.get_parameter(name), rounded)


@pytest.mark.parametrize(
    ("family", "changes", "mix"),
    [
        ("qwen3_moe", {"num_hidden_layers": 4, "head_dim": 64}, "q4_k_m"),
        pytest.param("llama", {"num_hidden_layers": 11}, "q4_k_m", marks=exhaustive),
        pytest.param("deepseek_v3", {"num_hidden_layers": 4}, "q4_k_m", marks=exhaustive),
        pytest.param("granitemoe", {"tie_word_embeddings": True}, "q4_0", marks=exhaustive),
        pytest.param("gpt_oss", {}, "q6_k", marks=exhaustive),
    ],
)
def test_the_types_are_those_of_llama_quantize(convert, tmp_path, family, changes, mix):
    make_model(tmp_path, family, {"hidden_size": 256, **changes})
    llama_cpp.run("llama-quantize", convert(tmp_path, "f16"), tmp_path / "theirs.gguf", mix, 1)
    stand_ins = {"Q5_0": "Q4_1", "Q5_1": "Q8_0", "Q5_K": "Q6_K"}
    theirs = llama_cpp.types(tmp_path / "theirs.gguf")
    path = convert(tmp_path, mix)
    assert llama_cpp.types(path) == {name: stand_ins.get(t, t) for name, t in theirs.items()}
    if family == "qwen3_moe":
        model = parity.load(tmp_path / "start")
        llama_cpp.load_weights(model, path)
        check_scores(path, model, tmp_path / "text.txt", 5e-3)


def sample_text(seed):
    parts = [*"aeestTSL  \n\r\t'.,!/-_0129éß你好。の한🙂²", "\n\n", "'s", "'LL", " the", "мир"]
    rng = random.Random(seed)
    return "".join(rng.choice(parts) * rng.choice([1, 1, 1, 2, 5]) for _ in range(3000))


def trained(family):
    return tokenizer_families.train(family, [*PROSE.splitlines(), sample_text(0)], 900)


@pytest.mark.parametrize(
    "family",
    [
        "qwen",
        "mixtral_legacy",
        *seldom("gpt2", "smollm2", "llama3", "gpt_oss", "deepseek_v3", "mixtral"),
    ],
)
def test_llama_cpp_gives_the_same_ids(convert, tmp_path, family):
    tokenizer = trained(family)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    make_model(tmp_path, "llama", {"vocab_size": 960, "num_hidden_layers": 1}, tokenizer)
    template = "{% for message in messages %}<|open|>{{ message.content }}</s>{% endfor %}"
    settings = {"eos_token": "</s>", "chat_template": template}
    (tmp_path / "start/tokenizer_config.json").write_text(json.dumps(settings))
    path = convert(tmp_path, "f16")

    # Without what draws a warning: DeepSeek's tilde, and the spaces after Mixtral's added tokens.
    text = PROSE.replace("~", "") + sample_text(1)
    if family != "mixtral":
        text += "<|open|>the end <think> of it</s>"
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text).ids
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == template
    assert fields["tokenizer.ggml.eos_token_id"].contents() == tokenizer.token_to_id("</s>")


def test_a_token_that_only_llama_cpp_would_make_is_refused(binary, tmp_path):
    file = json.loads(trained("mixtral").to_str())
    file["model"]["merges"].pop()
    make_model(tmp_path, "llama", {"vocab_size": 960}, Tokenizer.from_str(json.dumps(file)))
    command = [binary, *map(str, arguments(tmp_path, "gguf:f16", tmp_path / "out"))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "no merges make that token" in done.stderr) == (2, True)
