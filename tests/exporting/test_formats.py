import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep.exporting.jsonl import encode_jsonl
from mixprep.remote.opening import open_dataset
from mixprep.remote.parquet import decode_parquet, encode_parquet
from tests.factories import make_dataset, write_jsonl
from tests.needs import need

LENGTHS = {"train": [5, 70_000, 3, 9] + [20] * 40, "validation": [4, 6], "validation_cnndm": [7]}


def stored_rows(path, split):
    return [row for batch in open_dataset(path).split(split).batches() for row in batch.to_pylist()]


def exported_rows(result, split):
    paths = [f"{result['path']}/{name}" for name in result["splits"][split]["files"]]
    if result["format"] == "parquet":
        return [row for path in paths for row in pq.read_table(path).to_pylist()]
    return [json.loads(line) for path in paths for line in pa.input_stream(path).read().splitlines()]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("shape", [{}, {"prompt": 2}, {"prompt": 1, "pairs": True}])
def test_every_row_is_written_in_order(cli, tmp_path, format, shape):
    data = make_dataset(tmp_path / "data", LENGTHS, shard_rows=7, **shape)
    flags = ["--format", format, "--shard-bytes", 1000, "--workers", 1, "--json"]
    result = cli("export", data, "--out", tmp_path / "out", *flags).json
    assert len(result["splits"]["train"]["files"]) > 1
    for split, lengths in LENGTHS.items():
        assert exported_rows(result, split) == stored_rows(data, split)
        assert result["splits"][split]["rows"] == len(lengths)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_datasets_finds_every_split(cli, tmp_path, format):
    import datasets

    data = make_dataset(tmp_path / "data", LENGTHS, prompt=2)
    cli("export", data, "--out", tmp_path / "out", "--format", format, "--workers", 1)
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert {name: list(rows["length"]) for name, rows in loaded.items()} == LENGTHS
    assert loaded["train"][0]["labels"] == [-100, -100, 3, 4, 5]


def test_splits_and_columns_can_be_chosen(cli, tmp_path):
    command = ["export", make_dataset(tmp_path / "data", LENGTHS), "--out", tmp_path / "out"]
    assert "Did you mean 'length'?" in cli(*command, "--columns", "lenght", status=2).err
    assert "Did you mean 'train'?" in cli(*command, "--splits", "trian", status=2).err
    result = cli(*command, "--splits", "validation", "--columns", "length", "--json").json
    assert list(result["splits"]) == ["validation"]
    assert exported_rows(result, "validation") == [{"length": 4}, {"length": 6}]


def odd_values():
    calls = pa.array(['{"cups":\n 2}', '"text"', None], pa.json_())
    return pa.record_batch(
        {
            'a "name"': ['line\nbreak "é" \x00', "", None],
            "ids": pa.array([[1, 2], [], None], pa.list_(pa.int8())),
            "holes": [[1, None], [2], []],
            "hash": pa.array([2**64 - 1, 0, None], pa.uint64()),
            "calls": calls,
            "nested": pa.StructArray.from_arrays([calls], ["call"]),
            "when": pa.array([datetime.datetime(2024, 1, 2), None, None], pa.timestamp("s")),
            "price": [Decimal("0.10"), None, None],
            "blob": [b"\xff", None, None],
        }
    )


def test_json_lines_keep_odd_values():
    text = b"".join(encode_jsonl([odd_values().slice(0, 1), odd_values().slice(1)]))
    rows = [json.loads(line) for line in text.splitlines()]
    assert {name: [row[name] for row in rows] for name in rows[0]} == {
        'a "name"': ['line\nbreak "é" \x00', "", None],
        "ids": [[1, 2], [], None],
        "holes": [[1, None], [2], []],
        "hash": [2**64 - 1, 0, None],
        "calls": [{"cups": 2}, "text", None],
        "nested": [{"call": {"cups": 2}}, {"call": "text"}, {"call": None}],
        "when": ["2024-01-02T00:00:00", None, None],
        "price": ["0.10", None, None],
        "blob": ["/w==", None, None],
    }


def test_parquet_reads_back_with_the_same_types(tmp_path):
    batches = [odd_values().slice(0, 1), odd_values().slice(1)]
    (tmp_path / "file").write_bytes(b"".join(encode_parquet(batches[0].schema, batches)))
    assert list(decode_parquet(tmp_path / "file")) == batches
    assert pq.read_metadata(tmp_path / "file").row_group(0).column(0).has_offset_index


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("size", "dtype"), [(65_536, np.uint16), (65_540, np.int32)])
def test_megatron_reads_the_export(cli, tmp_path, size, dtype):
    reader = need("megatron.core.datasets.indexed_dataset").IndexedDataset
    data = make_dataset(tmp_path / "data", LENGTHS, size=size, shard_rows=7)
    flags = ["--format", "megatron", "--shard-bytes", 100_000, "--workers", 1]
    shown = cli("export", data, "--out", tmp_path / "out", *flags).out
    files = [reader(prefix) for prefix in shown.split("Data path of train: ")[1].splitlines()[0].split()]
    assert len(files) > 1
    rows = [file[row].tolist() for file in files for row in range(len(file))]
    assert rows == [row["input_ids"] for row in stored_rows(data, "train")]
    assert max(map(max, rows)) == size - 1
    for file in files:
        assert file[0].dtype == dtype
        assert file.document_indices.tolist() == list(range(len(file) + 1))


def test_megatron_refuses_to_lose_a_mask_unasked(cli, tmp_path):
    flags = ["--format", "megatron", "--out", tmp_path / "out"]
    masked = make_dataset(tmp_path / "masked", [4, 3], prompt=2)
    refusal = cli("export", masked, *flags, status=1).err
    assert "4 of the 7 tokens" in refusal and "--drop-mask" in refusal
    pairs = make_dataset(tmp_path / "pairs", [4, 3], prompt=1, pairs=True)
    assert "holds pairs" in cli("export", pairs, *flags, "--drop-mask", status=1).err
    assert not (tmp_path / "out").exists()
    cli("export", masked, *flags, "--drop-mask")
    assert np.fromfile(next((tmp_path / "out").glob("*.bin")), "<u2").tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "megatron"])
def test_an_unmaterialized_mixture_exports_as_its_twin(cli, tmp_path, format):
    make_dataset(tmp_path / "web", [9, 4, 7] * 10, shard_rows=7)
    make_dataset(tmp_path / "chat", [6, 5] * 10, first=1000, prompt=2)
    sources, files = [{"name": name, "path": name} for name in ("web", "chat")], []
    for materialize in (True, False):
        config = write_jsonl(tmp_path / "mix.json", [{"sources": sources, "materialize": materialize}])
        mixed, out = tmp_path / f"mixed-{materialize}", tmp_path / f"out-{materialize}"
        cli("mix", config, "--out", mixed)
        cli("export", mixed, "--out", out, "--format", format, *["--drop-mask"] * (format == "megatron"))
        files.append({path.name: path.read_bytes() for path in out.rglob("train-*")})
    assert files[0] == files[1] != {}
