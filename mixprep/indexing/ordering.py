"""The order in which an epoch meets the rows, before a strategy groups them."""

import numpy as np

from mixprep.hashing import permutation, stream
from mixprep.indexing.table import RowTable
from mixprep.ragged import Array
from mixprep.store.taking import groups


def stage_order(table: RowTable, stage: int, seed: int, epoch: int) -> Array:
    """The rows of one stage. Stages and epochs count from 1.

    A mixture is shuffled already, and its ratios are most exact in its own order, so seed 0 starts with that.
    Otherwise each row swaps places only with rows of its source, which keeps the pattern of sources.
    """
    start, stop = table.borders[stage - 1], table.borders[stage]
    kind = np.int32 if len(table) < 1 << 31 else np.int64
    if table.sources is None:
        return (permutation(stream(seed, "index", epoch, stage), stop - start) + start).astype(kind)
    order: Array = np.arange(start, stop, dtype=kind)
    if (seed, epoch) == (0, 1):
        return order
    given = np.bincount(table.sources[:start], minlength=len(table.source_names))
    for source, at in groups(table.sources[start:stop]):
        # Each pass over a source is shuffled alone, so no row comes twice before all have come once.
        size, name = table.source_sizes[source], table.source_names[source]
        for number, one_pass in enumerate(np.split(at, np.arange(-given[source] % size, len(at), size))):
            key = stream(seed, "index", epoch, stage, name, number)
            order[one_pass] = order[one_pass[permutation(key, len(one_pass))]]
    return order
