"""One call that runs a job over its items: in this process, in the command's pool, or on Ray."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import TypeVar

from mixprep.running.options import RunOptions
from mixprep.running.pool import WorkerPool
from mixprep.running.server import can_fork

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
    """The pool of one command. A job that fails closes it, so the next gets a new one."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None

    def opened(self) -> WorkerPool:
        if self._pool is None or self._pool.closed:
            self._pool = WorkerPool()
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
    if can_fork():
        # The server is a cheap fork only until a client of the Hub or of a store leaves a thread behind.
        pool.opened()
    token = _command_pool.set(pool)
    try:
        yield
    finally:
        _command_pool.reset(token)
        pool.close()


def command_key() -> object:
    """A value that is the same throughout a `one_pool` block, and new for each call outside one."""
    return _command_pool.get() or object()


def load_for_workers(function: Callable[[], object], options: RunOptions) -> None:
    """Calls `function` in the background, so that the command's local workers start with what it loads.

    It is pickled, and must start no thread.
    """
    if (shared := _command_pool.get()) and options.executor == "local" and worker_count(options) > 1:
        shared.opened().load(function)


def run_tasks(
    job: Callable[[Item], Result], items: Iterable[Item], options: RunOptions
) -> Generator[Result, None, None]:
    """`job(item)` for each item, in order. Items are drawn only a little ahead of the workers.

    The job is pickled and each worker keeps one copy, so it may cache what is costly to load.
    A task may run twice, so it must write the same bytes each time.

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
        yield from pool.opened().run(job, everything, needed)
    finally:
        if not shared:
            pool.close()
