"""One call that runs a job over its items, wherever the options say."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from mixprep.running.options import RunOptions

if TYPE_CHECKING:
    from mixprep.running.pool import WorkerPool

Item = TypeVar("Item")
Result = TypeVar("Result")

_started: ContextVar["WorkerPool | None"] = ContextVar("started", default=None)


def worker_count(options: RunOptions) -> int:
    if options.workers:
        return options.workers
    if options.executor == "ray":
        from mixprep.running.on_ray import cluster_cpus

        return cluster_cpus()
    from loky import cpu_count

    return int(cpu_count())


def for_small_job(options: RunOptions) -> RunOptions:
    """No pool, for work that is done before one would have started, unless the user asked for workers."""
    return replace(options, workers=1) if options.executor == "local" and not options.workers else options


@contextmanager
def head_start(options: RunOptions, tasks: int, module: str) -> Iterator[None]:
    """Has local workers import `module` while the caller plans a job of at least that many tasks."""
    if options.executor != "local" or not 1 < (workers := worker_count(options)) <= tasks:
        yield
        return
    from mixprep.running.pool import WorkerPool

    with closing(WorkerPool(workers, [module])) as pool:
        token = _started.set(pool)
        try:
            yield
        finally:
            _started.reset(token)


def run_tasks(
    job: Callable[[Item], Result], items: Iterable[Item], options: RunOptions
) -> Generator[Result, None, None]:
    """`job(item)` for each item, in order. Items are drawn only a little ahead of the workers.

    The job is pickled and each worker keeps one copy, so it may cache what is costly to load.
    A task may run twice, so it must write the same bytes each time.
    """
    workers = worker_count(options)
    if options.executor == "ray":
        from mixprep.running.on_ray import run_on_ray

        yield from run_on_ray(job, items, workers)
        return
    rest = iter(items)
    first = list(islice(rest, workers))
    count, everything = len(first), chain(iter(first), rest)
    del first
    if count <= 1:
        yield from map(job, everything)
    elif (pool := _started.get()) and count == pool.workers:
        _started.set(None)
        yield from pool.run(job, everything)
    else:
        from mixprep.running.pool import WorkerPool

        yield from WorkerPool(count).run(job, everything)
