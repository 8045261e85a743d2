"""Tokenising, scoring and generating, against tokenizers and transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import parity
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SEQ = 32
END = "<|endoftext|>"
AWKWARD = (
    "I'LL pay 12345 €  for\tcafe\u0301 crème;\r\n\n\n 你好, мир 🙂🙂 <|endoftext|>  x\u00a0y  \n"
)
TEXT = Path(parity.__file__).read_text() + AWKWARD * 20
# Contractions, letters, single digits, punctuation, line ends, other space: as Qwen splits.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train_tokenizer(style):
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "gpt2")
    tokenizer.pre_tokenizer = to_bytes
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=parity.COMMON["vocab_size"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<pad>", "<s>", END],
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@torch.no_grad()
def loss_of(model, ids):
    windows = torch.tensor(ids).unfold(0, SEQ + 1, SEQ)
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def ascii_of(text):
    return text.encode("ascii", "ignore")


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


@pytest.mark.parametrize("style", ["gpt2", "qwen"])
def test_eval_and_generate(switchyard, case, tmp_path, text_file, style):
    folder = shutil.copytree(case / "start", tmp_path / "model")
    tokenizer = train_tokenizer(style)
    tokenizer.save(str(folder / "tokenizer.json"))
    model = parity.load(folder)

    ids = [*tokenizer.encode(TEXT).ids, tokenizer.token_to_id(END)]
    flags = ["--model", folder, "--dataset", text_file, "--seqlen", SEQ, "--json"]
    score = json.loads(switchyard("eval", *flags))
    assert score["tokens"] == (len(ids) - 1) // SEQ * SEQ
    assert score["loss"] == pytest.approx(loss_of(model, ids), rel=1e-6)

    prompt = torch.tensor([tokenizer.encode("def main").ids])
    new = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.size(1) :]
    ours = switchyard("generate", "--model", folder, "--prompt", "def main", "--max-new-tokens", 12)
    assert ascii_of(ours) == ascii_of(tokenizer.decode(new.tolist()) + "\n")


def test_generate_answers_in_the_chat_format(switchyard, case, tmp_path):
    folder = shutil.copytree(case / "start", tmp_path / "model")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer("gpt2"),
        eos_token=END,
        chat_template="{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content + eos_token }}"
        "{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}",
    )
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": "def main"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = parity.load(folder).generate(prompt.input_ids, max_new_tokens=12, do_sample=False)
    theirs = tokenizer.decode(ids[0, prompt.input_ids.size(1) :]).removesuffix(END)
    flags = ["--chat", "--prompt", "def main", "--max-new-tokens", 12]
    assert (
        ascii_of(switchyard("generate", "--model", folder, *flags)).strip()
        == ascii_of(theirs).strip()
    )


@pytest.mark.parametrize("kind", ["bytes", "file"])
def test_transformers_loads_the_saved_tokenizer(switchyard, case, tmp_path, text_file, kind):
    ids = list(b"na\xc3\xafve 1\n")
    choice = "bytes"
    if kind == "file":
        tokenizer, choice = train_tokenizer("gpt2"), tmp_path / "mine.json"
        tokenizer.save(str(choice))
        ids = tokenizer.encode("naïve 1\n").ids
    flags = ["--model.init=random", "--data.tokenizer", choice, "--data.train", text_file]
    switchyard("train", case / "job.yaml", "--job.dump_folder", tmp_path / "out", *flags)

    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "model")
    assert saved.encode("naïve 1\n") == ids
    assert saved.decode(ids) == "naïve 1\n"
    assert saved.eos_token_id == parity.load(tmp_path / "out" / "model").config.eos_token_id


def test_tokens_that_only_the_settings_list(switchyard, tmp_path):
    tokenizer = train_tokenizer("gpt2")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    listed = {
        size + 1: {"content": "</think>", "lstrip": True, "special": True},
        size: {"content": "<think>", "special": False},
        tokenizer.token_to_id(END): {"content": END, "rstrip": True, "special": True},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = f"<think> a  </think> b{END}  c"
    (tmp_path / "text.txt").write_text(text)
    flags = ["--tokenizer", tmp_path, "--no-special-tokens", "--output", tmp_path / "ids.npy"]
    switchyard("tokenize", *flags, tmp_path / "text.txt")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert size + 1 in theirs
    assert np.load(tmp_path / "ids.npy").tolist() == theirs


def test_stacked_experts_load_as_single_ones_do(switchyard, case, tmp_path):
    parity.load(case / "start").save_pretrained(tmp_path, save_original_format=False)
    flags = ["--dataset", case / "tokens.npy", "--json", "--reference", case / "start"]
    assert json.loads(switchyard("eval", "--model", tmp_path, *flags))["kl"] == 0
