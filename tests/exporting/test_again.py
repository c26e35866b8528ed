"""Running an export again, after success or a crash."""

import errno
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from mixprep.exporting.files import FileWriter
from mixprep.storage.folder import Folder
from tests.conftest import ROOT
from tests.factories import make_dataset

SMALL = ["--shard-bytes", 2000, "--workers", 1]

# Dies before the Nth rename, which is how every file and folder gets to its place.
KILLED = """
import os, signal, sys
from mixprep.cli.main import run
left = int(sys.argv[1])
def count(event, _):
    global left
    if event in ("os.rename", "shutil.copymode", "shutil.rmtree") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
sys.exit(run(sys.argv[2:]))
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data", [30] * 80, shard_rows=25)


def test_the_same_export_is_up_to_date_and_another_is_refused(cli, data, tmp_path):
    command = ["export", data, "--out", tmp_path / "out"]
    first = cli(*command, "--json").json
    assert first["changed"]
    assert cli(*command, "--json").json == first | {"changed": False}
    assert "up to date" in cli(*command).out
    assert 'format was "parquet" and is now "jsonl"' in cli(*command, "--format", "jsonl", status=1).err
    (tmp_path / "out" / first["splits"]["train"]["files"][0]).write_bytes(b"cut")
    assert "missing or damaged" in cli(*command, status=1).err
    other = make_dataset(tmp_path / "other", [30] * 80, first=2)
    assert "dataset has changed" in cli("export", other, "--out", tmp_path / "out", status=1).err


def test_overwrite_removes_only_the_old_export(cli, data, tmp_path):
    out = tmp_path / "out"
    (out / "data").mkdir(parents=True)
    (out / "data" / "mine.parquet").write_text("mine")
    assert "is not an export" in cli("export", data, "--out", out, status=1).err
    cli("export", data, "--out", out, "--overwrite", *SMALL)
    result = cli("export", data, "--out", out, "--overwrite", "--format", "jsonl", "--json").json
    assert set(contents(out)) == {"export.json", "data/mine.parquet", *result["splits"]["train"]["files"]}


@pytest.mark.parametrize("format", ["parquet", "jsonl", "megatron"])
def test_workers_change_no_byte(cli, data, tmp_path, format):
    for workers in (1, 2):
        flags = ["--format", format, "--shard-bytes", 2000, "--workers", workers]
        cli("export", data, "--out", tmp_path / str(workers), *flags)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_full_disk_loses_no_finished_file(cli, data, tmp_path, monkeypatch, in_place):
    out, written, write = tmp_path / "out", [], FileWriter._write
    cli("export", data, "--out", tmp_path / "unbroken", *SMALL)
    if in_place:
        out.mkdir()
        monkeypatch.chdir(out)

    def fail_once(self, plan):
        written.append(plan.stem)
        if len(written) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, plan)

    monkeypatch.setattr(FileWriter, "_write", fail_once)
    assert "disk is full" in cli("export", data, "--out", out, *SMALL, status=1).err
    assert not (out / "export.json").exists()
    cli("export", data, "--out", out, *SMALL)
    assert [written.count(stem) for stem in written[:3]] == [1, 1, 2]
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_kill_at_any_moment_leaves_the_old_export_or_the_new(cli, tmp_path):
    data, out = make_dataset(tmp_path / "data", [30] * 40), tmp_path / "out"
    command = ["export", data, "--overwrite", "--format", "megatron", *SMALL, "--out"]
    cli(*command, tmp_path / "new")
    new, outcomes = contents(tmp_path / "new"), set()
    for moment in range(1, 100, 2):
        cli("export", data, "--out", out, "--overwrite")
        old = contents(out)
        done = subprocess.run([sys.executable, "-c", KILLED, *map(str, [moment, *command, out])])
        assert done.returncode in (0, -signal.SIGKILL)
        assert contents(out) in (old, new)
        outcomes.add(contents(out) == new)
        cli(*command, out)
        assert contents(out) == new
        if done.returncode == 0:
            break
    assert outcomes == {False, True}


def test_an_export_to_a_url_has_the_same_bytes(cli, data, tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    cli("export", data, "--out", url, "--format", "jsonl", *SMALL)
    for out in (url, tmp_path / "local"):
        cli("export", data, "--out", out, "--overwrite", *SMALL)
    remote = Folder.at(url)
    assert {name: remote.read(name) for name in remote.sizes()} == contents(tmp_path / "local")


def test_an_export_of_format_1_is_known_for_one_and_replaced_whole(cli, tmp_path):
    out = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    old, command = contents(out), ["export", ROOT / "tests/dataset/format_1/mixture", "--workers", 1, "--out"]
    assert "another release of mixprep built it" in cli(*command, out, status=1).err
    assert contents(out) == old
    cli(*command, out, "--overwrite")
    cli(*command, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}
