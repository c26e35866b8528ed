"""Tasks in a pool of local processes."""

import os
import pickle
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar, cast

from loky import BrokenProcessPool, ProcessPoolExecutor

from mixprep.errors import MixprepError
from mixprep.running import worker

T = TypeVar("T")


class WorkerPool:
    """Processes that start at once, import `modules`, and later run one job."""

    def __init__(self, workers: int, modules: Sequence[str] = ()) -> None:
        # A job that went through each worker's pipe would make them start one after another.
        handle, self._job_file = tempfile.mkstemp(prefix="mixprep-job-")
        os.close(handle)
        self.workers = workers
        # Unlike `multiprocessing`, loky doesn't import the user's script again in each worker.
        self._executor = ProcessPoolExecutor(
            workers,
            initializer=worker.start,
            initargs=(self._job_file, os.getpid(), modules),
            env=worker.ONE_THREAD | worker.KEEP_PAGES,
        )
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        # Workers inherit the mask, so Ctrl-C can't hit one that is starting. The tracker would undo it.
        resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # loky starts its processes with the first task.
            self._executor.submit(int)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        Path(self._job_file).unlink(missing_ok=True)

    def run(self, job: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """The result for each item, in order. The pool is closed after that."""
        pending: deque[Future[Any]] = deque()
        running: set[Future[Any]] = set()
        try:
            with Path(self._job_file).open("r+b") as file:
                pickle.dump(job, file)
            for item in items:
                pending.append(self._executor.submit(worker.run, item))
                running.add(pending[-1])
                if len(running) > 2 * self.workers:
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    if any(future.exception() for future in finished):
                        break
                while pending and pending[0].done():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool as error:
            raise MixprepError(
                "a worker process died, perhaps for lack of memory. Finished shards are kept: run the "
                "command again, if need be with fewer --workers."
            ) from error
        finally:
            self.close()


def call_apart(function: Callable[..., T], arguments: tuple[Any, ...], *, without: str) -> T:
    """Calls `function` in a new process, in which the package `without` seems not to be installed."""
    [result] = WorkerPool(1).run(partial(_call_without, without, function), [arguments])
    return cast(T, result)


def _call_without(package: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    sys.modules[package] = None  # type: ignore[assignment]
    # Otherwise transformers would warn that it has found no torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return function(*arguments)
