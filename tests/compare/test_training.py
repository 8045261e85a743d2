"""Training against transformers and torch.optim, and the schedule against torchtitan."""

import json

import numpy as np
import parity
import pytest
import torch
import torch.nn.functional as F


@pytest.fixture(scope="module")
def reference(case):
    return parity.weights_of(parity.load(case / "start")), parity.train_reference(case)


def every_expert_degree_and_mode():
    """By default, each degree and each mode is run once compiled and once eagerly."""
    for i, (ranks, degree) in enumerate([(1, 1), (2, 2), (4, 2), (4, 4)]):
        for j, mode in enumerate(["none", "full", "selective", "memory_budget"]):
            for k, compiled in enumerate(["true", "false"]):
                marks = [] if j == (i + k) % 4 else [pytest.mark.exhaustive]
                yield pytest.param(ranks, degree, mode, compiled, marks=marks)


@pytest.mark.parametrize(
    ("ranks", "degree", "checkpoint", "compiled"), list(every_expert_degree_and_mode())
)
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


def test_muon_is_torchs(binary, tmp_path):
    parity.make_case(tmp_path, "llama", {}, seed=0)
    model = parity.load(tmp_path / "start")
    start = parity.weights_of(model)
    matrices = {n: p for n, p in model.named_parameters() if p.dim() == 2 and ".layers." in n}
    lr = 1e-3
    muon = torch.optim.Muon(matrices.values(), lr, parity.DECAY, adjust_lr_fn="match_rms_adamw")
    tokens = torch.from_numpy(np.load(tmp_path / "tokens.npy")).long()
    for batch in tokens.unfold(0, parity.SEQ + 1, parity.SEQ).split(parity.BATCH)[: parity.STEPS]:
        model.zero_grad()
        F.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:]).backward()
        muon.step()

    flags = [f"--optimizer={{name: Muon, lr: {lr}, freeze: [norm, embed_tokens, lm_head]}}"]
    flags += ["--training.max_norm=0", "--parallelism.tensor_parallel_degree=2"]
    got = parity.train_switchyard(parity.launcher(binary, 4), tmp_path, tmp_path / "out", flags)
    for name, want in parity.weights_of(model).items():
        # PyTorch orthogonalises in bfloat16: 15 products, whose roundings the iteration magnifies.
        assert (got.weights[name] - want).norm() <= 15 * parity.U * (want - start[name]).norm()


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
@pytest.mark.usefixtures("torchtitan")
def test_the_schedule_is_torchtitans(switchyard, case, tmp_path, settings):
    steps = 10
    flags = [f"--lr_scheduler.{k}={v}" for k, v in {"min_lr_factor": 0, **settings}.items()]
    flags += [f"--training.steps={steps}", f"--job.dump_folder={tmp_path}"]
    switchyard("train", case / "job.yaml", *flags)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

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
