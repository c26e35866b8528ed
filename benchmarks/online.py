"""The cost of a step of OnlineReader beside Reader's, on one mixture of 22 sources.

Each source is a random sample of the prose and GSM8K's lines, cut at 1,024 GPT-2 tokens. The online reader
gets a loss for every source at every step, so `exp3` changes the weights each time.
"""

import argparse
import tempfile
import time
from itertools import islice, product
from pathlib import Path

from harness import machine
from index_inputs import prose_and_math

from mixprep import IndexOptions, OnlineReader, Reader, index, mix

SOURCES, BATCH_SIZE, LENGTH, TURN = 22, 64, 1024, 500


def make_mixture(text: Path, out: Path, rows: int, steps: int) -> Path:
    """The sources, each a random `rows` of the text, with enough epochs indexed for `steps`."""
    sources = [{"name": f"part{number}", "path": str(text), "rows": rows} for number in range(SOURCES)]
    tokens = mix({"sources": sources}, out)["splits"]["train"]["tokens"]
    for name, epochs, options in (
        ("default", steps * BATCH_SIZE // (rows * SOURCES), {"strategy": "balanced"}),
        ("pack", steps * BATCH_SIZE * LENGTH // tokens, {"strategy": "pack", "pack_length": LENGTH}),
    ):
        index(out, IndexOptions(batch_size=BATCH_SIZE, name=name, epochs=epochs + 2, **options))
    return out


def compare(path: Path, steps: int, world_size: int, pack_length: int | None) -> float:
    """The ratio of CPU times over all steps. The readers take turns, so that both meet the same noise."""
    place = {"rank": 0, "world_size": world_size}
    online = OnlineReader(path, BATCH_SIZE, "exp3", pack_length=pack_length, **place)
    readers = {
        "Reader": Reader(path, index="pack" if pack_length else "default", **place),
        "OnlineReader": online,
    }
    losses, seconds = dict.fromkeys(online.sources, 3.0), dict.fromkeys(readers, 0.0)
    for done, (name, reader) in product(range(0, steps, TURN), readers.items()):
        started = time.process_time()
        for batch in islice(reader, min(TURN, steps - done)):
            if reader is online:
                online.report(batch["step"], losses)
        seconds[name] += time.process_time() - started
    print(", ".join(f"{name}: {1e6 * spent / steps:,.0f} µs a step" for name, spent in seconds.items()))
    return seconds["OnlineReader"] / seconds["Reader"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=8000, help="of each source")
    args = parser.parse_args()
    print(f"{machine()}; {SOURCES} sources of {args.rows:,} rows, {BATCH_SIZE} rows or packs to a step")
    with tempfile.TemporaryDirectory() as folder:
        path = make_mixture(
            prose_and_math(Path(folder), LENGTH), Path(folder, "mixture"), args.rows, args.steps
        )
        for pack_length, world_size in product((None, LENGTH), (1, 8)):
            ratio = compare(path, args.steps, world_size, pack_length)
            what = f"{'packed' if pack_length else 'padded'}, one rank of {world_size}"
            print(f"{what}: OnlineReader / Reader: {ratio:.2f}")


if __name__ == "__main__":
    main()
