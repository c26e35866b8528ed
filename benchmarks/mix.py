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

# Each script prints the time from having opened the sources to holding the order in memory. Sources are
# sized by their weights, so both tools take nearly every row.
BASELINE = """
import json, sys, time
import datasets

folder, weights, out = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]
parts = [datasets.load_from_disk(f"{folder}/{name}")["train"] for name in weights]
started = time.perf_counter()
mixed = datasets.interleave_datasets(parts, probabilities=list(weights.values()), seed=0)
print(json.dumps({"rows": len(mixed), "seconds": time.perf_counter() - started}))
if out:
    mixed.save_to_disk(out[0])
"""
ORDER = """
import json, sys, time
from mixprep.mixing.config.loading import load_config
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import plan_mixture, select_supply
from mixprep.mixing.sources import find_all
from mixprep.running.options import RunOptions

options, run = MixOptions(), RunOptions()
loaded = load_config(sys.argv[1], options)
# Preparing checks every shard against its hash, which the baseline doesn't do.
inputs = find_all(loaded.config, loaded.base, options, run).prepare(run)
started = time.perf_counter()
supply = select_supply(loaded.config, inputs, [], run)
shards = list(plan_mixture(loaded.config, supply, None).contents.tasks(materialize=False))
seconds = time.perf_counter() - started
print(json.dumps({"rows": sum(len(shard.rows) for shard in shards), "seconds": seconds}))
"""


def compare(folder: Path, rows: int, mean_length: int, *, materialize: bool) -> tuple[Measure, Measure]:
    """Runs `mixprep mix`, then the baseline."""
    for source, weight in WEIGHTS.items():
        make_source(folder / source, round(rows * weight), mean_length)
    sources = [{"path": source, "weight": weight} for source, weight in WEIGHTS.items()]
    (folder / "mix.json").write_text(json.dumps({"materialize": materialize, "sources": sources}))
    ours = measure(*MIXPREP, "mix", folder / "mix.json", "--out", folder / "ours", "--json")
    size = sum(file.stat().st_size for file in (folder / "ours").rglob("*.arrow"))
    taken = json.loads(ours.out)["splits"]["train"]["rows"]
    print(f"  mixprep mix: {taken:,} rows, {size / 1e6:,.0f} MB written, {ours}")
    saving = [folder / "theirs"] if materialize else []
    theirs = measure(sys.executable, "-c", BASELINE, folder, json.dumps(WEIGHTS), *saving)
    print(f"  datasets: {json.loads(theirs.out)['rows']:,} rows, {theirs}")
    return ours, theirs


def order(folder: Path, rows: int) -> bool:
    print(
        "The order alone. mixprep also writes it, with each row's lengths and hash; datasets writes nothing."
    )
    ours, theirs = compare(folder, rows, 4, materialize=False)
    print(f"speed-up as whole processes: {theirs.seconds / ours.seconds:.2f}")
    own = json.loads(measure(sys.executable, "-c", ORDER, folder / "mix.json").out)
    other = json.loads(theirs.out)
    for name, built in (("mixprep", own), ("datasets", other)):
        print(
            f"  {name} builds it in {built['seconds']:.2f} s: {built['rows'] / built['seconds']:,.0f} rows/s"
        )
    return verdict("speed-up in building the order", other["seconds"] / own["seconds"], at_least=10)


def written(folder: Path, megabytes: int, length: int) -> bool:
    print("A materialized mixture, against interleave_datasets and save_to_disk.")
    ours, theirs = compare(folder, megabytes * 10**6 // (2 * length + 37), length, materialize=True)
    quick = verdict("speed-up as whole processes", theirs.seconds / ours.seconds, at_least=3)
    return verdict("peak GB, mapped files aside", ours.peak_unmapped / 1e9, at_most=1) and quick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the order; 0 skips it")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the written mixture; 0 skips it")
    parser.add_argument("--length", type=int, default=256, help="the written mixture's mean tokens a row")
    options, met = parser.parse_args(), []
    print(machine())
    if options.rows:
        with tempfile.TemporaryDirectory() as folder:
            met.append(order(Path(folder), options.rows))
    if options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            met.append(written(Path(folder), options.megabytes, options.length))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
