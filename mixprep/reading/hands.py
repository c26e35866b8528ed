"""The entries of a step that go into one batch."""

import numpy as np

from mixprep.errors import OptionError
from mixprep.indexing.dealing import deal, shares
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import SplitIndex
from mixprep.ragged import Array, Ints, offsets_of

# Dealing many steps at once costs little more than dealing one.
_BLOCK_ROWS, _FEWEST_STEPS = 8192, 16


class Dealer:
    def __init__(self, index: SplitIndex, world_size: int, micro_batches: int) -> None:
        self.index, self.world_size, self.micro_batches = index, world_size, micro_batches
        self._block = max(_BLOCK_ROWS // index.options.batch_size, _FEWEST_STEPS)
        self._dealt: tuple[tuple[int, int], Steps, Ints] | None = None

    def hand(self, step: int, micro_batch: int, rank: int) -> dict[str, Array]:
        """The columns of `Steps`, for one batch."""
        if not (0 <= rank < self.world_size and 0 <= micro_batch < self.micro_batches):
            raise OptionError(
                f"there is no micro-batch {micro_batch} of rank {rank}: both count from 0, and this reader "
                f"has micro_batches={self.micro_batches} and world_size={self.world_size}."
            )
        shard, position = self.index.locate(step)
        block, within = divmod(position, self._block)
        dealt = self._dealt
        if dealt is None or dealt[0] != (shard, block):
            steps = self.index.shard(shard)[0].part(block * self._block, (block + 1) * self._block)
            dealt = self._dealt = (
                (shard, block),
                steps,
                deal(steps, self.world_size, self.index.options.strategy),
            )
        _, steps, ranks = dealt
        start, stop = steps.offsets[within : within + 2]
        entries = start + np.flatnonzero(ranks[start:stop] == rank)
        if self.micro_batches > 1:
            entries = self._part(steps, entries, micro_batch)
        return {name: values[entries] for name, values in steps.columns.items()}

    def _part(self, steps: Steps, entries: Ints, micro_batch: int) -> Ints:
        if "packs" in steps.columns:
            units = np.cumsum(np.diff(steps["packs"][entries], prepend=-1) != 0) - 1
        else:
            # Rows of similar length go together, which saves padding. The longest come first on every rank.
            entries = entries[np.argsort(-steps["lengths"][entries], kind="stable")]
            units = np.arange(len(entries))
        borders = offsets_of(shares(int(units.max(initial=-1)) + 1, self.micro_batches))
        start, stop = np.searchsorted(units, borders[micro_batch : micro_batch + 2]).tolist()
        return entries[start:stop]
