"""Tasks in a pool of local processes."""

import os
import pickle
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from mixprep.errors import MixprepError
from mixprep.running import worker
from mixprep.running.server import ForkServer

T = TypeVar("T")

_DIED = (
    "a worker process died, perhaps for lack of memory. Finished shards are kept: run the command again, if "
    "need be with fewer --workers."
)


class WorkerPool:
    """Processes that start when a job needs them, and run any number of jobs until they are closed."""

    def __init__(self) -> None:
        self.closed = False
        # A job that went through each worker's pipe would make them start one after another.
        self._folder = Path(tempfile.mkdtemp(prefix="mixprep-jobs-"))
        self._server = ForkServer(self._folder)
        self._workers: list[Connection] = []
        self._idle = SimpleQueue[Connection]()
        self._jobs = 0
        self._sent: dict[str, worker.SentOnce] = {}

    def load(self, function: Callable[[], object]) -> None:
        """Calls `function` in the background. The workers will share what it loads, unless they exist."""
        if not self._workers:
            # If the server has died, the first job says so.
            with suppress(ConnectionError):
                self._server.load(self._send(function))
            worker.release_freed_pages()

    def run(self, job: Callable[[Any], Any], items: Iterable[Any], size: int) -> Iterator[Any]:
        """The result for each item, in order. If that is cut short, the pool closes, and no task runs on."""
        pending: deque[Future[Any]] = deque()
        running: set[Future[Any]] = set()
        # Each thread only hands a task to a worker, and waits for the answer.
        with ThreadPoolExecutor(size) as threads:
            try:
                job_file = self._send(job)
                self._grow_to(size)
                for item in items:
                    pending.append(threads.submit(self._ask, job_file, item))
                    running.add(pending[-1])
                    if len(running) > 2 * size:
                        finished, running = wait(running, return_when=FIRST_COMPLETED)
                        if any(future.exception() for future in finished):
                            break
                    while pending and pending[0].done():
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
                Path(job_file).unlink()
            except BaseException:
                self._stop()
                threads.shutdown(cancel_futures=True)
                self.close()
                raise

    def close(self) -> None:
        self._stop()
        for connection in self._workers:
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self) -> None:
        if not self.closed:
            self.closed = True
            self._server.close()

    def _grow_to(self, size: int) -> None:
        try:
            while len(self._workers) < size:
                self._workers.append(self._server.new_worker())
                self._idle.put(self._workers[-1])
        except ConnectionError as error:
            raise MixprepError(_DIED) from error

    def _ask(self, job_file: str, item: Any) -> Any:
        task, connection = pickle.dumps((job_file, item), pickle.HIGHEST_PROTOCOL), self._idle.get()
        try:
            connection.send_bytes(task)
            answer = connection.recv_bytes()
        except (EOFError, OSError) as error:
            raise MixprepError(_DIED) from error
        finally:
            self._idle.put(connection)
        result, trace = pickle.loads(answer)
        if trace:
            raise result from RuntimeError(f"in a worker:\n{trace}")
        return result

    def _send(self, job: Callable[..., Any]) -> str:
        """Writes the job where the server and the workers find it."""
        self._jobs += 1
        job_file = self._folder / f"job-{self._jobs}"
        with job_file.open("wb") as stream:
            pickler = _JobPickler(stream)
            pickler.folder, pickler.sent = self._folder, self._sent
            pickler.dump(job)
        return str(job_file)


class _JobPickler(pickle.Pickler):
    """Leaves the `SentOnce` parts out of a job, and writes each that is not among `sent` to its own file."""

    folder: Path
    sent: dict[str, worker.SentOnce]

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, worker.SentOnce):
            return None
        if (file := str(self.folder / f"part-{id(value)}")) not in self.sent:
            with Path(file).open("wb") as stream:
                pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)
            self.sent[file] = value
        return file


def call_apart(function: Callable[..., T], arguments: tuple[Any, ...], *, without: str) -> T:
    """Calls `function` in another process, in which the package `without` seems not to be installed."""
    with closing(WorkerPool()) as pool:
        [result] = pool.run(partial(_call_without, without, function), [arguments], 1)
    return cast(T, result)


def _call_without(package: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    sys.modules[package] = None  # type: ignore[assignment]
    # Otherwise transformers would warn that it has found no torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return function(*arguments)
