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

from tests.factories import files_in, write_jsonl

# Kills the process just before its Nth change to the file system. With N = 0 it prints how many there are.
DYING = """
import os, sys
from mixprep.cli.main import run
left, place = int(sys.argv[1]), sys.argv[2]
def hook(event, arguments):
    global left
    if event in ("os.rename", "os.link", "os.chmod", "shutil.rmtree", "os.rmdir") and place in str(arguments):
        left -= 1
        if not left:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
run(sys.argv[3:])
print(-left)
"""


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
        shutil.copytree(old, tmp_path / "out")
        return (
            [
                str(w)
                for w in (
                    "tokenize",
                    source,
                    "--out",
                    tmp_path / "out",
                    "--tokenizer",
                    tiny,
                    "--overwrite",
                    *options,
                )
            ],
            files_in(old),
            new,
        )

    return words


def test_killed_at_every_moment(job, cli, tmp_path):
    (words, old, new), out = job(200_000), tmp_path / "out"

    def die(moment):
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)
        return subprocess.run(
            [sys.executable, "-c", DYING, str(moment), str(tmp_path), *words], capture_output=True
        )

    moments, seen, resumed = int(die(0).stdout.split()[-1]), [], 0
    assert moments >= 20
    for moment in range(1, moments + 1):
        assert die(moment).returncode == -signal.SIGKILL
        seen.append([old, new].index(files_in(out)))
        resumed += "finished shard" in cli(*words).err
        assert files_in(out) == new
        assert not list(tmp_path.glob(".*"))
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
    words, old, new = job(1000, "--workers", 2)
    command, environment = [sys.executable, "-m", "mixprep", *words], os.environ | {"TMPDIR": str(tmp_path)}
    run = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, env=environment)
    while len(list(tmp_path.glob(".out*/done/*.json"))) < 5:
        assert run.poll() is None
        time.sleep(0.005)
    workers = [child for child in run.children() if "resource_tracker" not in " ".join(child.cmdline())]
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
