"""Which items a step holds. Nothing here is random, and nothing depends on the number of ranks.

Each source has a credit: what its weights have promised so far, less what it gave. A step goes to the sources
with the most credit, so the shares drawn follow the weights to within about one item.
"""

import math
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixprep.dataset.mixture import Unit
from mixprep.indexing.counting import piece_tokens
from mixprep.ragged import Array, Ints
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.online.sources import LENGTH, ROW, START, Cursor, SourceRows, SourceSequence

Floats = NDArray[np.float64]


class SamplerProgress(NamedTuple):
    """How far each source has come. Never changed in place."""

    cursors: list[Cursor]
    credits: Floats
    drawn: Floats
    ended: frozenset[str]


@dataclass(eq=False, slots=True)
class StepPlan:
    """One step, for all ranks."""

    step: int
    epoch: int
    entries: Ints
    """[entries, the columns of `source.py`]"""
    sources: Ints
    """Each entry's source."""
    tokens: int
    groups: list[int]
    """With `by_source`, the items of each micro-batch."""


def _sum(values: Array) -> float:
    """Rounded once, so that ranks on different processors get the same bits."""
    return math.fsum(values.tolist())


def apportion(wants: Floats, count: int) -> Ints:
    """Whole numbers that sum to `count`, in the ratios of `wants`; the largest remainders round up."""
    exact = wants * (count / _sum(wants))
    counts = exact.astype(np.int64)
    counts[(counts - exact).argsort(kind="stable")[: count - sum(counts.tolist())]] += 1
    return counts


class MixtureSampler:
    def __init__(self, pool: SourceRows, unit: Unit, options: OnlineOptions) -> None:
        self.options, self._unit, self._predicted = options, unit, pool.predicted
        self.lengths, self._amounts = pool.split.column("length"), pool.amounts(unit)
        self.sources = [SourceSequence(name, rows, self.lengths, options) for name, rows in pool.rows.items()]
        self.totals = {name: int(self._amounts[rows].sum(dtype=np.int64)) for name, rows in pool.rows.items()}
        self._source_of = np.zeros(len(self.lengths), np.min_scalar_type(len(self.sources)))
        for number, source in enumerate(self.sources):
            self._source_of[source.rows] = number
        self._capped = [number for number, source in enumerate(self.sources) if source.limit is not None]
        # Sources take turns: a turn is one item, or a whole micro-batch.
        self._turn = options.batch_size // options.micro_batches if options.by_source else 1
        self._turn_sizes = np.array(
            [
                self._turn * max(self.totals[source.name], 1) / source.items_per_epoch()
                for source in self.sources
            ]
        )

    def start(self) -> SamplerProgress:
        zeros = np.zeros(len(self.sources))
        return self.progress([(0, 0, 0)] * len(zeros), zeros, zeros)

    def progress(self, cursors: list[Cursor], credits: Floats, drawn: Floats) -> SamplerProgress:
        ended = [self.sources[n].name for n in self._capped if self.sources[n].has_ended(cursors[n])]
        return SamplerProgress(cursors, credits, drawn, frozenset(ended))

    def draw(self, step: int, weights: Floats, before: SamplerProgress) -> tuple[StepPlan, SamplerProgress]:
        """`weights` sum to 1, and are 0 for sources that have ended. If all end, the step is short."""
        epoch = 1 + min(compress(before.cursors, weights.tolist()))[0]
        groups: list[int] = []
        entries, sources, now, left = self._round(
            weights, self.options.batch_size // self._turn, before, groups
        )
        # If a source has ended partway through the step, the others share the rest of it.
        while left and (weights := weights * [source.name not in now.ended for source in self.sources]).any():
            more, their_sources, now, left = self._round(weights / _sum(weights), left, now, groups)
            entries, sources = np.concatenate([entries, more]), np.concatenate([sources, their_sources])
        return StepPlan(step, epoch, entries, sources, self._step_tokens(entries), groups), now

    def _round(
        self, weights: Floats, turns: int, before: SamplerProgress, groups: list[int]
    ) -> tuple[Ints, Ints, SamplerProgress, int]:
        """The entries and their sources, the progress, and the turns that found their source at its end."""
        credits = before.credits
        if np.count_nonzero(weights) < len(weights):
            # The credits of the sources that take part sum to 0.
            credits = credits * (weights > 0)
            credits -= weights * _sum(credits)
        expected = turns / _sum(weights / self._turn_sizes)
        counts = apportion(np.maximum(credits + weights * expected, 0.0) / self._turn_sizes, turns)
        entries, cursors, left = self._take(counts, before.cursors, groups)
        sources = self._source_of.take(entries[:, ROW]).astype(np.int64)
        amounts = np.bincount(sources, self._sizes(entries), len(weights))
        credits = credits + weights * _sum(amounts) - amounts
        return entries, sources, self.progress(cursors, credits, before.drawn + amounts), left

    def _take(self, counts: Ints, before: list[Cursor], groups: list[int]) -> tuple[Ints, list[Cursor], int]:
        cursors, turn, left, by_source = before.copy(), self._turn, 0, self.options.by_source
        parts: list[Ints] = []
        for number, count in enumerate(counts.tolist()):
            if count:
                cursors[number], items = self.sources[number].take(cursors[number], count * turn, parts)
                left += (count * turn - items) // turn
                if by_source:
                    groups += [min(items - start, turn) for start in range(0, items, turn)]
        return np.concatenate(parts).reshape(-1, self.sources[0].width), cursors, left

    def _sizes(self, entries: Ints) -> Array | None:
        """Each entry's size in the unit, or None if all are 1. A split text is a row with its first piece."""
        if self._unit == "rows":
            return entries[:, START] == 0 if self.options.pack_length else None
        rows = entries[:, ROW]
        if not self.options.pack_length:
            return self._amounts.take(rows)
        return np.where(
            entries[:, LENGTH] == self.lengths.take(rows), self._amounts.take(rows), entries[:, LENGTH]
        )

    def _step_tokens(self, entries: Ints) -> int:
        if self.options.pack_length:
            tokens = piece_tokens(entries[:, ROW], entries[:, LENGTH], self.lengths, self._predicted)
        else:
            tokens = self._predicted.take(entries[:, ROW])
        return int(np.add.reduce(tokens, dtype=np.int64))
