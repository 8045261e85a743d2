"""Time `switchyard generate` beside transformers' generate, both greedy, cached and in float32.

The two take turns, and must give the same text. A rate runs from the first new token to the last,
so it leaves out loading and the prompt.
"""

import argparse
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

PROMPT = "1, 2, 3,"  # No model is in a hurry to end this.


class Clock:
    """A streamer for transformers, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ours(binary: str, folder: str, tokens: int) -> tuple[float, str]:
    flags = ["--model", folder, "--prompt", PROMPT, "--max-new-tokens", str(tokens)]
    command = [binary, "generate", *flags, "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        text, start = first, time.perf_counter()
        end = start
        while byte := process.stdout.read(1):
            text, end = text + byte, time.perf_counter()
    return end - start, text.decode().removesuffix("\n")


def theirs(model: Any, tokenizer: Any, tokens: int) -> tuple[float, list[int]]:
    prompt, clock = tokenizer(PROMPT, return_tensors="pt"), Clock()
    ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False, streamer=clock)
    return clock.times[-1] - clock.times[1], ids[0, prompt.input_ids.size(1) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = args.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(
            folder, allow_patterns=["*.json", "*.safetensors"]
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ratios = []
    print(f"tokens/s{'switchyard':>12}{'transformers':>14}")
    for _ in range(args.rounds):
        seconds, text = ours(args.binary, folder, args.tokens)
        peer_seconds, ids = theirs(model, tokenizer, args.tokens)
        if text != tokenizer.decode(ids, skip_special_tokens=True):
            raise SystemExit("the texts differ")
        print(f"{(len(ids) - 1) / seconds:20.1f}{(len(ids) - 1) / peer_seconds:14.1f}", flush=True)
        ratios.append(peer_seconds / seconds)
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
