"""One call that runs a job over its items, wherever the options say."""

from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import TypeVar

from mixprep.running.options import RunOptions

Item = TypeVar("Item")
Result = TypeVar("Result")


def worker_count(options: RunOptions) -> int:
    if options.workers:
        return options.workers
    if options.executor == "ray":
        from mixprep.running.on_ray import cluster_cpus

        return cluster_cpus()
    from loky import cpu_count

    return int(cpu_count())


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
    else:
        from mixprep.running.pool import run_in_pool

        yield from run_in_pool(job, everything, count)
