"""What steps hold: their trained tokens, their amounts in a mixture's unit, and an epoch's totals."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.index_record import EpochCounts
from mixprep.dataset.mixture import Unit
from mixprep.indexing.order import CHUNK_ROWS
from mixprep.indexing.packing import count_pieces
from mixprep.indexing.row_table import RowTable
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
    """Holds the planned steps against the rows, so that nothing is dropped or repeated uncounted.

    Stages come in order. Only the present one takes memory, and only once its rows have been shuffled.
    """

    def __init__(self, table: RowTable, stages: Sequence[IndexOptions]) -> None:
        self._table, self._stages, self._concat = table, stages, stages[0].strategy == "concat"
        self._totals, self._stage = Counter[str](), 0
        self._open(0, 0, None)

    def _open(self, start: int, stop: int, pack_length: int | None) -> None:
        self._start, self._lengths, self._pack_length = start, self._table.lengths[start:stop], pack_length
        self._seen = np.zeros(stop - start, bool)
        # A row that is seen whole needs only that flag. The pieces of the others are added up in tokens.
        self._piece_tokens = np.zeros(stop - start if pack_length else 0, np.int32)

    def _close(self) -> None:
        for start in range(0, len(self._lengths), CHUNK_ROWS):
            self._totals.update(self._count_rows(slice(start, start + CHUNK_ROWS)))
        self._open(0, 0, None)

    def _reach(self, stage: int) -> None:
        for number in range(self._stage, stage):
            self._close()
            start, stop = self._table.borders[number : number + 2]
            self._open(start, stop, self._stages[number].pack_length)
        self._stage = stage

    def add(self, stage: int, steps: Steps, tokens: Ints) -> None:
        self._reach(stage)
        rows, sizes = steps["rows"] - self._start, steps["lengths"]
        self._totals.update(
            entries=len(rows), tokens=int(sizes.sum(dtype=np.int64)), step_tokens=int(tokens.sum())
        )
        if self._pack_length:
            is_piece = sizes < self._lengths[rows]
            np.add.at(self._piece_tokens, rows[is_piece], sizes[is_piece].astype(np.int32))
            packs, openings = int(steps.units()[1][-1]), int((steps["starts"] == 0).sum())
            self._totals.update(packs=packs, pack_slots=packs * self._pack_length, openings=openings)
            rows = rows[~is_piece]
        self._seen[rows] = True

    def counts(self) -> EpochCounts:
        """A split text counts as dropped if any piece of it is. With `pack`, each repeated piece counts."""
        self._reach(len(self._stages))
        self._close()
        totals = self._totals
        used = totals["openings"] if self._concat else totals["entries"]
        counts = EpochCounts(
            tokens=totals["tokens"],
            step_tokens=totals["step_tokens"],
            rows=len(self._table) - totals["dropped_rows"],
            dropped_rows=totals["dropped_rows"],
            dropped_tokens=totals["dropped_tokens"],
            repeated_rows=used - totals["distinct"],
        )
        if self._stages[0].pack_length:
            counts["packs"], counts["pack_slots"] = totals["packs"], totals["pack_slots"]
            counts["split_rows"] = totals["split_rows"]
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
