"""Conversations that are the start of another, as in a log of API calls, which has one row for each turn.

The text of the turns proposes pairs, since a template may print a turn in another way once it is not the
last. The trained tokens then decide: the shorter one goes only if the longer one trains all its answers. So
nothing goes under `train_on: last`, or where the longer one has a mask or was cut.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mixprep.dataset.columns import IGNORE, hash_rows
from mixprep.dataset.side_columns import TURN_BORDER
from mixprep.filtering.pass_cache import Arrays, PassCache, ShardTask, joined, tasks_for
from mixprep.filtering.texts import TextSplit
from mixprep.inputs.options import fold
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of, ranges, true_runs
from mixprep.recipes.forms import columns_for

_NO_TOKENS = np.empty(0, np.int32)


def has_conversations(split: TextSplit) -> bool:
    """Whether any of its answers may be trained. Pairs, labelled rows and completions judge only the last."""
    if split.rows.kind.has_tokens:
        return split.rows.kind.has_one_loss and split.has_prompts and split.knows_turns(0)
    names = set(map(fold, split.columns))
    judges_last = names.intersection(columns_for("answer", "chosen", "rejected", "label"))
    return not judges_last and not names.isdisjoint(columns_for("conversation"))


def _read_starts(split: TextSplit, task: ShardTask) -> Arrays:
    """For each document, a hash of all its text up to each turn, from the first answer on."""
    hashes, counts = [], []
    for texts in split.texts(task.shard):
        for prompt, rest, system in texts:
            turns = rest.split(TURN_BORDER) if prompt and rest else []
            so_far = xxh3_64_intdigest(prompt.encode(), xxh3_64_intdigest(system.encode()))
            hashes += [so_far := xxh3_64_intdigest(turn.encode(), so_far) for turn in turns]
            counts.append(len(turns))
    return {"hashes": np.array(hashes, np.uint64), "counts": np.array(counts, np.uint32)}


def _read_answers(split: TextSplit, task: ShardTask) -> Arrays:
    """For each of the task's documents, a hash of each run of trained tokens, and its `_Trained.whole`."""
    assert task.documents is not None
    borders = np.flatnonzero(np.append(split.rows.document_starts(task.shard), True))
    rows = Ragged.from_arrow(split.rows.shard_columns(task.shard, ["labels"])["labels"])
    documents = Ragged(rows.values, rows.offsets[borders]).take(task.documents)
    # An untrained token after each document keeps its last run apart from the first of the next.
    labels = Ragged(documents.values.astype(np.int32, copy=False), documents.offsets).wrap([], [IGNORE])
    is_trained = labels.values != IGNORE
    starts, stops = true_runs(is_trained)
    # The marker that ends the last turn may differ from that of the others.
    edges = np.stack([starts, stops - 1], axis=1).ravel()
    is_whole = is_trained & np.repeat(is_trained[labels.offsets[:-1]], labels.lengths)
    return {
        "hashes": hash_rows(Ragged(labels.values, edges))[::2].copy(),
        "counts": np.diff(np.searchsorted(starts, labels.offsets)),
        "whole": labels.values[is_whole],
        "whole lengths": labels.count(is_whole),
    }


class _Trained(NamedTuple):
    """What one document trains."""

    answers: memoryview
    whole: Array
    """Its trained tokens if they start with its first, as under `train_on: all`, where no mask parts its
    answers. Otherwise it is empty."""


def find_prefixes(
    splits: Sequence[TextSplit], droppable: Mask, keepers: Mask, cache: PassCache
) -> tuple[Ints, Ints]:
    """The `droppable` documents that are the start of one of `keepers`, ascending, and for each the longest.

    Documents are numbered through `splits`, end to end.
    """
    entries = cache.results("compare starts", _read_starts, splits)
    starts = Ragged(joined(entries, "hashes"), offsets_of(joined(entries, "counts")))
    turns = starts.lengths
    short, long = _proposals(starts, droppable, keepers)
    answers = None
    if len(short) and splits[0].rows.kind.has_tokens:
        shard_starts = offsets_of([len(entry["counts"]) for entry in entries])
        answers = _answers_of(splits, shard_starts, np.union1d(short, long), cache)

    def is_trained_by(own: int, other: int) -> bool:
        if answers is None:
            return True
        (wanted, whole), (trained, others_whole) = answers[own], answers[other]
        if len(whole):
            return len(others_whole) > len(whole) and np.array_equal(
                whole[:-1], others_whole[: len(whole) - 1]
            )
        # Two last answers may both be "Yes". So the other must train more, unless it only adds a request.
        if len(trained) == len(wanted) and turns[other] != turns[own] + 1:
            return False
        remaining = iter(trained)
        return all(answer in remaining for answer in wanted)

    found: dict[int, int] = {}
    for own, other in zip(short.tolist(), long.tolist(), strict=True):
        if own not in found and is_trained_by(own, other):
            found[own] = other
    return np.fromiter(found, np.int64), np.fromiter(found.values(), np.int64)


def _proposals(starts: Ragged, droppable: Mask, keepers: Mask) -> tuple[Ints, Ints]:
    """Each pair in which one's whole text starts the other's, by the first, and then longest first."""
    turns = starts.lengths
    short, long = np.flatnonzero(droppable & (turns > 0)), np.flatnonzero(keepers & (turns > 1))
    wholes = starts.values[starts.offsets[short + 1] - 1]
    order = np.argsort(wholes)
    wholes, partial = wholes[order], starts.values[ranges(starts.offsets[long], turns[long] - 1)]
    firsts = np.searchsorted(wholes, partial)
    counts = np.searchsorted(wholes, partial, side="right") - firsts
    short, long = short[order[ranges(firsts, counts)]], np.repeat(np.repeat(long, turns[long] - 1), counts)
    order = np.lexsort((long, -turns[long], short))
    return short[order], long[order]


def _answers_of(
    splits: Sequence[TextSplit], shard_starts: Ints, documents: Ints, cache: PassCache
) -> dict[int, _Trained]:
    tasks = tasks_for(splits, shard_starts, documents)
    entries = cache.results("compare answers", _read_answers, splits, tasks=tasks)
    hashes, offsets = joined(entries, "hashes").data, offsets_of(joined(entries, "counts")).tolist()
    wholes: list[Array] = []
    for entry in entries:
        # The tokens stay on the disk. With none, the file need not stay mapped.
        ends = offsets_of(entry["whole lengths"])
        wholes += np.split(entry["whole"], ends[1:-1]) if ends[-1] else [_NO_TOKENS] * (len(ends) - 1)
    answers = (hashes[start:stop] for start, stop in pairwise(offsets))
    return dict(zip(documents.tolist(), map(_Trained, answers, wholes), strict=True))
