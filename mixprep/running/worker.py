"""The life of a worker process: how it is tuned, how it gets its jobs, and how it ends with its driver."""

import gc
import os
import pickle
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

# Each worker has one core, so its libraries must not start a thread for every core.
ONE_THREAD = dict.fromkeys(
    ["FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
) | {"TOKENIZERS_PARALLELISM": "false"}

# The numbers of glibc's `mallopt` settings.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3

_parts: dict[str, Any] = {}
"""The `SentOnce` objects that this worker has, by the file that holds each."""


class SentOnce:
    """Marks a large, immutable part of jobs, such as a tokenizer. A pool sends it to each worker once."""


def tune_process() -> None:
    """Tunes a process that runs only mixprep: a worker, or the command line. Never call it in a user's."""
    # Otherwise NumPy starts threads as it is imported, and a process with threads can't fork its workers.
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


def start(folder: str, driver: int, inherited: dict[str, Any]) -> None:
    """Runs first in each worker. `folder` holds the pool's jobs; `inherited` are parts that a fork has."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=[driver, folder], daemon=True).start()
    _parts.update(inherited)
    os.environ.update(ONE_THREAD)
    # A collection would write to every object that came with the fork, and so copy its page.
    gc.freeze()
    tune_process()


def run(job_file: str, item: Any) -> Any:
    return _job(job_file)(item)


@lru_cache(maxsize=1)
def _job(file: str) -> Any:
    with Path(file).open("rb") as stream:
        return _JobUnpickler(stream).load()


class _JobUnpickler(pickle.Unpickler):
    def persistent_load(self, file: str) -> Any:
        if file not in _parts:
            _parts[file] = pickle.loads(Path(file).read_bytes())
        return _parts[file]


def _die_with(driver: int, folder: str) -> None:
    while os.getppid() == driver:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
