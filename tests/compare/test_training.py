"""Training against transformers and torch.optim, and the schedule against torchtitan."""

import importlib.util
import json
import sys

import parity
import pytest
import torch


@pytest.fixture(scope="module")
def reference(case):
    return parity.weights_of(parity.load(case / "start")), parity.train_reference(case)


@pytest.mark.parametrize("compiled", ["true", "false"])
@pytest.mark.parametrize("checkpoint", ["none", "full", "selective", "memory_budget"])
@pytest.mark.parametrize(("ranks", "degree"), [(1, 1), (2, 2), (4, 2), (4, 4)])
def test_every_expert_degree_and_mode_agrees(
    binary, case, reference, tmp_path, ranks, degree, checkpoint, compiled
):
    flags = [
        f"--parallelism.expert_parallel_degree={degree}",
        f"--activation_checkpoint.mode={checkpoint}",
        f"--compile.enable={compiled}",
    ]
    got = parity.train_switchyard(parity.launcher(binary, ranks), case, tmp_path, flags)
    agrees, figures = parity.compare(*reference, got)
    assert agrees, figures


@pytest.mark.parametrize(
    ("ranks", "degrees"),
    [
        (2, {"data_parallel_replicate": 2}),
        (2, {"data_parallel_shard": 2}),
        (2, {"tensor_parallel": 2}),
        (2, {"context_parallel": 2}),
        (2, {"pipeline_parallel": 2}),
        (4, {"data_parallel_replicate": 2, "expert_parallel": 2}),
        (2, {"tensor_parallel": 2, "expert_parallel": 2}),
        (2, {"context_parallel": 2, "expert_parallel": 2}),
        (4, {"pipeline_parallel": 2, "expert_parallel": 2}),
        (8, {"tensor_parallel": 2, "pipeline_parallel": 2, "context_parallel": 2}),
        (8, {"tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 4}),
    ],
    ids=str,
)
def test_every_dimension_agrees(binary, case, reference, tmp_path, ranks, degrees):
    flags = [f"--parallelism.{name}_degree={degree}" for name, degree in degrees.items()]
    flags += ["--activation_checkpoint.mode=full", "--compile.enable=true"]
    got = parity.train_switchyard(parity.launcher(binary, ranks), case, tmp_path, flags)
    agrees, figures = parity.compare(*reference, got)
    assert agrees, figures


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "norm_topk_prob": False},
        {"pad_token_id": 7, "num_key_value_heads": 1, "moe_intermediate_size": 20},
    ],
    ids=str,
)
def test_other_model_settings_agree(binary, tmp_path, changes):
    parity.make_case(tmp_path, "qwen3_moe", changes, seed=1)
    got = parity.train_switchyard([binary], tmp_path, tmp_path / "out", [])
    start = parity.weights_of(parity.load(tmp_path / "start"))
    agrees, figures = parity.compare(start, parity.train_reference(tmp_path), got)
    assert agrees, figures


@pytest.mark.parametrize(
    "settings",
    [
        {"warmup_steps": 3},
        {"warmup_steps": 0, "decay_type": "cosine", "min_lr_factor": 0.1},
        {"warmup_steps": 2, "decay_ratio": 0.25, "decay_type": "sqrt"},
        {"warmup_steps": 6, "decay_ratio": 0.9},
        {"warmup_steps": 2, "total_steps": 25},
        {"warmup_steps": 200},
    ],
    ids=str,
)
def test_the_schedule_is_torchtitans(switchyard, case, tmp_path, settings):
    steps = 10
    flags = [f"--lr_scheduler.{k}={v}" for k, v in {"min_lr_factor": 0, **settings}.items()]
    flags += [f"--training.steps={steps}", f"--job.dump_folder={tmp_path}"]
    switchyard("train", case / "job.yaml", *flags)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    # Its __init__ imports GPU kernels, so the package is entered without running that.
    package = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
    sys.modules.setdefault("torchtitan", package)
    from torchtitan.components.lr_scheduler import build_lr_schedulers
    from torchtitan.config import LRScheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], parity.LR)
    scheduler = build_lr_schedulers([optimizer], LRScheduler(**settings), steps)
    rates = [optimizer.param_groups[0]["lr"]]
    while len(rates) < steps:
        optimizer.step()
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert [row["lr"] for row in rows] == pytest.approx(rates, rel=1e-12)
