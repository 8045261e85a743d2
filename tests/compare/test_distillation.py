"""Distillation against the same loss in plain PyTorch."""

import json

import parity
import pytest
import torch
import torch.nn.functional as F

ALPHA, TEMPERATURE = 0.7, 2.0


@pytest.mark.parametrize(
    ("teacher_family", "ranks", "split"),
    [
        ("llama", 1, "data_parallel_shard"),
        ("qwen3_5_moe", 2, "tensor_parallel"),
        ("gemma4", 2, "pipeline_parallel"),
        ("deepseek_v3", 2, "context_parallel"),
    ],
)
def test_training_agrees(binary, tmp_path, teacher_family, ranks, split):
    parity.make_case(tmp_path, "qwen3_moe", {"num_hidden_layers": 2}, seed=0)
    parity.make_case(tmp_path / "teacher", teacher_family, {"hidden_size": 96}, seed=1)
    teacher, model = (
        parity.load(tmp_path / "teacher/start"),
        parity.load(tmp_path / "start"),
    )
    start = parity.weights_of(model)
    divergences = []

    def loss_of(model, batch):
        with torch.no_grad():
            target = (teacher(batch[:, :-1]).logits.flatten(0, 1) / TEMPERATURE).softmax(1)
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        kl = F.kl_div((logits / TEMPERATURE).log_softmax(1), target, reduction="batchmean")
        divergences.append(kl.item())
        cross_entropy = F.cross_entropy(logits, batch[:, 1:].flatten())
        return ALPHA * TEMPERATURE**2 * kl + (1 - ALPHA) * cross_entropy

    want = parity.train_with(model, tmp_path, loss_of)

    out = tmp_path / "out"
    settings = dict(teacher=str(tmp_path / "teacher/start"), alpha=ALPHA, temperature=TEMPERATURE)
    flags = [f"--distill={json.dumps(settings)}", f"--parallelism.{split}_degree={ranks}"]
    got = parity.train_switchyard(parity.launcher(binary, ranks), tmp_path, out, flags)
    agrees, figures = parity.compare(start, want, got)
    assert agrees, figures
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["kl"] for row in rows] == pytest.approx(divergences, rel=1e-4)
