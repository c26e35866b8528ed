"""Tasks in a pool of local processes."""

import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar, cast

from loky import BrokenProcessPool, ProcessPoolExecutor

from mixprep.errors import MixprepError
from mixprep.running import worker

T = TypeVar("T")


def run_in_pool(job: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    # Unlike `multiprocessing`, loky doesn't import the user's script again in each worker.
    arguments = (pickle.dumps(job), os.getpid())
    pool = ProcessPoolExecutor(
        workers, initializer=worker.start, initargs=arguments, env=worker.ONE_THREAD | worker.KEEP_PAGES
    )
    pending: deque[Future[Any]] = deque()
    running: set[Future[Any]] = set()
    try:
        for item in items:
            pending.append(pool.submit(worker.run, item))
            running.add(pending[-1])
            if len(running) > 2 * workers:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                if any(future.exception() for future in finished):
                    break
            while pending and pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise MixprepError(
            "a worker process died, perhaps for lack of memory. Finished shards are kept: run the command "
            "again, if need be with fewer --workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def call_apart(function: Callable[..., T], arguments: tuple[Any, ...], *, without: str) -> T:
    """Calls `function` in a new process, in which the package `without` seems not to be installed."""
    [result] = run_in_pool(partial(_call_without, without, function), [arguments], 1)
    return cast(T, result)


def _call_without(package: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    sys.modules[package] = None  # type: ignore[assignment]
    # Otherwise transformers would warn that it has found no torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return function(*arguments)
