"""The models and batches that the benchmarks train.

This imports no PyTorch, since a child's peak memory starts from its parent's.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

CONFIGS = Path(__file__).parents[1] / "configs"
WARMUP_STEPS = 2  # Run before the timed ones.


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]  # Keys of config.json.
    seq: int
    batch: int

    @property
    def vocab(self) -> int:
        return int(self.config["vocab_size"])

    @property
    def tokens(self) -> int:
        return self.batch * self.seq


def qwen3_moe(
    hidden: int, experts: int, top_k: int, size: int, vocab: int, layers: int = 4
) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": hidden // 8,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }


def heads(queries: int, keys: int, width: int) -> dict[str, int]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": width}


def small_job(family: str) -> Shape:
    job = yaml.safe_load((CONFIGS / f"small/{family}.yaml").read_text())
    config, training = job["model"]["config"], job["training"]
    config = {"vocab_size": 257, "num_key_value_heads": config["num_attention_heads"], **config}
    if family.startswith(("qwen3_5", "gemma")):  # Those names are of multimodal models.
        config["model_type"] += "_text"
    if family == "gemma4":  # transformers' default has per-layer embeddings.
        config["hidden_size_per_layer_input"] = 0
    return Shape(config, training["seq_len"], training["global_batch_size"])


def model_folder(name: str) -> Path:
    """The folder of that name, or else a download of that hub id."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


SHAPES = {
    "fine": Shape(qwen3_moe(256, experts=32, top_k=4, size=128, vocab=4096), seq=256, batch=8),
    "wide": Shape(qwen3_moe(512, experts=8, top_k=2, size=1024, vocab=8192), seq=512, batch=4),
    "granite": Shape(
        qwen3_moe(1024, experts=32, top_k=8, size=512, vocab=16384, layers=2) | heads(16, 8, 64),
        seq=1024,
        batch=1,
    ),
    "long": Shape(
        qwen3_moe(256, experts=16, top_k=2, size=256, vocab=4096, layers=2), seq=4096, batch=1
    ),
    # No size fills whole tiles. This shape checks that speed carries over: do not tune to it.
    "awkward": Shape(
        qwen3_moe(360, experts=13, top_k=3, size=328, vocab=5003, layers=3) | heads(9, 3, 40),
        seq=333,
        batch=6,
    ),
    # Qwen3.5-35B-A3B at a quarter of its width, with heads of the published sizes.
    "hybrid": Shape(
        qwen3_moe(512, experts=64, top_k=8, size=128, vocab=8192)
        | heads(4, 1, 256)
        | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": 128,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
        },
        seq=1024,
        batch=2,
    ),
    "deepseek": small_job("deepseek_v3"),
}
