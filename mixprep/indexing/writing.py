"""Planning a split and writing its shards."""

from dataclasses import dataclass

import numpy as np

from mixprep.errors import DataError
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.options import IndexOptions, Tail
from mixprep.indexing.planning import plan_stage
from mixprep.indexing.record import Epoch, IndexShard, SplitRecord
from mixprep.indexing.steps import Steps
from mixprep.indexing.table import RowTable, predicted_tokens, read_table, refuse_overlong
from mixprep.progress import Advance, log, track
from mixprep.ragged import Array, Ints
from mixprep.store.dataset import Dataset
from mixprep.store.output import Area
from mixprep.store.shards import write_arrow


def write_split(area: Area, dataset: Dataset, name: str, options: IndexOptions) -> SplitRecord:
    split = dataset.split(name)
    table = read_table(dataset, split)
    if options.pack_length:
        refuse_overlong(dataset, split, table, options.pack_length)
    tail = options.tail or ("drop" if name == "train" else "keep")
    count = options.epochs if name == "train" or "train" not in dataset.splits else 1
    writer = _Writer(area, name, table, predicted_tokens(split), options, tail)
    with track(f"index {name}", count * len(table)) as advance:
        epochs = [writer.epoch(number, advance) for number in range(1, count + 1)]
    return SplitRecord(tail, epochs, table.source_names)


@dataclass(frozen=True)
class _Writer:
    area: Area
    split: str
    table: RowTable
    predicted: Array
    options: IndexOptions
    tail: Tail

    def epoch(self, number: int, advance: Advance) -> Epoch:
        task = f"{self.split}-{number:03}"
        if finished := self.area.finished(task, Epoch):
            advance(len(self.table))
            return finished
        counter = EpochCounter(self.table.lengths, self.options.pack_length)
        shards: list[IndexShard] = []
        absent = set(range(len(self.table.source_names)))
        stages = [0] * (len(self.table.borders) - 1)
        for stage in range(len(stages)):
            for steps in plan_stage(self.table, self.options, self.tail, number, stage + 1):
                tokens = step_tokens(steps, self.table.lengths, self.predicted)
                counter.add(steps, tokens)
                shards.append(self._shard(f"{number:03}-{len(shards):05}", steps, tokens))
                stages[stage] += len(steps)
                if absent:
                    absent -= set(np.flatnonzero(np.bincount(steps["sources"])).tolist())
                advance(int((steps["starts"] == 0).sum()) if self.options.pack_length else len(steps["rows"]))
            if not stages[stage]:
                self._refuse_short(stage + 1)
        for source in sorted(absent):
            log.warning(
                f"source {self.table.source_names[source]!r} is in no step of epoch {number} of "
                f"{self.split!r}: its rows all lie in a dropped tail. Use --tail keep or --tail repeat."
            )
        epoch = Epoch(shards, stages, counter.counts())
        self.area.commit(task, epoch, {shard.file: shard.bytes for shard in shards})
        return epoch

    def _shard(self, label: str, steps: Steps, tokens: Ints) -> IndexShard:
        task = f"{self.split}-{label}"
        if finished := self.area.finished(task, IndexShard):
            return finished
        file, size, sha256 = write_arrow(
            self.area.data, f"{self.split}/steps-{label}", steps.to_arrow(tokens)
        )
        shard = IndexShard(file, len(steps), size, sha256)
        self.area.commit(task, shard, {file: size})
        return shard

    def _refuse_short(self, stage: int) -> None:
        start, stop = self.table.borders[stage - 1 : stage + 1]
        if start == stop:
            return
        place = f"stage {stage} of {self.split!r}" if len(self.table.borders) > 2 else repr(self.split)
        unit = f"packs of {self.options.pack_length:,}" if self.options.pack_length else "rows"
        raise DataError(
            f"{place} has {stop - start:,} rows, too few for one step of {self.options.batch_size:,} {unit}"
            f"{' from one source' if self.options.by_source else ''}, so all would be dropped. "
            "Use a smaller --batch-size, or --tail keep or --tail repeat."
        )
