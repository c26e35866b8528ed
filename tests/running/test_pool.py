import os
import signal
import tempfile
from multiprocessing import active_children

import pytest

from mixprep.running.options import RunOptions
from mixprep.running.pool import WorkerPool
from mixprep.running.tasks import head_start, run_tasks

TWO = RunOptions(workers=2)


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not workers() and not list(tmp_path.iterdir())


def workers():
    return {child.pid for child in active_children() if child.name.startswith("LokyProcess")}


def own_pid(item):
    return os.getpid()


def test_workers_with_a_head_start_run_the_first_job_only():
    with head_start(TWO, 2, "json"):
        early = workers()
        assert len(early) == 2
        assert set(run_tasks(own_pid, range(8), TWO)) <= early
        assert not set(run_tasks(own_pid, range(8), TWO)) & early


def test_a_small_job_gets_no_head_start():
    with head_start(TWO, 1, "json"):
        assert not workers()


def test_a_head_start_ends_when_planning_fails():
    with pytest.raises(KeyError), head_start(TWO, 2, "json"):
        raise KeyError
    assert list(run_tasks(abs, [-1, -2], TWO)) == [1, 2]


def test_ctrl_c_spares_workers_that_are_starting():
    pool = WorkerPool(2)
    assert len(workers()) == 2
    for pid in workers():
        os.kill(pid, signal.SIGINT)
    assert list(pool.run(abs, range(-5, 0))) == [5, 4, 3, 2, 1]
