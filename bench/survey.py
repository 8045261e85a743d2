"""Time every feature through the interface that users call, on a small and a large input.

Where a user has another choice, that is timed beside it. A ratio above 1 means that Switchyard is
faster. Each figure is from one run, so the table finds slow corners and settles no close contest.
The rows are in survey_rows.py. Switchyard computes in its default dtype for this machine.
"""

import argparse
import fnmatch
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from survey_inputs import SIZES, Inputs, PeerProcess
from survey_rows import ROWS, Row


def attempt(name: str, measure: Callable[[Inputs], float], inputs: Inputs) -> float:
    """Returns NaN if it fails, and says why."""
    try:
        return measure(inputs)
    except (Exception, SystemExit) as error:
        print(f"{name} failed on the {inputs.size.name} input: {error!s}", file=sys.stderr)
        return math.nan


def figure(value: float) -> str:
    if math.isnan(value):
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cells(row: Row, inputs: Inputs, with_peer: bool) -> list[str]:
    """Our figure, the peer's, and how many times as fast we are."""
    if inputs.size.name not in row.sizes:
        return ["", "", ""]
    ours = attempt(row.name, row.ours, inputs)
    if not (row.peer and with_peer):
        return [figure(ours), "", ""]
    theirs = attempt(f"{row.name} in {row.peer.name}", row.peer.measure, inputs)
    more, less = (theirs, ours) if row.unit == "s" else (ours, theirs)
    return [figure(ours), figure(theirs), f"{more / less:.2f}" if more > 0 and less > 0 else ""]


def select(patterns: list[str]) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatch.fnmatch(row.name, pattern) or row.name.startswith(pattern + "/")

    for pattern in patterns:
        if not any(matches(row, pattern) for row in ROWS):
            raise SystemExit(f"no row is named '{pattern}'; --list prints the names")
    return [row for row in ROWS if any(matches(row, pattern) for pattern in patterns)]


def print_line(words: list[str]) -> None:
    print(f"| {' | '.join(words)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("rows", nargs="*", default=["*"], help="as in eval, layout or 'gguf/q4*'")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    parser.add_argument("--size", choices=list(SIZES), nargs="+", default=["small"])
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the large pretrained model"
    )
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        default=Path(sys.prefix) / "bin",
        help="the folder of llama.cpp's programs; the default, conda-forge's, has no AVX code",
    )
    args = parser.parse_args()
    rows = select(args.rows)
    if args.list:
        print("\n".join(row.name for row in rows))
        return

    start, failed = time.monotonic(), []
    columns = [title for size in args.size for title in (size.title(), "Peer's", "Ratio")]
    print_line(["Feature", "Unit", "Peer", *columns])
    print_line(["---"] * 3 + ["--:"] * len(columns))
    with tempfile.TemporaryDirectory() as scratch, PeerProcess() as peers:
        inputs = [Inputs(args, SIZES[size], Path(scratch), peers) for size in args.size]
        for row in rows:
            figures = [cell for each in inputs for cell in cells(row, each, not args.no_peers)]
            print_line([f"`{row.name}`", row.unit, row.peer.name if row.peer else "", *figures])
            failed += [row.name] * ("failed" in figures)
    print(f"\nThe survey took {time.monotonic() - start:.0f} s.")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
