"""Compare the memory that `switchyard plan` predicts with what the largest rank then takes.

Both use the default dtype for this machine.
"""

import argparse
import json
import tempfile
from pathlib import Path

from commands import run
from layouts import LARGE, train
from shapes import SHAPES, small_job
from train import write_job

DEEP = "--model.config.num_hidden_layers=12"
CASES = {
    "fine": ("fine", 1, []),
    "wide": ("wide", 1, []),
    "12 layers": ("fine", 1, [DEEP]),
    "12 layers, eager": ("fine", 1, [DEEP, "--compile.enable=false"]),
    "12 layers, selective": ("fine", 1, [DEEP, "--activation_checkpoint.mode=selective"]),
    "12 layers, a budget": ("fine", 1, [DEEP, "--activation_checkpoint.mode=memory_budget"]),
    "12 layers, full": ("fine", 1, [DEEP, "--activation_checkpoint.mode=full"]),
    "a vocabulary of 50,000": ("fine", 1, ["--model.config.vocab_size=50000"]),
    "wide, shard": ("wide", 2, []),
    "wide, replicate": ("wide", 2, ["--parallelism.data_parallel_replicate_degree=2"]),
    **{
        f"12 layers, {kind}": ("fine", 2, [DEEP, f"--parallelism.{kind}_parallel_degree=2"])
        for kind in ("expert", "tensor", "context", "pipeline")
    },
    "252M parameters, 4 shards": ("fine", 4, LARGE),
    **{
        f"{family}, 128 sequences": (
            family,
            1,
            ["--training={global_batch_size: 128, local_batch_size: 128}"],
        )
        for family in ("deepseek_v3", "gpt_oss", "llama")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    binary = parser.parse_args().binary
    print(f"{'':32}{'predicted':>10}{'measured':>10}{'ratio':>7}")
    for name, (shape, ranks, flags) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            job = write_job(Path(scratch), SHAPES.get(shape) or small_job(shape), steps=2)
            command = [binary, "plan", str(job), f"--world-size={ranks}", "--json", *flags]
            predicted = json.loads(run(command, {}))["peak_memory_mb"]
            measured = train(binary, job, ranks, flags).peak_rss_mb
        print(
            f"{name:32}{predicted:10,.0f}{measured:10,.0f}{predicted / measured:7.2f}", flush=True
        )


if __name__ == "__main__":
    main()
