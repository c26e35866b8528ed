import errno
import signal
import subprocess
import sys
import uuid

import fsspec
import pytest

import mixprep
from mixprep import DataError, IndexOptions, MixprepError, Reader
from mixprep.indexing import run, strategies
from mixprep.storage.output import claim
from tests.factories import make_dataset
from tests.indexing.helpers import build, files_of, some_lengths

OPTIONS = IndexOptions(strategy="bins", batch_size=4, epochs=2)


@pytest.fixture
def local(tmp_path):
    return make_dataset(tmp_path / "d", some_lengths(120))


@pytest.fixture
def remote(local):
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.get_mapper(url).update(files_of(local))
    return url


def content(location):
    return dict(fsspec.get_mapper(str(location)))


def rows(location):
    return [batch["rows"].tolist() for batch in Reader(location)]


@pytest.mark.parametrize("place", ["local", "remote"])
@pytest.mark.parametrize("room", [0, 2, 4])
def test_after_a_full_disk_finished_shards_are_kept(request, monkeypatch, tmp_path, place, room):
    path, written, write = request.getfixturevalue(place), [], run.write_arrow
    monkeypatch.setattr(strategies, "SHARD_ENTRIES", 40)

    def write_until_full(*arguments):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(arguments[1])
        return write(*arguments)

    unbroken = make_dataset(tmp_path / "unbroken", some_lengths(120))
    mixprep.index(unbroken, OPTIONS)
    monkeypatch.setattr(run, "write_arrow", write_until_full)
    with pytest.raises(OSError, match="No space"):
        mixprep.index(path, OPTIONS)
    with pytest.raises(DataError, match="has no index"):
        Reader(path)
    room = None
    mixprep.index(path, OPTIONS)
    assert len(written) == len(set(written)) == 6
    assert content(path) == files_of(unbroken)


KILLED_AT_WRITE = """
import os, signal, sys
import mixprep
from mixprep.storage.folder import Folder

left, write = int(sys.argv[2]), Folder.write

def write_or_die(*arguments):
    global left
    write(*arguments)
    left -= 1
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)

Folder.write = write_or_die
mixprep.index(sys.argv[1], mixprep.IndexOptions(strategy="bins", batch_size=4, epochs=2), overwrite=True)
"""


@pytest.mark.parametrize("writes", [1, 3, 6, 8])
def test_a_killed_run_leaves_the_previous_index_whole(local, tmp_path, writes):
    build(local, batch_size=8)
    before = rows(local)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_WRITE, local, str(writes)])
    assert killed.returncode == -signal.SIGKILL
    assert rows(local) == before
    unbroken = make_dataset(tmp_path / "unbroken", some_lengths(120))
    for path in (local, unbroken):
        mixprep.index(path, OPTIONS, overwrite=True)
    assert files_of(local) == files_of(unbroken)


def test_two_runs_do_not_write_one_index(local):
    with claim(local / "index/default"), pytest.raises(MixprepError, match="another mixprep run"):
        mixprep.index(local, OPTIONS)


def test_an_index_in_an_object_store_is_written_there_and_can_be_replaced(local, remote):
    for size in (4, 6):
        for path in (local, remote):
            build(path, batch_size=size)
        assert content(remote) == files_of(local)
        assert rows(remote) == rows(local)
    assert not mixprep.index(remote, IndexOptions(batch_size=6))["changed"]


@pytest.mark.parametrize("damaged", ["index.json", ".arrow"])
def test_a_damaged_index_in_an_object_store_can_be_overwritten(local, remote, damaged):
    build(remote, batch_size=4)
    files = fsspec.get_mapper(remote)
    name = next(name for name in files if name.startswith("index/") and name.endswith(damaged))
    files[name] = b"{"
    build(remote, batch_size=6)
    assert len(rows(remote)) == 20
