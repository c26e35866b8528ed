"""`mixprep tokenize` on files that megatron-core's builder wrote, against copying them, as whole processes.

python benchmarks/ids.py [--megabytes 8000] [--length 1000]
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from harness import MIXPREP, in_turns, machine, scratch_folder, verdict, warm_tokenizer
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from mixprep.dataset.arrow_streams import read_arrow
from mixprep.ragged import Ragged
from mixprep.remote.opening import open_dataset

END = 50256


def write(prefix: Path, megabytes: int, mean_length: int) -> None:
    """Random ids of GPT-2, in documents of log-normal lengths."""
    random, builder = np.random.default_rng(0), IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    lengths = mean_length * random.lognormal(-0.32, 0.8, megabytes * 10**6 // (2 * mean_length))
    for length in np.rint(lengths).clip(2).astype(int).tolist():
        ids = random.integers(0, END, length, np.uint16)
        ids[-1] = END
        builder.add_document(ids, [length])
    builder.finalize(f"{prefix}.idx")


def are_equal(prefix: Path, out: Path) -> bool:
    theirs, row = IndexedDataset(str(prefix)), 0
    for shard in open_dataset(out).manifest.shards:
        ours, own = (
            Ragged.from_arrow(read_arrow(out / shard.file)["input_ids"]),
            theirs[row : row + shard.rows],
        )
        if ours.lengths.tolist() != list(map(len, own)) or not np.array_equal(
            ours.values, np.concatenate(own)
        ):
            return False
        row += shard.rows
    return row == len(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=8000)
    parser.add_argument("--length", type=int, default=1000, help="the mean tokens of a document")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    with scratch_folder() as folder:
        prefix, out, tokenizer = folder / "corpus", folder / "out", warm_tokenizer("gpt2", folder)
        write(prefix, options.megabytes, options.length)
        copy = ["cp", "--reflink=never", f"{prefix}.bin", f"{prefix}.idx", out]
        ours = [*MIXPREP, "tokenize", prefix, "--out", out / "ids", "--tokenizer", tokenizer, "--json"]
        # A corpus is larger than the page cache, so what counts is when its bytes are on the disk.
        durable = [["sh", "-c", '"$@" && sync', "sh", *command] for command in (copy, ours)]
        found = in_turns([copy, ours, *durable], out, options.turns)
        for name, took in zip(("cp", "mixprep", "cp and sync", "mixprep and sync"), found, strict=True):
            speed = options.megabytes / took.seconds
            print(f"  {name}: {speed:,.0f} MB/s, {took.cpu_seconds:.1f} s of CPU, {took}")
        equal = are_equal(prefix, out / "ids")
        documents = json.loads(found[3].out)["splits"]["train"]["rows"]
        print(f"{documents:,} documents; ids and borders equal: {equal}")
        verdict("speed into the page cache, as a share of cp's", found[0].seconds / found[1].seconds)
        quick = verdict(
            "speed to the disk, as a share of cp's", found[2].seconds / found[3].seconds, at_least=0.5
        )
    sys.exit(not (equal and quick))


if __name__ == "__main__":
    main()
