"""Time `switchyard generate` and `eval` beside transformers, and beside llama.cpp if it is named.

The programs take turns. The prompt's rate is that of reading --prompt-tokens up to the first new
token. Decoding follows a short prompt, from the first new token to the last. No rate includes
loading. Each peer takes the best of its settings for each figure: transformers its dtype, and
llama.cpp its 16-bit type and its attention. The 4-bit models are W4A16G32 and Q4_0.
"""

import argparse
import ctypes
import json
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from commands import Finished, measure
from shapes import model_folder

SHORT_PROMPT = "1, 2, 3,"  # No model is in a hurry to end this.
OURS = "switchyard"

Rates = Iterator[tuple[str, float]]  # A row of the table, and its tokens per second.


def run(*command: object) -> Finished:
    return measure(command)


class Workload:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.binary, self.folder, self.model = args.binary, folder, model_folder(args.model)
        self.new_tokens, self.seqlen = args.tokens, args.seqlen
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
        ids = self.tokenizer("".join(page.read_text() for page in pages)).input_ids
        self.prompt = self.tokenizer.decode(ids[: args.prompt_tokens], skip_special_tokens=True)
        self.prompt_tokens = len(self.tokenizer(self.prompt).input_ids)
        self.ids = np.resize(np.array(ids, np.int32), args.windows * self.seqlen + 1)
        np.save(folder / "all.npy", self.ids)
        np.save(folder / "first.npy", self.ids[: self.seqlen + 1])

    def quantize(self, name: str, *flags: str) -> Path:
        if not (self.folder / name).exists():
            paths = ["--model", self.model, "--output_dir", self.folder / name]
            run(self.binary, "quantize", "--recipe=rtn", *paths, *flags)
        return self.folder / name


class Switchyard:
    def __init__(self, work: Workload) -> None:
        self.work = work
        self.models = {"float": work.model, "4 bits": work.quantize("w4", "--scheme=W4A16G32")}

    def generate(self, model: object, part: str, prompt: str, tokens: int) -> float:
        flags = ["--model", model, f"--prompt={prompt}", "--max-new-tokens", tokens]
        log = run(self.work.binary, "generate", *flags, "--device=cpu", "--timings").log
        return float(re.findall(rf"{part}: .* ([\d.]+) tokens/s", log)[0])

    def eval_seconds(self, dataset: str) -> float:
        flags = ["--model", self.work.model, "--dataset", self.work.folder / dataset]
        start = time.perf_counter()
        run(self.work.binary, "eval", *flags, "--seqlen", self.work.seqlen, "--device=cpu")
        return time.perf_counter() - start

    def generation(self) -> Rates:
        for name, model in self.models.items():
            yield f"prompt, {name}", self.generate(model, "prompt", self.work.prompt, 1)
            rate = self.generate(model, "decoding", SHORT_PROMPT, self.work.new_tokens)
            yield f"decoding, {name}", rate

    def first_loss(self) -> float:
        flags = ["--model", self.work.model, "--dataset", self.work.folder / "first.npy", "--json"]
        done = run(self.work.binary, "eval", *flags, "--seqlen", self.work.seqlen, "--device=cpu")
        return float(json.loads(done.output)["loss"])

    def evaluation(self) -> Rates:
        seconds = self.eval_seconds("all.npy") - self.eval_seconds("first.npy")
        yield "eval, float", (len(self.work.ids) - 1 - self.work.seqlen) / seconds


class LlamaCpp:
    def __init__(self, work: Workload, programs: Path) -> None:
        self.work, self.programs = work, programs
        halves = work.quantize("f16", "--format=gguf:f16") / "model.gguf"
        self.files = [("float", halves)]
        for name, type_ in (("float", "bf16"), ("4 bits", "q4_0")):
            file = work.folder / f"{type_}.gguf"
            if not file.exists():
                run(programs / "llama-quantize", halves, file, type_)
            self.files.append((name, file))

    def generation(self) -> Rates:
        sizes = ["-p", self.work.prompt_tokens, "-n", self.work.new_tokens]
        settings = ["-t", len(os.sched_getaffinity(0)), "-fa", "0,1", "-r", 1, "-o", "json"]
        for name, file in self.files:
            report = run(self.programs / "llama-bench", "-m", file, *sizes, *settings).output
            for test in json.loads(report):
                yield f"{'prompt' if test['n_prompt'] else 'decoding'}, {name}", test["avg_ts"]

    def evaluation(self) -> Rates:
        yield from ()


class Clock:
    """A streamer for transformers, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, work: Workload, compiles: bool) -> None:
        # M_MMAP_MAX and M_TRIM_THRESHOLD: large tensors then reuse warm pages, as ours do.
        for parameter, value in ((-4, 0), (-1, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(parameter, value)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.work = work
        self.models = [load(work.model, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
        self.scorers = [*self.models, *(torch.compile(each) for each in self.models if compiles)]

    def generate(self, model: Any, prompt: str, tokens: int) -> list[float]:
        inputs, clock = self.work.tokenizer(prompt, return_tensors="pt"), Clock()
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=clock)
        return clock.times

    def generation(self) -> Rates:
        for model in self.models:
            for _ in range(2):  # The first warms up.
                start, end = self.generate(model, self.work.prompt, 1)
                yield "prompt, float", self.work.prompt_tokens / (end - start)
            times = self.generate(model, SHORT_PROMPT, self.work.new_tokens)[1:]
            yield "decoding, float", (len(times) - 1) / (times[-1] - times[0])

    @torch.inference_mode()
    def first_loss(self) -> float:
        window = torch.from_numpy(self.work.ids[: self.work.seqlen + 1]).long()
        logits = self.models[0](window[None, :-1], use_cache=False).logits[0]
        return float(torch.nn.functional.cross_entropy(logits, window[1:]))

    @torch.inference_mode()
    def evaluation(self) -> Rates:
        seqlen = self.work.seqlen
        windows = torch.from_numpy(self.work.ids).long().unfold(0, seqlen + 1, seqlen)
        for model in self.scorers:
            ends = []
            for window in windows:
                logits = model(window[None, :-1], use_cache=False).logits[0]
                torch.nn.functional.cross_entropy(logits.float(), window[1:]).item()
                ends.append(time.perf_counter())
            yield "eval, float", (len(ends) - 1) * seqlen / (ends[-1] - ends[0])


def compare(args: argparse.Namespace, folder: Path) -> None:
    work = Workload(args, folder)
    ours = Switchyard(work)
    programs: dict[str, Switchyard | LlamaCpp | Transformers] = {OURS: ours}
    if args.llama_cpp:
        programs["llama.cpp"] = LlamaCpp(work, args.llama_cpp)
    if not args.no_transformers:
        programs["transformers"] = peer = Transformers(work, args.compile)
        losses = ours.first_loss(), peer.first_loss()
        print(f"The first window's loss: {losses[0]:.6f}, and {losses[1]:.6f} in transformers")
        if abs(losses[0] - losses[1]) > 1e-3:
            raise SystemExit("the losses differ")
    table: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for turn in range(args.rounds):
        for part in args.parts:
            for name, program in programs.items():
                for row, rate in getattr(program, part)():
                    rates = table[row].setdefault(name, [0.0] * args.rounds)
                    rates[turn] = max(rates[turn], rate)
    print("Median tokens/s, and our ratio to each peer: median (range)")
    for row, results in table.items():
        cells = [f"{OURS} {statistics.median(results[OURS]):,.0f}"]
        for name in sorted(results.keys() - {OURS}):
            ratios = np.divide(results[OURS], results[name])
            spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            cells.append(f"{name} {statistics.median(results[name]):,.0f}: {spread}")
        print(f"{row:18}" + "    ".join(cells))


def main() -> None:
    parts = ["generation", "evaluation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama-cpp", type=Path, help="a folder with llama-bench, llama-quantize")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile for eval")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128, help="to decode")
    parser.add_argument("--seqlen", type=int, default=1024, help="of eval's windows")
    parser.add_argument("--windows", type=int, default=8, help="of which the first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keeps this model's conversions between runs")
    args = parser.parse_args()
    if min(args.tokens, args.windows) < 2:
        parser.error("--tokens and --windows must be at least 2")
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        compare(args, folder)


if __name__ == "__main__":
    main()
