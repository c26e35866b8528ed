"""An index's steps as row numbers, for a dataset class of one's own."""

from collections.abc import Iterator
from itertools import chain

from torch.utils.data import Sampler

from mixprep.errors import OptionError
from mixprep.reading.reader import Reader


class BatchSampler(Sampler[list[int]]):
    """The rows of each of the reader's batches, from where it stands.

    A DataLoader asks for rows ahead of training, so this never moves the reader. To resume, save
    `reader.state_dict(after_step=N)`.
    """

    def __init__(self, reader: Reader) -> None:
        if not isinstance(reader, Reader):
            raise OptionError(
                f"a BatchSampler needs a Reader, and got a {type(reader).__name__}. Use Loader."
            )
        if reader.pack_length:
            raise OptionError("a list of rows can't say where packs begin. Use Loader, or another strategy.")
        self.reader = reader
        # Short steps end a stage or an epoch. Better to hear of one now than hours into the run.
        for start in sorted({*chain(*reader.stage_starts), *reader.epoch_starts, reader.steps + 1} - {1}):
            self._check(start - 1)

    def _check(self, step: int) -> None:
        reader = self.reader
        if not reader.rows(step, reader.micro_batches - 1, rank=reader.world_size - 1):
            raise OptionError(
                f"step {step:,} has too few rows to give each of {reader.world_size * reader.micro_batches} "
                "batches one. Index with --tail drop or repeat and a large enough --batch-size, or use "
                "Loader, which fills in a masked dummy."
            )

    def _steps(self) -> range:
        return range(self.reader.state_dict()["step"] + 1, self.reader.steps + 1)

    def __len__(self) -> int:
        return len(self._steps()) * self.reader.micro_batches

    def __iter__(self) -> Iterator[list[int]]:
        for step in self._steps():
            self._check(step)
            for micro_batch in range(self.reader.micro_batches):
                yield self.reader.rows(step, micro_batch)

    @property
    def drop_last(self) -> bool:
        """Only a wrapper that is about to shard this sampler asks, as accelerate's does."""
        if self.reader.world_size > 1:
            raise OptionError(
                "this BatchSampler holds one rank's rows already, and would be sharded a second time. "
                "Don't pass its DataLoader to accelerator.prepare."
            )
        return False
