"""The order in which one source gives its rows.

A source is an endless stream: its rows in one order, then in another for the next epoch, and so on. A
mixture takes rows from the front, so asking for more adds rows and never swaps them. The order depends on
the seed, the source's name and its own rows, and never on the amounts or on other sources.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil, floor
from typing import Literal

import numpy as np

from mixprep.dataset.identity import Hashes
from mixprep.dataset.mixture import Amounts, Unit
from mixprep.dataset.split import groups
from mixprep.errors import OptionError
from mixprep.filtering.ranking import Ranking
from mixprep.hashing import permutation, random_bits, scramble, stream
from mixprep.mixing.config.keys import SourceConfig
from mixprep.ragged import Array, Ints, Mask, offsets_of

# Long arrays are worked on in chunks of this many rows, so that temporary arrays stay small.
CHUNK_ROWS = 1 << 16
_ORDER_BYTES_PER_ROW = 12


@dataclass(frozen=True)
class Candidates:
    """The rows that a source may give. All arrays but `subset` have an entry for each row of its dataset."""

    usable: Mask
    """False for a row that was dropped or held out."""
    sizes: Mapping[Unit, Array]
    """The tokens and the trained tokens. Empty for raw rows."""
    keys: Hashes | None = None
    """Of the rows' documents, for `select: by_content`."""
    times_seen: Array | None = None
    """With `after`, how often earlier runs have used the row."""
    ranking: Ranking | None = None
    """With `order_by`."""
    subset: Array | None = None
    """The numbers of the rows that are this source's, if `expand_by` or `full_total` leaves it only some."""

    def numbers(self) -> Array:
        """The numbers of the source's usable rows, in ascending order."""
        return np.flatnonzero(self.usable) if self.subset is None else self.subset[self.usable[self.subset]]

    def count(self) -> int:
        return int(np.count_nonzero(self.usable if self.subset is None else self.usable[self.subset]))


class SourceStream:
    """One source's endless stream of row numbers. Positions in it count from 0."""

    def __init__(self, config: SourceConfig, seed: int, candidates: Candidates) -> None:
        self.config, self.name, self.seed, self.candidates = config, config.name, seed, candidates
        self.size = candidates.count()
        """The rows in one epoch."""
        self._row_type = np.min_scalar_type(len(candidates.usable))
        self._latest_epoch: tuple[int, Array] | None = None
        self._sample: Array | None = None
        """With `num_samples`, the rows that stand in for the source's own."""
        if config.num_samples and self.size:
            refuse_huge_order(config.num_samples, f"num_samples of {self.name!r} asks for")
            epochs = [self._selection_order(epoch) for epoch in range(-(-config.num_samples // self.size))]
            self._sample = np.concatenate(epochs)[: config.num_samples]
            self.size = config.num_samples

    def cut(self, share: Fraction, unit: Unit) -> "SourceStream":
        """The stream of the fewest random rows that make up `share` of the source, in `unit`."""
        if not self.size:
            return self
        select: Literal["by_content", "random"] = "random" if self.candidates.keys is None else "by_content"
        # Its own seed keeps the choice apart from the order, so that the part's front is like the whole's.
        shuffled = SourceStream(
            replace(self.config, select=select, num_samples=None),
            stream(self.seed, "cut"),
            Candidates(
                self.candidates.usable,
                self.candidates.sizes,
                self.candidates.keys,
                subset=self.candidates.subset,
            ),
        )
        wanted = ceil(share * shuffled.available[unit])
        count = min(shuffled.count_within(max(wanted - 1, 0), unit) + 1, shuffled.size)
        samples = self.config.num_samples and ceil(share * self.config.num_samples)
        part = replace(self.candidates, subset=np.sort(shuffled.take(0, count)))
        return SourceStream(replace(self.config, num_samples=samples), self.seed, part)

    def take(self, start: int, stop: int) -> Array:
        """The row numbers at the positions from `start` to before `stop`."""
        if start >= stop:
            return np.empty(0, self._row_type)
        runs = []
        for epoch in range(start // self.size, -(-stop // self.size)):
            first = epoch * self.size
            rows = self._epoch(epoch)[max(start - first, 0) : stop - first]
            if self.config.select == "first_shuffled":
                key = stream(self.seed, "shuffle", self.name, epoch)
                keys = random_bits(key, len(self.candidates.usable))
                rows = self._least_seen_first(rows[np.argsort(keys[rows])])
            runs.append(rows)
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def _epoch(self, number: int) -> Array:
        if self._latest_epoch is None or self._latest_epoch[0] != number:
            if self._sample is None:
                rows = self._selection_order(number)
            elif number and self.config.select in ("random", "by_content") and not self.config.order_by:
                rows = self._sample[permutation(stream(self.seed, "select", self.name, number), self.size)]
            else:
                rows = self._sample
            self._latest_epoch = number, self._least_seen_first(rows)
        return self._latest_epoch[1]

    def _selection_order(self, epoch: int) -> Array:
        """The usable rows, by `order_by` and then by `select`."""
        rows, ranking = self._selected(epoch), self.candidates.ranking
        return rows[np.argsort(gather(ranking.ranks, rows), kind="stable")] if ranking else rows

    def _selected(self, epoch: int) -> Array:
        """The usable rows, in the order that `select` asks for."""
        candidates, key = self.candidates, stream(self.seed, "select", self.name, epoch)
        if self.config.select == "random":
            # All rows are shuffled before some are left out, so that leaving one out moves no other.
            if candidates.subset is None:
                rows = permutation(key, len(candidates.usable)).astype(self._row_type)
            else:
                rows = candidates.subset[permutation(key, len(candidates.subset))].astype(self._row_type)
            return rows if len(rows) == candidates.count() else rows[gather(candidates.usable, rows)]
        rows = candidates.numbers().astype(self._row_type)
        if candidates.keys is not None and self.config.select == "by_content":
            return rows[order_by_content(gather(candidates.keys, rows), key)]
        return rows

    def _least_seen_first(self, rows: Array) -> Array:
        if self.candidates.times_seen is None:
            return rows
        # A stable sort, without the eight bytes a row that `argsort` takes.
        times, ordered = self._times_seen(rows), np.empty_like(rows)
        ends = offsets_of(_counts(times))
        for own_times, own_rows in zip(chunks(times), chunks(rows), strict=True):
            for count, at in groups(own_times):
                ordered[ends[count] : ends[count] + len(at)] = own_rows[at]
                ends[count] += len(at)
        return ordered

    def _times_seen(self, rows: Array) -> Array:
        assert self.candidates.times_seen is not None
        times = gather(self.candidates.times_seen, rows)
        # `num_samples` may repeat a row within an epoch. Its second copy has been seen once more.
        return times if self._sample is None else times + copy_numbers(rows)

    @cached_property
    def rows_by_times_seen(self) -> list[int]:
        """How many rows of an epoch earlier runs have used never, once, twice and so on."""
        if self.candidates.times_seen is None or not self.size:
            return [self.size]
        return [int(count) for count in _counts(self._times_seen(self._epoch(0)))]

    def rows_within(self, max_epochs: Fraction) -> int:
        """How far the stream may be taken before a row comes too often. Earlier runs' uses count too."""
        seen, most_uses = self.rows_by_times_seen, ceil(max_epochs)
        whole_epochs = max(most_uses - (len(seen) - 1), 0)
        rows = whole_epochs * self.size + sum(seen[: most_uses - whole_epochs])
        used = sum(min(times, most_uses) * count for times, count in enumerate(seen))
        return max(min(rows, floor(max_epochs * self.size) - used), 0)

    @cached_property
    def available(self) -> Amounts:
        """The size of one epoch."""
        candidates = self.candidates
        if self._sample is not None or candidates.subset is not None:
            return self.measure(candidates.numbers() if self._sample is None else self._sample)
        amounts: Amounts = {"rows": self.size, "tokens": 0, "trained_tokens": 0}
        for unit, sizes in candidates.sizes.items():
            amounts[unit] = int(sizes.sum(dtype=np.int64, where=candidates.usable))
        return amounts

    def measure(self, rows: Array) -> Amounts:
        """The size of `rows` in each unit."""
        sizes = self.candidates.sizes
        if not sizes:
            return {"rows": len(rows), "tokens": 0, "trained_tokens": 0}
        tokens = trained = self._total(rows, "tokens")
        if sizes["trained_tokens"] is not sizes["tokens"]:
            trained = self._total(rows, "trained_tokens")
        return {"rows": len(rows), "tokens": tokens, "trained_tokens": trained}

    def _total(self, rows: Array, unit: Unit) -> int:
        sizes = self.candidates.sizes[unit]
        return sum(int(sizes.take(chunk).sum(dtype=np.int64)) for chunk in chunks(rows))

    def amount(self, count: int, unit: Unit) -> int:
        """The size of the first `count` rows."""
        if unit == "rows" or not count:
            return count
        epochs, rest = divmod(count, self.size)
        return epochs * self.available[unit] + (self._total(self._epoch(epochs)[:rest], unit) if rest else 0)

    def count_within(self, amount: int, unit: Unit) -> int:
        """How many rows from the start fit in `amount`."""
        if not amount or not self.available[unit]:
            return 0
        if unit == "rows":
            return amount
        epochs, room = divmod(amount, self.available[unit])
        count = epochs * self.size
        for chunk in chunks(self._epoch(epochs)) if room else ():
            ends = np.cumsum(self.candidates.sizes[unit].take(chunk), dtype=np.int64)
            count += int(np.searchsorted(ends, room, side="right"))
            room -= int(ends[-1])
            if room < 0:
                break
        return count


def order_by_content(hashes: Hashes, key: int) -> Ints:
    """A random order in which a row's place depends on its content, and not on where the row stands."""
    keys = hashes ^ np.uint64(key)
    for chunk in chunks(keys):
        chunk[:] = scramble(chunk)
    ordered = np.sort(keys)
    if (ordered[1:] == ordered[:-1]).any():
        # Equal rows would come one after another. Each further copy gets a place of its own.
        keys += scramble(copy_numbers(keys).astype(np.uint64))
    del ordered
    return np.argsort(keys)


def copy_numbers(values: Array) -> Ints:
    """For each value, how many equal ones come before it: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return numbers


def _counts(values: Array) -> Ints:
    """`np.bincount`, without its copy of `values` in 64 bits."""
    counts = np.zeros(int(values.max(initial=0)) + 1, np.int64)
    for chunk in chunks(values):
        counts += np.bincount(chunk, minlength=len(counts))
    return counts


def chunks(values: Array) -> Iterator[Array]:
    return (values[start : start + CHUNK_ROWS] for start in range(0, len(values), CHUNK_ROWS))


def gather(values: Array, rows: Array) -> Array:
    """`values[rows]`, without the copy of `rows` in 64 bits that `take` would make."""
    taken = np.empty(len(rows), values.dtype)
    for out, chunk in zip(chunks(taken), chunks(rows), strict=True):
        out[:] = values.take(chunk)
    return taken


def refuse_huge_order(rows: int, cause: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if rows * _ORDER_BYTES_PER_ROW > memory:
        raise OptionError(
            f"{cause} {rows:,} rows, and their order alone would not fit in this machine's memory, which "
            f"allows {memory // _ORDER_BYTES_PER_ROW:,} at most. Check the amounts, or use a larger machine."
        )
