"""Corpora that pyarrow, datasets and Python's compressors wrote, against `tokenizers`."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import subprocess

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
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

    def run(*files, seq_len=512, show=10_000, **data):
        job = {
            "model": {"config": {"model_type": "qwen3_moe"}},
            "data": {
                "train": [str(file) for file in files],
                "tokenizer": str(tmp_path / "tokenizer.json"),
                "chat_template": {"user": "Q: {content}\n", "assistant": "A: {content}" + END},
                "isolate_documents": True,
                "shuffle": False,
                **data,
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
    parts = (TEXTS[start : start + 200] for start in range(0, len(TEXTS), 200))
    folder = tmp_path / "parts"
    folder.mkdir()
    for name, kind, codec in [
        ("0", pa.string(), "snappy"),
        ("1", pa.large_string(), "zstd"),
        ("2", pa.dictionary(pa.int32(), pa.string()), "gzip"),
        ("3", pa.string_view(), "none"),
    ]:
        table = pa.table({"meta": [{"a": 1, "b": [2]}] * 200, "text": pa.array(next(parts), kind)})
        pq.write_table(table, folder / f"{name}.parquet", compression=codec, row_group_size=99)
    datasets.Dataset.from_dict({"text": next(parts)}).to_parquet(folder / "4.parquet")
    datasets.Dataset.from_dict({"text": next(parts)}).to_json(folder / "5.jsonl")
    with gzip.open(folder / "6.json.gz", "wt", encoding="utf-16") as file:
        json.dump([{"text": text} for text in next(parts)], file, indent=1, ensure_ascii=False)
    with pa.output_stream(folder / "7.jsonl.zst", compression="zstd") as file:
        file.write("".join(json.dumps({"text": text}) + "\r\n" for text in next(parts)).encode())
    pyarrow.feather.write_feather(pa.table({"text": next(parts)}), folder / "8.arrow", chunksize=70)
    with gzip.open(folder / "9.csv.gz", "wt", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(next(parts))])

    show = len(ids) // 512
    assert shown(prepare(folder / "**", show=show)) == shown(
        prepare(tmp_path / "ids.npy", show=show)
    )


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
        ({"text": [b"a", b"caf\xe9"]}, "bad.parquet, row 2: byte 0xE9 is not UTF-8"),
        ({"id": [1], "content": ["a"]}, "but has 'id', 'content'"),
        (
            {"messages": CHATS[:1], "image": [{"bytes": b"\x89PNG", "path": None}]},
            "row 1: the record has 'image'",
        ),
        ({"prompt": ["a"], "completion": ["b"], "label": [False]}, "preference record"),
    ],
)
def test_a_bad_parquet_file_is_named_with_its_row(prepare, tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "bad.parquet")
    done = prepare(tmp_path / "bad.parquet")
    assert done.returncode == 2
    assert message in done.stderr.decode()


def test_values_in_a_tool_call_are_written_as_in_json(prepare, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}"
        + END
        + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    values = {
        "whole": (pa.array([2.0]), 2.0),
        "single": (pa.array([0.1], pa.float32()), 0.1),
        "price": (pa.array([decimal.Decimal("1.5")]), 1.5),
        "when": (
            pa.array([datetime.datetime.fromisoformat("2024-05-01T10:30:00")]),
            "2024-05-01T10:30:00",
        ),
        "day": (pa.array([datetime.date(2024, 5, 1)]), "2024-05-01"),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "json": (pa.array(['{"a":\n[1, "b"]}'], pa.json_()), {"a": [1, "b"]}),
    }

    def struct(**fields):
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))

    def one_list(items):
        return pa.ListArray.from_arrays([0, len(items)], items)

    arguments = struct(**{name: array for name, (array, _) in values.items()})
    calls = one_list(struct(function=struct(name=pa.array(["f"]), arguments=arguments)))
    answer = one_list(struct(role=pa.array(["assistant"]), tool_calls=calls))
    pq.write_table(pa.table({"prompt": ["Q"], "completion": answer}), tmp_path / "a.parquet")
    expected = json.dumps({name: value for name, (_, value) in values.items()})
    done = prepare(
        tmp_path / "a.parquet", show=1, chat_template={"file": str(tmp_path / "t.jinja")}
    )
    assert json.dumps("f" + expected + END).encode() in shown(done)


def test_what_datasets_saves_is_read_as_its_records(prepare, tmp_path):
    # Turns that differ in their keys make it store them as arrow.json.
    records = [{"messages": [*chat, chat[0], {**chat[1], "weight": 0}]} for chat in CHATS]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    dataset = datasets.Dataset.from_json(
        str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "cache")
    )
    dataset.to_parquet(tmp_path / "a.parquet")
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([3, 4]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda record: {"n": 1})  # Leaves a copy there.
    expected = shown(prepare(tmp_path / "a.jsonl", show=20))
    for name in ("a.parquet", "saved", "saved/train"):
        assert shown(prepare(tmp_path / name, show=20)) == expected


CARD = """---
configs:
- config_name: other
  data_files: train.jsonl
- config_name: default
  data_files:
  - split: train
    path: [b/*.jsonl, a/**/x.jsonl]
  - split: test
    path: test.jsonl
---
"""


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b/c.jsonl config.json .hidden/d.jsonl __pycache__/e.jsonl",
        "my_train-1.jsonl training.jsonl val2.jsonl test.jsonl pretrain.jsonl",
        "en/train/test.jsonl en/dev_set/a.jsonl train.jsonl",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl train.jsonl",
        "README.md train.jsonl test.jsonl a/x.jsonl a/deep/x.jsonl a/y.jsonl b/z.jsonl",
    ],
)
def test_a_folder_gives_the_train_split_of_datasets(prepare, tmp_path, names):
    for name in names.split():
        path = tmp_path / "set" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        record = json.dumps({"prompt": name, "completion": "!"})
        path.write_text(CARD if name == "README.md" else record)
    theirs = datasets.load_dataset(
        str(tmp_path / "set"), split="train", cache_dir=str(tmp_path / "cache")
    )
    theirs.to_json(tmp_path / "theirs.jsonl")
    assert shown(prepare(tmp_path / "set", show=1)) == shown(
        prepare(tmp_path / "theirs.jsonl", show=1)
    )


ROWS = [("NA", " 007"), ('say "hi", then; go', "two\nlines"), ("é\t|", "text")]


def table(header=("id", "prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *((i, *row) for i, row in enumerate(ROWS))])
    return text.getvalue()


def test_a_table_is_read_however_a_spreadsheet_saved_it(prepare, tmp_path):
    forms = [
        table().encode("utf-8-sig"),
        table(delimiter="\t").encode("utf-16"),
        table(delimiter=";", lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
        table(header=("", " Prompt", "COMPLETION "), delimiter="|").rstrip().encode(),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
        ("sep=;\nText\n\n" + table(delimiter=";") + ";;\n \n").encode(),
        ("Exported,2024\n" + table().replace("\r\n", ",\n\n")).encode(),
    ]
    for number, content in enumerate(forms):
        (tmp_path / f"{number}.csv").write_bytes(content)
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in ROWS] * len(forms)
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert shown(prepare(tmp_path / "*.csv", show=2)) == shown(prepare(tmp_path / "a.json", show=2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('n,text\n1,"a\nb"\n2,c,d\n', "a.csv:4: the header has 2 cells, but this row has 3"),
        ('n,text\n1,"Go," he said\n', "a.csv:2: a quote is out of place"),
        ('n,text\n1,a\n2,"cut sho', "a.csv:3: a quote is out of place or never closes"),
        ("prompt,completion\na,\n", "a.csv:2: the field 'completion' is null or blank"),
        ("kind,body\ntext,words\n", "but has 'kind', 'body'"),
        ("text,text\na,b\n", "more than one column is named 'text'"),
    ],
)
def test_a_bad_table_is_named_with_its_line(prepare, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    done = prepare(tmp_path / "a.csv")
    assert done.returncode == 2
    assert message in done.stderr.decode()


def test_cells_that_need_no_quotes_keep_their_commas_and_quotes(prepare, tmp_path):
    (tmp_path / "a.csv").write_text("text\none, two\n")
    (tmp_path / "b.tsv").write_text('n\ttext\n1\t"Go," he said\n2\t"open\n3\t\n4\tend\n')
    (tmp_path / "c.json").write_text(json.dumps(["one, two", '"Go," he said', '"open', "end"]))
    expected = shown(prepare(tmp_path / "c.json", seq_len=1, show=40))
    assert shown(prepare(tmp_path / "*.?sv", seq_len=1, show=40)) == expected
