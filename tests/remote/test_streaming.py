import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import mixprep
from mixprep import DataError, IndexOptions, MixprepError, Reader
from mixprep.dataset.kinds import KINDS
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.remote import small_columns, streaming
from mixprep.remote.opening import open_dataset
from mixprep.remote.parquet import encode_parquet
from mixprep.storage import retries
from mixprep.storage.fetched import CacheBudget, FetchedFiles
from mixprep.storage.folder import Folder
from tests.factories import make_dataset, stored_rows, write_jsonl
from tests.remote.conftest import upload


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """About 40 shards of 200 kB, half plain text and half chats, with an index of two epochs."""
    folder = tmp_path_factory.mktemp("streamed")
    lengths = np.random.default_rng(0).integers(200, 800, 1400)
    sources = [
        make_dataset(folder / "text", lengths),
        make_dataset(folder / "chat", lengths, prompt=9, first=7),
    ]
    config = {"sources": [{"path": str(path)} for path in sources]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mixprep.mixing.writing.SHARD_BYTES", 210_000)
        mixprep.mix(config, folder / "mix", run=mixprep.RunOptions(workers=1))
    mixprep.index(folder / "mix", IndexOptions(batch_size=8))
    return folder / "mix"


@pytest.fixture(autouse=True)
def large_shards(monkeypatch):
    """These shards are treated as real ones, which are far larger, would be."""
    monkeypatch.setattr(streaming, "FETCHED_WHOLE", 0)
    monkeypatch.setattr(small_columns, "_REQUEST_BYTES", 1024)


def size_of(path):
    return open_dataset(path).split("train").stored_bytes


def total(traffic):
    return sum(size for _, size in traffic)


def held(cache):
    size = 0
    for path in cache.glob("datasets/*/*"):
        with suppress(FileNotFoundError):
            size += sum(file.stat().st_size for file in (path.glob("*/file") if path.is_dir() else [path]))
    return size


def settle():
    for thread in threading.enumerate():
        if thread.name == "mixprep-prefetch":
            thread.join()


def summary(batch):
    return batch["rows"].tolist(), batch["input_ids"].tobytes(), batch["labels"].tobytes()


@pytest.mark.parametrize("step", [1, 300])
def test_the_first_batch_needs_only_its_own_shards(mixture, traffic, step):
    batch = next(iter(Reader(upload(mixture), start_step=step)))
    settle()
    assert summary(batch) == summary(Reader(mixture).batch(step))
    assert 0 < total(traffic) < size_of(mixture) / 15


def test_shards_are_fetched_before_the_steps_need_them(mixture, traffic):
    reader = Reader(upload(mixture), cache_limit=size_of(mixture) // 4)
    reader.batch(1), reader.batch(2)
    settle()
    whole = {name for name, size in traffic if size > 100_000}
    assert whole == {shard.file for shard in open_dataset(mixture).manifest.shards[: len(whole)]}
    assert 3 < len(whole) < 10


def test_an_epoch_within_a_tenth_of_the_size(mixture, traffic, cache):
    limit = size_of(mixture) // 10
    for remote, local in zip(Reader(upload(mixture), cache_limit=limit), Reader(mixture), strict=True):
        assert summary(remote) == summary(local)
        assert held(cache) <= limit
    assert total(traffic) < 1.05 * size_of(mixture)


def test_ranks_share_one_cache_and_a_copy_of_a_reader_goes_on(mixture, traffic):
    url = upload(mixture)
    ranks = [Reader(url, rank=rank, world_size=3, cache_limit="1GB") for rank in range(3)]
    ranks[0].batch(1), ranks[0].batch(2)
    ranks[0] = pickle.loads(pickle.dumps(ranks[0]))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda reader: list(map(summary, reader)), ranks))
    assert found == [list(map(summary, Reader(mixture, rank=rank, world_size=3))) for rank in range(3)]
    whole = [name for name, size in traffic if size > 100_000]
    assert sorted(whole) == [shard.file for shard in open_dataset(mixture).manifest.shards]


def test_ranks_share_a_cache_that_has_no_file_locks(mixture, traffic, cache, no_file_locks):
    url, limit = upload(mixture), size_of(mixture) * 2
    ranks = [Reader(url, rank=rank, world_size=3, cache_limit=limit) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda reader: list(map(summary, reader)), ranks))
    settle()
    assert found == [list(map(summary, Reader(mixture, rank=rank, world_size=3))) for rank in range(3)]
    whole = [name for name, size in traffic if size > 100_000]
    assert sorted(whole) == [shard.file for shard in open_dataset(mixture).manifest.shards]
    assert not [*cache.rglob("*.part"), *cache.rglob("*.lock")]


def test_hosts_that_do_not_see_each_other_s_locks_never_finish_each_other_s_files(cache, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda descriptor, mode: None)
    first, second = (FetchedFiles(CacheBudget(cache / "datasets"), "s3://a") for _ in range(2))
    targets = []

    def slow(target):
        targets.append(target)
        target.write_text("who")
        second.get("name", 5, lambda own: (targets.append(own), own.write_text("whole")))
        with target.open("a") as file:
            file.write("le")

    assert first.get("name", 5, slow).read_text() == "whole" and len(set(targets)) == 2


def test_an_unmaterialized_mixture_streams_its_sources(mixture, tmp_path):
    sources = [{"name": "a", "path": upload(mixture), "rows": 40}]
    config = {"materialize": False, "sources": sources, "index": {"batch_size": 8}}
    mixprep.mix(config, tmp_path / "order")
    mixprep.mix(config | {"materialize": True}, tmp_path / "rows")
    streamed = Reader(tmp_path / "order", cache_limit=1_000_000)
    assert list(map(summary, streamed)) == list(map(summary, Reader(tmp_path / "rows")))


@pytest.mark.parametrize("fault", ["damaged", "missing", "unreachable"])
def test_a_lasting_fault_names_the_shard_and_the_step_and_the_state_resumes(mixture, monkeypatch, fault):
    url, shards = upload(mixture), open_dataset(mixture).manifest.shards
    store, name = fsspec.get_mapper(url), shards[5].file
    whole, get_file = store[name], type(store.fs).get_file

    def unreachable(system, path, target):
        if path.endswith(name):
            raise ConnectionResetError("Connection reset by peer")
        get_file(system, path, target)

    reader, seen = Reader(url), []
    step = sum(shard.rows for shard in shards[:5]) // 8 + 1
    with monkeypatch.context() as patch:
        if fault == "unreachable":
            patch.setattr(retries, "WAITS", (0, 0))
            patch.setattr(type(store.fs), "get_file", unreachable)
        elif fault == "missing":
            del store[name]
        else:
            store[name] = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
        with pytest.raises(MixprepError, match=f"step {step} .*{name}"):
            seen.extend(map(summary, reader))
        settle()
    store[name] = whole
    resumed = Reader(url)
    resumed.load_state_dict(reader.state_dict())
    assert seen + list(map(summary, resumed)) == list(map(summary, Reader(mixture)))


def test_passing_faults_are_retried(mixture, monkeypatch):
    url, system = upload(mixture), type(fsspec.filesystem("memory"))
    attempts, get_file = {}, system.get_file

    def flaky(self, path, target):
        attempts[path] = attempts.get(path, 0) + 1
        if attempts[path] <= 2:
            raise TimeoutError("Read timed out")
        get_file(self, path, target)

    monkeypatch.setattr(retries, "WAITS", (0, 0))
    monkeypatch.setattr(system, "get_file", flaky)
    assert summary(Reader(url).batch(100)) == summary(Reader(mixture).batch(100))
    assert set(attempts.values()) == {3}


@pytest.mark.parametrize("command", ["index", "inspect", "visualize", "diff"])
def test_commands_fetch_little_more_than_the_small_columns(mixture, traffic, cli, tmp_path, command):
    url = upload(mixture)
    words = {
        "index": ["--strategy", "bins", "--batch-size", 4, "--name", "bins"],
        "visualize": ["--out", tmp_path / "plots"],
        "diff": [upload(mixture)],
    }
    cli(command, url, *words.get(command, []))
    assert total(traffic) < size_of(mixture) / 6


def test_keys_come_without_the_tokens_and_give_the_local_holdout(tokenize, traffic, tmp_path):
    texts = [{"text": f"{number} " + "word " * 200} for number in range(200)]
    local = tokenize(write_jsonl(tmp_path / "in.jsonl", texts), "--shard-bytes", 50_000).path
    url, own = upload(local), open_dataset(local).split("train")
    assert own.keys().tolist() != own.column("row_hash").tolist()
    assert open_dataset(url).split("train").keys().tolist() == own.keys().tolist()
    assert total(traffic) == 8 * len(texts)
    mixprep.pull(url, tmp_path / "pulled", mixprep.RunOptions(workers=1))
    held_out = []
    for path in (local, url, tmp_path / "pulled"):
        config, out = (
            {"sources": [{"name": "a", "path": path}], "holdout": 0.1},
            tmp_path / f"{len(held_out)}",
        )
        mixprep.mix(config, out, run=mixprep.RunOptions(workers=1))
        held_out.append(stored_rows(out, "validation"))
    assert held_out[0] and held_out == [held_out[0]] * 3


def test_a_flipped_bit_in_the_keys_is_caught(tokenize, tmp_path):
    local = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "one"}, {"text": "two"}])).path
    store, name = fsspec.get_mapper(url := upload(local)), open_dataset(local).manifest.shards[0].file
    store[name] = store[name][:-1] + bytes([store[name][-1] ^ 1])
    with pytest.raises(DataError, match=f"{name} is damaged"):
        open_dataset(url).split("train").keys()


def test_verify_checks_the_url_and_not_the_copy_in_the_cache(mixture):
    url, name = upload(mixture), open_dataset(mixture).manifest.shards[3].file
    assert len(list(Reader(url))) == 350 and mixprep.verify(url)["indexes"] == ["default"]
    store = fsspec.get_mapper(url)
    store[name] = bytes(len(store[name]))
    with pytest.raises(DataError, match=f"{url}/{name} is damaged"):
        mixprep.verify(url)


def test_a_flipped_bit_in_a_small_column_is_caught(mixture):
    url, split = upload(mixture), open_dataset(mixture).split("train")
    store, name = fsspec.get_mapper(url), split.info.shards[0].file
    data = bytearray(store[name])
    data[data.index(split.shard(0)["row_hash"].buffers()[1].to_pybytes())] ^= 1
    store[name] = bytes(data)
    with pytest.raises(DataError, match=f"{name} is damaged"):
        open_dataset(url).split("train").column("row_hash")


def test_a_copy_that_was_damaged_in_the_cache_is_fetched_again_for_a_mix(mixture, cache, tmp_path):
    config = {"sources": [{"name": "a", "path": upload(mixture)}], "shuffle": False}
    run = mixprep.RunOptions(workers=1)
    mixprep.mix(config, tmp_path / "first", run=run)
    split = open_dataset(config["sources"][0]["path"]).split("train")
    copy, hashes = split.path(0), split.shard(0)["row_hash"].buffers()[1].to_pybytes()
    copy.write_bytes(copy.read_bytes().replace(hashes, hashes[::-1]))
    mixprep.mix(config | {"materialize": False}, tmp_path / "second", run=run)
    assert mixprep.verify(tmp_path / "second")["identity"] == open_dataset(tmp_path / "first").identity


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_small_columns_of_any_type_come_without_the_large_ones(tmp_path, format):
    random = np.random.default_rng(0)
    batch = pa.record_batch(
        {
            "kind": pa.array(["a", "b", None] * 100).dictionary_encode(),
            "text": [random.bytes(1000).hex() for _ in range(300)],
            "meta": [{"tags": ["x"] * (n % 3), "ok": n % 2 == 0} if n % 5 else None for n in range(300)],
            "time": pa.array(range(300), pa.timestamp("s")),
        }
    )
    if format == "arrow":
        data = (
            tmp_path / write_shard(Folder.at(tmp_path), "train", "0", ShardRows(batch), KINDS["raw"]).file
        ).read_bytes()
    else:
        data = b"".join(encode_parquet(batch.schema, [batch[:150], batch[150:]]))
    sizes = []

    def read(start, stop):
        sizes.append(stop - start)
        return data[start:stop]

    found = getattr(small_columns, f"from_{format}")(read, len(data))
    assert found.schema == batch.schema and found.batch.to_pylist() == batch.drop_columns("text").to_pylist()
    assert sum(sizes) < len(data) / 3
