"""The life of a worker process."""

import os
import pickle
import signal
import sys
import threading
import time
from typing import Any

# Each worker has one core, so its libraries must not start a thread for every core.
ONE_THREAD = dict.fromkeys(
    ["FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
)

_job: Any = None


def start(job: bytes, parent: int) -> None:
    global _job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    _spare_pandas()
    _job = pickle.loads(job)


def run(item: Any) -> Any:
    return _job(item)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def _spare_pandas() -> None:
    """pyarrow imports pandas on its first conversion, only to see whether the input is a Series."""
    import pyarrow

    if "pandas" not in sys.modules:
        sys.modules["pandas"] = None  # type: ignore[assignment]
        pyarrow.array([])
        del sys.modules["pandas"]
