"""The memory that mixing and indexing 100M rows takes, as whole processes.

Both read lengths and hashes only, so each made-up row stores one id beside a realistic `length`.
The full size needs about 8 GB of disk.

python benchmarks/scale.py [--rows 100_000_000] [--strategies random bins]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import MIXPREP, machine, measure, verdict
from made_up import make_source

from mixprep import Reader

# Each source's share of the rows, and its mean length.
SOURCES = {"web": (0.6, 600), "code": (0.25, 1200), "math": (0.1, 300), "books": (0.05, 2000)}
STRATEGIES = {"random": [], "balanced": [], "bins": [], "pack": ["--pack-length", 8192]}


def peaks(rows: int, strategies: list[str]) -> dict[str, int]:
    """The peak bytes of each command, mapped files aside. `after` goes on from the middle of an epoch."""
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {}
        for source, (share, length) in SOURCES.items():
            make_source(folder / source, round(rows * share), length, lengths_only=True)
        config = {"unit": "tokens", "materialize": False, "sources": list(SOURCES)}
        (folder / "mix.json").write_text(json.dumps(config))
        runs["mix"] = measure(*MIXPREP, "mix", folder / "mix.json", "--out", folder / "mixed")
        for strategy in strategies:
            flags = ["--strategy", strategy, "--batch-size", 512, *STRATEGIES[strategy], "--overwrite"]
            runs[f"index, {strategy}"] = measure(*MIXPREP, "index", folder / "mixed", *flags)
        after = {"path": "mixed", "step": len(Reader(folder / "mixed")) // 2}
        (folder / "later.json").write_text(json.dumps(config | {"after": after}))
        runs["mix with after"] = measure(*MIXPREP, "mix", folder / "later.json", "--out", folder / "later")
    for what, run in runs.items():
        print(f"{rows:,} rows, {what}: {run}", flush=True)
    return {what: run.peak_unmapped for what, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=["bins"])
    options = parser.parse_args()
    print(machine())
    # What a quarter of the rows takes is subtracted, since the interpreters' own memory doesn't grow.
    fewer = options.rows // 4
    small, large = peaks(fewer, options.strategies), peaks(options.rows, options.strategies)
    growth = {what: (large[what] - small[what]) / (options.rows - fewer) for what in large}
    met = [verdict(f"{what}: bytes for each further row", size, at_most=24) for what, size in growth.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
