"""One call that runs a job over its items: in this process, in the command's pool, or on Ray."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from mixprep.running.options import RunOptions

if TYPE_CHECKING:
    from mixprep.running.pool import WorkerPool

Item = TypeVar("Item")
Result = TypeVar("Result")


def worker_count(options: RunOptions) -> int:
    if options.workers:
        return options.workers
    if options.executor == "ray":
        from mixprep.running.on_ray import cluster_cpus

        return cluster_cpus()
    return _local_cpus()


@cache
def _local_cpus() -> int:
    from loky import cpu_count

    # Unlike `os.cpu_count`, this heeds a container's quota.
    return int(cpu_count())


def for_small_job(options: RunOptions) -> RunOptions:
    """No pool, for work that is done before one would have started, unless the user asked for workers."""
    return replace(options, workers=1) if options.executor == "local" and not options.workers else options


class _CommandPool:
    """The pool of one command. It starts when a job first needs it, and again if a job needs a larger one."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None

    def with_at_least(self, size: int, before_fork: Callable[[], object] | None) -> "WorkerPool":
        from mixprep.running.pool import WorkerPool, can_fork

        if self._pool is None or self._pool.closed or self._pool.size < size:
            self.close()
            if before_fork and can_fork():
                before_fork()
            self._pool = WorkerPool(size)
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()


_command_pool: ContextVar[_CommandPool | None] = ContextVar("command_pool", default=None)


@contextmanager
def one_pool() -> Iterator[None]:
    """Makes every `run_tasks` inside share its workers, which end with the outermost such block."""
    if _command_pool.get():
        yield
        return
    pool = _CommandPool()
    token = _command_pool.set(pool)
    try:
        yield
    finally:
        _command_pool.reset(token)
        pool.close()


def command_key() -> object:
    """A value that is the same throughout a `one_pool` block, and new for each call outside one."""
    return _command_pool.get() or object()


def run_tasks(
    job: Callable[[Item], Result],
    items: Iterable[Item],
    options: RunOptions,
    *,
    before_fork: Callable[[], object] | None = None,
) -> Generator[Result, None, None]:
    """`job(item)` for each item, in order. Items are drawn only a little ahead of the workers.

    The job is pickled and each worker keeps one copy, so it may cache what is costly to load.
    A task may run twice, so it must write the same bytes each time.
    `before_fork` is called if the workers are about to be forked: they then share what it has loaded.

    >>> list(run_tasks(abs, [-1, -2], RunOptions(workers=2)))
    [1, 2]
    """
    workers = worker_count(options)
    if options.executor == "ray":
        from mixprep.running.on_ray import run_on_ray

        yield from run_on_ray(job, items, workers)
        return
    rest = iter(items)
    first = list(islice(rest, workers))
    needed, everything = len(first), chain(iter(first), rest)
    # An item may hold a chunk of input, which must not stay in memory until the job ends.
    del first
    if needed <= 1:
        yield from map(job, everything)
        return
    shared = _command_pool.get()
    pool = shared or _CommandPool()
    try:
        yield from pool.with_at_least(needed, before_fork).run(job, everything)
    finally:
        if not shared:
            pool.close()
