"""What skews a reward model: answers that win by their length, and labels that contradict each other."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.split import Split
from mixprep.ragged import Array, Ints, Ragged, to_numpy


class Agreement(TypedDict):
    """Counts of distinct pairs, which are the same if they have the same two sides in either order."""

    once: int
    agree: int
    """Pairs that occur several times, always with the same side chosen."""
    disagree: int
    """Pairs that occur with each side chosen."""


@dataclass(frozen=True)
class PairFigures:
    """An entry for each row of a split of pairs."""

    chosen_length: Ints
    rejected_length: Ints
    """The tokens of each answer, without the prompt."""
    repeated: Array
    """Whether another row has the same two sides, in either order."""
    contradicted: Array
    """Whether another row has the same two sides, and prefers the other one."""
    agreement: Agreement


def measure_pairs(split: Split) -> PairFigures:
    """Reads every token of the split once."""
    lengths: dict[str, list[Ints]] = {"chosen_ids": [], "rejected_ids": []}
    hashes: dict[str, list[Array]] = {name: [] for name in lengths}
    for batch in split.batches([*lengths, "prompt_length"]):
        for name in lengths:
            ids = Ragged.from_arrow(batch[name])
            lengths[name].append(ids.lengths - to_numpy(batch["prompt_length"]))
            hashes[name].append(hash_rows(ids))
    chosen, rejected = (np.concatenate(parts) for parts in hashes.values())

    # A sum is the same in either order, so it names the pair; the comparison says which side won.
    _, pair, rows = np.unique(chosen + rejected, return_inverse=True, return_counts=True)
    wins = np.bincount(pair, chosen < rejected)
    disagree = (wins > 0) & (wins < rows)
    agreement = Agreement(
        once=int((rows == 1).sum()), agree=int(((rows > 1) & ~disagree).sum()), disagree=int(disagree.sum())
    )
    chosen_length, rejected_length = (np.concatenate(parts) for parts in lengths.values())
    return PairFigures(chosen_length, rejected_length, (rows > 1)[pair], disagree[pair], agreement)
