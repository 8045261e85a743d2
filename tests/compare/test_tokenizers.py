"""Token ids against the `tokenizers` library, and chat against transformers."""

import base64
import json
import random
import re
import subprocess
import unicodedata
from functools import cache
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiktoken
import tokenizer_families as families
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import bytes_to_unicode

PARTS = [
    *"aaeestTSL  \n\r\t'.,!/-_0129éß你好，。の한🙂²٣▁Ġ",  # noqa: RUF001
    *"\u0301\u0323\u0345\u017f\u212a\u1100\u1161\u11a8\u200d\ufb01\uff9e\u1df6\x04\x1c",
    *"\u0085\u00a0\u180e\u2028\u3000",
    *["  ", "\n\n", "'s", "'LL", " the", "ing", "мир", "\U00011935\U00011930", "<0x41>", "@@"],
    *["<s>", "</s>", "<|open|>", "<|", "<|endoftext|>", "<mask>"],
]
PROSE = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))


def awkward(count, seed):
    """Short texts of what tokenisers disagree on, some of it in long runs."""
    rng = random.Random(seed)
    repeats = [1] * 24 + [2, 2, 3, 3, 4, 40, 300]
    return [
        "".join(rng.choice(PARTS) * rng.choice(repeats) for _ in range(rng.randint(1, 20)))
        for _ in range(count)
    ]


@cache
def trained_json(family):
    return families.train(family, PROSE.splitlines()[:400] + awkward(150, 0), 1200).to_str()


def trained(family):
    return Tokenizer.from_str(trained_json(family))


def download(model, name):
    try:
        return huggingface_hub.hf_hub_download(model, name)
    except Exception as error:
        pytest.skip(f"cannot download {model}: {type(error).__name__}")


@pytest.fixture
def check_ids(switchyard, tmp_path):
    """Tokenises `texts` as records, and `whole` as a file, which is cut for the threads."""

    def check(tokenizer, texts, whole="."):
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        inputs = tmp_path / "a.jsonl", tmp_path / "b.txt"
        inputs[0].write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        inputs[1].write_bytes(whole.encode())
        flags = ["--tokenizer", tmp_path, "--output", tmp_path / "ids.npy", "--no-special-tokens"]
        switchyard("tokenize", *flags, *inputs)
        ids, at = np.load(tmp_path / "ids.npy").tolist(), 0
        encodings = tokenizer.encode_batch_fast([*texts, whole], add_special_tokens=False)
        for text, encoding in zip([*texts, whole], encodings, strict=True):
            same = ids[at : at + len(encoding)] == encoding.ids
            assert same, ascii(text[:200])
            at += len(encoding)
        assert at == len(ids)

    return check


def check_well(check_ids, tokenizer):
    word = "".join(random.Random(0).choices("etaoins", k=5000))
    texts = [*awkward(300, 1), word, " " * 5000 + "x", "A" * 5000, " \n" * 2000, "7" * 1000]
    check_ids(tokenizer, texts, (PROSE * 9)[:250_000] + "".join(awkward(200, 2)))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_familys_pipeline(check_ids, family):
    check_well(check_ids, trained(family))


def ids_from_folder(switchyard, folder, text):
    (folder / "text.txt").write_bytes(text.encode())
    flags = ["--tokenizer", folder, "--output", folder / "ids.npy", "--no-special-tokens"]
    switchyard("tokenize", *flags, folder / "text.txt")
    return np.load(folder / "ids.npy").tolist()


def save_qwen3_5_with_the_older_pattern(folder):
    """As many tuned models have it."""
    new, old = (json.dumps(families.SPLITS[name][0]) for name in ["qwen3_5", "qwen"])
    assert new in trained_json("qwen3_5")
    (folder / "tokenizer.json").write_text(trained_json("qwen3_5").replace(new, old))


QWEN3_5 = {"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": families.SPLITS["qwen3_5"][0]}


@pytest.mark.parametrize(
    ("model_type", "family", "settings"),
    [
        ("qwen2", "qwen", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3_next", "qwen", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3_5", "qwen3_5", QWEN3_5),
        ("qwen3_5_moe", "older pattern", QWEN3_5),
        ("qwen3_5_text", "older pattern", {"tokenizer_class": "Qwen3_5Tokenizer"}),
        ("gemma4", "gemma", {"tokenizer_class": "GemmaTokenizer"}),
        ("glm4_moe", "llama3", {"tokenizer_class": "PreTrainedTokenizer"}),
        ("minimax_m2", "minimax", {"tokenizer_class": "GPT2Tokenizer"}),
        ("deepseek_v2", "deepseek_v2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("deepseek_v32", "deepseek_v3", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("mistral", "mixtral_legacy", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("mistral", "tekken", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_the_class_that_transformers_picks(switchyard, tmp_path, model_type, family, settings):
    """Some of its classes build their own pipeline, whatever tokenizer.json says."""
    if family == "older pattern":
        save_qwen3_5_with_the_older_pattern(tmp_path)
    else:
        (tmp_path / "tokenizer.json").write_text(trained_json(family))
    named = {f"{name}_token": "<unk>" for name in ["unk", "pad", "mask", "bos", "eos"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**named, **settings}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    text = " " + "".join(awkward(100, 3))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    same = ids_from_folder(switchyard, tmp_path, text) == theirs.encode(
        text, add_special_tokens=False
    )
    assert same


def save_as_kimi(folder, tokenizer):
    """Writes a vocabulary as Kimi publishes its own, and returns tiktoken's reading of it."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = tokenizer.get_vocab()
    words = sorted(vocabulary, key=vocabulary.get)[len(families.SPECIAL) :]
    ranks = {bytes(map(byte_of.get, word)): rank for rank, word in enumerate(words)}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    (pattern,) = families.SPLITS["kimi"]
    (folder / "tokenization_kimi.py").write_text(f'pattern = r"{pattern}"\n')
    size = len(ranks)
    listed = {size: {"content": "<s>", "special": True}, size + 2: {"content": "<|open|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    special = {"<s>": size, f"<|reserved_token_{size + 1}|>": size + 1, "<|open|>": size + 2}
    return tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def test_kimis_folder_gives_tiktokens_ids_and_outputs_give_them_in_transformers(
    switchyard, case, tmp_path
):
    encoding = save_as_kimi(tmp_path, trained("kimi"))
    text = PROSE[:20_000] + "".join([*awkward(300, 4), *encoding.special_tokens_set])
    ids = encoding.encode(text, allowed_special="all")
    same = ids_from_folder(switchyard, tmp_path, text) == ids
    assert same
    switchyard(
        *["train", case / "job.yaml", "--model.init=random", "--training.steps=1"],
        *["--data.tokenizer", tmp_path, "--job.dump_folder", tmp_path / "run"],
        "--compile.enable=false",
    )
    output = tmp_path / "run/model"
    same = transformers.TokenizersBackend.from_pretrained(output).encode(text) == ids
    assert same
    for name in ["tiktoken.model", "tokenization_kimi.py", "tokenizer_config.json"]:
        assert (output / name).read_bytes() == (tmp_path / name).read_bytes()


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers(check_ids, model):
    check_well(check_ids, Tokenizer.from_file(download(model, "tokenizer.json")))


@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "contiguous", "merged_with_next", "merged_with_previous"]
)
def test_splits_and_the_flags_of_added_tokens(check_ids, behavior):
    rng = random.Random(behavior)
    by_byte = behavior.startswith("merged")
    file = json.loads(trained_json("gpt2" if by_byte else "mixtral"))
    if not by_byte:
        file["model"].update(byte_fallback=behavior == "isolated", fuse_unk=behavior == "removed")
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Replace("aa", "e")]
    )
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split(Regex(r"[.,]|\p{Han}{1,2}+|\s+$"), behavior),
            pre.Split(Regex(r"(?i:[a-t]|'l)+?\S?|\d|\s"), behavior, invert=True),
            pre.Digits(individual_digits=False),
            pre.ByteLevel(add_prefix_space=True) if by_byte else pre.Metaspace(),
        ]
    )
    flags = ["single_word", "lstrip", "rstrip", "normalized"]
    tokenizer.add_tokens(
        [
            AddedToken(content, **{flag: rng.random() < 0.5 for flag in flags})
            for content in ["@@", "<mask>", "ing", "мир", "<|", "\ufb01", "你好"]
        ]
    )
    check_ids(tokenizer, awkward(400, behavior))


def test_every_character_that_normalisation_could_touch(check_ids):
    tokenizer = trained("qwen")
    tokenizer.normalizer = normalizers.NFKC()
    plain = {"Lo", "Co", "Cs", "So"}
    characters = [
        c
        for c in map(chr, range(1, 0x20000))
        if unicodedata.category(c) not in plain or unicodedata.decomposition(c)
    ]
    texts = [f"a\u0345{c}\u0334{unicodedata.normalize('NFD', c)}" for c in characters]
    check_ids(tokenizer, ["".join(texts[at : at + 30]) for at in range(0, len(texts), 30)])


def test_documents_are_framed_as_in_training(switchyard, binary, tmp_path):
    tokenizer = trained("mixtral")
    tokenizer.save(str(tmp_path / "mine.json"))
    (tmp_path / "é 1.txt").write_text("the end")
    output = tmp_path / "new" / "ids.npy"
    flags = ["tokenize", "--tokenizer", tmp_path / "mine.json", f"--output={output}"]
    switchyard(*flags, tmp_path / "é 1.txt")
    expected = [*tokenizer.encode("the end").ids, tokenizer.token_to_id(families.END)]
    assert np.load(output).tolist() == expected

    (tmp_path / "bad.txt").write_bytes(b"a\n\xff")
    command = [binary, *flags, "--overwrite=true", tmp_path / "bad.txt"]
    done = subprocess.run(command, capture_output=True, check=False)
    assert (done.returncode, b"bad.txt:2" in done.stderr) == (2, True)
    assert np.load(output).tolist() == expected
    assert list(output.parent.iterdir()) == [output]


# Each family's layout of turns, and the habits of its template that make answers hard to find.
THINKING = """
{%- set last = namespace(question=-1) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set last.question = loop.index0 %}
{%- endif %}{% endfor %}
{%- for turn in messages %}
    {%- set parts = turn.content.split('</think>') %}
    {{- '<|open|>' ~ turn.role ~ '\\n' }}
    {%- if turn.role == 'assistant' and loop.index0 > last.question %}
        {{- '<think>' + (parts[0].split('<think>')[-1] if parts[1:] else '') + '</think>\\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\\n') + '<|close|>\\n' }}
{%- endfor %}
{{- '<|open|>assistant\\n' if add_generation_prompt }}
"""
HEADERS = """{{ bos_token }}{% for turn in messages -%}
<|open|>{{ turn['role'] }}<|close|>

{{ turn['content'] | trim }}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}<|open|>assistant<|close|>

{% endif %}"""
BRACKETS = """{{ bos_token }}
{%- set system = messages | selectattr('role', 'equalto', 'system')
                          | map(attribute='content') | list %}
{%- for turn in messages[system | length:] %}
  {%- if loop.index0 is even %}
    {%- set parts = (system if loop.first else []) + [turn.content] %}
    {{- ' [INST] ' + parts | join('\\n\\n') }} [/INST]
  {%- else %} {{ turn.content + eos_token }}
  {%- endif %}
{%- endfor %}"""
CONVERSATION = [
    {"role": "system", "content": "Be brief.\n"},
    {"role": "user", "content": " the café 你好?"},
    {"role": "assistant", "content": "<b>hm</b>\n42 it is "},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "the end"},
]
FIRST, LAST = CONVERSATION[2]["content"], CONVERSATION[4]["content"]


@pytest.fixture
def check_chat(switchyard, case, tmp_path):
    """What `prepare --show` prints must be transformers' tokens, with just `answers` scored."""

    def check(tokenizer, answers, record=None):
        record = record or {"messages": CONVERSATION}
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        (tmp_path / "chat.jsonl").write_text(json.dumps(record) + "\n")
        shown = switchyard(
            *["prepare", case / "job.yaml", "--show", 1, "--model.init=random"],
            *["--model.config.vocab_size", len(tokenizer), "--training.seq_len", 4096],
            *["--data.tokenizer", tmp_path / "tokenizer", "--data.train", tmp_path / "chat.jsonl"],
            *["--data.cache_dir", tmp_path / "cache"],
        )
        runs = re.findall(r"^ +(context|scored) +(\d+) +(.*)$", shown, re.MULTILINE)
        ids = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools")).input_ids
        scored = []
        for kind, count, quoted in runs:
            own, ids = ids[: int(count)], ids[int(count) :]
            # A token before the run keeps the decoder from dropping a leading space.
            text = tokenizer.decode([tokenizer.eos_token_id, *own]).removeprefix(
                tokenizer.eos_token
            )
            assert json.loads(quoted) == text
            scored += [text] * (kind == "scored")
        assert (scored, ids) == (answers, [])

    return check


def with_template(family, template):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained(family),
        bos_token=families.BEGIN,
        eos_token=families.END,
        chat_template=template,
    )


@pytest.mark.parametrize(
    ("family", "template", "answers"),
    [
        ("qwen", THINKING, [f"{FIRST}<|close|>", f"<think></think>\n{LAST}<|close|>"]),
        ("llama3", HEADERS, [f"{FIRST.strip()}</s>", f"{LAST}</s>"]),
        ("mixtral", BRACKETS, [f" {FIRST}</s>", f" {LAST}</s>"]),
    ],
    ids=["qwen", "llama3", "mistral"],
)
def test_chat_formats(check_chat, family, template, answers):
    check_chat(with_template(family, template), answers)


def test_a_published_chat_template(check_chat):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=download(model, "tokenizer.json"),
        eos_token="<|im_end|>",
        chat_template=json.loads(Path(download(model, "tokenizer_config.json")).read_text())[
            "chat_template"
        ],
    )
    check_chat(
        tokenizer, [f"{FIRST}<|im_end|>", f"{LAST}<|im_end|>"], {"messages": CONVERSATION[1:]}
    )


EXPRESSIONS = r"""
  {# trimmed #}
  {%+ if true +%}
 kept {{- ' a ' -}} {% endif -%}
{{ [-7 // 2, -7 % 3, 7 / 2, 2 + 3 * 4, 'a' ~ 1 ~ none, 1 == 1.0, not 1 in [2], 'b' not in 'abc'] }}
{{ ['it\'s', "\u00e9\n\x85", '\\d' 'e', {'k': true}, 0 or '', 1 and 'x', '=' * 3] }}
{{ '你好嗎'[::-1] }}{{ '你好嗎' | length }}{{ [1, 2, 3][-5:2] }}{{ [1, 2, 3][5:0:-2] }}{{ [1][7] }}
{{ ' a\u3000' | trim }}|{{ 'xaxbx'.strip('x').split('x', 1) }}{{ 'aaa'.replace('a', 'b', 2) }}
{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ tools }}
{{ no | default('d') }}{{ '' | d(1, true) }}
{% set x = 1 %}{% for i in range(5, 0, -2) if i > 1 %}{% set x = x + i %}{{ x }},{{ loop.revindex }}
{% else %}never{% endfor %}{{ x }}{% for i in [] %}{% else %}empty{% endfor %}
{% for k, v in {'a': 1, 'b': 2, 'c': 3}.items() %}
{% if v is odd and loop.first %}{% continue %}{% endif %}
{{ k | upper }}{{ loop.previtem[0] }}{% break %}
{% endfor %}
{% macro count(n, sign='!') %}{{ n }}{{ count(n - 1, sign=sign) if n else sign }}{% endmacro %}
{% set block %} {{ count(2) }} {% endset %}{{ block | trim }}
{{ [0, 1, 2] | select | reject('eq', 2) | list }}
{{ [no is defined, none is none, 'a' is iterable, {} is mapping, 1 is string, false is false] }}
{{ {'b': 1, 'A': 2, 'c': 0} | dictsort | map('first') | join }}{{ {512: 1, 0: 2}[512] }}
{% for k, v in {512: 1, 0: 2} | dictsort %}{{ k + v }}{% endfor %}
{{ {2: 'é🙂', 1: 0} | tojson(true) }}
{{ ['4.7' | int, 'x' | int(3), -2.9 | int, ' 1e3' | float, 2 | float, 1 + 0.5, -7.5 % 2] }}
{{ [[3, -1] | min | abs, ['a', 'B'] | max, [1, 2] | sum, ['b', 'a', 'B'] | unique | sort | list] }}
{{ '{} {{{x}}} {}'.format(1, 'b', x=[2]) }}{{ '%s: %d%%' % ('a', 5) }}{{ 'a-b cD é' | title }}
{{ [0 < 1 <= 1, 2 < 1 < 3, 'a' < 'b', 0 is sameas false, ' a  b c '.split(none, 1)] }}
{{ dict({'z': 1}, b=2, **{'z': 3}) | tojson(sort_keys=true) }}{{ 'a\n\nb' | indent(2) }}
{% for turn in messages %}
{{ turn.get('name', turn.role) | capitalize }}
{% if turn.role == 'assistant' %}
{% generation %}{{ turn.content }}{{ eos_token }}{% endgeneration %}
{% else %}{{ turn.content }}<|open|>{% endif %}
{% endfor %}
"""


def test_jinja_as_transformers_runs_it(check_chat):
    tool = {"name": 'é"\t', "z": [], "a": {"numbers": [1, -2.0, 1e-7, 1e16], "none": None}}
    record = {"messages": CONVERSATION[3:], "tools": [tool]}
    check_chat(with_template("gpt2", EXPRESSIONS), [f"{LAST}</s>"], record)
