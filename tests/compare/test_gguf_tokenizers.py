"""The tokenisers that a GGUF file names by their family, as llama.cpp runs them."""

import json
import subprocess

import gguf
import llama_cpp
import pytest
import tokenizer_families as families
from test_gguf import PROSE, arguments, make_model, sample_text
from test_tokenizers import QWEN3_5, save_as_kimi
from tokenizers import AddedToken, Tokenizer

MARKS = " cafe\u0323\u0334 \u0915\u093f\u0924\u093e\u092c\n\n\n" * 50
SIZES = {"vocab_size": 960, "num_hidden_layers": 1}


def trained(family):
    return families.train(family, [*PROSE.splitlines(), sample_text(0), MARKS], 900)


@pytest.fixture
def export(binary, tmp_path):
    def run():
        command = [binary, *map(str, arguments(tmp_path, "gguf:f16", tmp_path / "out"))]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def field(folder, name):
    return gguf.GGUFReader(folder / "out/model.gguf").fields[f"tokenizer.ggml.{name}"].contents()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "qwen35"),
        ("gemma", "gemma4"),
        ("minimax", "minimax-m2"),
        ("tekken", "tekken"),
        ("deepseek_v2", "deepseek-llm"),
    ],
)
def test_llama_cpp_gives_the_same_ids(export, tmp_path, family, name):
    tokenizer = trained(family)
    tokenizer.add_special_tokens([AddedToken("<|tool_call>", normalized=False)])
    make_model(tmp_path, "llama", SIZES, tokenizer)
    if family == "qwen3_5":  # The settings' pattern must count, as it does in training.
        new, old = (json.dumps(families.SPLITS[each][0]) for each in ["qwen3_5", "qwen"])
        (tmp_path / "start/tokenizer.json").write_text(tokenizer.to_str().replace(new, old))
        (tmp_path / "start/tokenizer_config.json").write_text(json.dumps(QWEN3_5))
    done = export()
    assert done.returncode == 0, done.stderr
    assert field(tmp_path, "pre") == name
    text = PROSE + sample_text(1) + "<|tool_call>the end </s> of it"
    if family in ("qwen3_5", "gemma"):
        text += " \u0915\u093f\u0924\u093e\u092c\n\n\n\n"
    assert llama_cpp.tokenize(tmp_path / "out/model.gguf", text) == tokenizer.encode(text).ids
    kind = gguf.TokenType.USER_DEFINED if family == "gemma" else gguf.TokenType.CONTROL
    assert field(tmp_path, "token_type")[tokenizer.token_to_id("<|tool_call>")] == kind


def test_kimis_ids_are_tiktokens_where_no_capital_follows_a_letter(export, tmp_path):
    make_model(tmp_path, "llama", SIZES)
    (tmp_path / "start/tokenizer.json").unlink()
    encoding = save_as_kimi(tmp_path / "start", trained("kimi"))
    done = export()
    assert (done.returncode, "start a word at a capital" in done.stderr) == (0, True)
    assert field(tmp_path, "pre") == "kimi-k2"
    text = PROSE + sample_text(1).lower() + "<|open|>the end"
    ids = encoding.encode(text, allowed_special="all")
    assert llama_cpp.tokenize(tmp_path / "out/model.gguf", text) == ids


def test_a_gemma_token_that_spans_the_end_of_a_line_is_refused(export, tmp_path):
    file = json.loads(trained("gemma").to_str())
    file["model"]["vocab"][".\n"] = len(file["model"]["vocab"])
    file["model"]["merges"].append([".", "\n"])
    make_model(tmp_path, "llama", SIZES, Tokenizer.from_str(json.dumps(file)))
    done = export()
    assert (done.returncode, "cuts text at line breaks" in done.stderr) == (2, True)
