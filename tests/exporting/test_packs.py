import numpy as np
import pytest

import mixprep
from mixprep.exporting import files
from tests.exporting.test_formats import exported_rows
from tests.factories import make_dataset

PACK = ["--strategy", "pack", "--pack-length", 16, "--batch-size", 3]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize(("lengths", "prompt"), [([41, 9, 7, 3] * 9, None), ([12, 9, 7, 3, 4] * 9, 2)])
def test_packs_are_the_readers_less_the_padding(cli, tmp_path, monkeypatch, format, lengths, prompt):
    monkeypatch.setattr(files, "_BATCH_BYTES", 200)
    data = make_dataset(tmp_path / "data", lengths, prompt=prompt, shard_rows=7)
    cli("index", data, *PACK, "--tail", "keep", "--epochs", 2)
    flags = ["--index", "default", "--format", format, "--shard-bytes", 700, "--workers", 1, "--json"]
    result = cli("export", data, "--out", tmp_path / "out", *flags).json
    packs = exported_rows(result, "train")
    assert sorted(id for pack in packs for id in pack["input_ids"]) == list(range(1, sum(lengths) + 1))
    keys = ("input_ids", "labels", "position_ids")
    read = [pack for batch in mixprep.Reader(data) for pack in zip(*map(batch.get, keys), strict=True)]
    for pack, (ids, labels, positions) in zip(packs, read[: len(packs)], strict=True):
        used = len(pack["input_ids"])
        assert (pack["input_ids"], pack["labels"]) == (ids[:used].tolist(), labels[:used].tolist())
        assert np.concatenate([*map(np.arange, pack["seq_lengths"])]).tolist() == positions[:used].tolist()
    assert result["trl"] == {"max_length": None, "packing": False}
    assert not result["warnings"]


def test_a_dropped_tail_is_counted_and_a_new_index_is_noticed(cli, tmp_path):
    data = make_dataset(tmp_path / "data", [16] * 7)
    command = ["export", data, "--out", tmp_path / "out", "--index", "default"]
    cli("index", data, *PACK)
    shown = cli(*command)
    assert "leaves out 16 of the 112 tokens" in shown.err
    assert "max_length=None, packing=False" in shown.out
    cli("index", data, *PACK, "--tail", "keep", "--overwrite")
    assert "the index of train has changed" in cli(*command, status=1).err
    cli("index", data, "--strategy", "bins", "--batch-size", 2, "--overwrite")
    assert "no packs" in cli(*command, status=2).err


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy concat --batch-size 3",
        "--strategy pack --batch-size 3 --pad-to-multiple 4",
        "--strategy pack --batch-tokens 48",
    ],
)
def test_packs_of_each_shape_hold_the_readers_pieces(cli, tmp_path, flags):
    data = make_dataset(tmp_path / "data", [41, 9, 7, 3] * 5)
    cli("index", data, "--pack-length", 16, "--tail", "keep", *flags.split())
    result = cli(
        "export", data, "--out", tmp_path / "out", "--index", "default", "--workers", 1, "--json"
    ).json
    exported = [
        piece.tolist()
        for pack in exported_rows(result, "train")
        for piece in np.split(pack["input_ids"], np.cumsum(pack["seq_lengths"])[:-1])
    ]
    read = [
        batch["input_ids"].flatten()[start : start + length].tolist()
        for batch in mixprep.Reader(data)
        for start, length in zip(batch["offsets"], batch["lengths"], strict=True)
    ]
    assert exported == read and sorted(id for piece in read for id in piece) == list(range(1, 301))
