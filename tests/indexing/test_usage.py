"""Planning with nothing written, the rows that steps used, and what they take to stream."""

import re
import threading
import uuid
from collections import Counter
from dataclasses import replace

import fsspec
import numpy as np
import pytest

from mixprep import DataError, IndexOptions, OptionError, Reader
from mixprep.indexing import strategies
from mixprep.indexing.order import stage_order
from mixprep.indexing.row_table import read_tables
from mixprep.indexing.run import plan_index
from mixprep.indexing.usage import rows_used
from mixprep.remote.opening import open_dataset
from mixprep.remote.streaming import RemoteFiles
from tests.factories import make_dataset
from tests.indexing.helpers import (
    SHAPES,
    STRATEGIES,
    build,
    files_of,
    make_mixture,
    rows_of,
    some_lengths,
    stored_steps,
)

ALL = {name: {"batch_size": 4} | options for name, options in STRATEGIES.items()} | SHAPES
each_index = pytest.mark.parametrize("options", ALL.values(), ids=ALL)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    lengths = {"train": some_lengths(200, longest=100), "test": some_lengths(20)}
    return make_dataset(tmp_path_factory.mktemp("data") / "d", lengths)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """40 shards of one size."""
    return make_dataset(tmp_path_factory.mktemp("sharded") / "d", [800] * 800, shard_rows=20)


def tables_of(path):
    return read_tables(open_dataset(path))


@each_index
def test_a_plan_has_the_steps_of_the_index_and_writes_nothing(data, options):
    before = files_of(data)
    planned = plan_index(tables_of(data), IndexOptions(epochs=2, **options))
    assert files_of(data) == before
    built = build(data, epochs=2, **options)["splits"]
    assert planned == {name: split["steps"] for name, split in built.items()}


def test_a_plan_fails_where_the_index_would(tmp_path):
    tables = tables_of(make_dataset(tmp_path / "d", [9, 41, 7], prompt=2))
    with pytest.raises(DataError, match="longer than a pack of 16"):
        plan_index(tables, IndexOptions(strategy="pack", pack_length=16, batch_size=1))
    with pytest.raises(DataError, match="too few for one step"):
        plan_index(tables, IndexOptions(batch_size=4))


@each_index
def test_a_row_counts_as_used_once_in_each_epoch_that_has_read_any_of_it(data, options):
    build(data, epochs=2, tail="keep", **options)
    dataset, batches = open_dataset(data), list(Reader(data))
    for step in (0, 1, len(batches) // 3, len(batches) * 3 // 4, len(batches)):
        uses = Counter(row for _, row in {(b["epoch"], row) for b in batches[:step] for row in b["rows"]})
        assert rows_used(dataset, step)[0].tolist() == [uses[row] for row in range(200)]
    with pytest.raises(OptionError, match=f"has {len(batches)} steps"):
        rows_used(dataset, len(batches) + 1)[0]


def test_a_shard_window_keeps_every_epoch_within_a_few_shards(sharded):
    size = open_dataset(sharded).manifest.shards[0].bytes
    assert 40 * size < build(sharded, batch_size=4)["splits"]["train"]["streaming"]["first_epoch"] < 44 * size
    cost = build(sharded, batch_size=4, epochs=2, shard_window=3)["splits"]["train"]["streaming"]
    assert 3 * size < cost["first_epoch"] == cost["later_epochs"] < 9 * size
    assert (cost["dataset"], cost["to_lessen"]) == (40 * size, None)
    rows = rows_of(stored_steps(sharded))
    assert sorted(rows[:800]) == sorted(rows[800:]) == list(range(800))
    assert {row // 20 for row in rows[:60]} != {row // 20 for row in rows[800:860]}


def test_a_shard_window_keeps_the_pattern_and_the_passes_of_a_mixture(tmp_path):
    make_dataset(tmp_path / "a", [5] * 300)
    make_dataset(tmp_path / "b", [5] * 50, first=9000)
    table = tables_of(make_mixture(tmp_path, {"a": {}, "b": {"epochs": 2}}))["train"]
    table = replace(table, shard_starts=np.arange(0, 401, 20))
    rows = stage_order(table, IndexOptions(batch_size=4, shard_window=2), epoch=2, stage=1)
    assert sorted(rows) == list(range(400)) != rows.tolist()
    assert (rows // 40 == np.arange(400) // 40).all() and (table.sources[rows] == table.sources).all()
    assert len(set(table.column("source_row")[rows][table.sources == 1][:50])) == 50


def test_a_cache_that_is_too_small_is_reported_at_once_and_the_fix_works(sharded, caplog, cli):
    url, limit = f"memory://{uuid.uuid4().hex}", open_dataset(sharded).manifest.shards[0].bytes * 8
    build(sharded, batch_size=4)
    fsspec.get_mapper(url).update(files_of(sharded))
    Reader(url, cache_limit=limit)
    assert "from epoch 1 on" in caplog.text and "--shard-window 4" in caplog.text
    assert "streaming" not in cli("index", sharded, "--batch-size", 4).out
    assert "for less, index with --shard-window" in cli("index", url, "--batch-size", 4).out
    caplog.clear()
    for path in (url, sharded):
        build(path, batch_size=4, shard_window=4, epochs=2)
    np.testing.assert_equal(list(Reader(url, cache_limit=limit)), list(Reader(sharded)))
    assert "cache_limit" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard_window": 1},
        {"shard_window": 3},
        {"shard_window": 8},
        {"shard_window": 4, "strategy": "bins", "window": 30},
    ],
    ids=str,
)
def test_with_the_printed_cache_an_epoch_fetches_each_shard_once(sharded, cli, monkeypatch, caplog, options):
    monkeypatch.setattr(strategies, "SHARD_ENTRIES", 100)
    # As with shards of a real size, the schema is read without fetching one.
    monkeypatch.setattr("mixprep.remote.streaming.FETCHED_WHOLE", 0)
    build(sharded, batch_size=4, **options)
    url, fetched = f"memory://{uuid.uuid4().hex}", Counter()
    fsspec.get_mapper(url).update(files_of(sharded))
    flags = [word for name, value in options.items() for word in (f"--{name}".replace("_", "-"), value)]
    printed = re.search(r"a cache of (\S+ \w+)", cli("index", url, "--batch-size", 4, *flags).out)[1]
    monkeypatch.setenv("MIXPREP_CACHE", str(sharded.parent / uuid.uuid4().hex))
    fill = RemoteFiles._fill

    def counted(files, stored, *others, **keywords):
        fetched[stored.file] += 1
        return fill(files, stored, *others, **keywords)

    monkeypatch.setattr(RemoteFiles, "_fill", counted)
    steps = []
    for batch in Reader(url, cache_limit=printed):
        steps.append(batch["step"])
        # A fetch that lags behind the reader by whole shards could bring back one that it is done with.
        for thread in threading.enumerate():
            if thread.name == "mixprep-prefetch":
                thread.join()
    assert len(steps) == 200
    assert [count for file, count in fetched.items() if "/data-" in file] == [1] * 40
    assert "cache_limit" not in caplog.text
