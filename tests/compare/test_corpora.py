"""Corpora that pyarrow, datasets and Python's compressors wrote, against `tokenizers`."""

import gzip
import json
import random
import subprocess

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

END = "<|endoftext|>"
PIECES = [
    "the ",
    "cat",
    " sat",
    "\n",
    "\r\n",
    '"',
    "\\",
    "\x00",
    "\x1f",
    "é",
    "語",
    "😀",
    "}",
    "12",
]
DRAW = random.Random(0)
TEXTS = ["".join(DRAW.choices(PIECES, k=DRAW.randint(1, 200))) for _ in range(2000)]
CHATS = [
    [{"role": "user", "content": question[:20]}, {"role": "assistant", "content": answer[:20]}]
    for question, answer in zip(TEXTS[:50], TEXTS[50:100], strict=True)
]


@pytest.fixture(scope="module")
def tokenizer():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=[END], initial_alphabet=alphabet)
    made.train_from_iterator(TEXTS[:200], trainer)
    return made


@pytest.fixture
def prepare(binary, tokenizer, tmp_path):
    """Runs `prepare --show` on some files, in order."""
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def run(*files, seq_len=512, show=10_000):
        job = {
            "model": {"config": {"model_type": "qwen3_moe"}},
            "data": {
                "train": [str(file) for file in files],
                "tokenizer": str(tmp_path / "tokenizer.json"),
                "chat_template": {"user": "Q: {content}\n", "assistant": "A: {content}" + END},
                "isolate_documents": True,
                "shuffle": False,
            },
            "training": {"seq_len": seq_len},
        }
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        command = [binary, "prepare", tmp_path / "job.yaml", "--show", str(show)]
        return subprocess.run(command, capture_output=True, timeout=300, check=False)

    return run


def shown(done):
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_every_format_gives_the_ids_of_tokenizers(prepare, tokenizer, tmp_path):
    end = tokenizer.token_to_id(END)
    ids = [i for encoded in tokenizer.encode_batch(TEXTS) for i in [*encoded.ids, end]]
    np.save(tmp_path / "ids.npy", np.array(ids, dtype=np.uint16))

    # Each file holds a part of the texts, so that one run reads them all.
    parts = (TEXTS[start : start + 250] for start in range(0, len(TEXTS), 250))
    folder = tmp_path / "parts"
    folder.mkdir()
    for name, kind, codec in [
        ("0", pa.string(), "snappy"),
        ("1", pa.large_string(), "zstd"),
        ("2", pa.dictionary(pa.int32(), pa.string()), "gzip"),
        ("3", pa.string_view(), "none"),
    ]:
        table = pa.table({"meta": [{"a": 1, "b": [2]}] * 250, "text": pa.array(next(parts), kind)})
        pq.write_table(table, folder / f"{name}.parquet", compression=codec, row_group_size=99)
    datasets.Dataset.from_dict({"text": next(parts)}).to_parquet(folder / "4.parquet")
    datasets.Dataset.from_dict({"text": next(parts)}).to_json(folder / "5.jsonl")
    with gzip.open(folder / "6.json.gz", "wt", encoding="utf-16") as file:
        json.dump([{"text": text} for text in next(parts)], file, indent=1, ensure_ascii=False)
    with pa.output_stream(folder / "7.jsonl.zst", compression="zstd") as file:
        file.write("".join(json.dumps({"text": text}) + "\r\n" for text in next(parts)).encode())

    show = len(ids) // 512
    assert shown(prepare(folder, show=show)) == shown(prepare(tmp_path / "ids.npy", show=show))


def test_chat_in_parquet_is_chat_in_json(prepare, tmp_path):
    records = [{"messages": chat, "id": i} for i, chat in enumerate(CHATS)]
    (tmp_path / "chat.json").write_text(json.dumps(records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chat.parquet")
    expected = shown(prepare(tmp_path / "chat.json", show=8))
    assert b"scored" in expected
    assert shown(prepare(tmp_path / "chat.parquet", show=8)) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", "b", None]}, "bad.parquet, row 3: the field 'text' is null"),
        ({"text": [b"a", b"caf\xe9"]}, "bad.parquet, row 2: the text is not UTF-8"),
        ({"id": [1], "content": ["a"]}, "no column 'text', but id, content"),
    ],
)
def test_a_bad_parquet_file_is_named_with_its_row(prepare, tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "bad.parquet")
    done = prepare(tmp_path / "bad.parquet")
    assert done.returncode == 2
    assert message in done.stderr.decode()
