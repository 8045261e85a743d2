"""What a user would run in place of each of the survey's rows. Imports are never timed.

Training is eager, since compiling every model would take an hour; train.py times the compiled peer.
"""

import argparse
import os
import statistics
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peer_train
import torch
import transformers
from peer_tuning import HAS_BFLOAT16
from shapes import Shape
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

DTYPES = ["float32", *["bfloat16"] * HAS_BFLOAT16]

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def new_model(shape: Shape) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape.config, use_cache=False)
    return AutoModelForCausalLM.from_config(config).train()


def prepare(corpus: Path, tokenizer_folder: Path, cache: Path) -> float:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    start = time.perf_counter()
    records = datasets.Dataset.from_json(str(corpus), cache_dir=str(cache))
    records.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        remove_columns="text",
    )
    return time.perf_counter() - start


def train(shape: Shape, checkpointing: bool = False) -> float:
    """Tokens per second in the second step, in the faster dtype."""

    def seconds(dtype: str) -> float:
        model = new_model(shape)
        if checkpointing:
            model.gradient_checkpointing_enable()
        settings = argparse.Namespace(precision=dtype, mode="eager", stock=False)
        return min(timeit.repeat(peer_train.build_step(model, shape, settings), number=1, repeat=2))

    return shape.tokens / min(map(seconds, DTYPES))


def tune_on_chats(model: Path, chats: Path, steps: int, tokens: int, out: Path) -> float:
    """Tokens per second without padding, at about `tokens` in a step."""
    import trl

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    records = datasets.Dataset.from_json(str(chats), cache_dir=str(out))
    texts = tokenizer.apply_chat_template(list(records["messages"]), tokenize=False)
    length = statistics.mean(map(len, tokenizer(texts).input_ids))
    settings = trl.SFTConfig(
        output_dir=str(out),
        max_steps=steps,
        per_device_train_batch_size=round(tokens / length),
        use_cpu=True,
        bf16=HAS_BFLOAT16,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        str(model), settings, train_dataset=records, processing_class=tokenizer
    )
    seconds = float(trainer.train().metrics["train_runtime"])
    return float(steps * settings.per_device_train_batch_size * length / seconds)


def save(shape: Shape, file: Path) -> float:
    """Seconds to write and sync the weights and AdamW's two moments."""
    weights = new_model(shape).state_dict()
    state = [{name: tensor.clone() for name, tensor in weights.items()} for _ in range(3)]
    start = time.perf_counter()
    with file.open("wb") as output:
        torch.save(state, output)
        output.flush()
        os.fsync(output.fileno())
    seconds = time.perf_counter() - start
    file.unlink()
    return seconds


def quantize(flags: list[str]) -> float:
    import peer_quantize

    return peer_quantize.quantize(peer_quantize.parse_args(flags))


@torch.inference_mode()
def evaluate(folder: Path, ids: Path, seq: int) -> float:
    """Tokens per second, with loading, in the faster dtype."""
    windows = torch.from_numpy(np.load(ids)).long().unfold(0, seq + 1, seq)

    def score(dtype: str) -> None:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for window in windows.split(1):
            peer_train.cross_entropy(model(window[:, :-1], use_cache=False).logits, window[:, 1:])

    seconds = (timeit.timeit(partial(score, dtype), number=1) for dtype in DTYPES)
    return len(windows) * seq / min(seconds)
