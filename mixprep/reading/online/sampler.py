"""Which items, that is rows or packs, a step holds. Nothing here depends on the number of ranks.

Each source is a stream of items, and has a credit: what its weights have promised so far, less what it gave.
A step goes to the sources with the most credit, so the shares follow the weights to within about one item.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixprep.dataset.mixture import Unit
from mixprep.hashing import permutation, stream
from mixprep.indexing.counting import piece_amounts, piece_tokens
from mixprep.indexing.packing import pack_rows
from mixprep.ragged import Array, Ints
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.source_rows import SourceRows

Floats = NDArray[np.float64]

Cursor = tuple[int, int, int]
"""The next item: its epoch, its block in that epoch, and its place in that block. All count from 0."""

ROW, START, LENGTH, OPENS = range(4)
"""The columns of entries. Rows have only the first. `OPENS` is 1 where an entry is the first of its pack."""

# Saved cursors count in these blocks.
_PACKED_TOGETHER = 8192


@dataclass(frozen=True, slots=True)
class _Block:
    """A run of a source's items in one epoch: all its rows, or the packs of 8,192 of them."""

    epoch: int
    number: int
    entries: Ints
    """Flattened, since flat slices are quicker to cut and to join."""
    offsets: Sequence[int]
    """Where each item starts in `entries`, and then where the last ends."""
    items: int
    allowed: int
    """The items within the cap on epochs."""


class ItemStream:
    """One source's items, epoch after epoch, each epoch in a new order. The caller keeps the cursor."""

    def __init__(self, name: str, rows: Ints, lengths: Array, options: OnlineOptions) -> None:
        """`rows` are the source's, and `lengths` are those of the whole split."""
        self.name, self.rows, self._lengths = name, rows, lengths
        self._seed, self._pack_length = options.seed, options.pack_length
        self._block_rows = min(_PACKED_TOGETHER, len(rows)) if options.pack_length else len(rows)
        self.width = OPENS + 1 if options.pack_length else 1
        self.blocks = -(-len(rows) // self._block_rows)
        cap = options.cap(name)
        self.limit = None if cap in (None, math.inf) else math.floor(Fraction(str(cap)) * len(rows))
        self._order: tuple[int, Ints] = (-1, rows)
        # Prefetching looks into the next block while the run is still in this one.
        self._recent = self._older = _Block(-1, -1, rows, (), 0, 0)

    def identity(self, row_hashes: Array) -> str:
        return hashlib.sha256(row_hashes[self.rows].astype("<u8").tobytes()).hexdigest()[:32]

    def items_per_epoch(self) -> int:
        """For packs, the fewest there can be."""
        if not self._pack_length:
            return len(self.rows)
        return max(-(-int(self._lengths[self.rows].sum(dtype=np.int64)) // self._pack_length), 1)

    def sample(self) -> tuple[Ints, int]:
        """The entries of some typical items, and how many items they are."""
        if not self._pack_length:
            return self.rows[:, None], len(self.rows)
        block = self._block(0, 0)
        return block.entries.reshape(-1, self.width), block.items

    def take(self, cursor: Cursor, count: int, into: list[Ints]) -> tuple[Cursor, int]:
        """Adds the entries of `count` items, or of those left. Returns the cursor and how many it took."""
        epoch, number, item = cursor
        block, stop = self._recent, item + count
        if block.epoch != epoch or block.number != number:
            block = self._block(epoch, number)
        if stop < block.allowed:
            into.append(block.entries[block.offsets[item] : block.offsets[stop]])
            return (epoch, number, stop), count
        return self._take_across(cursor, count, into)

    def _take_across(self, cursor: Cursor, count: int, into: list[Ints]) -> tuple[Cursor, int]:
        (epoch, number, item), missing = cursor, count
        while missing:
            block = self._block(epoch, number)
            if item >= block.allowed:
                break
            stop = min(item + missing, block.allowed)
            into.append(block.entries[block.offsets[item] : block.offsets[stop]])
            missing, item = missing - (stop - item), stop
            if item == block.items:
                epoch, number, item = epoch + (number + 1) // self.blocks, (number + 1) % self.blocks, 0
        return (epoch, number, item), count - missing

    def has_ended(self, cursor: Cursor) -> bool:
        return self.limit is not None and cursor[2] >= self._block(*cursor[:2]).allowed

    def holds(self, cursor: Cursor) -> bool:
        return min(cursor) >= 0 and cursor[1] < self.blocks and cursor[2] < self._block(*cursor[:2]).items

    def epochs(self, cursor: Cursor) -> float:
        epoch, number, item = cursor
        start = number * self._block_rows
        if self._pack_length and item:
            item = item * min(self._block_rows, len(self.rows) - start) // self._block(epoch, number).items
        return epoch + (start + item) / len(self.rows)

    def _block(self, epoch: int, number: int) -> _Block:
        recent, older = self._recent, self._older
        if (recent.epoch, recent.number) != (epoch, number):
            known = (older.epoch, older.number) == (epoch, number)
            self._recent, self._older = older if known else self._make_block(epoch, number), recent
        return self._recent

    def _make_block(self, epoch: int, number: int) -> _Block:
        key, start = stream(self._seed, "online", self.name, epoch), number * self._block_rows
        if self._order[0] != epoch:
            self._order = epoch, self.rows[permutation(key, len(self.rows))]
        rows = self._order[1][start : start + self._block_rows]
        entries: Ints = rows
        offsets: Sequence[int] = range(len(rows) + 1)
        if self._pack_length:
            packs = pack_rows(self._lengths[rows], self._pack_length, stream(key, number))
            opens = np.zeros_like(packs["rows"])
            opens[packs.offsets[:-1]] = 1
            entries = np.stack(
                [rows[packs["rows"]], packs["starts"], packs["lengths"], opens], axis=1
            ).ravel()
            offsets = (packs.offsets * self.width).tolist()
        items = allowed = len(offsets) - 1
        if self.limit is not None:
            allowed = min(items * max(self.limit - epoch * len(self.rows) - start, 0) // len(rows), items)
        return _Block(epoch, number, entries, offsets, items, allowed)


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
    """[entries, columns]: see `ROW`."""
    sources: Ints
    """Each entry's source."""
    tokens: int
    loss_tokens: float
    """The mean of `tokens` over steps that are drawn by the same weights."""
    micro_batch_sizes: list[int]
    """In items. Given only with `by_source`."""


def _sum(values: Array) -> float:
    """Rounded once, so that ranks on different processors get the same bits."""
    return math.fsum(values.tolist())


def _share_turns(wants: Floats, count: int) -> Ints:
    """Whole numbers that sum to `count`, in the ratios of `wants`; the largest remainders round up."""
    exact = wants * (count / _sum(wants))
    counts = exact.astype(np.int64)
    counts[(counts - exact).argsort(kind="stable")[: count - sum(counts.tolist())]] += 1
    return counts


class MixtureSampler:
    """Draws steps. It keeps no position: each draw takes a `SamplerProgress`, and returns the next."""

    def __init__(self, rows: SourceRows, unit: Unit, options: OnlineOptions) -> None:
        self.options, self._unit, self._predicted = options, unit, rows.predicted
        self.lengths, self._amounts, self._source_of = rows.lengths, rows.amounts(unit), rows.source_of_rows()
        self.sources = [ItemStream(name, own, self.lengths, options) for name, own in rows.by_source.items()]
        self.totals = {
            name: int(self._amounts[own].sum(dtype=np.int64)) for name, own in rows.by_source.items()
        }
        self._capped = [number for number, source in enumerate(self.sources) if source.limit is not None]
        # Sources take turns: a turn is one item, or a whole micro-batch.
        self._turn = options.batch_size // options.micro_batches if options.by_source else 1
        self._turn_sizes = np.array(
            [
                self._turn * max(self.totals[source.name], 1) / source.items_per_epoch()
                for source in self.sources
            ]
        )
        self._items_per_amount, self._tokens_per_amount = np.array([*map(self._yields, self.sources)]).T

    def _yields(self, source: ItemStream) -> tuple[float, float]:
        """How many items, and how many trained tokens, come with one unit of a source."""
        entries, items = source.sample()
        sizes = self._sizes(entries)
        amount = max(len(entries) if sizes is None else int(sizes.sum(dtype=np.int64)), 1)
        return items / amount, self._step_tokens(entries) / amount

    def start(self) -> SamplerProgress:
        zeros = np.zeros(len(self.sources))
        return self.progress([(0, 0, 0)] * len(zeros), zeros, zeros)

    def progress(self, cursors: list[Cursor], credits: Floats, drawn: Floats) -> SamplerProgress:
        ended = [self.sources[n].name for n in self._capped if self.sources[n].has_ended(cursors[n])]
        return SamplerProgress(cursors, credits, drawn, frozenset(ended))

    def draw(self, step: int, weights: Floats, before: SamplerProgress) -> tuple[StepPlan, SamplerProgress]:
        """`weights` sum to 1, and are 0 for sources that have ended. If all end, the step is short."""
        epoch = 1 + min(compress(before.cursors, weights.tolist()))[0]
        per_item = _sum(weights * self._tokens_per_amount) / _sum(weights * self._items_per_amount)
        loss_tokens = max(per_item * self.options.batch_size, 1.0)
        micro_batch_sizes: list[int] = []
        entries, sources, now, left = self._round(
            weights, self.options.batch_size // self._turn, before, micro_batch_sizes
        )
        # If a source has ended partway through the step, the others share the rest of it.
        while left:
            weights = np.where([source.name in now.ended for source in self.sources], 0.0, weights)
            if not weights.any():
                break
            more, their_sources, now, left = self._round(
                weights / _sum(weights), left, now, micro_batch_sizes
            )
            entries, sources = np.concatenate([entries, more]), np.concatenate([sources, their_sources])
        tokens = self._step_tokens(entries)
        return StepPlan(step, epoch, entries, sources, tokens, loss_tokens, micro_batch_sizes), now

    def _round(
        self, weights: Floats, turns: int, before: SamplerProgress, micro_batch_sizes: list[int]
    ) -> tuple[Ints, Ints, SamplerProgress, int]:
        """Shares out `turns` by credit, and takes them.

        Returns the entries, their sources, the progress, and the turns that found their source at its end.
        """
        credits = before.credits
        if np.count_nonzero(weights) < len(weights):
            # The credits of the sources that take part sum to 0.
            credits = credits * (weights > 0)
            credits -= weights * _sum(credits)
        expected = turns / _sum(weights / self._turn_sizes)
        counts = _share_turns(np.maximum(credits + weights * expected, 0.0) / self._turn_sizes, turns)
        entries, cursors, left = self._take(counts, before.cursors, micro_batch_sizes)
        sources = self._source_of.take(entries[:, ROW]).astype(np.int64)
        amounts = np.bincount(sources, self._sizes(entries), len(weights))
        credits = credits + weights * _sum(amounts) - amounts
        return entries, sources, self.progress(cursors, credits, before.drawn + amounts), left

    def _take(
        self, counts: Ints, before: list[Cursor], micro_batch_sizes: list[int]
    ) -> tuple[Ints, list[Cursor], int]:
        cursors, turn, left, by_source = before.copy(), self._turn, 0, self.options.by_source
        taken: list[Ints] = []
        for number, count in enumerate(counts.tolist()):
            if count:
                cursors[number], items = self.sources[number].take(cursors[number], count * turn, taken)
                left += (count * turn - items) // turn
                if by_source:
                    micro_batch_sizes += [min(items - start, turn) for start in range(0, items, turn)]
        return np.concatenate(taken).reshape(-1, self.sources[0].width), cursors, left

    def _sizes(self, entries: Ints) -> Array | None:
        """Each entry's size in the unit, or None if all are 1. A split text is a row with its first piece."""
        if self._unit == "rows":
            return entries[:, START] == 0 if self.options.pack_length else None
        rows = entries[:, ROW]
        if not self.options.pack_length:
            return self._amounts.take(rows)
        return piece_amounts(rows, entries[:, LENGTH], self.lengths, self._amounts)

    def _step_tokens(self, entries: Ints) -> int:
        if self.options.pack_length:
            tokens = piece_tokens(entries[:, ROW], entries[:, LENGTH], self.lengths, self._predicted)
        else:
            tokens = self._predicted.take(entries[:, ROW])
        return int(np.add.reduce(tokens, dtype=np.int64))
