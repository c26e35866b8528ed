import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from mixprep import DataError, Reader
from mixprep.dataset.identity import hash_values
from mixprep.remote.opening import open_dataset
from tests.factories import GPT2, make_dataset, write_jsonl


@pytest.fixture
def dataset(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [5, 6, 7, 8], prompt=2, shard_rows=2)
    cli("index", path, "--strategy", "random", "--batch-size", 2)
    return path


def edit_manifest(path, change):
    manifest = json.loads((path / "mixprep.json").read_text())
    change(manifest)
    (path / "mixprep.json").write_text(json.dumps(manifest))


def test_a_moved_copy_is_whole(cli, dataset, tmp_path):
    result = cli("verify", shutil.move(dataset, tmp_path / "moved"), "--json").json
    assert (result["rows"], result["shards"], result["indexes"]) == (4, 2, ["default"])


@pytest.mark.parametrize("pattern", ["train/data-00001*", "train/state.json", "index/default/**/*.arrow"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_the_damaged_file_is_named(cli, dataset, pattern, damage):
    file = next(dataset.glob(pattern))
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.unlink() if damage == "remove" else file.write_bytes(data[:-9] if damage == "cut" else data)
    assert file.name in cli("verify", dataset, status=1).err
    if damage != "flip" and file.suffix == ".arrow":
        with pytest.raises(DataError, match=file.name):
            Reader(dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["tokenizer"].update(size=10), "the vocabulary has 10 ids"),
        (lambda m: m["splits"]["train"]["shards"][0].update(tokens=1), "the manifest says"),
        (lambda m: m["splits"]["train"]["shards"].reverse(), "its identity"),
        (lambda m: m["splits"]["train"]["tally"].update(rows_read=9), "rows read"),
        (lambda m: m.update(format_version=99), "format version 99"),
        (lambda m: m.update(splits=3), "is damaged"),
        (lambda m: m["splits"]["train"]["shards"][0].update(file="../outside"), "outside its folder"),
        (lambda m: m["files"].update({"/outside": ""}), "outside its folder"),
    ],
)
def test_a_manifest_that_is_wrong(cli, dataset, change, message):
    edit_manifest(dataset, change)
    assert message in cli("verify", dataset, status=1).err


def test_the_tokenizer_is_compared(cli, tokenize, tiny, tmp_path):
    path = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])).path
    cli("verify", path, "--tokenizer", tiny)
    assert "another vocabulary" in cli("verify", path, "--tokenizer", GPT2, status=1).err
    other = shutil.copytree(tiny, tmp_path / "other")
    pipeline = json.loads((other / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    (other / "tokenizer.json").write_text(json.dumps(pipeline))
    assert "splits text" in cli("verify", path, "--tokenizer", other, status=1).err


def test_identity_follows_the_rows_alone(tmp_path):
    def identity(name, lengths, **options):
        return open_dataset(make_dataset(tmp_path / name, lengths, **options)).identity

    plain = identity("a", [3, 4, 5])
    assert identity("b", [3, 4, 5], shard_rows=1) == identity("c", [3, 4, 5], size=70_000) == plain
    assert (
        len(
            {
                plain,
                identity("d", [4, 3, 5]),
                identity("e", [3, 4, 5], prompt=1),
                identity("f", {"test": [3, 4, 5]}),
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    "values",
    [
        ["a", "", None, "b"],
        [[1], [], None, [1, None]],
        [{"a": 1.5}, {"a": None}, None, {"a": 0.0}],
        [True, False, None],
    ],
)
def test_each_value_has_a_hash_of_its_own_wherever_it_lies(values):
    hashes = hash_values(pa.array(values))
    assert len(set(hashes)) == len(values)
    assert np.array_equal(hash_values(pa.array(values * 2)[len(values) :]), hashes)
