"""An index's steps as row numbers, for a dataset class of one's own."""

from collections.abc import Iterator
from itertools import chain

from torch.utils.data import Sampler

from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.reading.reader import Reader


def last_steps(reader: Reader) -> list[int]:
    """The last step of each stage and epoch, which is where a short step stands."""
    starts = {*chain(*reader.stage_starts), *reader.epoch_starts, reader.steps + 1} - {1}
    return [start - 1 for start in sorted(starts) if start - 1 not in reader.skip_steps]


class BatchSampler(Sampler[list[int]]):
    """The rows of each of the reader's batches, from where it stands.

    A DataLoader asks for rows ahead of training, so this never moves the reader. To resume, save
    `reader.state_dict(after_step=N)`.

        DataLoader(my_dataset, batch_sampler=BatchSampler(reader), collate_fn=my_collator)
    """

    def __init__(self, reader: Reader) -> None:
        if not isinstance(reader, Reader):
            raise OptionError(
                f"a BatchSampler needs a Reader, and got a {type(reader).__name__}. Use Loader."
            )
        if reader.pack_length:
            raise OptionError("a list of rows can't say where packs begin. Use Loader, or another strategy.")
        self.reader = reader
        # Better to hear of a short step now than hours into the run.
        for step in last_steps(reader):
            self._check(step)

    def _check(self, step: int) -> None:
        reader = self.reader
        if not reader.rows(step, reader.micro_batches - 1, rank=reader.world_size - 1):
            raise OptionError(
                f"step {step:,} has too few rows to give each of {reader.world_size * reader.micro_batches} "
                "batches one. Index with ",
                Option("tail", "drop"),
                " or repeat and a large enough ",
                Option("batch_size"),
                ", or use Loader, which fills in a masked dummy.",
            )

    def _steps(self) -> list[int]:
        left = range(self.reader.state_dict()["step"] + 1, self.reader.steps + 1)
        skipped = set(self.reader.skip_steps)
        return [step for step in left if step not in skipped]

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
