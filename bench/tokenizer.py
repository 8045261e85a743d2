"""Time `switchyard tokenize` beside the `tokenizers` library, each on one core.

Both turn the same pieces of text into ids, which must be equal. The library gets them as one batch,
and keeps no offsets. Times are processor seconds, without start-up. The text is Python's own
source, unless --text names another, and each family's tokeniser is trained on its start.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizer_families as families
from tokenizers import Tokenizer

PIECE = 4096
MB = 1_000_000


def python_source(size: int) -> str:
    text = ""
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        text += path.read_text(errors="ignore").replace("\0", "")
        if len(text) >= size:
            break
    return text[:size]


def ours(binary: str, folder: Path, texts: list[str]) -> tuple[float, list[int]]:
    source, output = folder / "texts.jsonl", folder / "ids.npy"
    source.write_text("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts))
    command = [binary, "tokenize", "--tokenizer", str(folder), "--output", str(output)]
    command.append("--overwrite")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*command, "--no-special-tokens", str(source)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime
    return seconds, np.load(output).tolist()


def theirs(tokenizer: Tokenizer, texts: list[str]) -> tuple[float, list[int]]:
    start = time.process_time()
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return time.process_time() - start, [i for encoding in encodings for i in encoding.ids]


def measure(binary: str, name: str, tokenizer: Tokenizer, text: str, long_mb: list[int]) -> None:
    pieces = [text[at : at + PIECE] for at in range(0, len(text), PIECE)]
    size = len(text.encode()) / MB
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        tokenizer.save(str(folder / "tokenizer.json"))
        start_up = min(ours(binary, folder, ["a"])[0] for _ in range(3))
        seconds, ids = ours(binary, folder, pieces)
        peer_seconds, peer_ids = theirs(tokenizer, pieces)
        if ids != peer_ids:
            raise SystemExit(f"{name}: the ids differ")
        seconds -= start_up
        row = f"{name:16}{size / seconds:12.1f}{size / peer_seconds:12.1f}"
        row += f"{peer_seconds / seconds:8.1f}"
        for alphabet in ("etaoinsr", " "):
            unit = "".join(random.Random(0).choices(alphabet, k=MB))
            times = [ours(binary, folder, [unit * mb])[0] - start_up for mb in long_mb]
            row += " / ".join(f"{each:.2f}" for each in times).rjust(16)
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--long", type=int, nargs="+", default=[5, 20], help="MB in one word")
    parser.add_argument("--families", nargs="*", default=families.FAMILIES)
    parser.add_argument("--files", nargs="*", type=Path, default=[], help="other tokenizer.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    size = args.megabytes * MB
    text = args.text.read_text()[:size] if args.text else python_source(size)
    print(f"MB/s on {len(text) / MB:.0f} MB; then our seconds for {args.long} MB in one stretch")
    print(f"{'':16}{'switchyard':>12}{'tokenizers':>12}{'ratio':>8}{'letters':>16}{'spaces':>16}")
    for family in args.families:
        tokenizer = families.train(family, text[: 2 * MB].splitlines(keepends=True), 32_000)
        measure(args.binary, family, tokenizer, text, args.long)
    for file in args.files:
        measure(args.binary, file.stem[:15], Tokenizer.from_file(str(file)), text, args.long)


if __name__ == "__main__":
    main()
