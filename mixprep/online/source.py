"""One source as a sequence of items, rows or packs, that goes on from epoch to epoch."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mixprep.hashing import permutation, stream
from mixprep.indexing.packing import pack_rows
from mixprep.online.options import OnlineOptions
from mixprep.ragged import Array, Ints

Cursor = tuple[int, int, int]
"""The next item: its epoch, its block in that epoch, and its place in that block. All count from 0."""

ROW, START, LENGTH, OPENS = range(4)
"""The columns of entries. Rows have only the first. `OPENS` is 1 where an entry is the first of its pack."""

# Saved cursors count in these blocks.
_PACKED_TOGETHER = 8192


@dataclass(frozen=True, slots=True)
class _Block:
    epoch: int
    number: int
    entries: Ints
    """Flattened, since flat slices are quicker to cut and to join."""
    offsets: Sequence[int]
    """Where each item starts in `entries`, and then where the last ends."""
    items: int
    allowed: int
    """The items within the cap on epochs."""


class Source:
    def __init__(self, name: str, rows: Ints, lengths: Array, options: OnlineOptions) -> None:
        """`rows` count in the pool, and `lengths` are of all its rows."""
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
        while missing and item < (block := self._block(epoch, number)).allowed:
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
            self._recent, self._older = older if known else self._make(epoch, number), recent
        return self._recent

    def _make(self, epoch: int, number: int) -> _Block:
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
