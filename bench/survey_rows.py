"""The survey's table, ROWS, and the functions that measure its entries. A feature adds an entry."""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import checkpoints
import layouts
import numpy as np
import tokenizer
from commands import measure, run
from shapes import CONFIGS, WARMUP_STEPS, Shape
from survey_inputs import SIZES, Inputs
from tokenizers import Tokenizer
from train import write_job

Measure = Callable[[Inputs], float]

STEPS = WARMUP_STEPS + 3
EVAL_SEQ = 512
NEW_TOKENS = 48
CALIBRATION = ["--nsamples=8", "--seqlen=64", "--batch-size=2"]
GROUPS = ["--bits=4", "--group-size=32"]
# transformers knows Kimi K2 only as DeepSeek-V3.
FAMILIES = sorted({path.stem for path in CONFIGS.glob("small/*.yaml")} - {"kimi_k2"})
PIPELINE = "pipeline_parallel_degree: 2, pipeline_parallel_schedule: "
LAYOUTS = {
    **{name.replace(", ", "+").replace(" ", "-"): k for name, k in layouts.LAYOUTS.items() if k},
    "pipeline+interleaved": PIPELINE + "Interleaved1F1B",
    "pipeline+gpipe": PIPELINE + "GPipe",
}
# The iterations on each block, which are a tenth of the recipe's own.
RECIPES = {"rtn": 0, "opt_rtn": 0, "light": 5, "default": 20, "best": 20}
FORMATS = {
    "auto_round": "W4A16G32",
    "auto_gptq": "W4A16G32",
    "auto_awq": "W4A16G32",
    "llm_compressor": "W8A8",
    "fp8": "FP8_BLOCK",
    "mxfp4": "MXFP4A16",
    "fake": "NVFP4",
}
GGUF_TYPES = ["f16", "q8_0", "q6_k", "q4_1", "q4_0", "q4_k", "q4_k_m"]


@dataclass(frozen=True)
class Alternative:
    name: str
    measure: Measure


@dataclass(frozen=True)
class Row:
    name: str
    unit: str  # "s" for the seconds of a whole command or of a wait, or else a rate.
    ours: Measure
    peer: Alternative | None = None
    sizes: Sequence[str] = tuple(SIZES)


def start_up(words: list[str], status: int, inputs: Inputs) -> float:
    return min(measure([inputs.binary, *words], status=status).seconds for _ in range(3))


def tokenize(inputs: Inputs) -> float:
    seconds, _ = tokenizer.ours(str(inputs.binary), inputs.tokenizer, inputs.pieces)
    return len(inputs.text) / tokenizer.MB / seconds


def tokenize_in_library(inputs: Inputs) -> float:
    library = Tokenizer.from_file(str(inputs.tokenizer / "tokenizer.json"))
    return len(inputs.text) / tokenizer.MB / tokenizer.theirs(library, inputs.pieces)[0]


def prepare(inputs: Inputs) -> float:
    flags = [f"--data.train={inputs.corpus}", f"--data.cache_dir={inputs.new_folder()}"]
    return inputs.switchyard("prepare", inputs.text_job(), *flags).seconds


def prepare_in_datasets(inputs: Inputs) -> float:
    return inputs.peers.call("prepare", inputs.corpus, inputs.tokenizer, inputs.new_folder())


def plan(inputs: Inputs) -> float:
    """The large input is a shipped job of 30B parameters on eight GPUs."""
    words = [CONFIGS / "qwen3_30b_a3b.yaml", "--world-size=8", "--gpu=h100"]
    return inputs.switchyard(
        "plan", *words if inputs.size.name == "large" else [inputs.text_job()]
    ).seconds


def train(
    inputs: Inputs, *flags: str, shape: Shape | None = None, ranks: int = 1, program: str = ""
) -> float:
    job = write_job(inputs.new_folder(), shape or inputs.shape(), STEPS)
    binary = inputs.binary.with_name(program) if program else inputs.binary
    return layouts.train(str(binary), job, ranks, list(flags)).tokens_per_second


def train_with(*flags: str, ranks: int = 1, program: str = "") -> Measure:
    return lambda inputs: train(inputs, *flags, ranks=ranks, program=program)


def training_row(name: str, shape: Callable[[Inputs], Shape]) -> Row:
    peer = Alternative("transformers, eager", lambda i: i.peers.call("train", shape(i)))
    return Row(name, "tokens/s", lambda i: train(i, shape=shape(i)), peer)


def long_shape(inputs: Inputs) -> Shape:
    config = inputs.shape().config | {"num_hidden_layers": 1}
    return Shape(config, inputs.size.long_seq, batch=1)


def tune_on_chats(inputs: Inputs) -> float:
    shape = inputs.shape()
    data = {"train": inputs.chats, "chat_template": "chatml", "cache_dir": inputs.scratch}
    job = {
        "job": {"device": "cpu"},
        "model": {"path": inputs.model},
        "data": data,
        "training": {"steps": STEPS, "seq_len": 256, "global_batch_size": shape.tokens // 256},
        "optimizer": {"lr": 1e-5},
        "lr_scheduler": {"warmup_steps": 0},
        "metrics": {"log_freq": 1},
    }
    file = inputs.write("job.yaml", json.dumps(job, default=str))
    return layouts.train(str(inputs.binary), file, 1, []).tokens_per_second


def tune_in_trl(inputs: Inputs) -> float:
    sizes = STEPS, inputs.shape().tokens
    return inputs.peers.call(
        "tune_on_chats", inputs.model, inputs.chats, *sizes, inputs.new_folder()
    )


def save(mode: str, inputs: Inputs) -> float:
    folder = inputs.new_folder()
    seconds, _ = checkpoints.time_saves(str(inputs.binary), inputs.text_job(), folder, mode)
    shutil.rmtree(folder)
    return seconds


def save_in_torch(inputs: Inputs) -> float:
    return inputs.peers.call("save", inputs.shape(), inputs.new_folder() / "state.pt")


def resume(inputs: Inputs) -> float:
    """From the command's start to the end of one more step."""
    folder = inputs.new_folder()
    shutil.copytree(inputs.finished_run() / "checkpoint", folder / "checkpoint")
    flags = ["--training.steps=4", "--checkpoint={enable: false, allow_changes: [training.steps]}"]
    return inputs.switchyard(
        "train", inputs.text_job(), "--job.dump_folder", folder, *flags
    ).seconds


def export(inputs: Inputs) -> float:
    folder, out = inputs.finished_run(), inputs.new_folder()
    return inputs.switchyard("export", folder, "--output_dir", out).seconds


def quantize(inputs: Inputs, model: Path, *flags: str) -> tuple[float, Path]:
    """Returns the command's seconds and its output folder."""
    out = inputs.new_folder()
    words = ["--model", model, "--dataset", inputs.short_text, "--output_dir", out, "--device=cpu"]
    words += [*CALIBRATION, "--eval_nsamples=2"]
    return inputs.switchyard("quantize", *words, *flags).seconds, out


def run_recipe(recipe: str, inputs: Inputs) -> float:
    flags = [f"--recipe={recipe}", f"--iters={RECIPES[recipe]}"]
    flags += ["--model_iters=10"] * (recipe == "best")
    return quantize(inputs, inputs.model, *GROUPS, *flags)[0]


def run_auto_round(recipe: str, inputs: Inputs) -> float:
    flags = [f"--model={inputs.model}", f"--text={inputs.short_text}", "--format=auto_round"]
    flags += [f"--out={inputs.new_folder()}", f"--iters={RECIPES[recipe]}"]
    return inputs.peers.call("quantize", [*flags, *GROUPS, *CALIBRATION])


def write_format(name: str, inputs: Inputs) -> float:
    model = inputs.finished_run("gpt_oss") / "model" if name == "mxfp4" else inputs.model
    flags = ["--recipe=rtn", f"--format={name}", f"--scheme={FORMATS[name]}"]
    return quantize(inputs, model, *flags)[0]


def gguf(inputs: Inputs, kind: str, model: Path) -> tuple[float, Path]:
    """Without data, like llama-quantize, which searches for a K-quant's scales and no others."""
    out = inputs.new_folder()
    flags = [f"--recipe={'opt_rtn' if '_k' in kind else 'rtn'}", f"--format=gguf:{kind}"]
    done = inputs.switchyard(
        "quantize", "--model", model, "--output_dir", out, "--device=cpu", *flags
    )
    return done.seconds, out / "model.gguf"


def gguf_row(name: str, kind: str, model: Callable[[Inputs], Path]) -> Row:
    def theirs(inputs: Inputs) -> float:
        source = inputs.once(gguf, "f16", model(inputs))[1]
        out = inputs.new_folder() / "model.gguf"
        their_kind = "q4_k_s" if kind == "q4_k" else kind
        return measure([inputs.llama_cpp / "llama-quantize", source, out, their_kind]).seconds

    peer = Alternative("llama-quantize", theirs)
    return Row(name, "s", lambda inputs: inputs.once(gguf, kind, model(inputs))[0], peer)


def packed(inputs: Inputs) -> Path:
    return quantize(inputs, inputs.pretrained, "--recipe=rtn", *GROUPS)[1]


def eval_ids(inputs: Inputs) -> Path:
    ids = inputs.new_folder() / "ids.npy"
    inputs.switchyard(
        "tokenize", "--tokenizer", inputs.pretrained, "--output", ids, inputs.short_text
    )
    np.save(ids, np.load(ids)[: inputs.size.eval_tokens + 1])
    return ids


def evaluate(inputs: Inputs, model: Path) -> float:
    flags = ["--dataset", inputs.once(eval_ids), "--seqlen", EVAL_SEQ, "--device=cpu"]
    return inputs.size.eval_tokens / inputs.switchyard("eval", "--model", model, *flags).seconds


def evaluate_in_transformers(inputs: Inputs) -> float:
    return inputs.peers.call("evaluate", inputs.pretrained, inputs.once(eval_ids), EVAL_SEQ)


def generate(inputs: Inputs, model: Path) -> dict[str, tuple[int, float]]:
    """The number of tokens and their rate, for "prompt" and for "decoding"."""
    flags = [f"--prompt={inputs.text[: inputs.size.prompt_bytes]}", "--temperature=0", "--timings"]
    flags += [f"--max-new-tokens={NEW_TOKENS}", "--device=cpu"]
    log = inputs.switchyard("generate", "--model", model, *flags).log
    lines = re.findall(r"(prompt|decoding): (\d+) tokens .* ([\d.]+) tokens/s", log)
    return {part: (int(tokens), float(rate)) for part, tokens, rate in lines}


def generating_row(weights: str, part: str) -> Row:
    def ours(inputs: Inputs) -> Any:
        model = inputs.pretrained if weights == "float" else inputs.once(packed)
        return inputs.once(generate, model)[part]

    def theirs(inputs: Inputs) -> float:
        file = inputs.once(gguf, "f16" if weights == "float" else "q4_0", inputs.pretrained)[1]
        tokens = ours(inputs)[0]
        counts = ["-p", tokens, "-n", 0] if part == "prompt" else ["-p", 0, "-n", tokens]
        flags = ["-m", file, "-t", len(os.sched_getaffinity(0)), "-r", 1, "-o", "json", *counts]
        return float(json.loads(run([inputs.llama_cpp / "llama-bench", *flags]))[0]["avg_ts"])

    peer = Alternative("llama-bench", theirs)
    return Row(f"generate/{weights}-{part}", "tokens/s", lambda i: ours(i)[1], peer)


def own_module(is_warm: bool, inputs: Inputs) -> float:
    cache = {"SWITCHYARD_CACHE": str(inputs.new_folder())}
    program = inputs.binary.with_name("own_module")
    return [measure([program], cache).seconds for _ in range(1 + is_warm)][-1]


def once(name: str, function: Measure) -> Alternative:
    """An alternative that several rows share."""
    return Alternative(name, lambda inputs: inputs.once(function))


ONE_PROCESS = once("Our default on one process", train_with())
CHECKPOINTING = once(
    "transformers, eager, checkpointing", lambda i: i.peers.call("train", i.shape(), True)
)
TORCH_SAVE = once("torch.save", save_in_torch)
FLOAT_EVAL = once("transformers, floats", evaluate_in_transformers)
OWN_MIXER = "--model.config.model_type=conv_moe"
SMALL, LARGE, BOTH = ["small"], ["large"], list(SIZES)

ROWS = [
    Row("start/version", "s", partial(start_up, ["--version"], 0), sizes=SMALL),
    Row("start/help", "s", partial(start_up, ["train", "--help"], 0), sizes=SMALL),
    Row("start/mistake", "s", partial(start_up, ["train", "--training.stpes=1"], 2), sizes=SMALL),
    Row("tokenize", "MB/core-s", tokenize, Alternative("tokenizers", tokenize_in_library)),
    Row("prepare", "s", prepare, Alternative("datasets", prepare_in_datasets)),
    Row("plan", "s", plan),
    *(training_row(f"train/{name}", partial(Inputs.shape, family=name)) for name in FAMILIES),
    training_row("train/long-sequences", long_shape),
    Row("train/short-chats", "tokens/s", tune_on_chats, Alternative("TRL", tune_in_trl)),
    *(
        Row(f"optimizer/{name}", "tokens/s", train_with(f"--optimizer.name={name}"), ONE_PROCESS)
        for name in ("AdamW", "Muon")
    ),
    *(
        Row(
            f"layout/{name}",
            "tokens/s",
            train_with(f"--parallelism={{{keys}}}", ranks=2),
            ONE_PROCESS,
        )
        for name, keys in LAYOUTS.items()
    ),
    *(
        Row(
            f"checkpointing/{mode}",
            "tokens/s",
            train_with(f"--activation_checkpoint.mode={mode}"),
            CHECKPOINTING,
        )
        for mode in ("selective", "memory_budget", "full")
    ),
    Row("save/blocking", "s", partial(save, "disabled"), TORCH_SAVE),
    Row("save/async", "s", partial(save, "async"), TORCH_SAVE),
    Row("resume", "s", resume),
    Row("export", "s", export),
    *(
        Row(
            f"recipe/{name}",
            "s",
            partial(run_recipe, name),
            Alternative("auto-round", partial(run_auto_round, name))
            if name in ("rtn", "default")
            else None,
        )
        for name in RECIPES
    ),
    *(
        # The small model's matrices are smaller than FP8's blocks.
        Row(
            f"format/{name}",
            "s",
            partial(write_format, name),
            sizes=LARGE if name == "fp8" else BOTH,
        )
        for name in FORMATS
    ),
    *(gguf_row(f"gguf/{kind}", kind, lambda i: i.model) for kind in GGUF_TYPES),
    *(
        replace(gguf_row(f"gguf/pretrained-{kind}", kind, lambda i: i.pretrained), sizes=LARGE)
        for kind in ("f16", "q4_0")
    ),
    Row("eval/float", "tokens/s", lambda i: evaluate(i, i.pretrained), FLOAT_EVAL),
    Row("eval/packed", "tokens/s", lambda i: evaluate(i, i.once(packed)), FLOAT_EVAL),
    *(generating_row(w, part) for w in ("float", "packed") for part in ("prompt", "decoding")),
    Row("compile/own-module-cold", "s", partial(own_module, False), sizes=SMALL),
    Row("compile/own-module-warm", "s", partial(own_module, True), sizes=SMALL),
    Row(
        "compile/own-mixer",
        "tokens/s",
        train_with(OWN_MIXER, program="own_mixer"),
        Alternative(
            "The same, eager", train_with(OWN_MIXER, "--compile.enable=false", program="own_mixer")
        ),
    ),
]
