"""One writer at a time, where the kernel's locks can't see to it. tests/scale does so on a real store."""

import errno
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import mixprep
from mixprep import DataError
from mixprep.storage import timed_lock
from mixprep.storage.folder import Folder
from mixprep.storage.output import claim
from mixprep.storage.timed_lock import Locked
from tests.factories import make_dataset, stored_rows, write_jsonl


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(timed_lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(timed_lock, "_POLL_SECONDS", 0.01)
    return f"memory://{uuid.uuid4().hex}/out"


def contents(location):
    folder = Folder.at(location)
    return {name: folder.read(name) for name in folder.sizes()}


def refuses_other_writers(out):
    make_dataset(out, [3])
    with claim(out):
        with pytest.raises(Locked, match="another mixprep run is writing"):
            make_dataset(out, [4])
        with pytest.raises(Locked):
            mixprep.index(out, mixprep.IndexOptions(batch_size=1))
    with claim(f"{out}/index/one", inside=Folder.at(out)):
        with pytest.raises(Locked):
            make_dataset(out, [4])
        mixprep.index(out, mixprep.IndexOptions(batch_size=1, name="two"))
    make_dataset(out, [5])
    assert [row["length"] for row in stored_rows(out)] == [5]
    assert not [name for name in contents(out) if "lock" in name]


def test_a_store_keeps_writers_and_indexers_apart(url):
    refuses_other_writers(url)


def test_so_does_a_file_system_without_locks(no_file_locks, tmp_path):
    refuses_other_writers(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_cache_and_an_output_without_locks_give_the_same_rows(no_file_locks, cli, tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "ab"}, {"text": "ab"}, {"text": "c"}])
    config = {
        "tokenizer": str(tiny),
        "sources": [{"path": source}],
        "dedup": True,
        "index": {"batch_size": 1},
    }
    mixprep.mix(config, tmp_path / "out")
    assert sorted(row["length"] for row in stored_rows(tmp_path / "out")) == [2, 3]
    assert not mixprep.mix(config, tmp_path / "out")["changed"]
    cli("export", tmp_path / "out", "--out", tmp_path / "exported", "--workers", 1)


def test_a_lock_that_is_renewed_outlasts_its_lease(url, monkeypatch):
    monkeypatch.setattr(timed_lock, "_LONG_PAST_SECONDS", 1.0)
    with claim(url):
        threading.Event().wait(1.2)
        with pytest.raises(Locked), claim(url):
            pass


@contextmanager
def stalled_and_overtaken(out, monkeypatch):
    """A build that has written a shard, and whose lock has run out while another run made the folder."""
    monkeypatch.setattr(timed_lock, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(timed_lock, "LEASE_SECONDS", 0.05)
    with pytest.raises(Locked, match="has taken over"), claim(out) as output:
        output.begin("stalled").data.write("train/data-0-000000000000.arrow", [b"late"])
        make_dataset(out, [7])
        whole = contents(out)
        yield output
    assert contents(out) == whole and mixprep.verify(out)["rows"] == 1


@pytest.mark.parametrize("step", ["publish", "begin", "bad input"])
def test_a_run_that_lost_its_lock_fails_and_leaves_the_winner_whole(url, monkeypatch, step):
    with stalled_and_overtaken(url, monkeypatch) as output:
        if step == "publish":
            output.publish([], {"mixprep.json": b"late"}, made=set(contents(url)))
        elif step == "begin":
            output.begin("another")
        else:
            raise DataError("a bad row")


def test_so_does_one_on_a_file_system_without_locks(no_file_locks, monkeypatch, tmp_path):
    with stalled_and_overtaken(tmp_path / "out", monkeypatch) as output:
        output.publish([], {"mixprep.json": b"late"}, made=set(contents(tmp_path / "out")))


@pytest.mark.parametrize("store", ["ignores", "refuses"])
def test_one_of_two_wins_where_a_store_has_no_conditional_write(url, monkeypatch, store):
    pipe_file, together = MemoryFileSystem.pipe_file, threading.Barrier(2, timeout=30)

    def unconditional(system, path, value, mode="overwrite"):
        if mode == "create":
            together.wait()
            if store == "refuses":
                raise OSError(
                    errno.ENOSYS, "A header you provided implies functionality that is not implemented"
                )
        pipe_file(system, path, value)

    def build(length):
        try:
            make_dataset(url, [length])
        except Locked:
            return []
        return [length]

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", unconditional)
    monkeypatch.setattr(timed_lock, "SETTLE_SECONDS", 0.3)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(build, [3, 4])
    assert first + second == [row["length"] for row in stored_rows(url)]


def test_a_file_that_another_host_has_written_already_is_not_replaced(tmp_path):
    folder = Folder.at(tmp_path)
    folder.write("shard", [b"same"])
    with (tmp_path / "shard").open() as mapped:
        folder.write("shard", [b"sa", b"me"])
        assert (tmp_path / "shard").samefile(f"/dev/fd/{mapped.fileno()}")
    folder.write("shard", [b"else"])
    assert contents(tmp_path) == {"shard": b"else"}
