"""Bins for lengths, shared by the terminal and the plots."""

import math
from dataclasses import dataclass

import numpy as np

from mixprep.ragged import Array, Ints

# Past this many times the median, even bins would put most rows into the first few.
_LONG_TAIL = 8


@dataclass(frozen=True)
class Bins:
    """Bin `i` holds the whole numbers above `edges[i]`, up to and with `edges[i + 1]`."""

    edges: Ints
    log: bool = False

    def count(self, values: Array) -> Ints:
        return np.diff(np.searchsorted(np.sort(values), self.edges, side="right"))


def choose_bins(low: int, median: int, high: int, most: int, border: int | None = None) -> Bins:
    """About `most` bins that cover `low` to `high`, and `border`, at which one of them ends."""
    if border is not None:
        low, high = min(low, border), max(high, border)
    if high > _LONG_TAIL * max(median, most):
        anchor, ratio = border or high, math.log(high / max(low - 1, 1)) / most
        first, last = (math.log(max(end, 1) / anchor) / ratio for end in (low - 1, high))
        edges = np.rint(anchor * np.exp(ratio * np.arange(math.floor(first), math.ceil(last) + 1)))
        inner = edges[(edges >= low) & (edges < high)].astype(np.int64)
        return Bins(np.unique([low - 1, *inner, high]), log=True)
    # A width that is a whole number gives each bin as many lengths as the next, so no false peaks show.
    width, anchor = _round_up(math.ceil((high - low + 1) / most)), border or 0
    first, last = (low - 1 - anchor) // width, -((anchor - high) // width)
    return Bins(anchor + width * np.arange(first, last + 1))


def _round_up(width: int) -> int:
    unit = 10 ** max(len(str(width)) - 2, int(width >= 20))
    return int(-(-width // unit) * unit)
