import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from dataclasses import dataclass

import psutil
import pytest

from mixprep.errors import MixprepError
from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool, run_tasks
from mixprep.running.worker import SentOnce

TWO = RunOptions(workers=2)


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    global others
    others = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= others and not list(tmp_path.iterdir())


def workers():
    return {each.pid for server in set(psutil.Process().children()) - others for each in server.children()}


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


def test_ctrl_c_spares_a_server_and_workers_that_are_starting():
    def items():
        yield from (-5, -4)
        while len(workers()) < 2:
            for process in set(psutil.Process().children(recursive=True)) - others:
                process.send_signal(signal.SIGINT)
            time.sleep(0.005)
        yield from (-3, -2, -1)

    assert list(run_tasks(abs, items(), TWO)) == [5, 4, 3, 2, 1]


def kill(target):
    os.kill(os.getppid() if target == "server" else os.getpid(), signal.SIGKILL)
    time.sleep(60)


@pytest.mark.parametrize("target", ["worker", "server"])
def test_a_process_that_dies_is_an_error_and_not_a_wait(target):
    with pytest.raises(MixprepError, match="a worker process died"):
        list(run_tasks(kill, [target] * 8, TWO))


ALIVE = weakref.WeakSet()


class Cycle:
    def __init__(self):
        self.me = self
        ALIVE.add(self)


def leave_a_cycle(item):
    earlier = len(ALIVE)
    Cycle()
    time.sleep(1.1)
    return earlier


def test_a_worker_frees_what_a_task_leaves_in_cycles():
    assert list(run_tasks(leave_a_cycle, range(4), TWO)) == [0] * 4


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(item):
    raise NeedsTwo("this", "that")


def test_an_error_that_cannot_be_sent_still_arrives_with_its_place():
    with pytest.raises(RuntimeError, match="NeedsTwo: this and that") as caught:
        list(run_tasks(fail, range(2), TWO))
    assert "in fail" in str(caught.value.__cause__)


SEES_WHAT_WAS_LOADED = """
import _thread, sys, threading, time
from functools import partial
from mixprep.running.options import RunOptions
from mixprep.running.tasks import load_for_workers, one_pool, run_tasks
def start_thread():
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
if sys.argv[1] == "thread":
    start_thread()
if sys.argv[1] == "native thread":
    _thread.start_new_thread(time.sleep, (1000,))
sys.of_driver, two = True, RunOptions(workers=2)
with one_pool():
    if sys.argv[1] == "later thread":
        start_thread()
    load_for_workers(partial(exec, "import os, sys; sys.loaded_by = os.getpid()"), two)
    question = "__import__('sys').loaded_by == os.getppid(), hasattr(__import__('sys'), 'of_driver')"
    print(set(run_tasks(eval, [question] * 4, two)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the server loads for its workers only on Linux")
@pytest.mark.parametrize(
    ("beside", "forked"),
    [("nothing", True), ("later thread", True), ("thread", False), ("native thread", False)],
)
def test_workers_share_what_the_server_loads_and_no_process_with_threads_is_forked(beside, forked):
    done = subprocess.run(
        [sys.executable, "-c", SEES_WHAT_WAS_LOADED, beside], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == str({(True, forked)}), done.stderr
