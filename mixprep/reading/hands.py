"""The entries of a step that go into one batch."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from mixprep.errors import OptionError
from mixprep.indexing.dealing import deal
from mixprep.indexing.stored import SplitIndex
from mixprep.ragged import Array, Ints

# Dealing many steps at once costs little more than dealing one.
_BLOCK_ROWS, _FEWEST_STEPS = 8192, 16


class _Block(NamedTuple):
    """Some steps' entries, sorted by step, rank and micro-batch. `batches` counts in that order."""

    place: tuple[int, int]
    columns: dict[str, Array]
    batches: list[int]


class Dealer:
    def __init__(self, index: SplitIndex, world_size: int, micro_batches: int) -> None:
        self.index, self.world_size, self.micro_batches = index, world_size, micro_batches
        self._block_steps = max(_BLOCK_ROWS // index.options.batch_size, _FEWEST_STEPS)
        self._block: _Block | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_block": None}

    def hand(self, step: int, micro_batch: int, rank: int) -> dict[str, Array]:
        """The columns of `Steps`, for one batch. They are views: don't change them."""
        if not (0 <= rank < self.world_size and 0 <= micro_batch < self.micro_batches):
            raise OptionError(
                f"there is no micro-batch {micro_batch} of rank {rank}: both count from 0, and this reader "
                f"has micro_batches={self.micro_batches} and world_size={self.world_size}."
            )
        shard, position = self.index.locate(step)
        within, block = position % self._block_steps, self._block
        if block is None or block.place != (shard, position - within):
            block = self._block = self._deal(shard, position - within)
        batch = (within * self.world_size + rank) * self.micro_batches + micro_batch
        entries = slice(bisect_left(block.batches, batch), bisect_right(block.batches, batch))
        return {name: values[entries] for name, values in block.columns.items()}

    def _deal(self, shard: int, first: int) -> _Block:
        steps = self.index.shard(shard)[0].part(first, first + self._block_steps)
        hands = deal(steps, self.world_size, self.index.options.strategy)
        hands += np.repeat(np.arange(len(steps)) * self.world_size, np.diff(steps.offsets))
        order = np.argsort(hands, kind="stable")
        batches = hands[order]
        if self.micro_batches > 1:
            if "packs" not in steps.columns:
                # Rows of similar length go together, which saves padding. The longest come first.
                order = np.lexsort((-steps["lengths"], hands))
            units = np.searchsorted(steps.units()[0], order, side="right")
            batches = batches * self.micro_batches + self._micro_batches(batches, units)
        return _Block((shard, first), {name: steps[name][order] for name in steps.columns}, batches.tolist())

    def _micro_batches(self, hands: Ints, units: Ints) -> Ints:
        """The micro-batch of each entry. A hand's rows, or packs, are cut into runs that differ by one."""
        counted = np.cumsum(np.diff(units, prepend=-1) != 0)
        first = counted[np.searchsorted(hands, hands)]
        last = counted[np.searchsorted(hands, hands, side="right") - 1]
        return np.asarray(
            (counted - first) * self.micro_batches // np.maximum(last - first + 1, self.micro_batches)
        )
