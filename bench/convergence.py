"""Train a small Qwen3-MoE on the bytes of a text, in Switchyard and in transformers.

Both follow one recipe, but each draws its own initial weights and order of samples, so they can
agree only up to the spread between seeds. The last tenth of the text is for validation.

With --dtypes it compares Switchyard's bfloat16 with its float32 instead. A seed then gives both the
same initial weights and the same samples.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from commands import run

SEQ, WARMUP, LR, DECAY = 128, 50, 3e-3, 0.1
CONFIG: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}


class Result(NamedTuple):
    loss: float
    least_load: float  # Of any expert in the last batch, as a multiple of an even share.


def least_load(counts: Any) -> float:
    return float((np.array(counts) / np.mean(counts)).min())


def ours(args: argparse.Namespace, folder: Path, seed: int, dtype: str) -> Result:
    out = folder / f"{dtype}-{seed}"
    job = {
        "job": {"device": "cpu", "dump_folder": str(out)},
        "model": {"config": CONFIG},
        "data": {"train": str(folder / "train.npy"), "validation": str(folder / "validation.npy")},
        "training": {
            "steps": args.steps,
            "seq_len": SEQ,
            "global_batch_size": args.batch,
            "mixed_precision_param": dtype,
        },
        "optimizer": {"name": args.optimizer, "lr": LR, "weight_decay": DECAY},
        "lr_scheduler": {"warmup_steps": WARMUP},
        "validation": {"freq": args.steps},
        "debug": {"seed": seed},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    run([args.binary, "train", folder / "job.yaml"])
    metrics, validation = (
        json.loads((out / name).read_text().splitlines()[-1])
        for name in ("metrics.jsonl", "validation.jsonl")
    )
    return Result(validation["loss"], least_load(metrics["expert_load"]))


def theirs(folder: Path, steps: int, batch_size: int, seed: int) -> Result:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**CONFIG)
    )
    train, validation = (
        torch.from_numpy(np.load(folder / name)).long().unfold(0, SEQ + 1, SEQ)
        for name in ("train.npy", "validation.npy")
    )
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / WARMUP, (steps - done) / (steps - WARMUP))
    )
    epochs = steps * batch_size // len(train) + 1
    order = torch.cat([torch.randperm(len(train)) for _ in range(epochs)])
    for samples in order.split(batch_size)[:steps]:
        batch = train[samples]
        output = model(batch[:, :-1], use_cache=False, output_router_logits=True)
        loss = F.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + CONFIG["router_aux_loss_coef"] * output.aux_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        total = sum(
            F.cross_entropy(model(part[:, :-1]).logits.mT, part[:, 1:], reduction="sum").item()
            for part in validation.split(batch_size)
        )
    choices = torch.stack(output.router_logits).topk(CONFIG["num_experts_per_tok"]).indices
    counts = F.one_hot(choices, CONFIG["num_experts"]).sum((1, 2))
    return Result(total / (len(validation) * SEQ), least_load(counts.numpy()))


def show(name: str, results: list[Result]) -> None:
    losses = "  ".join(f"{result.loss:.4f}" for result in results)
    mean = statistics.mean(result.loss for result in results)
    least = min(result.least_load for result in results)
    print(f"{name:30}validation loss {losses}, mean {mean:.4f}; least load {least:.2f}", flush=True)


def show_gap(rounded: list[Result], exact: list[Result]) -> None:
    base = statistics.mean(result.loss for result in exact)
    gaps = [(a.loss - b.loss) / base for a, b in zip(rounded, exact, strict=True)]
    line = f"bfloat16's mean against float32's: {statistics.mean(gaps):+.2%}"
    if len(gaps) > 1:
        line += f", with a standard error of {statistics.stdev(gaps) / len(gaps) ** 0.5:.2%}"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--dtypes", action="store_true", help="compare bfloat16 with float32")
    parser.add_argument("--optimizer", default="AdamW", help="switchyard's")
    args = parser.parse_args()
    ids = np.fromfile(args.text, np.uint8).astype(np.int32)
    seeds = range(args.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.save(folder / "train.npy", ids[: len(ids) * 9 // 10])
        np.save(folder / "validation.npy", ids[len(ids) * 9 // 10 :])
        results = {}
        for dtype in ["float32", *["bfloat16"] * args.dtypes]:
            results[dtype] = [ours(args, folder, seed, dtype) for seed in seeds]
            show(f"switchyard, {args.optimizer}, {dtype}", results[dtype])
        if args.dtypes:
            show_gap(results["bfloat16"], results["float32"])
        else:
            peers = [theirs(folder, args.steps, args.batch, seed) for seed in seeds]
            show("transformers, AdamW, float32", peers)


if __name__ == "__main__":
    main()
