from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import mixprep
from mixprep import DataError
from mixprep.dataset import split as splits
from mixprep.dataset.views import JoinedSplit, View, gather
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset, stored_rows, write_jsonl


def train(path):
    return open_dataset(path).split("train")


@pytest.mark.parametrize("form", ["stored", "linked", "joined", "renamed"])
def test_every_form_of_split_gives_the_same_rows_however_it_is_read(tmp_path, form):
    text = make_dataset(tmp_path / "text", range(2, 12), shard_rows=4)
    chat = make_dataset(tmp_path / "chat", range(4, 9), prompt=2, shard_rows=2, first=500)
    mixprep.mix(
        {"materialize": False, "sources": [{"path": str(text)}, {"path": str(chat)}]}, tmp_path / "mix"
    )
    split = {
        "stored": train(chat),
        "linked": train(tmp_path / "mix"),
        "joined": JoinedSplit([train(text), train(tmp_path / "mix")], 50_000),
        "renamed": View(train(chat), {"labels": "input_ids", "length": "trained_length"}),
    }[form]
    rows, shards = np.arange(len(split)), range(len(split.info.shards))
    whole = split.take(rows)
    assert pa.concat_batches(list(split.batches())).equals(whole)
    assert (
        pa.concat_batches([split.shard_columns(n, ["labels"]) for n in shards])["labels"] == whole["labels"]
    )
    assert split.column("length").tolist() == whole["length"].to_pylist()
    assert [view.tolist() for view in split.views("labels", rows[::-1])] == whole["labels"].to_pylist()[::-1]


def mapped_below(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_the_cap_on_mappings_is_for_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MOST_MAPPED", 10)
    parts = [train(make_dataset(tmp_path / str(n), [3] * 40, shard_rows=1)) for n in range(3)]
    peak, arrow = 0, type(parts[0].files).arrow

    def watched(*arguments):
        nonlocal peak
        peak = max(peak, mapped_below(tmp_path))
        return arrow(*arguments)

    monkeypatch.setattr(type(parts[0].files), "arrow", watched)
    assert [int(part.column("length").sum()) for part in parts] == [120] * 3
    taken = gather(parts, np.arange(120) % 3, np.arange(120) // 3, parts[0].schema)
    assert 0 < peak <= 20
    assert taken["input_ids"].to_pylist()[::3] == [row["input_ids"] for row in stored_rows(tmp_path / "0")]


def flip_a_token(folder):
    shard = sorted(folder.rglob("data-*.arrow"))[-1]
    data = bytearray(shard.read_bytes())
    data[-40] ^= 1
    shard.write_bytes(data)
    return shard


@pytest.mark.parametrize("through_links", [False, True])
def test_a_flipped_bit_in_a_prepared_source_stops_a_mix_and_is_named(tmp_path, through_links):
    source = prepared = make_dataset(tmp_path / "source", [9] * 20, shard_rows=10)
    if through_links:
        mixprep.mix(
            {"materialize": False, "sources": [{"path": str(prepared)}]}, source := tmp_path / "order"
        )
    with pytest.raises(DataError, match=flip_a_token(prepared).name):
        mixprep.mix({"sources": [{"path": str(source)}]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_flipped_bit_in_a_cached_source_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / "cache"))
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": f"row {n} " * 20} for n in range(5)])
    config = {"sources": [{"path": str(source)}]}
    mixprep.mix(config, tmp_path / "first")
    flip_a_token(tmp_path / "cache")
    mixprep.mix(config, tmp_path / "second")
    assert stored_rows(tmp_path / "second") == stored_rows(tmp_path / "first")
