"""Checking an index against its dataset."""

from collections.abc import Iterator

import numpy as np

from mixprep.errors import MixprepError
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.record import RECORD, IndexShard
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex, read_index
from mixprep.indexing.table import RowTable, predicted_tokens, read_table
from mixprep.ragged import Ints, offsets_of
from mixprep.store.dataset import Dataset
from mixprep.store.shards import check_size, sha256_of

_FIX = "Index again with --overwrite."


def check_index(dataset: Dataset, name: str) -> list[str]:
    """What is wrong with an index: none, or one sentence for each problem, which names the file."""
    try:
        index = read_index(dataset, name)
        if problems := [problem for shard in index.record.shards for problem in _damage(index, shard)]:
            return problems
        if set(index.record.splits) != set(dataset.splits):
            return [f"{index.root / RECORD} does not list the dataset's splits. {_FIX}"]
        return [problem for split in dataset.splits for problem in _misfits(dataset, index, split)]
    except MixprepError as error:
        return [str(error)]


def _damage(index: Index, shard: IndexShard) -> Iterator[str]:
    path = index.root / shard.file
    try:
        check_size(path, shard.bytes)
    except MixprepError as error:
        yield str(error)
        return
    if not sha256_of(path) == shard.sha256 == index.record.files.get(shard.file):
        yield f"{path} is damaged: its hash differs from the one in {RECORD}. {_FIX}"


def _misfits(dataset: Dataset, index: Index, name: str) -> Iterator[str]:
    split, stored = dataset.split(name), index.split(name)
    table, predicted = read_table(dataset, split), predicted_tokens(split)
    if stored.sources != table.source_names or len(stored.stage_starts[0]) != len(table.borders) - 1:
        yield f"{index.root / RECORD} does not list the sources and stages of {name!r}. {_FIX}"
        return
    numbers, first = iter(range(len(stored.shards))), 1
    for epoch in stored.record.epochs:
        counter = EpochCounter(table.lengths, stored.options.pack_length)
        for shard, number in zip(epoch.shards, numbers, strict=False):
            steps, tokens = stored.shard(number)
            fault = _fault(stored, table, steps, first, shard.steps)
            if not fault and (tokens != step_tokens(steps, table.lengths, predicted)).any():
                fault = "its step_tokens are not those of its rows"
            if fault:
                yield f"{index.root / shard.file} does not fit the dataset: {fault}. {_FIX}"
                return
            counter.add(steps, tokens)
            first += shard.steps
        if counter.counts() != epoch.counts:
            yield f"{index.root / RECORD} has counts for {name!r} that its shards don't bear out. {_FIX}"
            return


def _fault(stored: SplitIndex, table: RowTable, steps: Steps, first: int, count: int) -> str | None:
    """Why these are not `count` sound steps of one stage, from step `first`."""
    options, stage = stored.options, stored.epoch_and_stage(first)[1]
    if len(steps) != count:
        return f"it has {len(steps):,} steps, and {RECORD} says {count:,}"
    if ("packs" in steps.columns) != bool(options.pack_length):
        return f"it lacks the columns of strategy {options.strategy}"
    rows = steps["rows"]
    if not table.borders[stage - 1] <= rows.min() <= rows.max() < table.borders[stage]:
        return "it names rows outside its split or stage"
    lengths: Ints = table.lengths[rows]
    firsts, borders = steps.units()
    if options.pack_length:
        if (steps["starts"] % options.pack_length).any() or (steps["lengths"] < 0).any():
            return "a text is split at the wrong place"
        lengths = np.minimum(lengths - steps["starts"], options.pack_length)
        if np.diff(offsets_of(lengths)[firsts]).max() > options.pack_length:
            return f"a pack has more than {options.pack_length:,} tokens"
    if (steps["lengths"] != lengths).any():
        return "its lengths are not those of its rows"
    if table.sources is not None and not np.array_equal(
        steps.columns.get("sources", []), table.sources[rows]
    ):
        return "its sources are not those of its rows"
    fewest = 1 if stored.record.tail == "keep" else options.batch_size
    if not fewest <= np.diff(borders).min() <= np.diff(borders).max() <= options.batch_size:
        return f"a step's size is not the batch size, {options.batch_size:,}"
    return None
