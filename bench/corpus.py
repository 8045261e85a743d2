"""Time `switchyard prepare` on corpora of several sizes, and measure its peak memory.

Ten times the text should take ten times as long, in the same memory, and a restart no time at all.
The text is made up: words drawn by Zipf's law, with a BPE tokeniser trained on them.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing import Process
from pathlib import Path

from commands import Finished, measure

FORMATS = ["txt", "jsonl", "jsonl.zst", "parquet"]
WORDS = 200_000
WORDS_PER_BATCH = 200_000


def batches(megabytes: float) -> Iterator[list[str]]:
    """Lists of documents, of that size in all."""
    import numpy as np

    random = np.random.default_rng(0)
    letters = np.array(list("eeeettaaooiinnsshhrrdlcumwfgypbvké"))
    words = np.array(
        ["".join(random.choice(letters, 2 + rank.bit_length() // 3)) for rank in range(WORDS)],
        dtype=object,
    )
    words[5::13] += ",\n"
    chances = 1 / np.arange(1, WORDS + 1)
    left = megabytes * 1e6
    while left > 0:
        drawn = random.choice(words, WORDS_PER_BATCH, p=chances / chances.sum())
        ends = np.sort(random.integers(WORDS_PER_BATCH, size=WORDS_PER_BATCH // 500))
        documents = [" ".join(part) for part in np.split(drawn, ends)]
        left -= sum(len(document.encode()) for document in documents)
        yield documents


def write_tokenizer(path: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(batches(5), trainer)
    tokenizer.save(str(path))


def write_corpus(path: Path, megabytes: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            for documents in batches(megabytes):
                writer.write_table(pa.table({"text": documents}))
        return
    with pa.output_stream(path) as file:  # It compresses as the name says.
        for documents in batches(megabytes):
            if path.suffix != ".txt":
                documents = [json.dumps({"text": text}, ensure_ascii=False) for text in documents]
            file.write(("\n".join(documents) + "\n").encode())


def finish(process: Process) -> None:
    """A child's peak memory starts at its parent's, so this process leaves all work to others."""
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(1)


def prepare_twice(program: str, tokenizer: Path, kind: str, megabytes: float) -> list[Finished]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = folder / f"corpus.{kind}"
        finish(Process(target=write_corpus, args=(corpus, megabytes)))
        data = {"train": str(corpus), "tokenizer": str(tokenizer), "cache_dir": name}
        job = {"model": {"config": {"model_type": "qwen3_moe"}}, "data": data}
        (folder / "job.yaml").write_text(json.dumps(job))
        return [measure([program, "prepare", str(folder / "job.yaml")]) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the switchyard program")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["txt", "jsonl"])
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; default: train one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = args.tokenizer or Path(folder) / "tokenizer.json"
        if not args.tokenizer:
            finish(Process(target=write_tokenizer, args=(tokenizer,)))
        print(f"{len(os.sched_getaffinity(0))} cores. Net is the first run less the restart.")
        print(
            "format         MB  first s  restart s    net s  net ratio   MB/s  net CPU s  peak MB"
        )
        for kind in args.formats:
            nets = []
            for megabytes in args.megabytes:
                first, again = prepare_twice(args.program, tokenizer, kind, megabytes)
                nets.append(first.seconds - again.seconds)
                print(
                    f"{kind:10} {megabytes:6.0f} {first.seconds:8.2f} {again.seconds:10.2f} "
                    f"{nets[-1]:8.2f} {nets[-1] / nets[0]:10.1f} {megabytes / nets[-1]:6.1f} "
                    f"{first.cpu_seconds - again.cpu_seconds:10.2f} {first.peak_mb:8.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
