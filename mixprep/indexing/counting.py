"""What an epoch holds, counted from its steps."""

from collections import Counter

import numpy as np

from mixprep.indexing.packing import count_pieces
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints, offsets_of


def piece_tokens(rows: Array, sizes: Array, lengths: Array, predicted: Array) -> Array:
    """The labels that each entry of packs trains on. Every piece of a split text loses its first."""
    return np.where(sizes < lengths.take(rows), sizes - 1, predicted.take(rows))


def step_tokens(steps: Steps, lengths: Array, predicted: Array) -> Ints:
    """The labels that each step trains on."""
    rows = steps["rows"]
    if "starts" not in steps.columns:
        return steps.totals(predicted[rows])
    return steps.totals(piece_tokens(rows, steps["lengths"], lengths, predicted))


class EpochCounter:
    """Holds the planned steps against the rows, so that nothing is dropped or repeated uncounted."""

    def __init__(self, lengths: Array, pack_length: int | None) -> None:
        self._lengths, self._pack_length = lengths, pack_length
        # Pieces are numbered through all rows. Without packs, each row is one.
        self._firsts = offsets_of(count_pieces(lengths, pack_length)) if pack_length else None
        self._seen = np.zeros(len(lengths) if self._firsts is None else self._firsts[-1], bool)
        self._totals = Counter[str]()

    def add(self, steps: Steps, tokens: Ints) -> None:
        pieces = steps["rows"]
        if self._firsts is not None:
            pieces = self._firsts[pieces] + steps["starts"] // self._pack_length
            self._totals["packs"] += int(steps.units()[1][-1])
        self._seen[pieces] = True
        self._totals.update(
            entries=len(pieces),
            tokens=int(steps["lengths"].sum(dtype=np.int64)),
            step_tokens=int(tokens.sum()),
        )

    def counts(self) -> dict[str, int]:
        """A split text counts as dropped if any piece of it is, and as repeated for each piece that is."""
        counts = {name: self._totals[name] for name in ("tokens", "step_tokens")}
        missing = np.flatnonzero(~self._seen)
        if self._firsts is not None and (limit := self._pack_length):
            rows = np.searchsorted(self._firsts, missing, side="right") - 1
            sizes = np.minimum(self._lengths[rows] - (missing - self._firsts[rows]) * limit, limit)
            counts |= {"packs": self._totals["packs"], "split_rows": int((self._lengths > limit).sum())}
        else:
            rows, sizes = missing, self._lengths[missing]
        dropped = len(set(rows.tolist()))
        return counts | {
            "rows": len(self._lengths) - dropped,
            "dropped_rows": dropped,
            "dropped_tokens": int(sizes.sum(dtype=np.int64)),
            "repeated_rows": self._totals["entries"] - len(self._seen) + len(missing),
        }
