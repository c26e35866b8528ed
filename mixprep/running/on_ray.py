"""Tasks on an existing Ray cluster. Ray schedules them, and retries those whose worker dies."""

import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from mixprep.errors import MixprepError, missing_extra
from mixprep.running.worker import ONE_THREAD, tune_process

_jobs: dict[str, Any] = {}


def _connect() -> Any:
    try:
        import ray
    except ImportError as error:
        raise missing_extra("--executor ray", "ray") from error
    if not ray.is_initialized():
        try:
            ray.init(
                address=os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False, logging_level="ERROR"
            )
        except ConnectionError as error:
            raise MixprepError(
                "found no Ray cluster. Start one with `ray start --head`, or set RAY_ADDRESS to its address."
            ) from error
    return ray


def cluster_cpus() -> int:
    return max(int(_connect().cluster_resources().get("CPU", 0)), 1)


def _run(key: str, job: bytes, item: Any) -> Any:
    if key not in _jobs:
        os.environ.update(ONE_THREAD)
        tune_process()
        _jobs.clear()
        _jobs[key] = pickle.loads(job)
    return _jobs[key](item)


def run_on_ray(job: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    ray = _connect()
    task, key, shared = ray.remote(_run), uuid.uuid4().hex, ray.put(pickle.dumps(job))
    pending: deque[Any] = deque()
    running: list[Any] = []
    try:
        for item in items:
            pending.append(task.remote(key, shared, item))
            running.append(pending[-1])
            if len(running) > 2 * workers:
                finished, running = ray.wait(running)
                ray.get(finished)
                unfinished = set(running)
                while pending and pending[0] not in unfinished:
                    yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending[0])
            pending.popleft()
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise MixprepError(f"Ray gave up on a task: {error}\nRun the command again to go on.") from error
    finally:
        with suppress(ray.exceptions.RayError):
            _end_tasks(ray, list(pending))


def _end_tasks(ray: Any, references: list[Any]) -> None:
    """A task that is still writing must end before its folder is cleared or used again."""
    # Cancelling a task just as it completes makes Ray abort this process, so quick ones are left to finish.
    _, slow = ray.wait(references, num_returns=len(references) or 1, timeout=1)
    for reference in slow:
        ray.cancel(reference)
    ray.wait(slow, num_returns=len(slow) or 1, timeout=60)
