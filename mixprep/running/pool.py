"""Tasks in a pool of local processes."""

import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from mixprep.errors import MixprepError

# Each worker has one core, so its libraries must not start a thread for every core.
ONE_THREAD = dict.fromkeys(
    ["FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
)

_job: Any = None


def _start(job: bytes, parent: int) -> None:
    global _job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    _job = pickle.loads(job)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def _run(item: Any) -> Any:
    return _job(item)


def run_in_pool(job: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    # Unlike `multiprocessing`, loky doesn't import the user's script again in each worker.
    pool = ProcessPoolExecutor(
        workers, initializer=_start, initargs=(pickle.dumps(job), os.getpid()), env=ONE_THREAD
    )
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_run, item))
            while pending and (len(pending) > 2 * workers or pending[0].done()):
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
