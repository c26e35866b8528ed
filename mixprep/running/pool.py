"""Tasks in a pool of local processes.

Where it is safe, workers are forks of the driver: they start at once, and share the modules and the tokenizer
that it has loaded. Otherwise each is a new interpreter, and loads its own.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar, cast

from loky import BrokenProcessPool, ProcessPoolExecutor, process_executor

from mixprep.errors import MixprepError
from mixprep.running import worker

T = TypeVar("T")

_THREADS = Path("/proc/self/task")
_THREAD_EXIT_SECONDS = 0.1


def can_fork() -> bool:
    """Whether this process has no other thread, which might hold a lock that a fork would wait on forever."""
    # Only Linux lists threads there, and only there are the system's libraries safe in a fork.
    if threading.active_count() > 1 or not _THREADS.is_dir():
        return False
    # A thread that has been joined stays listed until the system has ended it, which a busy one puts off.
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while not _is_only_thread():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _is_only_thread() -> bool:
    try:
        names = [(thread / "comm").read_text() for thread in _THREADS.iterdir()]
    except OSError:
        # One ended as we looked.
        return False
    # pyarrow always starts jemalloc's thread, and jemalloc prepares for a fork by itself.
    return sum(not name.startswith("jemalloc") for name in names) == 1


class WorkerPool:
    """Processes that start with the first job, and run any number of jobs until they are closed."""

    def __init__(self, size: int) -> None:
        self.size, self.closed = size, False
        # A job that went through each worker's pipe would make them start one after another.
        self._folder = Path(tempfile.mkdtemp(prefix="mixprep-jobs-"))
        self._executor: Any = None
        self._jobs = 0
        self._sent: dict[str, worker.SentOnce] = {}

    def run(self, job: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """The result for each item, in order. If that is cut short, the pool closes, and no task runs on."""
        pending: deque[Future[Any]] = deque()
        running: set[Future[Any]] = set()
        try:
            job_file = self._send(job)
            for item in items:
                pending.append(self._executor.submit(worker.run, job_file, item))
                running.add(pending[-1])
                if len(running) > 2 * self.size:
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    if any(future.exception() for future in finished):
                        break
                while pending and pending[0].done():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
            Path(job_file).unlink()
        except BaseException as error:
            self.close()
            if isinstance(error, BrokenProcessPool):
                raise MixprepError(
                    "a worker process died, perhaps for lack of memory. Finished shards are kept: run the "
                    "command again, if need be with fewer --workers."
                ) from error
            raise

    def close(self) -> None:
        self.closed = True
        if self._executor:
            self._executor.shutdown(kill_workers=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, job: Callable[[Any], Any]) -> str:
        """Writes the job where workers find it, and starts them if this is the first."""
        self._jobs += 1
        job_file = self._folder / f"job-{self._jobs}"
        with job_file.open("wb") as stream:
            pickler = _JobPickler(stream)
            pickler.folder, pickler.parts = self._folder, {}
            pickler.dump(job)
        new_parts = {file: part for file, part in pickler.parts.items() if file not in self._sent}
        self._sent |= new_parts
        if not self._executor and can_fork():
            self._start(inherited=new_parts)
            return str(job_file)
        for file, part in new_parts.items():
            Path(file).write_bytes(pickle.dumps(part))
        if not self._executor:
            self._start(inherited=None)
        return str(job_file)

    def _start(self, inherited: dict[str, worker.SentOnce] | None) -> None:
        """Forks the workers, which then have the parts `inherited`, or with None starts new interpreters."""
        how: dict[str, Any]
        if inherited is None:
            # Unlike `multiprocessing`, loky doesn't import the user's script again in each worker.
            how = {"env": worker.ONE_THREAD}
            # If the tracker started later, it would undo the signal mask below.
            resource_tracker.ensure_running()
        else:
            how = {"context": multiprocessing.get_context("fork")}
        self._executor = ProcessPoolExecutor(
            self.size,
            initializer=_start_worker,
            initargs=(str(self._folder), os.getpid(), inherited or {}),
            **how,
        )
        # Workers inherit the mask, so Ctrl-C can't hit one that is starting.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # loky starts its processes with the first task, and its threads after them.
            self._executor.submit(int)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _JobPickler(pickle.Pickler):
    """Leaves the `SentOnce` parts out of a job, and collects them by the file that is to hold each."""

    folder: Path
    parts: dict[str, worker.SentOnce]

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, worker.SentOnce):
            return None
        file = str(self.folder / f"part-{id(value)}")
        self.parts[file] = value
        return file


def _start_worker(*arguments: Any) -> None:
    # loky would replace a worker that has grown, by a fork of the driver, which has threads by then.
    process_executor._USE_PSUTIL = False
    worker.start(*arguments)


def call_apart(function: Callable[..., T], arguments: tuple[Any, ...], *, without: str) -> T:
    """Calls `function` in another process, in which the package `without` seems not to be installed."""
    with closing(WorkerPool(1)) as pool:
        [result] = pool.run(partial(_call_without, without, function), [arguments])
    return cast(T, result)


def _call_without(package: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    sys.modules[package] = None  # type: ignore[assignment]
    # Otherwise transformers would warn that it has found no torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return function(*arguments)
