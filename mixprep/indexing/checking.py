"""Whether a stored index fits the rows of its dataset. `verify` asks, once the files' hashes agree."""

from collections.abc import Iterator

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_record import RECORD
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.row_table import RowTable, predicted_tokens, read_table
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex
from mixprep.ragged import offsets_of

_FIX = "Index again with --overwrite."


def misfits(dataset: Dataset, index: Index, name: str) -> Iterator[str]:
    """A sentence on the first thing in which the steps of the split `name` don't fit its rows, if any."""
    split, stored = dataset.split(name), index.split(name)
    table, predicted = read_table(dataset, split), predicted_tokens(split)
    if stored.sources != table.source_names or len(stored.stage_starts[0]) != len(table.borders) - 1:
        yield f"{index.home}/{RECORD} does not list the sources and stages of {name!r}. {_FIX}"
        return
    numbers, first = iter(range(len(stored.shards))), 1
    for epoch in stored.record.epochs:
        counter = EpochCounter(table, stored.stage_options)
        stage_tokens = [0] * len(epoch.stages)
        for shard, number in zip(epoch.shards, numbers, strict=False):
            steps, tokens = stored.shard(number)
            stage = stored.epoch_and_stage(first)[1]
            fault = _fault(stored, table, steps, stage, shard.steps)
            if not fault and (tokens != step_tokens(steps, table.lengths, predicted)).any():
                fault = "its step_tokens are not those of its rows"
            if fault:
                yield f"{index.home}/{shard.file} does not fit the dataset: {fault}. {_FIX}"
                return
            counter.add(stage, steps, tokens)
            stage_tokens[stage - 1] += int(tokens.sum())
            first += shard.steps
        if counter.counts() != epoch.counts or epoch.stage_tokens not in ([], stage_tokens):
            yield f"{index.home}/{RECORD} has counts for {name!r} that its shards don't bear out. {_FIX}"
            return


def _fault(stored: SplitIndex, table: RowTable, steps: Steps, stage: int, count: int) -> str | None:
    """Why these are not `count` sound steps of that stage."""
    if len(steps) != count:
        return f"it has {len(steps):,} steps, and {RECORD} says {count:,}"
    if ("packs" in steps.columns) != bool(stored.options.pack_length):
        return f"it lacks the columns of strategy {stored.options.strategy}"
    rows = steps["rows"]
    if not table.borders[stage - 1] <= rows.min() <= rows.max() < table.borders[stage]:
        return "it names rows outside its split or stage"
    if table.sources is not None and not np.array_equal(
        steps.columns.get("sources", []), table.sources[rows]
    ):
        return "its sources are not those of its rows"
    return _length_fault(stored, table, steps, stage) or _size_fault(stored, steps, stage)


def _length_fault(stored: SplitIndex, table: RowTable, steps: Steps, stage: int) -> str | None:
    shape = stored.shapes[stage - 1]
    pack_length, expected = shape.pack_length, table.lengths[steps["rows"]]
    if pack_length:
        starts, firsts = steps["starts"], steps.units()[0]
        before = offsets_of(shape.padded(steps["lengths"]))
        if (starts < 0).any() or (stored.options.strategy == "pack" and (starts % pack_length).any()):
            return "a text is split at the wrong place"
        if np.diff(before[firsts]).max() > pack_length:
            return f"a pack has more than {pack_length:,} tokens"
        # An entry goes on to the end of its row, or else to the end of its pack.
        room = pack_length - (before[:-1] - np.repeat(before[firsts[:-1]], np.diff(firsts)))
        expected = np.minimum(expected - starts, room)
    if (steps["lengths"] != expected).any() or (expected < 0).any():
        return "its lengths are not those of its rows"
    return None


def _size_fault(stored: SplitIndex, steps: Steps, stage: int) -> str | None:
    shape, sizes = stored.shapes[stage - 1], np.diff(steps.units()[1])
    if shape.size:
        fewest = 1 if stored.record.tail == "keep" else shape.size
        if not fewest <= sizes.min() <= sizes.max() <= shape.size:
            return f"a step's size is not the batch size, {shape.size:,}"
    elif not sizes.all():
        return "a step is empty"
    elif (
        sizes * shape.padded(np.maximum.reduceat(steps["lengths"], steps.offsets[:-1])) > shape.budget
    ).any():
        return f"a step has more than {stored.stage_options[stage - 1].batch_tokens:,} tokens"
    return None
