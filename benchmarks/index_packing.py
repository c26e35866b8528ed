"""How full and how fast `pack` is on GSM8K chats, beside TRL's `pack_dataset`. Imports are not timed."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import datasets
from harness import machine, verdict
from index_inputs import math_chats
from trl import pack_dataset

from mixprep import IndexOptions, index

PACK_LENGTH, BATCH_SIZE = 1024, 64


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    datasets.disable_progress_bars()
    print(f"{machine()}; {rows:,} chats in packs of {PACK_LENGTH}, {BATCH_SIZE} to a step")
    with tempfile.TemporaryDirectory() as folder:
        path, found = math_chats(Path(folder), rows), {}
        for window in (100, 10, "all"):
            options = {"pack_length": PACK_LENGTH, "batch_size": BATCH_SIZE, "window": window, "tail": "keep"}
            started = time.perf_counter()
            train = index(path, IndexOptions(strategy="pack", **options), overwrite=True)["splits"]["train"]
            found[window] = 100 * train["fill"], rows / (time.perf_counter() - started)
            print(f"mixprep, window {window}: {found[window][0]:.2f}% full, {found[window][1]:,.0f} rows/s")
        dataset = datasets.load_from_disk(path)["train"].select_columns(["input_ids", "labels"])
        started = time.perf_counter()
        packs = len(pack_dataset(dataset, PACK_LENGTH, strategy="bfd"))
        theirs = rows / (time.perf_counter() - started)
    print(f"TRL: {100 * train['tokens'] / packs / PACK_LENGTH:.2f}% full, {theirs:,.0f} rows/s")
    fill, ours = found[100]
    return all(
        [verdict("% full", fill, at_least=99), verdict("times TRL's rate", ours / theirs, at_least=10)]
    )


if __name__ == "__main__":
    sys.exit(not main())
