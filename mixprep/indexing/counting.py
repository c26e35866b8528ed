"""What steps hold: their trained tokens, their amounts in a mixture's unit, and an epoch's totals."""

from collections import Counter

import numpy as np

from mixprep.dataset.index_record import EpochCounts
from mixprep.dataset.mixture import Unit
from mixprep.indexing.order import CHUNK_ROWS
from mixprep.indexing.packing import count_pieces
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints


def piece_tokens(rows: Array, sizes: Array, lengths: Array, predicted: Array) -> Array:
    """The labels that each entry of packs trains on. Every piece of a split text loses its first."""
    return np.where(sizes < lengths.take(rows), sizes - 1, predicted.take(rows))


def piece_amounts(rows: Array, sizes: Array, lengths: Array, amounts: Array) -> Array:
    """The tokens, or trained tokens, of each entry of packs. In a piece of a split text all are trained."""
    return np.where(sizes < lengths.take(rows), sizes, amounts.take(rows))


def step_tokens(steps: Steps, lengths: Array, predicted: Array) -> Ints:
    """The labels that each step trains on."""
    if "starts" not in steps.columns:
        return steps.totals(predicted.take(steps["rows"]))
    return steps.totals(piece_tokens(steps["rows"], steps["lengths"], lengths, predicted))


def entry_amounts(steps: Steps, unit: Unit, lengths: Array, amounts: Array) -> Array:
    """Each entry's size in `unit`, given that of each row. A split text is a row with its first piece."""
    if "starts" not in steps.columns:
        return amounts.take(steps["rows"])
    if unit == "rows":
        return np.asarray(steps["starts"] == 0)
    return piece_amounts(steps["rows"], steps["lengths"], lengths, amounts)


class EpochCounter:
    """Holds the planned steps against the rows, so that nothing is dropped or repeated uncounted."""

    def __init__(self, lengths: Array, pack_length: int | None, *, concat: bool = False) -> None:
        self._lengths, self._pack_length, self._concat = lengths, pack_length, concat
        self._seen = np.zeros(len(lengths), bool)
        # A row that is seen whole needs only that flag. The pieces of the others are added up in tokens.
        self._piece_tokens = np.zeros(len(lengths) if pack_length else 0, np.int32)
        self._totals = Counter[str]()

    def add(self, steps: Steps, tokens: Ints) -> None:
        rows, sizes = steps["rows"], steps["lengths"]
        self._totals.update(
            entries=len(rows), tokens=int(sizes.sum(dtype=np.int64)), step_tokens=int(tokens.sum())
        )
        if self._pack_length:
            is_piece = sizes < self._lengths[rows]
            np.add.at(self._piece_tokens, rows[is_piece], sizes[is_piece].astype(np.int32))
            self._totals.update(packs=int(steps.units()[1][-1]), openings=int((steps["starts"] == 0).sum()))
            rows = rows[~is_piece]
        self._seen[rows] = True

    def counts(self) -> EpochCounts:
        """A split text counts as dropped if any piece of it is. With `pack`, each repeated piece counts."""
        totals = self._totals.copy()
        for start in range(0, len(self._lengths), CHUNK_ROWS):
            totals.update(self._count_rows(slice(start, start + CHUNK_ROWS)))
        used = totals["openings"] if self._concat else totals["entries"]
        counts = EpochCounts(
            tokens=totals["tokens"],
            step_tokens=totals["step_tokens"],
            rows=len(self._lengths) - totals["dropped_rows"],
            dropped_rows=totals["dropped_rows"],
            dropped_tokens=totals["dropped_tokens"],
            repeated_rows=used - totals["distinct"],
        )
        if self._pack_length:
            counts["packs"], counts["split_rows"] = totals["packs"], totals["split_rows"]
        return counts

    def _count_rows(self, rows: slice) -> dict[str, int]:
        lengths, seen, pack_length = self._lengths[rows], self._seen[rows], self._pack_length
        counts = {"distinct": seen.sum()}
        others = np.flatnonzero(~seen)
        lengths = missing = lengths[others]
        if pack_length:
            covered = np.minimum(self._piece_tokens[rows][others], lengths)
            in_pieces = covered > 0
            if self._concat:
                counts["distinct"] += in_pieces.sum()
                counts["split_rows"] = in_pieces.sum()
            else:
                counts["distinct"] += count_pieces(covered[in_pieces], pack_length).sum()
                counts["split_rows"] = (lengths > pack_length).sum()
            missing = (lengths - covered)[~in_pieces | (covered < lengths)]
        counts |= {"dropped_rows": len(missing), "dropped_tokens": missing.sum(dtype=np.int64)}
        return {name: int(count) for name, count in counts.items()}
