"""Tasks in a pool of local processes."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from mixprep.errors import MixprepError
from mixprep.running import worker


def run_in_pool(job: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    # Unlike `multiprocessing`, loky doesn't import the user's script again in each worker.
    arguments = (pickle.dumps(job), os.getpid())
    pool = ProcessPoolExecutor(workers, initializer=worker.start, initargs=arguments, env=worker.ONE_THREAD)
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
