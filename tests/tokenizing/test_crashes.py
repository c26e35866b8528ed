import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from datasets import load_from_disk

from tests.factories import files_in, forget_parts, write_jsonl
from tests.needs import need

# `die(N, ...)` runs a command, and kills the process just before its Nth change below the folder `place`.
DIE = """
import os, shutil, sys
from mixprep.cli.main import run
def die(left, place, words):
    def hook(event, arguments):
        nonlocal left
        changes = ("os.rename", "os.link", "os.chmod", "shutil.rmtree", "os.rmdir")
        if event in changes and place in str(arguments):
            left -= 1
            if not left:
                os.kill(os.getpid(), 9)
    sys.addaudithook(hook)
    return run(words)
"""
DYING = DIE + "die(int(sys.argv[1]), sys.argv[2], sys.argv[3:])"
# Leaves a killed run in moment-N/out for each N, and prints the last N. Forks spare each run its imports.
DYING_AT_EACH_MOMENT = (
    DIE
    + """
import mixprep.cli.tokenize, mixprep.tokenizing.run, tyro
place, words = sys.argv[1], [*sys.argv[2:], "--workers", "1"]
for moment in range(1, 1000):
    out = shutil.copytree(f"{place}/old", f"{place}/moment-{moment}/out")
    shutil.rmtree(os.environ["MIXPREP_CACHE"] + "/sources", ignore_errors=True)
    if not os.fork():
        os._exit(die(moment, place, [*words, "--out", out]))
    if os.wait()[1] != 9:
        sys.exit(print(moment - 1))
"""
)


@pytest.fixture
def job(tokenize, tiny, tmp_path):
    """The words of a run that replaces an older output, with the files before it and after."""
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": f"row {n} " * 40} for n in range(3000)])
    old = tokenize(write_jsonl(tmp_path / "old.jsonl", [{"text": "old"}]), out="old").path
    (old / "notes.txt").write_text("mine")

    def words(shard_bytes, *more):
        options = ["--shard-bytes", shard_bytes, *more]
        shutil.rmtree(tmp_path / "unbroken", ignore_errors=True)
        new = files_in(tokenize(source, "--shard-bytes", shard_bytes, out="unbroken").path) | {
            "notes.txt": b"mine"
        }
        forget_parts()
        shutil.copytree(old, tmp_path / "out")
        command = [
            "tokenize",
            source,
            "--out",
            tmp_path / "out",
            "--tokenizer",
            tiny,
            "--overwrite",
            *options,
        ]
        return list(map(str, command)), files_in(old), new

    return words


def test_killed_at_every_moment(job, cli, tmp_path):
    words, old, new = job(200_000)
    command = [sys.executable, "-c", DYING_AT_EACH_MOMENT, str(tmp_path), *words]
    moments, seen, resumed = int(subprocess.check_output(command).split()[-1]), [], 0
    assert moments >= 20
    for moment in range(1, moments + 1):
        out = tmp_path / f"moment-{moment}/out"
        seen.append([old, new].index(files_in(out)))
        forget_parts()
        log = cli(*words, "--out", out).err
        resumed += "finished shard" in log or "tokenizing" not in log
        assert files_in(out) == new
        assert not list(out.parent.glob(".*"))
    assert seen == sorted(seen) and set(seen) == {0, 1}
    assert resumed >= 10


@pytest.mark.parametrize("moment", [3, 9, 14, 16, 18])
def test_killed_while_building_in_place(job, cli, tmp_path, monkeypatch, moment):
    (words, _, new), out = job(200_000), tmp_path / "out"
    shutil.rmtree(out)
    out.mkdir()
    monkeypatch.chdir(out)
    assert subprocess.run([sys.executable, "-c", DYING, str(moment), str(tmp_path), *words]).returncode
    with pytest.raises(FileNotFoundError):
        load_from_disk(out)
    cli(*(word for word in words if word != "--overwrite"))
    assert files_in(out) | {"notes.txt": b"mine"} == new


@pytest.mark.parametrize(
    ("victim", "how", "status", "message"),
    [
        ("driver", signal.SIGKILL, -9, ""),
        ("all", signal.SIGINT, 130, "interrupted"),
        ("worker", signal.SIGKILL, 1, "worker process died"),
    ],
)
def test_a_pool_is_stopped(job, cli, tmp_path, victim, how, status, message):
    words, old, new = job(3000, "--workers", 2)
    command, environment = [sys.executable, "-m", "mixprep", *words], os.environ | {"TMPDIR": str(tmp_path)}
    run = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, env=environment)
    while len(list(tmp_path.glob(".out*/done/*/*.json"))) < 5:
        assert run.poll() is None
        time.sleep(0.005)
    workers = [worker for server in run.children() for worker in server.children()]
    os.kill({"driver": run.pid, "all": -run.pid, "worker": workers[0].pid}[victim], how)
    errors = run.communicate(timeout=60)[1]
    assert run.returncode == status and message in errors and "Traceback" not in errors
    assert not list(tmp_path.glob("mixprep-*"))
    assert files_in(tmp_path / "out") == old
    assert "finished shard" in cli(*words).err
    assert files_in(tmp_path / "out") == new


def test_a_full_disk(job, cli, process, tmp_path):
    words, old, new = job(200_000)
    full = process(
        *words, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99_000, 99_000))
    )
    assert "disk is full" in full.err
    assert files_in(tmp_path / "out") == old
    cli(*words)
    assert files_in(tmp_path / "out") == new


BESIDE_TORCH = """
import sys, threading, time, torch, mixprep
torch.set_num_threads(2)
torch.ones(500, 500) @ torch.ones(500, 500)
threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
options = mixprep.TokenizeOptions(tokenizer=sys.argv[3], shard_bytes=200_000)
mixprep.tokenize(sys.argv[1], sys.argv[2], options, mixprep.RunOptions(workers=2))
"""


def test_forked_workers_and_new_ones_beside_torch_write_the_same(job, process, tiny, tmp_path):
    need("torch")
    words, _, new = job(200_000, "--workers", 3)
    process(*words)
    assert files_in(tmp_path / "out") == new
    forget_parts()
    places = [tmp_path / "in.jsonl", tmp_path / "beside", tiny]
    subprocess.run([sys.executable, "-c", BESIDE_TORCH, *places], check=True, timeout=300)
    assert files_in(tmp_path / "beside") | {"notes.txt": b"mine"} == new


def test_a_lone_input_that_fails_does_not_wait_for_its_other_shards(tokenize, tmp_path):
    waited, rows = tmp_path / "waited", [{"text": f"row {number:06}"} for number in range(8000)]
    # Both lie past the rows that planning reads, and in neighbouring shards.
    rows[5000], rows[5600] = {"text": 1}, {"text": "slow"}
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def slow(row):\n"
        "    if row['text'] == 'slow':\n"
        "        time.sleep(20)\n"
        f"        pathlib.Path({str(waited)!r}).touch()\n"
        "    return row\n"
    )
    words = ["--map", f"{tmp_path}/slow.py:slow", "--workers", 2, "--shard-bytes", 10_000]
    assert "line 5001" in tokenize(write_jsonl(tmp_path / "in.jsonl", rows), *words, status=1).err
    assert not waited.exists()
