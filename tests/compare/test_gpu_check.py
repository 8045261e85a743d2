"""The verdicts of bench/gpu-check, which a rehearsal without a GPU never reaches, and its peer."""

import sys
from functools import partial

import gpu_check
import parity
import peer_gpu
import pytest
import torch
from stages import FAILED, NOT_RUN, PASSED, Check, Failure

# Prints as GoogleTest does. Cuda.Second ends as OUTCOME says.
TEST_PROGRAM = """#!/bin/sh
case $* in *list_tests*) printf 'Cuda.\\n  First\\n  Second\\n  Third\\n'; exit;; esac
for name in First Second Third; do
  case $* in *'*Cuda*'* | *$name*) ;; *) continue;; esac
  case $name.OUTCOME in
    Second.skips) printf 'a.cpp:1: Skipped\\nno card\\n\\n[  SKIPPED ] Cuda.Second (0 ms)\\n';;
    Second.crashes) exit 134;;
    *) echo "[       OK ] Cuda.$name (1 ms)";;
  esac
done
"""


@pytest.fixture
def check(tmp_path):
    return Check(tmp_path, tmp_path, 60)


@pytest.mark.parametrize(
    ("outcome", "has_card", "verdict", "detail"),
    [
        ("passes", True, PASSED, "3 GPU tests"),
        ("skips", True, FAILED, "1 of 3 skipped: no card"),
        ("skips", False, NOT_RUN, "1 of 3 skipped: no card"),
        ("crashes", True, FAILED, "1 of 3 failed: Cuda.Second"),
    ],
)
def test_a_skip_fails_with_a_card_and_a_crash_is_pinned_down(
    check, tmp_path, outcome, has_card, verdict, detail
):
    program = tmp_path / "tests"
    program.write_text(TEST_PROGRAM.replace("OUTCOME", outcome))
    program.chmod(0o700)
    check.stage("tests", 60, partial(gpu_check.run_tests, program=program, has_card=has_card))
    assert (check.rows[0].verdict, check.rows[0].detail) == (verdict, detail)


def test_a_stage_that_hangs_or_fails_hides_no_other(check):
    check.stage("hangs", 0.2, lambda stage: stage.run(["sleep", "100"]))
    check.stage("fails", 60, lambda stage: stage.run([sys.executable, "-c", "1 / 0"]))
    check.stage("absent", 60, lambda stage: stage.run(["./absent"]))
    check.stage("works", 60, lambda stage: stage.run(["echo", "-n", "fine"]))
    assert [row.verdict for row in check.rows] == [FAILED, FAILED, FAILED, PASSED]
    assert check.failed()
    for detail in ("out of time", "ZeroDivisionError", "FileNotFoundError", "fine"):
        assert detail in check.table()


def test_a_missing_or_damaged_bundle_is_refused(tmp_path):
    with pytest.raises(Failure, match="no bundle"):
        gpu_check.unpack(tmp_path, tmp_path / "deps")
    (tmp_path / "libraries.tar.gz").write_text("cut short")
    (tmp_path / "SHA256SUMS").write_text(f"{'0' * 64}  libraries.tar.gz\n")
    with pytest.raises(Failure, match="checksum"):
        gpu_check.unpack(tmp_path, tmp_path / "deps")


def test_the_peer_is_measured_with_our_flops():
    ours = gpu_check.Speed(130_000, 40 * 1024, mfu=0.39)
    assert gpu_check.describe(gpu_check.Speed(100_000, 51_200), ours) == (
        "  100,000 tokens/s  MFU 30.0%  50.0 GiB  switchyard is 1.30 times this"
    )
    unknown_card = gpu_check.Speed(130_000, None)
    assert gpu_check.describe(unknown_card, unknown_card) == "  130,000 tokens/s"


def test_the_peers_shortcut_gives_the_models_own_loss(case):
    model = parity.load(case / "start")
    tokens = torch.randint(3, 320, (2, 17), generator=torch.Generator().manual_seed(0))
    want = model(tokens, labels=tokens).loss.item()
    assert peer_gpu.build_loss(model, False)(tokens).item() == pytest.approx(want, rel=1e-5)
