"""llama.cpp's programs, and a reader of GGUF weights that shares nothing with Switchyard's."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers


def run(name: str, *arguments: object, text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    program = shutil.which(name, path=f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}")
    assert program, f"{name} is not installed; see tools/peer-environment.yml"
    done = subprocess.run(
        [program, *map(str, arguments)], input=text, capture_output=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def tokenize(model: Path, text: str) -> list[int]:
    flags = ["--stdin", "--ids", "--no-escape", "--log-disable"]
    return list(json.loads(run("llama-tokenize", "-m", model, *flags, text=text.encode()).stdout))


@dataclass
class Scores:
    """Of the second half of each window, which is all that llama-perplexity scores."""

    ids: torch.Tensor  # [windows, length]
    log_probabilities: torch.Tensor  # [windows, length / 2 - 1, vocabulary]

    @property
    def perplexity(self) -> float:
        labels = self.ids[:, self.ids.shape[1] // 2 + 1 :, None]
        return float((-self.log_probabilities.gather(2, labels)).mean().exp())

    def divergence(self, other: "Scores") -> torch.Tensor:
        p, q = self.log_probabilities, other.log_probabilities
        return (p.exp() * (p - q)).sum(-1)


def score(model: Path, text: Path, length: int, windows: int) -> Scores:
    """For a model that adds no begin token, which would replace the first of each window."""
    saved = model.with_suffix(".logits")
    flags = ["-c", length, "-b", length, "--chunks", windows, "-t", 1, "--no-warmup", "--no-escape"]
    flags += ["--fit", "off", "--flash-attn", "off", "--save-all-logits", saved]
    flags += ["-ub", 16]  # Larger batches go to BLAS as floats, past the kernels for each type.
    # On a busy machine it may exit before its log has printed the perplexity.
    run("llama-perplexity", "-m", model, "-f", text, *flags)

    # Three sizes, the ids, and for each token a step, a base and 16-bit codes. Logits are cut
    # off 16 below the largest, which a random model's never are.
    _, vocabulary, windows = np.fromfile(saved, np.int32, 3, offset=8)
    ids = np.fromfile(saved, np.int32, windows * length, offset=20)
    rows = np.fromfile(saved, np.uint16, offset=20 + ids.nbytes)
    rows = rows.reshape(windows, length // 2 - 1, -1)
    step, base = np.split(rows[..., :4].copy().view(np.float32), 2, -1)
    values = torch.from_numpy(rows[..., 4 : 4 + vocabulary] * step + base).log_softmax(-1)
    return Scores(torch.from_numpy(ids).long().view(-1, length), values)


@torch.no_grad()
def score_alike(model: transformers.PreTrainedModel, ids: torch.Tensor) -> Scores:
    return Scores(ids, model(ids).logits[:, ids.shape[1] // 2 : -1].log_softmax(-1))


def types(model: Path) -> dict[str, str]:
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(model).tensors}


def load_weights(model: transformers.PreTrainedModel, path: Path) -> None:
    """Decodes a Llama, Qwen3 or Qwen3-MoE file with the `gguf` package."""
    config = model.config
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }
    architecture = gguf.MODEL_ARCH[config.model_type.replace("_", "").upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        if stack := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(.*)_proj", name):
            parts = [f"blk.{stack[1]}.ffn_{part}_exps.weight" for part in stack[2].split("_")]
            values = torch.cat([stored[part] for part in parts], 1)
        else:
            values = stored[names.get_name(name, (".weight", ".bias"))]
        if config.model_type == "llama" and re.search(r"\.[qk]_proj\.", name):
            values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
        parameter.data = values.reshape(parameter.shape)
