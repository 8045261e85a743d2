"""What the survey's rows run on. Each input is made when a row first asks for it."""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self
from unittest import mock

import tokenizer_families
from commands import Finished, measure
from peer_tuning import Peer, environment_of
from shapes import Shape, model_folder, small_job
from tokenizer import MB, PIECE, python_source

WIDTH_KEYS = [
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
]


@dataclass(frozen=True)
class Size:
    name: str
    widening: int  # Of the models in configs/small/.
    vocab: int
    seq: int
    batch: int
    long_seq: int
    corpus_bytes: int
    eval_tokens: int
    prompt_bytes: int


SIZES = {
    size.name: size
    for size in (
        Size("small", 1, 2016, 96, 4, 1536, MB // 4, 1024, 300),
        Size("large", 4, 6016, 200, 6, 3072, 10 * MB, 2048, 1500),
    )
}


def call_peer(function: str, *arguments: object) -> float:
    import survey_peers  # Only the peers' process loads PyTorch.

    os.dup2(2, 1)  # Standard output is the table's.
    return float(getattr(survey_peers, function)(*arguments))


class PeerProcess:
    """One process for all Python peers, which so pay for their imports once and untimed."""

    def __init__(self) -> None:
        self.pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool:
            self.pool.shutdown()

    def call(self, function: str, *arguments: object) -> float:
        """Calls a function of survey_peers.py, with the tuned peer's allocator and MKL code."""
        with mock.patch.dict(os.environ, environment_of(Peer())):
            self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            future = self.pool.submit(call_peer, function, *arguments)
        try:
            return future.result()
        except BrokenProcessPool:
            self.pool = None
            raise


class Inputs:
    def __init__(
        self, args: argparse.Namespace, size: Size, scratch: Path, peers: PeerProcess
    ) -> None:
        self.binary: Path = args.binary
        self.llama_cpp: Path = args.llama_cpp
        self.pretrained_name: str = args.model
        self.size, self.scratch, self.peers = size, scratch, peers
        # For what several rows share, such as the figure of a baseline.
        self.once: Callable[..., Any] = cache(lambda function, *more: function(self, *more))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def write(self, name: str, text: str) -> Path:
        path = self.new_folder() / name
        path.write_text(text)
        return path

    def switchyard(self, *words: object) -> Finished:
        return measure([self.binary, *words])

    def shape(self, family: str = "qwen3_moe") -> Shape:
        config = small_job(family).config
        config.pop("router_aux_loss_coef", None)  # Neither side trains with a balancing loss.
        if config.pop("mlp_only_layers", None):  # GGUF has no place for such a dense layer.
            del config["intermediate_size"]
        wider = {key: config[key] * self.size.widening for key in WIDTH_KEYS if key in config}
        config |= {**wider, "vocab_size": self.size.vocab, "max_position_embeddings": 4096}
        return Shape(config, self.size.seq, self.size.batch)

    @cached_property
    def text(self) -> str:
        return python_source(self.size.corpus_bytes)

    @cached_property
    def pieces(self) -> list[str]:
        return [self.text[at : at + PIECE] for at in range(0, len(self.text), PIECE)]

    @cached_property
    def corpus(self) -> Path:
        lines = (json.dumps({"text": piece}) + "\n" for piece in self.pieces)
        return self.write("corpus.jsonl", "".join(lines))

    @cached_property
    def short_text(self) -> Path:
        return self.write("short.txt", self.text[: MB // 10])

    @cached_property
    def chats(self) -> Path:
        """Conversations of two turns, each of 20 to 120 characters."""
        rng = random.Random(0)

        def turn(role: str) -> dict[str, str]:
            start = rng.randrange(len(self.text) - 120)
            return {"role": role, "content": "> " + self.text[start : start + rng.randint(20, 120)]}

        chats = ({"messages": [turn("user"), turn("assistant")]} for _ in range(400))
        return self.write("chats.jsonl", "".join(json.dumps(chat) + "\n" for chat in chats))

    @cached_property
    def tokenizer(self) -> Path:
        lines = self.text[:MB].splitlines(keepends=True)
        spare = 16  # Rows of the embedding, for the special tokens that transformers adds.
        trained = tokenizer_families.train("qwen", lines, self.size.vocab - spare)
        folder = self.write("tokenizer.json", trained.to_str()).parent
        settings = {"eos_token": tokenizer_families.END, "tokenizer_class": "Qwen2Tokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    def text_job(self, family: str = "qwen3_moe") -> Path:
        """Three steps on text, so that the model has a tokeniser."""
        shape = self.shape(family)
        data = {"train": self.short_text, "tokenizer": self.tokenizer, "cache_dir": self.scratch}
        job = {
            "job": {"device": "cpu"},
            "model": {"config": shape.config},
            "data": data,
            "training": {"steps": 3, "seq_len": shape.seq, "global_batch_size": shape.batch},
            "lr_scheduler": {"warmup_steps": 0},
        }
        return self.write("job.yaml", json.dumps(job, default=str))

    def finished_run(self, family: str = "qwen3_moe") -> Path:
        """The folder of a run of text_job(), with its checkpoint and its model."""
        return Path(self.once(train_on_text, family))

    @property
    def model(self) -> Path:
        return self.finished_run() / "model"

    @cached_property
    def pretrained(self) -> Path:
        return model_folder(self.pretrained_name) if self.size.name == "large" else self.model


def train_on_text(inputs: Inputs, family: str) -> Path:
    folder = inputs.new_folder()
    inputs.switchyard("train", inputs.text_job(family), "--job.dump_folder", folder)
    return folder
