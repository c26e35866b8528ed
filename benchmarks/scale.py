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

# Each source's share of the rows, and its mean length.
SOURCES = {"web": (0.6, 600), "code": (0.25, 1200), "math": (0.1, 300), "books": (0.05, 2000)}
STRATEGIES = {"random": [], "balanced": [], "bins": [], "pack": ["--pack-length", 8192]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--strategies", nargs="*", choices=STRATEGIES, default=["bins"])
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source, (share, length) in SOURCES.items():
            make_source(folder / source, round(options.rows * share), length, lengths_only=True)
        config = {"unit": "tokens", "materialize": False, "sources": list(SOURCES)}
        (folder / "mix.json").write_text(json.dumps(config))
        runs = {"mix": measure(*MIXPREP, "mix", folder / "mix.json", "--out", folder / "mixed", "--json")}
        train = json.loads(runs["mix"].out)["splits"]["train"]
        print(
            f"mix, {train['rows']:,} rows, by tokens: {runs['mix']}",
            flush=True,
        )
        for strategy in options.strategies:
            flags = ["--strategy", strategy, "--batch-size", 512, *STRATEGIES[strategy], "--overwrite"]
            runs[strategy] = measure(*MIXPREP, "index", folder / "mixed", *flags)
            print(f"index, {strategy}: {runs[strategy]}", flush=True)
    print(f"peak GB with mapped files: {max(run.peak for run in runs.values()) / 1e9:.2f}")
    peak = max(run.peak_unmapped for run in runs.values())
    # A smaller run is allowed its share of the 2.5 GB, and the interpreters' own memory on top.
    allowed = min(2.5, 0.3 + 2.5 * options.rows / 100_000_000)
    sys.exit(not verdict("peak GB, mapped files aside", peak / 1e9, at_most=allowed))


if __name__ == "__main__":
    main()
