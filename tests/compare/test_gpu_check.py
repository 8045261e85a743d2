"""bench/gpu-check: its bundle, its stages on the CPU, and the verdicts that only a GPU reaches."""

import json
import math
import re
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from functools import partial

import gpu_check
import parity
import peer_gpu
import pytest
import torch
from gpu import ROOT, Refusal, bundle, prepare, profiling, training
from gpu.correctness import run_tests
from gpu.host import Host
from gpu.stages import FAILED, NOT_RUN, PASSED, Call, Failure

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
def call(tmp_path):
    return Call(tmp_path, time.monotonic() + 600)


@pytest.fixture
def host():
    """The build folder is laid out as an unpacked bundle is."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Host(None, ROOT / "build", bundle.Manifest("0" * 64, torch.__version__, python, {}))


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose program needs a library of its own and one of a wheel's, and its bundle."""
    root, wheel = tmp_path / "checkout", tmp_path / "site" / "torch"
    build = root / ("build" * 50)  # As long an RPATH as a real build's.
    for folder in (root / "base", build, wheel / "lib"):
        folder.mkdir(parents=True)
    (root / "CMakeLists.txt").write_text("switchyard_layer(base NO_TORCH)")
    (wheel / "version.py").write_text("__version__ = '2.11.0+cu130'")
    (root / "base/main.cpp").write_text("int own(), c10(); int main() { return own() + c10(); }")
    for name, value, folder in (("own", 3, build), ("c10", 4, wheel / "lib")):
        library = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(library, input=f"int {name}() {{ return {value}; }}", text=True, check=True)
    links = [f"-L{build}", f"-L{wheel}/lib", "-lown", "-lc10", f"-Wl,-rpath,{build}:{wheel}/lib"]
    subprocess.run(["g++", root / "base/main.cpp", *links, "-o", build / "main"], check=True)
    cmake = re.findall(r"CMAKE_COMMAND:\w+=(.*)", (ROOT / "build/CMakeCache.txt").read_text())[0]

    def pack():
        libraries = prepare.needed_libraries(build / "main", wheel)
        origins = {"bin/main": build / "main"} | {f"lib/{k}": v for k, v in libraries.items()}
        files = prepare.pack_changed(origins, root / "bundle", cmake)
        source = bundle.digest_of_source(root)
        bundle.Manifest(source, "2.11.0+cu130", "3.12", files).write(root / "bundle")

    pack()
    return root, build, wheel, pack


def test_a_bundle_runs_without_its_build_and_with_the_wheel_elsewhere(checkout, tmp_path):
    root, build, wheel, _ = checkout
    shutil.rmtree(build)
    wheel = wheel.parent.rename(tmp_path / "elsewhere") / "torch"
    files = bundle.unpack(root, wheel, tmp_path / "unpacked").files
    assert "lib/libown.so" in files
    assert not {"lib/libc10.so", "lib/libc.so.6", "lib/libm.so.6"} & set(files)
    assert subprocess.run([tmp_path / "unpacked/bin/main"], env={}).returncode == 7


def test_preparing_again_packs_only_what_changed(checkout):
    root, build, _, pack = checkout
    before = {path: path.stat().st_mtime_ns for path in root.glob("bundle/*/*")}
    (build / "main").touch()
    pack()
    assert [p.name for p, then in before.items() if p.stat().st_mtime_ns != then] == ["main.gz"]


def test_a_stale_damaged_or_mismatched_bundle_is_refused_until_prepared(checkout, tmp_path):
    root, _, wheel, pack = checkout
    unpack = partial(bundle.unpack, root, wheel, tmp_path / "unpacked")
    (root / "base/notes.md").write_text("This is not compiled.")
    unpack()
    for file, complaint in [
        ("base/new.h", "stale"),
        ("bundle/lib/libown.so.gz", "damaged"),
        ("bundle/manifest.json", "not a complete bundle"),
    ]:
        (root / file).write_text("other")
        with pytest.raises(Refusal, match=f"{complaint}.*gpu-check prepare"):
            unpack()
        pack()
        unpack()
    (wheel / "version.py").write_text("__version__ = '2.12.0+cu130'")
    with pytest.raises(Refusal, match=r"against PyTorch 2\.11\.0\+cu130, not 2\.12"):
        unpack()


def test_the_source_counts_towards_the_size_limit(tmp_path):
    with (tmp_path / "large.gz").open("w") as file:
        file.truncate(prepare.MOST_BYTES - 1)
    with pytest.raises(Refusal, match="together over 64"):
        prepare.check_size(tmp_path)


def test_the_bundle_has_the_auto_round_that_the_other_comparisons_use():
    pin = re.findall(r"auto-round==\S+", (ROOT / "tools/peer-environment.yml").read_text())[0]
    assert pin in prepare.WHEELS.read_text().splitlines()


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
    call, tmp_path, outcome, has_card, verdict, detail
):
    program = tmp_path / "tests"
    program.write_text(TEST_PROGRAM.replace("OUTCOME", outcome))
    program.chmod(0o700)
    call.stage("tests", 60, partial(run_tests, program=program, has_card=has_card, names="*Cuda*"))
    assert (call.rows[0].verdict, call.rows[0].detail) == (verdict, detail)


def test_a_stage_that_hangs_or_fails_hides_no_other(call):
    call.stage("hangs", 0.2, lambda stage: stage.run(["sleep", "100"]))
    call.stage("fails", 60, lambda stage: stage.run([sys.executable, "-c", "1 / 0"]))
    call.stage("absent", 60, lambda stage: stage.run(["./absent"]))
    call.stage("works", 60, lambda stage: stage.run(["echo", "-n", "fine"]))
    assert [row.verdict for row in call.rows] == [FAILED, FAILED, FAILED, PASSED]
    assert call.failed()
    for detail in ("out of time", "ZeroDivisionError", "FileNotFoundError", "fine"):
        assert detail in call.table()


def test_an_archive_keeps_both_ends_of_a_flood(call, tmp_path):
    flood = "import os; print('first', os.urandom(20 << 20).hex(), 'last', sep='\\n')"
    call.stage("floods", 60, lambda stage: stage.run([sys.executable, "-c", flood])[:5])
    call.archive(tmp_path / "call.tar.gz")
    assert (tmp_path / "call.tar.gz").stat().st_size < 16 << 20
    with tarfile.open(tmp_path / "call.tar.gz") as archive:
        lines = archive.extractfile("call/floods.log").read().decode().splitlines()
    assert (lines[1].split()[1], lines[-1].split()[1]) == ("first", "last")


@pytest.mark.parametrize(
    ("words", "files"),
    [
        ("kernels --only generated", ["generated.log", "verified/compile.json"]),
        ("train", ["timed/metrics.jsonl", "kernels.txt"]),
        pytest.param("peer-eager", ["baseline/metrics.jsonl"], marks=pytest.mark.exhaustive),
        pytest.param("quantize-eager", ["quantize-eager.log"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_rehearsal_passes_says_so_and_leaves_one_archive(
    host, words, files, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(gpu_check, "open_host", lambda _: host)
    assert gpu_check.check(gpu_check.parse_check([*words.split(), f"--logs={tmp_path}"])) == 0
    table = capsys.readouterr().out
    assert "No GPU" in table and "target" not in table
    name = words.split()[0]
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.tar.gz"]
    with tarfile.open(tmp_path / f"{name}.tar.gz") as archive:
        names = archive.getnames()
    assert {f"{name}/{file}" for file in ["table.txt", *files]} <= set(names)
    assert not [name for name in names if name.endswith(".safetensors")]


def test_entropy_is_what_so_much_context_leaves_open():
    assert training.entropy(b"abac" * 1000, 0) == pytest.approx(1.5 * math.log(2))
    assert training.entropy(b"abac" * 1000, 1) == pytest.approx(0.5 * math.log(2), rel=1e-3)


def test_on_a_gpu_a_run_must_learn_more_than_pairs_of_bytes(host, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.txt").write_text("abac" * 1000)
    on_gpu = replace(host, card="H100", folder=tmp_path)

    def judge(first, loss):
        rows = [
            {"loss": each, "tokens_per_second": 1, "mfu": None} for each in [first, *[loss] * 3]
        ]
        return training.judge_learning(training.Run(tmp_path, rows, []), on_gpu)

    assert judge(9, 0.3) == "the loss went from 9.00 to 0.30, and pairs of bytes give 0.35"
    for first, loss in [(9, 0.4), (9, math.nan), (0, 0)]:
        with pytest.raises(Failure, match="does not learn"):
            judge(first, loss)


def test_speed_and_memory_are_set_against_their_targets(host):
    ours, peer = training.Speed(160e3, 0.48, 43008, 2.5), training.Speed(100e3, 0.3, 40960, 2.6)
    assert training.compare(replace(host, card="H100"), ours, peer, True).splitlines() == [
        "1.60 times the peer's speed (target 1.5: met), in 1.05 of its memory (target 1: MISSED)",
        "switchyard     160,000 tokens/s  MFU 48.0%  42.0 GiB  loss 2.500",
        "transformers   100,000 tokens/s  MFU 30.0%  40.0 GiB  loss 2.600",
    ]


def test_a_profile_sums_the_gpus_own_times_by_kernel(tmp_path):
    trace = tmp_path / "rank0_kernels.json"
    step = [("kernel", "adamw", 500)] * 2 + [("kernel", "gemm", 4000), ("cuda_runtime", "wait", 9)]
    events = [{"cat": cat, "name": name, "dur": dur} for cat, name, dur in step * 3]
    trace.write_text(json.dumps({"traceEvents": [{"name": "process_name"}, *events]}))
    assert profiling.summarize(trace, profiling.ON_GPU) == [
        "   5.00 ms     3 calls  in all, per step",
        "   4.00 ms     1 calls  gemm",
        "   1.00 ms     2 calls  adamw",
    ]
    trace.write_text(json.dumps({"traceEvents": events[-1:]}))
    with pytest.raises(Failure, match="has no kernel"):
        profiling.summarize(trace, profiling.ON_GPU)


def test_the_peers_shortcut_gives_the_models_own_loss(case):
    model = parity.load(case / "start")
    tokens = torch.randint(3, 320, (2, 17), generator=torch.Generator().manual_seed(0))
    want = model(tokens, labels=tokens).loss.item()
    assert peer_gpu.build_loss(model, False)(tokens).item() == pytest.approx(want, rel=1e-5)
