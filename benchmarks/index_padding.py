"""Padding and rank idle time of each strategy, counted from the batches that the ranks get."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import machine, verdict
from index_inputs import prose_and_math
from transformers.trainer_pt_utils import get_length_grouped_indices

import mixprep
from mixprep import IndexOptions, Reader
from mixprep.remote.opening import open_dataset


def of_index(path: Path, ranks: int, rows: int, **options: object) -> np.ndarray:
    """Lengths of [steps, ranks, rows]."""
    mixprep.index(path, IndexOptions(batch_size=ranks * rows, **options), overwrite=True)
    readers = [Reader(path, rank=rank, world_size=ranks) for rank in range(ranks)]
    return np.array([[b["attention_mask"].sum(axis=1) for b in step] for step in zip(*readers, strict=True)])


def of_transformers(path: Path, ranks: int, rows: int) -> np.ndarray:
    """As `Trainer` does it: the sampler knows one rank's batch size, and batches go to the ranks in turn."""
    lengths = open_dataset(path).split("train").column("length")
    order = get_length_grouped_indices(lengths.tolist(), rows, generator=torch.Generator().manual_seed(0))
    return lengths[order][: len(order) // (ranks * rows) * ranks * rows].reshape(-1, ranks, rows)


def idle(work: np.ndarray) -> float:
    return 100 * (1 - work.mean(axis=1).sum() / work.max(axis=1).sum())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rows", type=int, default=8, help="of each rank")
    shape = tuple(vars(parser.parse_args()).values())
    with tempfile.TemporaryDirectory() as folder:
        path = prose_and_math(Path(folder))
        orders = {
            "random": of_index(path, *shape),
            "group_by_length": of_transformers(path, *shape),
            "balanced": of_index(path, *shape, strategy="balanced"),
            "bins of 512": of_index(path, *shape, strategy="bins", bin_size=512),
            "bins": of_index(path, *shape, strategy="bins"),
        }
    print(f"{machine()}; {shape[0]} ranks of {shape[1]} rows")
    print(f"{'%':<16}{'padding':>10}{'mean of batches':>18}{'idle':>8}{'idle with padding':>20}")
    figures = {}
    for name, lengths in orders.items():
        tokens, slots = lengths.sum(axis=2), lengths.max(axis=2) * shape[1]
        padding, mean = 100 * (1 - tokens.sum() / slots.sum()), 100 * (1 - tokens / slots).mean()
        figures[name] = padding, idle(tokens)
        print(f"{name:<16}{padding:>10.1f}{mean:>18.1f}{idle(tokens):>8.1f}{idle(slots):>20.1f}")
    return all(
        [
            verdict("bins, % padding", figures["bins"][0], at_most=5),
            verdict("bins, % idle", figures["bins"][1], at_most=3),
            verdict("balanced, % idle", figures["balanced"][1], at_most=5),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
