"""The life of a worker process: how it is tuned, how it gets its jobs, and how it ends with its server."""

import gc
import os
import pickle
import threading
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# Each worker has one core, so its libraries must not start a thread for every core.
ONE_THREAD = dict.fromkeys(
    ["FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
) | {"TOKENIZERS_PARALLELISM": "false"}

# The numbers of glibc's `mallopt` settings.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_COLLECT_SECONDS = 1

_parts: dict[str, Any] = {}
"""The `SentOnce` objects that this worker has, by the file that holds each."""


class SentOnce:
    """Marks a large, immutable part of jobs, such as a tokenizer. A pool sends it to each worker once."""


def tune_process() -> None:
    """Tunes a process that runs only mixprep: a worker, or the command line. Never call it in a user's."""
    # Otherwise NumPy starts threads as it is imported, and a process with threads can't fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Then Arrow's buffers are among the pages that are kept, too.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # By default the collector scans a batch of parsed rows over and over, for a third of the time.
    gc.set_threshold(200_000)
    _keep_freed_pages()


def _keep_freed_pages() -> None:
    """glibc would hand each large array's pages back to the kernel, and fault them in for the next shard."""
    import ctypes

    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 256 << 20)
        mallopt(_TOP_PAD, 16 << 20)


def release_freed_pages() -> None:
    """Loading a tokenizer leaves tens of megabytes freed, which only a worker would use again."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def work(tasks: "Connection", server: int) -> None:
    """Answers each task with its result and no trace, or with an error and its trace."""
    threading.Thread(target=_die_with, args=[server], daemon=True).start()
    # A collection would write to every object that came with the fork, and so copy its page.
    gc.freeze()
    collected = time.monotonic()
    with suppress(EOFError, OSError):
        while True:
            tasks.send_bytes(_answer(tasks.recv_bytes()))
            # A store's client leaves its buffers in cycles, and too few objects to start the collector.
            if time.monotonic() - collected > _COLLECT_SECONDS:
                gc.collect()
                collected = time.monotonic()


def _answer(task: bytes) -> bytes:
    try:
        job_file, item = pickle.loads(task)
        del task
        return pickle.dumps((job_in(job_file)(item), ""), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            pickle.loads(answer := pickle.dumps((error, trace)))
        except Exception:
            return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
        return answer


@lru_cache(maxsize=1)
def job_in(file: str) -> Any:
    with Path(file).open("rb") as stream:
        return _JobUnpickler(stream).load()


class _JobUnpickler(pickle.Unpickler):
    def persistent_load(self, file: str) -> Any:
        if file not in _parts:
            with Path(file).open("rb") as stream:
                _parts[file] = pickle.load(stream)
        return _parts[file]


def _die_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(0.05)
    os._exit(1)
