"""Quantise a local Hugging Face model with Intel's auto-round.

The last line of stdout is JSON: `seconds` (load, tune and save; imports
excluded) and `peak_rss_mb` (this process; compiler workers excluded).
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer


def parse_args(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, metavar="DIR")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("--bits", type=int, default=4, choices=(2, 3, 4, 8))
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--iters", type=int, default=200, help="0 is plain RTN")
    parser.add_argument("--nsamples", type=int, default=64)
    parser.add_argument("--seqlen", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--format", default="fake", choices=("fake", "auto_round"))
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    args = parser.parse_args(words)
    if not args.model.is_dir():  # Anything else would be looked up on the Hub.
        parser.error(f"--model {args.model} is not a directory")
    return args


def calibration_windows(ids: list[int], count: int, length: int) -> list[torch.Tensor]:
    """Return `count` disjoint [1, length] windows; window i starts at i * (len(ids) // count)."""
    stride = len(ids) // count
    if stride < length:
        raise SystemExit(f"need {count * length} tokens, the text has {len(ids)}")
    return [torch.tensor([ids[i * stride : i * stride + length]]) for i in range(count)]


def write_rounded_weights(model: torch.nn.Module, folder: Path) -> None:
    """Put the tuned weights into a `fake` export.

    auto-round 0.16 restores a float32 model's original values there, which would score a KL of 0.
    """
    tuned = model.state_dict()
    for file in folder.glob("*.safetensors"):
        tensors = {}
        for name, saved in load_file(file).items():
            is_rounded = name.endswith("_proj.weight") and name in tuned
            tensors[name] = (tuned[name] if is_rounded else saved).to(saved, copy=True)
        save_file(tensors, file, {"format": "pt"})


def quantize(args: argparse.Namespace) -> float:
    """Return the seconds to load, tune and save."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8"), add_special_tokens=False)
    windows = calibration_windows(ids, args.nsamples, args.seqlen)

    start = time.perf_counter()
    quantizer = AutoRound(
        str(args.model),
        dataset=windows,  # Without this, auto-round downloads a data set.
        bits=args.bits,
        group_size=args.group_size,
        sym=True,
        iters=args.iters,
        nsamples=args.nsamples,
        seqlen=args.seqlen,
        batch_size=args.batch_size,
        seed=args.seed,
        device_map=args.device,
        enable_torch_compile=args.compile,
        trust_remote_code=False,
        **({"disable_opt_rtn": True, "disable_model_free": True} if args.iters == 0 else {}),
    )
    quantizer.quantize()
    # quantize_and_save would write to a subdirectory of --out with a generated name.
    quantizer.save_quantized(str(args.out), format=args.format)
    seconds = time.perf_counter() - start
    if args.format == "fake":
        write_rounded_weights(quantizer.model, args.out)
    return seconds


def main() -> None:
    seconds = quantize(parse_args())
    peak_rss_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # KiB on Linux
    print(json.dumps({"seconds": round(seconds, 2), "peak_rss_mb": round(peak_rss_mb)}))


if __name__ == "__main__":
    main()
