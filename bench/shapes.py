"""The models and batches that the benchmarks train.

This imports no PyTorch, since a child's peak memory starts from its parent's.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]  # Keys of config.json.
    seq: int
    batch: int

    @property
    def vocab(self) -> int:
        return int(self.config["vocab_size"])


def qwen3_moe(hidden: int, experts: int, top_k: int, size: int, vocab: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": hidden // 8,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }


def small_job(family: str) -> Shape:
    job = yaml.safe_load((Path(__file__).parents[1] / f"configs/small/{family}.yaml").read_text())
    config, training = job["model"]["config"], job["training"]
    config = {"vocab_size": 257, "num_key_value_heads": config["num_attention_heads"], **config}
    return Shape(config, training["seq_len"], training["global_batch_size"])


SHAPES = {
    "fine": Shape(qwen3_moe(256, experts=32, top_k=4, size=128, vocab=4096), seq=256, batch=8),
    "wide": Shape(qwen3_moe(512, experts=8, top_k=2, size=1024, vocab=8192), seq=512, batch=4),
    "deepseek": small_job("deepseek_v3"),
}
