"""The steps of one stage of one epoch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mixprep.hashing import stream
from mixprep.indexing.options import IndexOptions, Tail
from mixprep.indexing.ordering import stage_order
from mixprep.indexing.steps import Steps
from mixprep.indexing.strategies import STRATEGIES, Job
from mixprep.indexing.table import RowTable
from mixprep.ragged import Array, offsets_of
from mixprep.store.taking import groups

SHARD_ENTRIES = 1 << 20


def plan_stage(table: RowTable, options: IndexOptions, tail: Tail, epoch: int, stage: int) -> Iterator[Steps]:
    """The steps in runs of about `SHARD_ENTRIES`. Stages and epochs count from 1."""
    order = stage_order(table, stage, options.seed, epoch)
    if not len(order):
        return
    job = Job(order, table.lengths, options, tail, stream(options.seed, "steps", epoch, stage))
    if options.by_source and table.sources is not None:
        runs = _by_source(job, table.sources, table.source_names)
    else:
        runs = STRATEGIES[options.strategy](job)
    for run in _resized(runs):
        yield (
            run
            if table.sources is None
            else Steps(run.offsets, run.columns | {"sources": table.sources[run["rows"]]})
        )


def _by_source(job: Job, sources: Array, names: list[str]) -> Iterator[Steps]:
    """Each source is planned alone, and its steps fall where its rows lay in the mixture."""
    runs, places = [], []
    for source, at in groups(sources[job.order]):
        own = replace(job, order=job.order[at], key=stream(job.key, names[source]))
        found = list(_resized(STRATEGIES[job.options.strategy](own)))
        if count := sum(map(len, found)):
            runs += found
            places.append(at[(2 * np.arange(count) + 1) * len(at) // (2 * count)])
    if runs:
        order, firsts = np.argsort(np.concatenate(places), kind="stable"), offsets_of(list(map(len, runs)))
        for some in np.array_split(order, len(runs)):
            ascending = np.sort(some)
            run_of = np.searchsorted(firsts, ascending, side="right") - 1
            steps = Steps.join([runs[run].take(ascending[at] - firsts[run]) for run, at in groups(run_of)])
            yield steps.take(np.searchsorted(ascending, some))


def _resized(runs: Iterable[Steps]) -> Iterator[Steps]:
    """The same steps, cut after each step that brings a run to `SHARD_ENTRIES`."""
    waiting: list[Steps] = []
    room = SHARD_ENTRIES
    for run in runs:
        while run.offsets[-1] >= room:
            cut = int(np.searchsorted(run.offsets, room))
            yield Steps.join([*waiting, run.part(0, cut)])
            run, waiting, room = run.part(cut, len(run)), [], SHARD_ENTRIES
        if len(run):
            waiting.append(run)
            room -= int(run.offsets[-1])
    if waiting:
        yield Steps.join(waiting)
