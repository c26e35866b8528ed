"""A source's rows as an endless stream: one fixed order for each epoch."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mixprep.hashing import permutation, random_bits, stream
from mixprep.mixing.config import SourceConfig
from mixprep.ragged import Array
from mixprep.store.mixture import UNITS, Amounts, Unit


class Supply:
    """The order depends on the seed, the source's name and its number of rows, and on nothing else."""

    def __init__(
        self, config: SourceConfig, seed: int, usable: NDArray[np.bool_], sizes: Mapping[Unit, Array]
    ) -> None:
        """`usable` marks the rows that may be taken. `sizes` has each row's tokens, unless rows are raw."""
        self.config, self.name, self.seed, self.usable, self.sizes = config, config.name, seed, usable, sizes
        self._row_type = np.min_scalar_type(len(usable))
        self._latest: tuple[int, Array] | None = None
        self._sample = None
        self.size = int(np.count_nonzero(usable))
        """The rows in one epoch."""
        if config.num_samples and self.size:
            self._sample = np.concatenate([rows for _, rows in self._runs(0, config.num_samples)])
            self.size, self._latest = config.num_samples, None

    def _epoch(self, number: int) -> Array:
        if self._latest is None or self._latest[0] != number:
            self._latest = number, self._order(number).astype(self._row_type, copy=False)
        return self._latest[1]

    def _order(self, epoch: int) -> Array:
        key, at_random = stream(self.seed, "select", self.name, epoch), self.config.select == "random"
        if self._sample is not None:
            return self._sample[permutation(key, self.size)] if at_random and epoch else self._sample
        if not at_random:
            return np.flatnonzero(self.usable)
        # All rows are ordered before some are left out, so that leaving one out moves no other.
        order = permutation(key, len(self.usable))
        return order if self.size == len(order) else order[self.usable[order]]

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        for epoch in range(start // self.size, -(-stop // self.size)) if start < stop else ():
            first = epoch * self.size
            yield epoch, self._epoch(epoch)[max(start - first, 0) : stop - first]

    def take(self, start: int, stop: int) -> Array:
        """The row numbers at those positions of the stream."""
        runs = [np.empty(0, self._row_type)]
        for epoch, rows in self._runs(start, stop):
            if self.config.select == "first_shuffled":
                keys = random_bits(stream(self.seed, "shuffle", self.name, epoch), len(self.usable))
                rows = rows[np.argsort(keys[rows])]
            runs.append(rows)
        return np.concatenate(runs)

    def measure(self, rows: Array) -> Amounts:
        tokens, all_trained = (
            self._sum(rows, "tokens"),
            self.sizes.get("trained_tokens") is self.sizes.get("tokens"),
        )
        trained = tokens if all_trained else self._sum(rows, "trained_tokens")
        return {"rows": len(rows), "tokens": tokens, "trained_tokens": trained}

    def _sum(self, rows: Array, unit: Unit) -> int:
        return int(self.sizes[unit].take(rows).sum(dtype=np.int64)) if self.sizes else 0

    @cached_property
    def available(self) -> Amounts:
        """The size of one epoch."""
        if self._sample is not None:
            return self.measure(self._sample)
        sums = {unit: int(sizes.sum(dtype=np.int64, where=self.usable)) for unit, sizes in self.sizes.items()}
        return dict.fromkeys(UNITS, 0) | sums | {"rows": self.size}

    def amount(self, count: int, unit: Unit) -> int:
        """The size of the first `count` rows of the stream."""
        if unit == "rows" or not count:
            return count
        epochs, rest = divmod(count, self.size)
        return epochs * self.available[unit] + (self._sum(self._epoch(epochs)[:rest], unit) if rest else 0)

    def count_within(self, amount: int, unit: Unit) -> int:
        """How many rows from the start of the stream fit in `amount`."""
        if unit == "rows" or not amount:
            return amount
        epochs, rest = divmod(amount, self.available[unit])
        if not rest:
            return epochs * self.size
        ends = np.cumsum(self.sizes[unit][self._epoch(epochs)], dtype=np.int64)
        return epochs * self.size + int(np.searchsorted(ends, rest, side="right"))
