"""What an epoch holds, counted from its steps."""

from collections import Counter

import numpy as np

from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints


def step_tokens(steps: Steps, lengths: Array, predicted: Array) -> Ints:
    """The labels that each step trains on. Every piece of a split text loses its first."""
    rows = steps["rows"]
    if "starts" not in steps.columns:
        return steps.totals(predicted[rows])
    return steps.totals(np.where(steps["lengths"] < lengths[rows], steps["lengths"] - 1, predicted[rows]))


class EpochCounter:
    """Holds the planned steps against the rows, so that nothing is dropped or repeated uncounted."""

    def __init__(self, lengths: Array, pack_length: int | None) -> None:
        self.lengths, self.pack_length = lengths, pack_length
        self.seen = np.zeros(len(lengths), bool)
        self.totals = Counter[str]()
        self._pieces = [np.zeros((2, 0), np.int64)]

    def add(self, steps: Steps, tokens: Ints) -> None:
        rows = steps["rows"]
        self.seen[rows] = True
        self.totals.update(
            entries=len(rows), tokens=int(steps["lengths"].sum(dtype=np.int64)), step_tokens=int(tokens.sum())
        )
        if self.pack_length:
            self.totals["packs"] += int(steps.units()[1][-1])
            split = self.lengths[rows] > self.pack_length
            self._pieces.append(np.stack([rows[split], steps["starts"][split]]))

    def counts(self) -> dict[str, int]:
        """A split text counts as dropped if any piece of it is, and as repeated for each piece that is."""
        whole, distinct = self.seen.copy(), int(self.seen.sum())
        lost = int(self.lengths[~self.seen].sum(dtype=np.int64))
        counts = {name: self.totals[name] for name in ("tokens", "step_tokens")}
        if self.pack_length:
            rows, starts = np.concatenate(self._pieces, axis=1)
            order = np.lexsort((starts, rows))
            rows, starts = rows[order], starts[order]
            new = (np.diff(rows, prepend=-1) != 0) | (np.diff(starts, prepend=-1) != 0)
            rows, starts = rows[new], starts[new]
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            sizes = np.minimum(self.lengths[rows] - starts, self.pack_length)
            missing = self.lengths[rows[firsts]] - np.add.reduceat(sizes, firsts)
            whole[rows[firsts]] = missing == 0
            distinct, lost = distinct + len(rows) - len(firsts), lost + int(missing.sum())
            counts |= {"packs": self.totals["packs"], "split_rows": len(firsts)}
        return counts | {
            "rows": int(whole.sum()),
            "dropped_rows": int((~whole).sum()),
            "dropped_tokens": lost,
            "repeated_rows": self.totals["entries"] - distinct,
        }
