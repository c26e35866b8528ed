"""Mixing sources that lie in a store: the bytes of a local build, with each source shard read once."""

import uuid
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest

import mixprep
from mixprep.errors import DataError
from mixprep.mixing import bundles, writing
from mixprep.mixing.options import MixOptions
from mixprep.remote import streaming
from mixprep.storage.folder import Folder
from tests.factories import files_in
from tests.remote.conftest import upload


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    """A few kilobytes make many shards, ranges, bundles and files."""
    monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(streaming, "FETCHED_WHOLE", 0)
    for name, size in {"PIECE_BYTES": 1000, "LEAST_TASK_BYTES": 60_000, "FILE_BYTES": 25_000}.items():
        monkeypatch.setattr(bundles, name, size)


@pytest.fixture
def urls(bench):
    random = np.random.default_rng(0)
    bench.prepared("a", {"train": random.integers(2, 120, 900), "test": [4] * 9}, shard_rows=70)
    bench.prepared("b", random.integers(5, 60, 500), prompt=3, shard_rows=100)
    return {name: upload(bench.folder / name) for name in "ab"}


@pytest.fixture
def requests(monkeypatch):
    """The verb, the URL and the bytes of each read and write in a store."""
    made = []

    def counting(verb, size_of):
        method = getattr(Folder, verb)

        def counted(folder, name, *arguments):
            result = method(folder, name, *arguments)
            if folder.remote:
                made.append((verb, f"{folder}/{name}", size_of(result, *arguments)))
            return result

        monkeypatch.setattr(Folder, verb, counted)

    counting("read", lambda data: len(data or b""))
    counting("read_range", lambda data, start, stop: len(data))
    counting("copy_to", lambda _, target: target.stat().st_size)
    counting("write", lambda _, parts: sum(map(len, parts)))
    return made


def new_url():
    return f"memory://{uuid.uuid4().hex}"


def stored(place):
    return dict(fsspec.get_mapper(place)) if "://" in str(place) else files_in(Path(place))


def rows_of(place):
    """All files but the manifest, which names the sources."""
    return {name: data for name, data in stored(place).items() if name != "mixprep.json"}


def placed(sources, urls):
    return [source | {"path": urls.get(source["name"], source["name"])} for source in sources]


A, B = {"name": "a"}, {"name": "b"}
CONFIGS = {
    "all rows": ([A, B], {}),
    "holdout and index": ([A, B], {"holdout": 0.1, "unit": "tokens", "index": {"batch_size": 8}}),
    "repeats": ([A | {"weight": 1}, B | {"weight": 9, "max_epochs": 9}], {"total": 4000, "unit": "rows"}),
    "a few rows": ([A | {"rows": 3}, B | {"rows": 1}], {}),
    "in order": ([A | {"select": "first"}, B], {"shuffle": False}),
}


@pytest.mark.parametrize("remote", ["ab", "a", "b"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_bytes_are_those_of_a_local_build(bench, urls, monkeypatch, name, remote):
    sources, keys = CONFIGS[name]
    if remote == "a":
        monkeypatch.setattr(bundles, "MOST_IN_MEMORY", 0)
    local = bench.mix(*placed(sources, {}), **keys)["path"]
    out = new_url() if remote == "ab" else "out"
    bench.mix(*placed(sources, {each: urls[each] for each in remote}), out=out, **keys)
    assert rows_of(out) == rows_of(local)
    assert not list(bench.folder.glob(".*"))
    # Only the holdout of `b` reads shards through the cache, for its prompts.
    source_shards = {path.read_bytes() for path in bench.folder.glob("a/*/*.arrow")}
    assert source_shards.isdisjoint(stored("cache").values())


@pytest.mark.parametrize("tokenized", [True, False])
def test_kept_columns_of_any_type_and_keys_come_through_from_parts_in_a_store(bench, tiny, tokenized):
    def row(n):
        meta = {"tags": ["x"] * (n % 3), "ok": n % 2 == 0} if n % 5 else None
        return {"text": f"row {n} " * (n % 30 + 1), "meta": meta, "score": n / 7 if n % 3 else None}

    bench.raw("a.jsonl", map(row, range(700)))
    bench.raw("b.jsonl", [row(n) | {"score": n} for n in range(700, 1000)])
    keys = {"shard_bytes": 9000, "keep_columns": ["meta", "score"]} | (
        {"tokenizer": str(tiny)} if tokenized else {}
    )
    local = bench.mix("a.jsonl", "b.jsonl", **keys)["path"]
    out = bench.mix("a.jsonl", "b.jsonl", options=MixOptions(cache_dir=new_url()), **keys)["path"]
    assert rows_of(out) == rows_of(local)


def test_a_source_that_points_to_others_in_a_store_is_read_through_the_cache(bench, urls):
    linked = bench.mix(*placed([A, B], urls), materialize=False)["path"]
    whole = bench.mix("a", "b")["path"]
    ours, theirs = (bench.mix({"name": "m", "path": path})["identity"] for path in (linked, whole))
    assert ours == theirs


def test_each_source_shard_is_read_whole_once_and_by_a_dry_run_never(bench, requests):
    bench.prepared("a", [2000] * 400, shard_rows=100)
    url = upload(bench.folder / "a")
    size, source = sum(map(len, stored(url).values())), {"name": "a", "path": url}
    bench.mix(source, options=MixOptions(dry_run=True), holdout=0.1, unit="tokens")
    bench.mix(source, materialize=False)
    assert 0 < sum(size for _, _, size in requests) < 0.05 * size
    requests.clear()
    bench.mix(source, out=new_url())
    whole = Counter(name for verb, name, _ in requests if name.startswith(f"{url}/train/") and verb == "read")
    assert list(whole.values()) == [1] * 4
    assert 2 * size < sum(size for verb, _, size in requests if verb != "write") < 2.2 * size


def test_a_dry_run_checks_what_it_reads_of_a_local_source(bench):
    bench.prepared("a", [500] * 50)
    [path], dry = bench.folder.glob("a/train/*.arrow"), MixOptions(dry_run=True)
    whole = path.read_bytes()

    def damaged_at(position):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])

    damaged_at(len(whole) // 2)
    assert bench.mix("a", options=dry)["splits"]["train"]["rows"] == 50
    for keys in ({}, {"options": dry, "where": "length > 1"}):
        with pytest.raises(DataError, match=f"{path.name} is damaged"):
            bench.mix("a", **keys)
    damaged_at(whole.index(np.full(50, 500, np.int32).tobytes()))
    with pytest.raises(DataError, match=f"{path.name} is damaged"):
        bench.mix("a", options=dry)


def test_shards_that_give_no_row_are_not_read(bench, urls, requests):
    bench.mix({"name": "a", "path": urls["a"], "select": "first", "rows": 100, "carry": {}})
    assert len([name for verb, name, _ in requests if verb == "read" and "/data-" in name]) == 2


def test_the_pieces_grow_as_the_corpus_does_and_not_as_its_square(bench, requests, monkeypatch):
    monkeypatch.setattr(bundles, "LEAST_TASK_BYTES", 0)
    monkeypatch.setattr(bundles, "PIECE_BYTES", 8000)
    monkeypatch.setattr(bundles, "FILE_BYTES", 1 << 20)
    counts = []
    for rows in (1000, 10_000):
        bench.prepared(f"a{rows}", [50] * rows, shard_rows=50)
        bench.mix({"name": "a", "path": upload(bench.folder / f"a{rows}")}, out=new_url())
        counts.append(sum(verb == "read_range" and "/bundles/" in name for verb, name, _ in requests))
        requests.clear()
    assert counts[0] > 20 and counts[1] < 10 * counts[0]


@pytest.mark.parametrize("stop_at", ["/bundles/", "/train/data-"])
def test_a_run_that_is_stopped_in_either_pass_goes_on_and_cleans_up(
    bench, urls, requests, monkeypatch, stop_at
):
    local, out, write = bench.mix("a", "b")["path"], new_url(), Folder.write

    def written(text):
        return [name for verb, name, _ in requests if verb == "write" and text in name]

    def failing(folder, name, parts):
        if stop_at in f"{folder}/{name}" and len(written(stop_at)) == 7:
            raise KeyboardInterrupt
        write(folder, name, parts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", failing)
        bench.mix(*placed([A, B], urls), out=out)
    assert "mixprep.json" not in stored(out) and any("/bundles/" in name for name in stored(out))
    bench.mix(*placed([A, B], urls), out=out)
    assert rows_of(out) == rows_of(local)
    # Only the bundle that was being written may be written again.
    again = [name for name, count in Counter(written("/bundles/") + written("/data-")).items() if count > 1]
    assert len({name.rpartition("-")[0] for name in again}) <= (stop_at == "/bundles/")


def test_the_bundles_of_other_shards_with_the_same_rows_are_not_taken(bench, monkeypatch):
    for name, shard_rows in (("a", 50), ("b", 80)):
        bench.prepared(name, [30] * 900, first=1, shard_rows=shard_rows)
    out = new_url()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "write_shard", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        bench.mix({"name": "a", "path": upload(bench.folder / "a")}, out=out)
    bench.mix({"name": "a", "path": upload(bench.folder / "b")}, out=out)
    assert mixprep.verify(out)["identity"] == bench.mix("a")["identity"]


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_bad_source_shard_is_named_and_nothing_is_left(bench, urls, fault):
    store, out = fsspec.get_mapper(urls["b"]), new_url()
    bench.mix(*placed([A, B], urls), options=MixOptions(dry_run=True))
    name = max(name for name in store if "/data-" in name)
    if fault == "missing":
        del store[name]
    else:
        data = bytearray(store[name])
        data[3000] ^= 1
        store[name] = bytes(data)
    with pytest.raises(DataError, match=f"{urls['b']}/{name} is {fault}"):
        bench.mix(*placed([A, B], urls), out=out)
    assert not stored(out)


def test_a_damaged_bundle_is_refused_and_made_again(bench, urls, monkeypatch):
    out, write = new_url(), Folder.write

    def damaging(folder, name, parts):
        data = bytearray(b"".join(parts))
        data[len(data) // 2] ^= str(folder).endswith("/bundles")
        write(folder, name, [data])

    with monkeypatch.context() as patch, pytest.raises(DataError, match="which this run wrote, is damaged"):
        patch.setattr(Folder, "write", damaging)
        bench.mix(*placed([A, B], urls), out=out)
    assert rows_of(bench.mix(*placed([A, B], urls), out=out)["path"]) == rows_of(bench.mix("a", "b")["path"])
