"""Time transformers' Qwen3-MoE on the config.yaml of one of our runs: the baseline on a GPU.

The weights are bfloat16 with float32 masters beside them. Autocast would not do: it leaves the
experts in float32, where transformers loops over them and waits for the card. It trains on the
bytes of the same text, but is spared the balancing loss. The last line on stdout is a JSON report.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from peer_train import build_update, cross_entropy
from torch import Tensor
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM


def build_loss(model: Any, compiled: bool) -> Callable[[Tensor], Tensor]:
    """The model's forward, less its search for packed sequences, which waits for the card."""

    def head(x: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(model.lm_head(model.model.norm(x)), labels)

    last = torch.compile(head, dynamic=False) if compiled else head
    if compiled:
        for block in model.model.layers:
            block.compile(dynamic=False)

    def loss(tokens: Tensor) -> Tensor:
        x = model.model.embed_tokens(tokens[:, :-1])
        angles = model.model.rotary_emb(x, torch.arange(x.size(1), device=x.device)[None])
        for block in model.model.layers:
            x = block(x, position_embeddings=angles)  # With no mask, attention is causal.
        return last(x, tokens[:, 1:])

    return loss


def build_step(job: dict[str, Any], compiled: bool) -> Callable[[Tensor], Tensor]:
    torch.manual_seed(0)
    with torch.device(job["job"]["device"]):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**job["model"]["config"], use_cache=False),
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        ).train()
    optimizer, update = build_update(model, float(job["optimizer"]["lr"]), bfloat16=True)
    warmup = job["lr_scheduler"]["warmup_steps"]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / warmup))
    loss_of = build_loss(model, compiled)

    def step(tokens: Tensor) -> Tensor:
        loss = loss_of(tokens)
        loss.backward()
        update()
        schedule.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("mode", choices=["eager", "compile"])
    args = parser.parse_args()
    job = yaml.safe_load(args.job.read_text())
    device, training = job["job"]["device"], job["training"]
    step = build_step(job, args.mode == "compile")
    text = bytearray(Path(job["data"]["train"][0]).read_bytes())
    ids = torch.frombuffer(text, dtype=torch.uint8).to(device, torch.long)
    sequences = ids.unfold(0, training["seq_len"] + 1, training["seq_len"])
    count = training["steps"] * training["global_batch_size"]
    sequences = sequences[torch.randperm(max(count, len(sequences)))[:count] % len(sequences)]

    # As in Switchyard, the host waits for the card only where it logs.
    speeds = []
    for window in sequences.split(training["global_batch_size"] * job["metrics"]["log_freq"]):
        start = time.perf_counter()
        losses = [step(tokens.clone()) for tokens in window.split(training["global_batch_size"])]
        loss = losses[-1].item()
        speeds.append(len(window) * training["seq_len"] / (time.perf_counter() - start))
        print(f"loss: {loss:.4f}  tps: {speeds[-1]:,.0f}", flush=True)
        if not math.isfinite(loss):
            raise SystemExit(f"error: the loss is {loss}")
    report = {
        "tokens_per_second": statistics.median_low(speeds[1:]),
        "peak_gpu_mb": torch.cuda.max_memory_reserved() / 2**20 if device == "cuda" else None,
        "loss": loss,
        "version": transformers.__version__,
        "graph_breaks": sum(counters["graph_break"].values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
