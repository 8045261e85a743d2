"""Quantise one model with Switchyard and with auto-round, in turns, and compare time and KL.

Both calibrate on the first nine tenths of TEXT, or on all of it if --held-out names another. The
KL is to the float model, on the start of the held-out text. Times cover loading, tuning and saving.
The peer's time is that of its faster mode, eager or compiled, which the first round finds out.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from commands import run
from shapes import model_folder

PEER = "auto-round"


@dataclass(frozen=True)
class Result:
    seconds: float
    kl: float
    perplexity: float


class Contest:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.out, self.text = args, folder / "out", folder / "calibration.txt"
        self.model = model_folder(args.model)
        text = args.text.read_text()
        cut = len(text) if args.held_out else len(text) * 9 // 10
        self.text.write_text(text[:cut])
        (folder / "rest.txt").write_text(args.held_out.read_text() if args.held_out else text[cut:])
        self.ids = folder / "rest.npy"
        self.call("tokenize", "--tokenizer", self.model, "--output", self.ids, folder / "rest.txt")
        np.save(self.ids, np.load(self.ids)[: args.eval_tokens + 1])

    def call(self, *words: object) -> str:
        return run([self.args.binary, *words])

    def flags(self, bits: int, seed: int) -> list[str]:
        names = ("group_size", "iters", "nsamples", "seqlen", "batch_size")
        values = {name: getattr(self.args, name) for name in names}
        values |= {"model": self.model, "bits": bits, "seed": seed, "format": "fake"}
        return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]

    def score(self, seconds: float) -> Result:
        flags = ["--dataset", self.ids, "--seqlen", self.args.seqlen, "--reference", self.model]
        score = json.loads(self.call("eval", "--model", self.out, *flags, "--json"))
        shutil.rmtree(self.out)
        return Result(seconds, score["kl"], score["perplexity"])

    def ours(self, bits: int, seed: int, recipe: str) -> Result:
        flags = [*self.flags(bits, seed), f"--recipe={recipe}", "--eval_nsamples=8", "--device=cpu"]
        flags += ["--iters=0"] if recipe == "rtn" else []
        self.call("quantize", *flags, "--dataset", self.text, "--output_dir", self.out)
        return self.score(json.loads((self.out / "quantize.json").read_text())["seconds"])

    def theirs(self, bits: int, seed: int, compiled: bool) -> Result:
        script = str(Path(__file__).with_name("peer_quantize.py"))
        flags = [*self.flags(bits, seed), f"--text={self.text}", f"--out={self.out}"]
        output = run([sys.executable, script, *flags, *["--compile"] * compiled], {})
        return self.score(json.loads(output.splitlines()[-1])["seconds"])


def print_table(results: dict[tuple[int, str], list[Result]]) -> None:
    print(f"bits {'':12}{'seconds':>8}{'KL':>10}{'perplexity':>12}   against the peer: time, KL")
    for (bits, name), runs in results.items():
        seconds, kl, perplexity = np.mean([[r.seconds, r.kl, r.perplexity] for r in runs], 0)
        peer = results[bits, PEER]
        times = [r.seconds / p.seconds for r, p in zip(runs, peer, strict=False)]
        print(
            f"{bits:4} {name:12}{seconds:8.1f}{kl:10.5f}{perplexity:12.3f}   "
            f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f}), "
            f"{kl / statistics.mean(p.kl for p in peer):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("text", type=Path)
    parser.add_argument("--held-out", type=Path)
    parser.add_argument("--eval-tokens", type=int, default=16384)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 2])
    parser.add_argument("--recipes", nargs="+", default=["default", "best"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--eager-peer", action="store_true", help="do not try its compiled mode")
    sizes = {"group-size": 32, "iters": 200, "nsamples": 64, "seqlen": 128, "batch-size": 8}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    results: dict[tuple[int, str], list[Result]] = defaultdict(list)
    modes = [False] if args.eager_peer else [False, True]
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        for seed in range(42, 42 + args.seeds):
            for bits in args.bits:
                peers = {mode: contest.theirs(bits, seed, mode) for mode in modes}
                print(f"seed {seed}, {bits} bits, {PEER} by compiled: {peers}", file=sys.stderr)
                modes = [min((result.seconds, mode) for mode, result in peers.items())[1]]
                results[bits, PEER].append(peers[modes[0]])
                for recipe in [*args.recipes, *["rtn"] * (seed == 42)]:
                    results[bits, recipe].append(contest.ours(bits, seed, recipe))
                    print(f"  {recipe}: {results[bits, recipe][-1]}", file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
