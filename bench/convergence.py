"""Train a small Qwen3-MoE on the bytes of a text, in Switchyard and in transformers.

Both follow one recipe, but each draws its own initial weights and order of samples, so they can
agree only up to the spread between seeds. The last tenth of the text is for validation.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers

SEQ, BATCH, WARMUP, LR, DECAY = 128, 16, 50, 3e-3, 0.1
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


def ours(binary: str, folder: Path, steps: int, seed: int, optimizer: str) -> Result:
    out = folder / f"{optimizer}{seed}"
    job = {
        "job": {"device": "cpu", "dump_folder": str(out)},
        "model": {"config": CONFIG},
        "data": {"train": str(folder / "train.npy"), "validation": str(folder / "validation.npy")},
        "training": {"steps": steps, "seq_len": SEQ, "global_batch_size": BATCH},
        "optimizer": {"name": optimizer, "lr": LR, "weight_decay": DECAY},
        "lr_scheduler": {"warmup_steps": WARMUP},
        "validation": {"freq": steps},
        "debug": {"seed": seed},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    subprocess.run([binary, "train", folder / "job.yaml"], capture_output=True, check=True)
    metrics, validation = (
        json.loads((out / name).read_text().splitlines()[-1])
        for name in ("metrics.jsonl", "validation.jsonl")
    )
    return Result(validation["loss"], least_load(metrics["expert_load"]))


def theirs(folder: Path, steps: int, seed: int) -> Result:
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
    order = torch.cat([torch.randperm(len(train)) for _ in range(steps * BATCH // len(train) + 1)])
    for samples in order.split(BATCH)[:steps]:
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
            for part in validation.split(BATCH)
        )
    choices = torch.stack(output.router_logits).topk(CONFIG["num_experts_per_tok"]).indices
    counts = F.one_hot(choices, CONFIG["num_experts"]).sum((1, 2))
    return Result(total / (len(validation) * SEQ), least_load(counts.numpy()))


def show(name: str, results: list[Result]) -> None:
    losses = "  ".join(f"{result.loss:.4f}" for result in results)
    mean = statistics.mean(result.loss for result in results)
    least = min(result.least_load for result in results)
    print(f"{name:22}validation loss {losses}, mean {mean:.4f}; least load {least:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--optimizer", default="AdamW", help="switchyard's")
    args = parser.parse_args()
    ids = np.fromfile(args.text, np.uint8).astype(np.int32)
    seeds = range(args.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.save(folder / "train.npy", ids[: len(ids) * 9 // 10])
        np.save(folder / "validation.npy", ids[len(ids) * 9 // 10 :])
        results = [ours(args.binary, folder, args.steps, seed, args.optimizer) for seed in seeds]
        show(f"switchyard, {args.optimizer}", results)
        show("transformers, AdamW", [theirs(folder, args.steps, seed) for seed in seeds])


if __name__ == "__main__":
    main()
