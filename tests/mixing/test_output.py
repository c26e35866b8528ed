"""What is written: the same bytes each time, whole or not at all, materialized or not."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.mixing import writing
from mixprep.mixing.run import mix
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from tests.factories import GPT2
from tests.mixing.conftest import read


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}


@pytest.fixture
def sharded(bench, monkeypatch):
    """Sources that make a mixture of many shards."""
    monkeypatch.setattr(writing, "SHARD_BYTES", 8192)
    random = np.random.default_rng(0)
    bench.prepared("a", {"train": random.integers(2, 30, 400), "test": [4] * 9}, shard_rows=70)
    bench.prepared("b", random.integers(5, 60, 250), prompt=3, shard_rows=100)
    return bench


def test_each_row_is_its_source_row_and_datasets_opens_it(sharded):
    import datasets

    result = sharded.mix("a", "b", holdout=0.1)
    stored, originals = datasets.load_from_disk(result["path"]), {name: read(name) for name in "ab"}
    assert len(open_dataset(result["path"]).split("train").info.shards) > 5
    assert stored.num_rows == {"train": 585, "validation": 65, "test": 9}
    for row in [*stored["train"], *stored["validation"]]:
        original = originals[row.pop("source")][row.pop("source_row")]
        assert row == {"labels": original["input_ids"]} | original


def test_the_same_bytes_for_any_worker_count(sharded):
    one, two = (sharded.mix("a", "b", run=RunOptions(workers=count))["path"] for count in (1, 2))
    assert files(one) == files(two)


def test_a_stopped_run_keeps_its_shards(sharded, monkeypatch):
    whole, written, write = sharded.mix("a", "b")["path"], [], writing.write_shard

    def failing(*arguments):
        written.append(arguments[1:3])
        if len(written) == 4:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(writing, "write_shard", failing)
    with pytest.raises(KeyboardInterrupt):
        sharded.mix("a", "b", out="out", run=RunOptions(workers=1))
    assert not (sharded.folder / "out").exists()
    sharded.mix("a", "b", out="out", run=RunOptions(workers=1))
    assert len(written) == len(set(written)) + 1 and files("out") == files(whole)


def test_running_again(ab):
    assert ab.mix("a", "b", out="out")["changed"]
    shutil.move("a", "moved")
    shards = {path: path.stat().st_ino for path in Path("out/train").glob("*.arrow")}
    assert ab.mix({"name": "a", "path": "moved"}, "b", out="out")["changed"]
    assert shards == {path: path.stat().st_ino for path in Path("out/train").glob("*.arrow")}
    assert not ab.mix({"name": "a", "path": "moved"}, "b", out="out")["changed"]
    with pytest.raises(MixprepError, match="seed was 0 and is now 1"):
        ab.mix({"name": "a", "path": "moved"}, "b", out="out", seed=1)
    ab.prepared("a", [10] * 100)
    with pytest.raises(MixprepError, match="in the source a, the content has changed"):
        ab.mix("a", "b", out="out")
    assert ab.mix("a", "b", out="out", run=RunOptions(overwrite=True))["changed"]


def test_the_manifest_holds_a_config_that_rebuilds_it(ab):
    result = ab.mix({"path": "a", "fraction": "30%"}, "b", seed=3, holdout=0.1)
    assert mix(open_dataset(result["path"]).manifest.options, "again")["identity"] == result["identity"]


def test_the_output_never_replaces_an_input(ab):
    before = files("a")
    with pytest.raises(OptionError, match="would replace the input"):
        ab.mix("a", "b", out="a", run=RunOptions(overwrite=True))
    linked = ab.mix("a", materialize=False)["path"]
    with pytest.raises(OptionError, match="would replace the input"):
        ab.mix(linked, "b", out="a", run=RunOptions(overwrite=True))
    assert files("a") == before


def test_an_unmaterialized_mixture_is_its_twin(sharded):
    whole, order = (sharded.mix("a", "b", holdout=0.1, materialize=flag) for flag in (True, False))
    assert whole["identity"] == order["identity"] and whole["splits"] == order["splits"]
    assert all(read(whole, split) == read(order, split) for split in ("train", "validation", "test"))
    assert "input_ids" not in open_dataset(order["path"]).split("train").shard(0).schema.names
    assert (
        sharded.mix(order["path"])["identity"]
        == sharded.mix({"path": whole["path"], "name": "mix2"})["identity"]
    )


def test_its_identity_follows_the_kept_columns(bench):
    identities = []
    for tag in "xy":
        bench.raw("a.jsonl", [{"text": "Same.", "tag": tag}])
        source = {"path": "a.jsonl", "keep_columns": ["tag"]}
        identities += [
            bench.mix(source, tokenizer=GPT2, materialize=flag)["identity"] for flag in (True, False)
        ]
    assert identities[0] == identities[1] != identities[2] == identities[3]


def test_it_moves_with_its_sources_and_refuses_a_changed_one(bench):
    bench.prepared("here/a", [3] * 5)
    rows = read(bench.mix({"path": "./here/a"}, materialize=False, out="here/out"))
    shutil.move("here", "there")
    assert read("there/out") == rows
    shutil.rmtree("there/a")
    bench.prepared("there/a", [3] * 5)
    with pytest.raises(DataError, match=r"source 'a' .* has changed"):
        open_dataset("there/out")


def test_the_index_block(ab):
    from mixprep import Reader

    result = ab.mix(
        "a", "b", out="out", materialize=False, index={"batch_size": 8, "window": "all", "strategy": "bins"}
    )
    assert result["index"]["changed"] and len(Reader("out")) == 50
    again = ab.mix("a", "b", out="out", materialize=False, index={"batch_size": 4, "name": "small"})
    assert again["changed"] and len(Reader("out", index="small")) == 100


def test_sources_and_output_in_an_object_store(ab):
    url = f"memory://{ab.folder.name}"
    ab.mix("a", out=f"{url}/a")
    local = ab.mix({"path": f"{url}/a"}, "b")
    assert ab.mix({"path": f"{url}/a"}, "b", out=f"{url}/out")["identity"] == local["identity"]
    assert read(f"{url}/out") == read(local)
    assert len(read(ab.mix({"path": f"{url}/a"}, materialize=False, out=f"{url}/order"))) == 100
    with pytest.raises(OptionError, match="on this machine's disk"):
        ab.mix("b", materialize=False, out=f"{url}/bad")


@pytest.mark.parametrize(
    "change",
    [
        {"carry": {}},
        {"select": "first"},
        {"holdout": 0.1},
        {"fraction": 0.5},
        {"where": {"length": 4}},
        {"name": "b"},
    ],
)
def test_no_change_passes_for_up_to_date(bench, change):
    bench.prepared("a", {"train": [3, 4] * 10, "test": [5]})
    bench.mix("a", out="out")
    with pytest.raises(MixprepError, match="was built differently"):
        bench.mix({"path": "a"} | change, out="out")
