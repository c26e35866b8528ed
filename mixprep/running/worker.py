"""The life of a worker process."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

# Each worker has one core, so its libraries must not start a thread for every core.
ONE_THREAD = dict.fromkeys(
    ["FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
)

# glibc would hand each large array's pages back to the kernel, and fault them in again for the next shard.
KEEP_PAGES = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(1 << 28))

_job_file = ""


def start(job_file: str, parent: int, modules: Sequence[str]) -> None:
    global _job_file
    _job_file = job_file
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    collect_seldom()
    _spare_pandas()
    for module in modules:
        import_module(module)


def collect_seldom() -> None:
    """By default the collector scans a batch of parsed rows over and over, for a third of the time."""
    gc.set_threshold(200_000)


def run(item: Any) -> Any:
    return _job()(item)


@cache
def _job() -> Any:
    return pickle.loads(Path(_job_file).read_bytes())


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    try:
        Path(_job_file).unlink()
    finally:
        os._exit(1)


class _NoPandas:
    def find_spec(self, name: str, *rest: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def _spare_pandas() -> None:
    """pyarrow imports pandas on its first conversion, only to see whether the input is a Series."""
    import pyarrow

    sys.meta_path.insert(0, _NoPandas())
    pyarrow.array([])
    del sys.meta_path[0]
