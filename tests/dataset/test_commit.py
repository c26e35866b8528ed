"""A dataset and its indexes are replaced together, or not at all."""

import itertools
import os
import uuid

import fsspec
import pytest

import mixprep
from mixprep import DataError, IndexOptions, MixprepError, Reader, RunOptions
from mixprep.dataset.commit import claim_inside
from mixprep.remote.opening import open_dataset
from mixprep.storage import output, timed_lock
from mixprep.storage.folder import Folder
from mixprep.storage.output import claim
from tests.factories import files_in, make_dataset, write_jsonl


class Killed(BaseException):
    pass


def die_at(patch, moment):
    """Lets this many files be written, removed or swapped in, and then nothing more, as after a kill."""
    changes = itertools.count()

    def guard(function):
        def guarded(*arguments):
            if next(changes) >= moment:
                raise Killed
            return function(*arguments)

        return guarded

    remove = guard(Folder.remove)
    patch.setattr(Folder, "write", guard(Folder.write))
    patch.setattr(Folder, "remove", lambda folder, names: [remove(folder, [name]) for name in list(names)])
    patch.setattr(output, "_swap", guard(output._swap))


def as_read(place):
    mixprep.verify(place)
    return open_dataset(place).identity, [batch["input_ids"].tolist() for batch in Reader(place)]


def content(place):
    """The manifest's content is left out, as it says where the source lies from there."""
    return dict(fsspec.get_mapper(str(place))) | {"mixprep.json": None}


@pytest.mark.parametrize("where", ["swapped in", "in the working directory", "in an object store"])
def test_a_kill_at_any_moment_leaves_a_mixture_with_its_own_index(where, tmp_path, monkeypatch):
    source = make_dataset(tmp_path / "source", range(2, 14))
    # The process that these kills leave in a lock is still alive.
    monkeypatch.setattr(timed_lock, "LEASE_SECONDS", 0)

    def mix(place, seed, overwrite=False):
        config = {"seed": seed, "sources": [{"path": str(source)}], "index": {"batch_size": 2 + seed}}
        mixprep.mix(config, place, run=RunOptions(overwrite=overwrite, workers=1))

    for seed, name in enumerate(["old", "new"]):
        mix(tmp_path / name, seed)
    states, seen = [as_read(tmp_path / "old"), as_read(tmp_path / "new")], []
    for moment in itertools.count():
        place = f"memory://{uuid.uuid4().hex}" if "store" in where else str(tmp_path / str(moment))
        fsspec.get_mapper(place, auto_mkdir=True).update(files_in(tmp_path / "old"))
        if "working" in where:
            monkeypatch.chdir(place)
        with monkeypatch.context() as patch:
            die_at(patch, moment)
            try:
                mix(place, 1, overwrite=True)
                break
            except Killed:
                pass
        seen.append(states.index(as_read(place)))
        mix(place, 1, overwrite=not seen[-1])
        assert content(place) == content(tmp_path / "new") and not list(tmp_path.glob(".*partial"))
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_indexing_and_replacing_a_dataset_exclude_each_other(tmp_path):
    source, out = make_dataset(tmp_path / "source", [3, 4]), tmp_path / "out"
    config = {"sources": [{"path": str(source)}]}
    mixprep.mix(config, out)
    with claim(out), pytest.raises(MixprepError, match="another mixprep run"):
        mixprep.index(out, IndexOptions(batch_size=1))
    assert not (out / "index").exists()
    with claim_inside(open_dataset(out), "index/one"):
        with pytest.raises(MixprepError, match="another mixprep run"):
            mixprep.mix(config, out, run=RunOptions(overwrite=True))
        assert mixprep.index(out, IndexOptions(batch_size=1, name="two"))["changed"]


def test_indexes_of_unchanged_rows_stay_and_others_are_named(tokenize, cli, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "one " * n} for n in range(1, 40)])
    out = tokenize(source).path
    cli("index", out, "--batch-size", 3, "--name", "threes")
    before = [batch["input_ids"].tolist() for batch in Reader(out, index="threes")]
    assert not tokenize(source, "--overwrite", "--shard-bytes", 500).json["warnings"]
    assert [batch["input_ids"].tolist() for batch in Reader(out, index="threes")] == before
    warnings = tokenize(source, "--overwrite", "--max-length", 1000, "--keep-columns", "text").json[
        "warnings"
    ]
    assert any("removed: threes" in warning for warning in warnings)
    assert not (out / "index").exists()


@pytest.mark.parametrize("what", ["index", "dataset"])
def test_a_running_reader_says_that_its_files_were_replaced(tmp_path, what):
    path = make_dataset(tmp_path / "data", [5] * 8, shard_rows=2)
    mixprep.index(path, IndexOptions(batch_size=8, epochs=2))
    reader = Reader(path)
    if what == "index":
        reader.batch(1)
        mixprep.index(path, IndexOptions(batch_size=4), overwrite=True)
    else:
        reader.rows(2)
        make_dataset(path, [6] * 8)
    with pytest.raises(DataError, match=f"the {what} .* was replaced while it was being read"):
        reader.batch(2)


def test_every_flipped_bit_of_a_manifest_is_caught(tmp_path):
    path = make_dataset(tmp_path / "data", [5, 6])
    whole = (path / "mixprep.json").read_bytes()
    for position in range(0, len(whole), 7):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        (path / "mixprep.json").write_bytes(damaged)
        with pytest.raises(DataError):
            mixprep.verify(path)


def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_parent(tmp_path):
    (started, report), (wait, release) = os.pipe(), os.pipe()
    if not (parent := os.fork()):
        with claim(tmp_path / "out"):
            if not os.fork():
                os.write(report, b"1")
                os.read(wait, 1)
            os._exit(0)
    os.read(started, 1)
    os.waitpid(parent, 0)
    try:
        assert open_dataset(make_dataset(tmp_path / "out", [3])).splits
    finally:
        os.write(release, b"1")
