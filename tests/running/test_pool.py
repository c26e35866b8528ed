import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing import active_children

import pytest

from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool, run_tasks
from mixprep.running.worker import SentOnce

TWO = RunOptions(workers=2)


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not workers() and not list(tmp_path.iterdir())


def workers():
    return {child.pid for child in active_children() if child.name.startswith(("LokyProcess", "ForkProcess"))}


def own_pid(item):
    return os.getpid()


class Large(SentOnce):
    def __setstate__(self, state):
        Large.arrivals = getattr(Large, "arrivals", 0) + 1

    def __getstate__(self):
        return "large"


@dataclass
class CountArrivals:
    part: Large

    def __call__(self, item):
        return getattr(Large, "arrivals", 0)


def test_jobs_share_the_workers_of_a_command_and_get_a_large_part_once():
    with one_pool():
        assert not workers()
        first = set(run_tasks(own_pid, range(8), TWO))
        started, part = workers(), Large()
        with one_pool():
            assert first | set(run_tasks(own_pid, range(8), TWO)) <= started
        for _ in range(3):
            assert set(run_tasks(CountArrivals(part), range(8), TWO)) == {1}
        assert workers() == started and len(started) == 2


def test_a_job_of_one_item_starts_no_worker():
    with one_pool():
        assert list(run_tasks(own_pid, [0], TWO)) == [os.getpid()]
        assert not workers()


def test_a_failed_job_ends_its_workers_and_the_next_gets_new_ones():
    with one_pool():
        with pytest.raises(TypeError):
            list(run_tasks(abs, [-1, "text", -3], TWO))
        assert not workers()
        assert list(run_tasks(abs, [-1, -2], TWO)) == [1, 2]


def test_ctrl_c_spares_workers_that_are_starting():
    def items():
        yield from (-5, -4)
        assert len(workers()) == 2
        for pid in workers():
            os.kill(pid, signal.SIGINT)
        yield from (-3, -2, -1)

    assert list(run_tasks(abs, items(), TWO)) == [5, 4, 3, 2, 1]


SEES_WHAT_WAS_LOADED = """
import _thread, sys, threading, time
from mixprep.running import pool
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
if sys.argv[1] == "thread":
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
if sys.argv[1].startswith("native"):
    # As a library's thread, or one that was joined and has not yet ended, it is unknown to `threading`.
    ends = sys.argv[1].endswith("ends")
    pool._THREAD_EXIT_SECONDS = 60 if ends else 0.01
    _thread.start_new_thread(time.sleep, (0.3 if ends else 1000,))
def load():
    sys.loaded = True
questions = ["hasattr(__import__('sys'), 'loaded')"] * 4
print(set(run_tasks(eval, questions, RunOptions(workers=2), before_fork=load)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize(
    ("beside", "forked"), [("nothing", True), ("thread", False), ("native", False), ("native ends", True)]
)
def test_workers_are_forks_only_of_a_process_without_threads(beside, forked):
    done = subprocess.run(
        [sys.executable, "-c", SEES_WHAT_WAS_LOADED, beside], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == str({forked}), done.stderr
