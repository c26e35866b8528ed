"""The fork server, of which every local worker is a fork.

It loads what the workers will need, such as the tokenizer, so that they start at once and share that memory.
A fork isn't safe in a process with threads, which the driver may have. The server never has any.
"""

import multiprocessing.reduction
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from mixprep.running import worker

_THREADS = Path("/proc/self/task")
_START = "import sys; _, *sys.path = sys.argv; from mixprep.running.server import serve; serve({}, {!r})"
_NEW_WORKER = b""


def can_fork() -> bool:
    """Whether this process has no other thread, which might hold a lock that a fork would wait on forever."""
    try:
        names = [(thread / "comm").read_text() for thread in _THREADS.iterdir()]
    except OSError:
        # Only Linux lists threads there, and only there are the system's libraries safe in a fork.
        return False
    # pyarrow always starts jemalloc's thread, and jemalloc prepares for a fork by itself.
    return threading.active_count() == sum(not name.startswith("jemalloc") for name in names) == 1


class ForkServer:
    """The driver's handle. The server is a fork of the driver if that is safe, or else a new interpreter."""

    def __init__(self, folder: Path) -> None:
        """The server removes `folder` when it ends, which it does also if the driver is killed."""
        self._requests, theirs = Pipe()
        self._has_workers = False
        # The server inherits the mask, so Ctrl-C can't hit it while it starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._wait: Callable[[], object]
        try:
            if can_fork():
                self.pid = _fork(partial(serve, theirs.fileno(), str(folder)), closing=self._requests)
                self._wait = partial(os.waitpid, self.pid, 0)
            else:
                command = [sys.executable, "-c", _START.format(theirs.fileno(), str(folder)), *sys.path]
                process = subprocess.Popen(
                    command, pass_fds=[theirs.fileno()], env=os.environ | worker.ONE_THREAD
                )
                self.pid, self._wait = process.pid, process.wait
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def load(self, job_file: str) -> None:
        """Has the server call that job, which must start no thread. It doesn't wait for that."""
        if _THREADS.is_dir():
            self._requests.send_bytes(os.fsencode(job_file))

    def new_worker(self) -> Connection:
        """The connection to a new worker. It may be used at once, though the server is still loading."""
        ours, theirs = Pipe()
        self._has_workers = True
        with theirs:
            self._requests.send_bytes(_NEW_WORKER)
            multiprocessing.reduction.send_handle(self._requests, theirs.fileno(), self.pid)
        return ours

    def close(self) -> None:
        """Returns once the server and its workers have ended."""
        if not self._has_workers:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        # Closing would not be enough, since a later fork of the driver holds this end too.
        with socket.socket(fileno=os.dup(self._requests.fileno())) as end, suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        self._requests.close()
        with suppress(ChildProcessError):
            self._wait()


def serve(descriptor: int, folder: str) -> NoReturn:
    """The server's life, until the driver closes its end of `descriptor`, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(worker.ONE_THREAD)
    worker.tune_process()
    requests, workers = Connection(descriptor), []
    with suppress(EOFError, OSError):
        while True:
            if (request := requests.recv_bytes()) != _NEW_WORKER:
                # A worker will meet the same error, and can report it.
                with suppress(Exception):
                    worker.job_in(os.fsdecode(request))()
                worker.release_freed_pages()
                continue
            with Connection(multiprocessing.reduction.recv_handle(requests)) as tasks:
                workers.append(_fork(partial(worker.work, tasks, os.getpid()), closing=requests))
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    for pid in workers:
        os.waitpid(pid, 0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _fork(life: Callable[[], object], closing: Connection) -> int:
    # Otherwise both processes would write what is in the buffers.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):
            stream.flush()
    if pid := os.fork():
        return pid
    try:
        closing.close()
        life()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
