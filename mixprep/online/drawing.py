"""Which items a step holds. Nothing here is random, and nothing depends on the number of ranks.

Each source has a credit: what its weights have promised so far, less what it gave. A step goes to the sources
with the most credit, so the shares drawn follow the weights to within about one item.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixprep.indexing.counting import step_tokens
from mixprep.indexing.steps import Steps
from mixprep.mixing.record import Unit
from mixprep.online.options import OnlineOptions
from mixprep.online.pool import Pool
from mixprep.online.source import LENGTH, ROW, START, Cursor, Source
from mixprep.ragged import Array, Ints

Floats = NDArray[np.float64]


class Progress(NamedTuple):
    """How far each source has come. Never changed in place."""

    cursors: list[Cursor]
    credits: Floats
    drawn: Floats
    ended: frozenset[str]


@dataclass(eq=False, slots=True)
class Draw:
    """One step, for all ranks."""

    step: int
    epoch: int
    entries: Ints
    """[entries, the columns of `source.py`]"""
    sources: Array
    """Each entry's source."""
    tokens: int
    groups: list[int]
    """With `by_source`, the items of each micro-batch."""


def apportion(wants: Floats, count: int) -> Ints:
    """Whole numbers that sum to `count`, in the ratios of `wants`; the largest remainders round up."""
    exact = wants * (count / wants.cumsum()[-1])
    counts = exact.astype(np.int64)
    counts[(counts - exact).argsort(kind="stable")[: count - sum(counts.tolist())]] += 1
    return counts


class Drawer:
    def __init__(self, pool: Pool, unit: Unit, options: OnlineOptions) -> None:
        self.options, self._unit, self._predicted = options, unit, pool.predicted
        self.lengths, self._amounts = pool.split.column("length"), pool.amounts(unit)
        self.sources = [Source(name, rows, self.lengths, options) for name, rows in pool.rows.items()]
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

    def start(self) -> Progress:
        zeros = np.zeros(len(self.sources))
        return self.progress([(0, 0, 0)] * len(zeros), zeros, zeros)

    def progress(self, cursors: list[Cursor], credits: Floats, drawn: Floats) -> Progress:
        ended = (self.sources[n].name for n in self._capped if self.sources[n].has_ended(cursors[n]))
        return Progress(cursors, credits, drawn, frozenset(ended))

    def draw(self, step: int, weights: Floats, before: Progress) -> tuple[Draw, Progress]:
        """`weights` sum to 1, and are 0 for sources that have ended. If all end, the step is short."""
        epoch = 1 + min(
            [cursor[0] for cursor, weight in zip(before.cursors, weights.tolist(), strict=True) if weight]
        )
        now, turns = before, self.options.batch_size // self._turn
        rounds: list[tuple[Ints, Array]] = []
        groups: list[int] = []
        while True:
            entries, sources, now, taken = self._round(weights, turns, now, groups)
            rounds.append((entries, sources))
            if (turns := turns - taken) == 0:
                break
            # A source ended partway through the step, so the others share the rest of it.
            weights = weights * [source.name not in now.ended for source in self.sources]
            if not weights.any():
                break
            weights /= weights.cumsum()[-1]
        if len(rounds) > 1:
            entries, sources = (np.concatenate(arrays) for arrays in zip(*rounds, strict=True))
        return Draw(step, epoch, entries, sources, self._step_tokens(entries), groups), now

    def _round(
        self, weights: Floats, turns: int, before: Progress, groups: list[int]
    ) -> tuple[Ints, Array, Progress, int]:
        credits = before.credits
        if not weights.all():
            # The credits of the sources that take part sum to 0.
            credits = credits * (weights > 0)
            credits -= weights * credits.cumsum()[-1]
        # cumsum adds in a fixed order, so every rank gets the same bits.
        expected = turns / (weights / self._turn_sizes).cumsum()[-1]
        counts = apportion(np.maximum(credits + weights * expected, 0) / self._turn_sizes, turns)
        cursors, turn, taken = before.cursors.copy(), self._turn, 0
        parts: list[Ints] = []
        for number, count in enumerate(counts.tolist()):
            if count:
                cursors[number], items = self.sources[number].take(cursors[number], count * turn, parts)
                taken -= -items // turn
                if self.options.by_source:
                    groups += [min(items - start, turn) for start in range(0, items, turn)]
        entries = np.concatenate(parts)
        sources = self._source_of[entries[:, ROW]]
        amounts = np.bincount(sources, self._sizes(entries), len(weights))
        credits = credits + weights * amounts.sum() - amounts
        return entries, sources, self.progress(cursors, credits, before.drawn + amounts), taken

    def _sizes(self, entries: Ints) -> Array:
        """Each entry's size in the unit. A split text counts as a row once, with its first piece."""
        sizes: Array = self._amounts[entries[:, ROW]]
        if not self.options.pack_length:
            return sizes
        whole = entries[:, LENGTH] == self.lengths[entries[:, ROW]]
        return np.where(whole, sizes, entries[:, START] == 0 if self._unit == "rows" else entries[:, LENGTH])

    def _step_tokens(self, entries: Ints) -> int:
        rows = entries[:, ROW]
        if not self.options.pack_length:
            return int(self._predicted[rows].sum(dtype=np.int64))
        columns = {"rows": rows, "starts": entries[:, START], "lengths": entries[:, LENGTH]}
        return int(step_tokens(Steps(np.array([0, len(rows)]), columns), self.lengths, self._predicted)[0])
