"""`mixprep mix` against `datasets.interleave_datasets`, as whole processes, on made-up sources.

python benchmarks/mix.py [--rows 10_000_000] [--megabytes 1000]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import MIXPREP, Measure, machine, measure, verdict
from made_up import make_source

WEIGHTS = {"web": 0.6, "code": 0.3, "math": 0.1}

# Sources are sized by their weights, so both tools take nearly every row. The baseline prints the time of
# `interleave_datasets` alone, and the order is held against that, not against its imports.
BASELINE = """
import json, sys, time
import datasets

folder, weights, out = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]
parts = [datasets.load_from_disk(f"{folder}/{name}")["train"] for name in weights]
started = time.perf_counter()
mixed = datasets.interleave_datasets(parts, probabilities=list(weights.values()), seed=0)
seconds = time.perf_counter() - started
if out:
    mixed.save_to_disk(out[0])
print(json.dumps({"rows": len(mixed), "seconds": seconds}))
"""


def compare(rows: int, mean_length: int, *, materialize: bool) -> tuple[Measure, Measure, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source, weight in WEIGHTS.items():
            make_source(folder / source, round(rows * weight), mean_length)
        sources = [{"path": source, "weight": weight} for source, weight in WEIGHTS.items()]
        (folder / "mix.json").write_text(json.dumps({"materialize": materialize, "sources": sources}))
        ours = measure(*MIXPREP, "mix", folder / "mix.json", "--out", folder / "ours", "--json")
        size = sum(file.stat().st_size for file in (folder / "ours").rglob("*.arrow"))
        taken = json.loads(ours.out)["splits"]["train"]["rows"]
        print(f"  mixprep: {taken:,} rows, {size / 1e6:,.0f} MB, {ours}")
        saving = [folder / "theirs"] if materialize else []
        theirs = measure(sys.executable, "-c", BASELINE, folder, json.dumps(WEIGHTS), *saving)
        inner = json.loads(theirs.out)
        print(f"  datasets: {inner['rows']:,} rows, {theirs}; interleaving alone {inner['seconds']:.2f} s")
        return ours, theirs, inner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the order; 0 skips it")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the written mixture; 0 skips it")
    parser.add_argument("--length", type=int, default=256, help="the written mixture's mean tokens a row")
    options, met = parser.parse_args(), []
    print(machine())
    if options.rows:
        print("The order alone (materialize: false), stored with its lengths and hashes:")
        ours, theirs, inner = compare(options.rows, 4, materialize=False)
        print(f"whole process against whole process: {theirs.seconds / ours.seconds:.2f}")
        met.append(
            verdict("whole process against interleaving alone", inner["seconds"] / ours.seconds, at_least=10)
        )
    if options.megabytes:
        print("A materialized mixture, against interleave_datasets and save_to_disk:")
        rows = options.megabytes * 10**6 // (2 * options.length + 40)
        ours, theirs, _ = compare(rows, options.length, materialize=True)
        met.append(verdict("speed-up", theirs.seconds / ours.seconds, at_least=3))
        met.append(verdict("peak GB, mapped files aside", ours.peak_unmapped / 1e9, at_most=1))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
