"""The batches on which a run is evaluated. They are planned in memory, so they need no index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixprep.dataset.index_options import IndexOptions
from mixprep.errors import OptionError
from mixprep.hashing import permutation, stream
from mixprep.indexing.counting import step_tokens
from mixprep.indexing.row_table import RowTable
from mixprep.indexing.sharding import ShardedSteps
from mixprep.indexing.steps import StepShape
from mixprep.indexing.strategies import StrategyInput, plan_rows
from mixprep.reading.batches import Batch, BatchBuilder, StepFacts
from mixprep.reading.source_rows import SourceRows


@dataclass(frozen=True)
class HeldOutBatches(Iterator[Batch]):
    """One pass over the held-out rows."""

    sources: list[str]
    """The names that its batches give."""
    _batches: Iterator[Batch]

    def __next__(self) -> Batch:
        return next(self._batches)


class HeldOut:
    """This rank's batches of all `rows`, or of `most` of each source: each row once, and the same every time.

    All ranks get equally many batches. `training` gives the shape of a training step. A batch here has
    `per_rank` rows or packs, or else is about as large as one of that step's `micro_batches`.
    """

    def __init__(
        self,
        rows: SourceRows,
        training: IndexOptions,
        *,
        most: int | None,
        per_rank: int | None,
        rank: int,
        world_size: int,
        micro_batches: int,
        columns: Sequence[str],
    ) -> None:
        for name, value in (("rows", most), ("per_rank", per_rank)):
            if value is not None and (type(value) is not int or value < 1):
                raise OptionError(f"{name} is {value!r}. Give a whole number, 1 or more.")
        self.sources, self._rank, self._world_size = list(rows.by_source), rank, world_size
        chosen = [
            own[permutation(stream(training.seed, "held out", name), len(own))[:most]]
            for name, own in rows.by_source.items()
        ]
        table = RowTable(
            split=rows.split.name,
            kind=rows.split.kind,
            column=rows.split.column,
            lengths=rows.lengths,
            borders=[0, len(rows.split)],
            shard_starts=rows.split.starts,
            source_names=self.sources,
            sources=rows.source_of_rows(),
        )
        self._options = _for_evaluation(training, table, world_size, micro_batches, per_rank)
        job = StrategyInput(table, np.concatenate(chosen), self._options, "keep", stream("held out"))
        self._runs = [(steps, step_tokens(steps, rows.lengths, rows.predicted)) for steps in plan_rows(job)]
        self._builder = BatchBuilder(
            rows.split, rows.pad_id, job.shape, self.sources, columns, list(rows.first_rows.values())
        )

    def batches(self) -> "HeldOutBatches":
        return HeldOutBatches(self.sources, self._build())

    def _build(self) -> Iterator[Batch]:
        step, mean = 0, max(float(np.concatenate([tokens for _, tokens in self._runs]).mean()), 1.0)
        for steps, tokens in self._runs:
            sharded = ShardedSteps(steps, self._options.strategy, self._world_size, 1)
            for position, trained in enumerate(tokens.tolist()):
                step += 1
                entries = sharded.entries(position, 0, self._rank)
                yield self._builder.build(entries, StepFacts(step, trained, mean), 0, 1)


def _for_evaluation(
    training: IndexOptions, table: RowTable, world_size: int, parts: int, per_rank: int | None
) -> IndexOptions:
    """Options for steps that are one of `parts` of a training step, yet have work for every rank."""
    shape = StepShape.of(training, table.kind)
    options = IndexOptions(
        strategy=training.strategy if shape.pack_length else "bins",
        batch_size=per_rank * world_size if per_rank else max((shape.size or 1) // parts, world_size),
        pack_length=shape.pack_length,
        pad_to_multiple=shape.multiple,
    )
    if shape.budget is None:
        return options
    longest = max(int(shape.padded(table.lengths).max()), 1)
    budget = max(shape.budget // parts, longest)
    if per_rank:
        # Training never has more tokens in a batch than the budget, so neither has this.
        return replace(options, batch_size=min(per_rank * world_size, max(budget // longest, world_size)))
    return replace(options, batch_size=None, batch_tokens=budget * len(table.kind.sides))
