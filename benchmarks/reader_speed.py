"""Tokens a second from one Reader, beside a shuffled DataLoader over the same folder.

Both give the same three padded arrays, in one process, for rows in a random order. Padding is not counted.
The target is set against the dataset as `load_from_disk` gives it; its other formats are measured too.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import datasets
import torch
from harness import TURNS, machine, verdict
from index_inputs import prose_and_math
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mixprep import IndexOptions, Reader, index


def collate(rows: list[dict]) -> dict:
    ids = [torch.as_tensor(row["input_ids"], dtype=torch.int64) for row in rows]
    labels = pad_sequence(ids, batch_first=True, padding_value=-100)
    mask = labels != -100
    lengths = torch.tensor([len(row) for row in ids])
    return {
        "input_ids": labels.where(mask, 0),
        "attention_mask": mask.long(),
        "labels": labels,
        "lengths": lengths,
    }


def rate(batches: Iterable[dict], steps: int | None) -> float:
    started = time.perf_counter()
    tokens = sum(int(batch["lengths"].sum()) for batch in islice(batches, steps))
    return tokens / (time.perf_counter() - started)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, help="default: one epoch")
    size, steps = vars(parser.parse_args()).values()
    torch.set_num_threads(1)
    print(f"{machine()}; the prose and GSM8K, {size} rows a batch")
    with tempfile.TemporaryDirectory() as folder:
        path, makers = prose_and_math(Path(folder)), {}
        for strategy, length in (("random", None), ("bins", None), ("pack", 2048)):
            index(path, IndexOptions(strategy=strategy, batch_size=size, pack_length=length, name=strategy))
            makers[f"Reader, {strategy}"] = partial(Reader, path, index=strategy)
        dataset = datasets.load_from_disk(path)["train"].select_columns("input_ids")
        for form in (None, "numpy", "torch"):
            makers[f"DataLoader, format {form}"] = partial(
                DataLoader, dataset.with_format(form), size, shuffle=True, collate_fn=collate
            )
        # A Reader's epoch takes under a second, so noise would decide a single turn.
        turns = [{name: rate(make(), steps) for name, make in makers.items()} for _ in range(TURNS)]
    rates = {name: median(turn[name] for turn in turns) for name in makers}
    for name, found in rates.items():
        print(f"{name}: {found / 1e6:.1f}M tokens/s (median of {TURNS})")
    ours, theirs = rates["Reader, random"], [rates[name] for name in rates if name.startswith("DataLoader")]
    print(f"times the fastest of them: {ours / max(theirs):.1f}")
    return verdict("times the DataLoader in the default format", ours / theirs[0], at_least=7)


if __name__ == "__main__":
    sys.exit(not main())
