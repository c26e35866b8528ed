import cProfile
import gc
import os
import pstats
import shutil
import subprocess
import sys
import time

import pytest

import mixprep
from mixprep import IndexOptions, Reader
from mixprep.inputs.files import stamp
from mixprep.remote.pruning import prune_cache
from mixprep.storage.output import claim
from tests.factories import make_dataset, stored_rows, write_jsonl
from tests.loopback import wait_until
from tests.remote.conftest import upload


@pytest.fixture
def mix(tmp_path, tiny):
    """Mixes a raw file of that name, which puts it in the cache."""

    def call(name, **keys):
        source = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 5000}])
        mixprep.mix({"sources": [{"path": str(source)}]} | keys, tmp_path / name)
        gc.collect()
        return tmp_path / name

    return call


def parts(entries):
    return [entry for entry in entries if entry["path"].endswith(".part")]


def origins(entries):
    return [entry["origin"].rpartition("/")[2] for entry in parts(entries)]


def age(entry, days):
    for path in [entry, *entry.rglob("*")]:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_listing_and_pruning_by_age_and_by_size(mix, cli, cache):
    for name in "abc":
        mix(name)
    (cache / "mine").mkdir()
    (cache / "mine" / "notes.txt").write_text("mine")
    entries = parts(cli("cache", "--json").json["entries"])
    assert origins(entries) == ["c.jsonl", "b.jsonl", "a.jsonl"]
    assert all(5000 < entry["bytes"] < 20_000 for entry in entries) and "a.jsonl" in cli("cache").out
    for entry, days in zip(entries, [1, 40, 10], strict=True):
        age(cache / entry["path"], days)
    assert origins(cli("cache", "--max-age", "30d", "--dry-run", "--json").json["removed"]) == ["b.jsonl"]
    left = cli("cache", "--max-age", "30d", "--json").json
    assert origins(left["removed"]) == ["b.jsonl"]
    assert origins(cli("cache", "--max-size", left["bytes"] - 1, "--json").json["removed"]) == ["a.jsonl"]
    assert "Nothing is kept" in cli("cache", "--max-size", 0).out
    assert (cache / "mine" / "notes.txt").exists()
    assert "such as 12h" in cli("cache", "--max-age", "soon", status=2).err


def test_every_entry_says_what_it_is(cli, tmp_path):
    files = [write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": name}]) for name in "ab"]
    wait_until(lambda: stamp(str(files[1])).is_proof)
    mixprep.mix({"sources": [{"path": str(tmp_path / "in")}]}, tmp_path / "out")
    listed = {entry["origin"] for entry in cli("cache", "--json").json["entries"]}
    assert listed == {
        *map(str, files),
        f"list of the parts of {files[0]} and 1 more",
        "hashes of input files",
    }


def test_a_part_that_was_pruned_from_under_its_list_is_made_again(mix, cli, cache, tmp_path):
    rows = stored_rows(mix("a"))
    shutil.rmtree(tmp_path / "a")
    age(next(cache.glob("sources/*.part")), 40)
    assert origins(cli("cache", "--max-age", "30d", "--json").json["removed"]) == ["a.jsonl"]
    assert stored_rows(mix("a")) == rows


def test_the_work_grows_in_step_with_the_entries(tiny, tmp_path, monkeypatch):
    def calls_to_prune(count):
        monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / f"cache-{count}"))
        for number in range(count):
            write_jsonl(tmp_path / f"{count}/{number}.jsonl", [{"text": str(number)}])
        config = {"tokenizer": str(tiny), "sources": [{"path": str(tmp_path / f"{count}")}]}
        mixprep.mix(config | {"materialize": False}, tmp_path / f"order-{count}")
        with cProfile.Profile() as profile:
            assert len(parts(prune_cache(0)["entries"])) == count
        return pstats.Stats(profile).total_calls

    assert calls_to_prune(200) < 5.2 * calls_to_prune(40)


def test_without_file_locks_what_was_used_within_a_day_stays(mix, cli, cache, no_file_locks):
    mix("a"), mix("b")
    [older] = [
        entry for entry in parts(cli("cache", "--json").json["entries"]) if "a.jsonl" in entry["origin"]
    ]
    age(cache / older["path"], 2)
    result = cli("cache", "--max-size", 0, "--json").json
    assert (origins(result["removed"]), origins(result["entries"])) == (["a.jsonl"], ["b.jsonl"])


def test_what_an_unmaterialized_mixture_needs_stays_for_as_long_as_it_does(mix, cli, tiny):
    order = mix("a", tokenizer=str(tiny), materialize=False)
    result = cli("cache", "--max-size", 0, "--json").json
    assert [entry["needed_by"] for entry in result["entries"]] == [[str(order)]] * 2
    assert origins(result["entries"]) == ["a.jsonl"]
    assert "unmaterialized" in result["warnings"][0] and len(stored_rows(order)) == 1
    shutil.rmtree(order)
    gc.collect()
    assert cli("cache", "--max-size", 0, "--json").json["entries"] == []


def test_what_a_reader_or_a_build_is_using_stays(process, cache, tmp_path):
    path = make_dataset(tmp_path / "data", [5, 6])
    mixprep.index(path, IndexOptions(batch_size=2))
    reader = Reader(url := upload(path))
    reader.batch(1)
    with claim(cache / "sources" / "building") as output:
        output.begin("key")
        entries = process("cache", "--max-size", 0, "--json").json["entries"]
    assert {(entry["origin"], entry["in_use"]) for entry in entries} == {(url, True), (None, True)}
    del reader
    gc.collect()
    assert process("cache", "--max-size", 0, "--json").json["entries"] == []


def test_a_killed_process_holds_nothing(mix, cli, cache):
    mix("a")
    code = "import sys, mixprep.remote.opening as o; held = o.open_dataset(sys.argv[1]); print(); input()"
    command = [sys.executable, "-u", "-c", code, next(cache.glob("sources/*/mixprep.json")).parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        assert origins(cli("cache", "--max-size", 0, "--json").json["entries"]) == ["a.jsonl"]
        user.kill()
    assert cli("cache", "--max-size", 0, "--json").json["entries"] == []
