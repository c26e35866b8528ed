"""`mixprep sweep` against one materialized mixture of the same sources, as whole processes.

python benchmarks/sweep.py [--megabytes 1000] [--runs 64] [--share 0.4]
"""

import argparse
import json
import sys
from pathlib import Path

from harness import MIXPREP, machine, measure, scratch_folder, verdict
from made_up import make_source

WEIGHTS = {"web": 0.6, "code": 0.3, "math": 0.1}
INDEX = {"strategy": "concat", "pack_length": 2048, "batch_size": 64}


def disk(folder: Path) -> int:
    """The bytes of the blocks in use, so that many small files cost what they do. Hard links count once."""
    return 512 * sum({file.stat().st_ino: file.stat().st_blocks for file in folder.rglob("*")}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the prepared sources")
    parser.add_argument("--length", type=int, default=1000, help="their mean tokens a row")
    parser.add_argument("--runs", type=int, default=64)
    parser.add_argument("--share", type=float, default=0.4, help="a run's size, as a share of the sources'")
    options = parser.parse_args()
    print(machine())
    with scratch_folder() as folder:
        rows = options.megabytes * 10**6 // (2 * options.length + 37)
        for source, weight in WEIGHTS.items():
            make_source(folder / source, round(rows * weight), options.length)
        total, config = rows * options.length, folder / "mix.json"
        keys = {"unit": "tokens", "total": total, "max_epochs": 4, "holdout_rows": 100}
        keys["sources"] = [{"path": source, "weight": weight} for source, weight in WEIGHTS.items()]
        config.write_text(json.dumps(keys | {"index": INDEX}))

        mixed = measure(*MIXPREP, "mix", config, "--out", folder / "mixed")
        size = round(options.share * total)
        swept = measure(
            *MIXPREP, "sweep", config, "--runs", options.runs, "--total", size, "--out", folder / "swarm"
        )
        for name, took, out in (
            (f"one mixture of {total:,} tokens", mixed, "mixed"),
            (f"{options.runs} runs of {size:,} tokens", swept, "swarm"),
        ):
            print(f"  {name}: {disk(folder / out) / 1e6:,.0f} MB, {took.cpu_seconds:.1f} s of CPU, {took}")
        small = verdict("disk, in mixtures", disk(folder / "swarm") / disk(folder / "mixed"), at_most=1)
        quick = verdict("time, in mixtures", swept.seconds / mixed.seconds, at_most=10)
    sys.exit(not (small and quick))


if __name__ == "__main__":
    main()
