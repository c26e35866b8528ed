"""Opening the indexes of a dataset."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import NAME, IndexOptions, check_index_name
from mixprep.dataset.index_record import RECORD, IndexRecord, IndexShard, parse_record
from mixprep.errors import DataError, OptionError, suggest
from mixprep.findings import warn
from mixprep.indexing.steps import Steps, StepShape
from mixprep.ragged import Array, Ints, to_numpy
from mixprep.storage.folder import Folder


class SplitIndex:
    """The steps of one split, over all epochs. Steps, epochs and stages count from 1."""

    def __init__(self, index: "Index", split: str, *, check_hashes: bool = True) -> None:
        record = index.record
        self.home, self.record = index.home, record.splits[split]
        self._files, self._folder = index.dataset.files, index.folder
        self.options = index.options
        self.stage_options = self.options.by_stage(record.stage_shapes, split)
        self.shapes = [StepShape.of(options, index.dataset.kind) for options in self.stage_options]
        """For each stage."""
        self.sources = self.record.sources
        epochs = self.record.epochs
        self.shards = [shard for epoch in epochs for shard in epoch.shards]
        self._firsts = list(accumulate((shard.steps for shard in self.shards), initial=1))
        self.epoch_starts = list(accumulate((epoch.steps for epoch in epochs[:-1]), initial=1))
        self.stage_starts = [
            list(accumulate(epoch.stages[:-1], initial=first))
            for epoch, first in zip(epochs, self.epoch_starts, strict=True)
        ]
        self.identity = self.record.identity
        self._mapped: dict[int, tuple[Steps, Ints]] = {}
        self._unchecked = set(range(len(self.shards)) if check_hashes else ())

    def __len__(self) -> int:
        return self._firsts[-1] - 1

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": {}}

    def shard(self, number: int) -> tuple[Steps, Ints]:
        """One shard's steps, memory-mapped, and the `step_tokens` of each. A damaged one is refused."""
        found = self._mapped.get(number)
        if found is None:
            if number in self._unchecked:
                self._files.check_hash(self.shards[number], under=self._folder)
                self._unchecked.discard(number)
            batch = self._files.arrow(self.shards[number], under=self._folder)
            found = Steps.from_arrow(batch), to_numpy(batch["step_tokens"])
            self._mapped = {number: found}
        return found

    def locate(self, step: int) -> tuple[int, int]:
        """The shard that holds a step, and its position there."""
        if not 1 <= step < self._firsts[-1]:
            raise OptionError(f"there is no step {step:,}: the steps of {self.home} are 1 to {len(self):,}.")
        number = bisect_right(self._firsts, step) - 1
        return number, step - self._firsts[number]

    def step(self, step: int) -> Steps:
        """The entries of one step, over all ranks."""
        number, position = self.locate(step)
        return self.shard(number)[0].part(position, position + 1)

    def rows_from(self, step: int) -> tuple[Array, Ints]:
        """The rows of `step` and of the later steps in its shard, and where each of those steps starts.

        Past the last step, there are no rows.
        """
        if step > len(self):
            return np.empty(0, np.int64), np.zeros(1, np.int64)
        number, position = self.locate(step)
        steps = self.shard(number)[0]
        steps = steps.part(position, len(steps))
        return steps["rows"], steps.offsets

    def step_tokens(self, step: int) -> int:
        number, position = self.locate(step)
        return int(self.shard(number)[1][position])

    @cached_property
    def loss_tokens(self) -> list[float]:
        """For each stage, the mean `step_tokens` of the first epoch. So more epochs don't change it."""
        epoch = self.record.epochs[0]
        totals = epoch.stage_tokens or self._sum_stages()
        return [max(total / max(steps, 1), 1.0) for total, steps in zip(totals, epoch.stages, strict=True)]

    def _sum_stages(self) -> list[int]:
        epoch = self.record.epochs[0]
        totals = [0] * len(epoch.stages)
        for stage, _, tokens in self.staged_runs(epoch=1):
            totals[stage - 1] += int(tokens.sum())
        return totals

    def epoch_and_stage(self, step: int) -> tuple[int, int]:
        epoch = bisect_right(self.epoch_starts, step)
        return epoch, bisect_right(self.stage_starts[epoch - 1], step)

    def runs(self, epoch: int | None = None) -> Iterator[Steps]:
        """The steps of one epoch, or of all, a shard at a time."""
        return (steps for _, steps, _ in self.staged_runs(epoch))

    def staged_runs(self, epoch: int | None = None) -> Iterator[tuple[int, Steps, Ints]]:
        """As `runs`, each after its stage and before its `step_tokens`."""
        for number, first in enumerate(self._firsts[:-1]):
            own_epoch, stage = self.epoch_and_stage(first)
            if epoch in (None, own_epoch):
                yield stage, *self.shard(number)


@dataclass(frozen=True)
class Index:
    dataset: Dataset
    name: str
    record: IndexRecord

    @property
    def folder(self) -> str:
        """Within the dataset."""
        return f"index/{self.name}"

    @property
    def home(self) -> Folder:
        return self.dataset.home / self.folder

    def path(self, shard: IndexShard) -> Path:
        """A shard's file on the local disk. A remote one is fetched first."""
        return self.dataset.files.path(shard, under=self.folder)

    @property
    def options(self) -> IndexOptions:
        return IndexOptions(**self.record.build_key.options, name=self.name)

    def describe_step(self) -> str:
        return self.options.describe_step(self.record.stage_shapes)

    def split(self, name: str, *, check_hashes: bool = True) -> SplitIndex:
        if name not in self.record.splits:
            raise OptionError(f"{self.home} has no split {name!r}. {suggest(name, self.record.splits)}")
        return SplitIndex(self, name, check_hashes=check_hashes)


def list_indexes(dataset: Dataset) -> list[str]:
    return [name for name in dataset.files.index_names() if NAME.fullmatch(name)]


def read_index(dataset: Dataset, name: str) -> Index:
    """An index that was made for the rows of `dataset`. Its shards are not looked at."""
    file = f"index/{check_index_name(name)}/{RECORD}"
    data, place = dataset.files.read(file), f"{dataset.home}/{file}"
    if data is None:
        others = list_indexes(dataset)
        make = f"Make one with: mixprep index {dataset.home} --strategy bins --batch-size N --name {name}"
        raise DataError(f"{dataset.home} has no index {name!r}. {suggest(name, others) if others else make}")
    record = parse_record(data, place)
    if record.dataset != dataset.identity:
        raise DataError(
            f"{place} was made for other rows: its dataset had the identity {record.dataset}, and "
            f"this one has {dataset.identity}. Index again with --overwrite."
        )
    return Index(dataset, name, record)


def open_index(dataset: Dataset, name: str = "default") -> Index:
    """An index of `dataset`, with every shard present at its full size."""
    index = read_index(dataset, name)
    for shard in index.record.shards:
        dataset.files.check_size(shard, under=index.folder)
    return index


def usable_indexes(dataset: Dataset) -> Iterator[Index]:
    """A damaged or stale index is left out with a warning, since the rows can still be looked at."""
    for name in list_indexes(dataset):
        try:
            yield open_index(dataset, name)
        except DataError as error:
            warn("unusable_index", f"index {name!r} is left out: ", *error.finding.words)
