"""Time and memory of indexing very many rows, and the time from opening a Reader to its first batch.

The dataset is one shard of 50,000 made-up rows with log-normal lengths, linked under many names.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import MIXPREP, machine, measure, verdict

from mixprep.dataset.columns import sequence_columns
from mixprep.dataset.commit import publish_dataset
from mixprep.dataset.kinds import KINDS
from mixprep.dataset.manifest import Manifest, SplitInfo, TokenizerInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.ragged import Ragged, offsets_of
from mixprep.storage.build_key import BuildKey
from mixprep.storage.output import claim

SHARD_ROWS = 50_000
STRATEGIES = {"random": [], "bins": [], "pack": ["--pack-length", 2048], "concat": ["--pack-length", 2048]}
FIRST_BATCH = """
import sys, time
from mixprep import Reader
started = time.perf_counter()
next(iter(Reader(sys.argv[1], index=sys.argv[2], start_step=int(sys.argv[3]))))
print(time.perf_counter() - started)
"""


def many_rows(path: Path, rows: int) -> Path:
    offsets = offsets_of(np.random.default_rng(0).lognormal(5.5, 1, SHARD_ROWS).clip(2, 4096))
    batch = pa.record_batch(sequence_columns(Ragged(np.arange(offsets[-1]) % 50_000, offsets), None, 50_000))
    with claim(path) as output:
        folder = output.begin("benchmark").data
        first = write_shard(folder, "train", "0", ShardRows(batch), KINDS["sequences"])
        shards = [replace(first, file=f"train/{number:05}.arrow") for number in range(rows // SHARD_ROWS)]
        for shard in shards:
            folder.path(shard.file).hardlink_to(folder.path(first.file))
        splits = {"train": SplitInfo(shards, Tally(rows))}
        tokenizer = TokenizerInfo("made-up", "made-up", "made-up", 50_000, pad_id=0)
        publish_dataset(
            output,
            Manifest(
                build_key=BuildKey(0),
                command="tokenize",
                kind="sequences",
                tokenizer=tokenizer,
                splits=splits,
            ),
            {},
        )
    return path


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000, 100_000_000])
    print(machine())
    met = []
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            path, peaks, waits = many_rows(Path(folder, "rows"), rows), [], []
            for name, flags in STRATEGIES.items():
                run = measure(
                    *MIXPREP, "index", path, "--batch-size", 64, "--strategy", name, "--name", name, *flags
                )
                steps = 1, rows // 1000
                firsts = [
                    float(measure(sys.executable, "-c", FIRST_BATCH, path, name, step).out) for step in steps
                ]
                print(f"{rows:,} rows, {name}: {run}")
                print(f"  first batch in {firsts[0]:.3f} s at step 1, {firsts[1]:.3f} s at step {steps[1]:,}")
                peaks, waits = [*peaks, run.peak_unmapped], waits + firsts
        met.append(verdict(f"{rows:,} rows, GB, mapped files aside", max(peaks) / 1e9, at_most=2.4))
        met.append(verdict(f"{rows:,} rows, seconds to the first batch", max(waits), at_most=1))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
