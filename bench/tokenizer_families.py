"""Tokenisers with the pipeline of each supported family, trained here by `tokenizers`."""

import json
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

BEGIN, END = "<s>", "</s>"
SPECIAL = ["<unk>", BEGIN, END, "<|open|>", "<|close|>"]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {
    "qwen": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{SPACES}"],
    "llama3": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"],
    "gpt_oss": [
        rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"
    ],
    "deepseek_v2": [
        "[\r\n]",
        "\\s?[A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u0400-\u0481]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ],
    "deepseek_v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}
FAMILIES = ["gpt2", "smollm2", *SPLITS, "mixtral", "mixtral_legacy"]


def byte_level(family: str, texts: Iterable[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=family in ("llama3", "gpt_oss")))
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in SPLITS.get(family, [])]
    if family == "smollm2":
        steps.append(pre.Digits(individual_digits=True))
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=family not in SPLITS))
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    # SmolLM2 has no token for the bytes that its training text lacked.
    alphabet = [] if family == "smollm2" else pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=SPECIAL, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def byte_fallback(family: str, texts: Iterable[str], size: int) -> Tokenizer:
    """Trained on words, as SentencePiece trains, but applied to a whole text at once."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    words = pre.Split(Regex("▁*[^▁\n]+"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Metaspace(split=False), words])
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        limit_alphabet=size // 8,
        special_tokens=SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    file = json.loads(tokenizer.to_str())
    del file["added_tokens"][len(SPECIAL) :]
    if family == "mixtral_legacy":
        file["pre_tokenizer"] = None
        file["normalizer"] = {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        }
    return Tokenizer.from_str(json.dumps(file))


def train(family: str, texts: Iterable[str], size: int) -> Tokenizer:
    tokenizer = (byte_fallback if family.startswith("mixtral") else byte_level)(family, texts, size)
    if family.startswith(("llama", "mixtral", "deepseek")):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, tokenizer.token_to_id(BEGIN))]
        )
    return tokenizer
