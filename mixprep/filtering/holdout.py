"""Which rows go to validation. Their hashes alone decide: not the seed, the amounts or the order."""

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


def with_related_rows(held: Mask, usable: Mask, contents: Hashes, groups: Hashes | None) -> Mask:
    """`held`, and every usable row that equals a held one or is in its group, however many steps away.

    So no content and no group is on both sides. Without `groups`, only equal rows follow.
    """
    held = held | (usable & HashSet(contents[held]).contains(contents))
    while groups is not None:
        of_held_groups = usable & ~held & HashSet(groups[held]).contains(groups)
        if not of_held_groups.any():
            break
        held |= of_held_groups
        held |= usable & HashSet(contents[of_held_groups]).contains(contents)
    return held
