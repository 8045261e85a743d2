"""Tokenisers with the pipeline of each supported family, trained here by `tokenizers`."""

import itertools
import json
import unicodedata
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
NO_HAN = r"&&[^\p{Han}]]"


def cased_letters() -> str:
    """The ranges of a character class, as DeepSeek-V2 lists them."""
    runs = itertools.groupby(
        map(chr, range(0x1F000)), lambda c: unicodedata.category(c) in ("Lu", "Ll", "Lt")
    )
    ranges = ["".join(run) for is_cased, run in runs if is_cased]
    return "".join(run if len(run) < 3 else f"{run[0]}-{run[-1]}" for run in ranges)


def cased_words(suffix: str, upper: str = UPPER, lower: str = LOWER) -> str:
    return f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}"


O200K = rf"{cased_words(CONTRACTION + '?')}|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"
SPLITS = {
    "qwen": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{SPACES}"],
    "qwen3_5": [
        rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    # Also GLM's.
    "llama3": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"],
    "gpt_oss": [O200K],
    "minimax": [O200K],
    "tekken": [rf"{cased_words('')}|\p{{N}}|{SIGNS}[\r\n/]*|{SPACES}"],
    "kimi": [
        r"[\p{Han}]+|"
        + cased_words(CONTRACTION + "?", UPPER[:-1] + NO_HAN, LOWER[:-1] + NO_HAN)
        + rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
    ],
    "deepseek_v2": [
        "[\r\n]",
        rf"\s?[{cased_letters()}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    ],
    "deepseek_v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}
FAMILIES = ["gpt2", "smollm2", *SPLITS, "mixtral", "mixtral_legacy", "gemma"]


def byte_level(family: str, texts: Iterable[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(ignore_merges=family in ("llama3", "gpt_oss", "tekken", "kimi"))
    )
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in SPLITS.get(family, [])]
    if family == "minimax":
        steps = [pre.Split(Regex(O200K), "removed", invert=True)]
    if family in ("smollm2", "deepseek_v2"):
        steps.append(pre.Digits(individual_digits=True))
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=family not in SPLITS))
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    if family in ("qwen", "qwen3_5", "minimax"):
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
    pattern = "▁*[^▁\n]+" + "|\n+" * (family == "gemma")
    words = pre.Split(Regex(pattern), "removed", invert=True)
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
    if family == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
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
    build = byte_fallback if family.startswith(("mixtral", "gemma")) else byte_level
    tokenizer = build(family, texts, size)
    if family.startswith(("llama", "mixtral", "deepseek", "tekken", "gemma")):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, tokenizer.token_to_id(BEGIN))]
        )
    return tokenizer
