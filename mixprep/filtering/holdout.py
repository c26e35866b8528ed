"""Which rows go to validation. Their hashes alone decide: not the seed, the amounts or the order."""

from collections.abc import Sequence

import numpy as np

from mixprep.dataset.identity import Hashes
from mixprep.filtering.duplicates import HashSet, chunk_slices
from mixprep.hashing import scramble, stream
from mixprep.ragged import Mask


def _rank_keys(groups: Hashes) -> Hashes:
    return scramble(groups ^ np.uint64(stream("holdout")))


def choose_held_out(groups: Hashes, usable: Mask, count: int) -> Mask:
    """The `count` usable rows whose group hashes lowest, and the other usable rows of those groups.

    `count` is at least 1, and at most the number of usable rows.
    """
    lowest = np.empty(0, np.uint64)
    for chunk in chunk_slices(len(groups)):
        lowest = np.concatenate([lowest, _rank_keys(groups[chunk][usable[chunk]])])
        if len(lowest) > 2 * count:
            lowest = np.partition(lowest, count - 1)[:count]
    highest = np.partition(lowest, count - 1)[count - 1]
    held = usable.copy()
    for chunk in chunk_slices(len(groups)):
        held[chunk] &= _rank_keys(groups[chunk]) <= highest
    return held


def with_related_rows(held: Mask, usable: Mask, relations: Sequence[Hashes]) -> Mask:
    """`held`, and every usable row that has a hash in common with a held one, however many steps away.

    Each of `relations` has a hash for each row, such as that of its content. None is then on both sides.
    """
    held, latest = held.copy(), held
    while latest.any():
        related = np.zeros(len(held), bool)
        for hashes in relations:
            related |= HashSet(hashes[latest]).contains(hashes)
        latest = related & usable & ~held
        held |= latest
    return held
