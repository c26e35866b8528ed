import pytest

from mixprep import IndexOptions, Reader, index, inspect
from tests.factories import make_dataset

LENGTHS = [3 + number * 7 % 23 for number in range(60)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"prompt": 2}, {"strategy": "bins", "bin_size": 4}),
        ({"prompt": 2, "pairs": True}, {"strategy": "balanced"}),
        ({}, {"strategy": "pack", "pack_length": 16}),
    ],
)
def test_a_step_is_what_the_reader_yields(tmp_path, shape, options):
    path = make_dataset(tmp_path / "data", LENGTHS, shard_rows=25, **shape)
    index(path, IndexOptions(batch_size=4, epochs=2, name="mine", **options))
    reader = Reader(path, index="mine", rank=0, world_size=1)
    for batch in reader:
        step = inspect(path, step=int(batch["step"]), index="mine")
        assert sorted(step["rows"]) == sorted(batch["rows"].tolist())
        assert step["step_tokens"] == batch["step_tokens"]
        for entry in step["entries"]:
            first = 1 + sum(LENGTHS[: entry["row"]]) + entry.get("start", 0) + shape.get("prompt", 0)
            assert entry["text"].split()[0] == str(first)
    assert (step["step"], step["epoch"]) == (len(reader), 2)


def test_a_step_is_printed_with_its_rows(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [3, 2], prompt=1)
    cli("index", path, "--batch-size", 2)
    lines = [line.split() for line in cli("inspect", path, "--step", 1).out.splitlines()]
    assert lines[1] == ["2", "rows,", "3", "trained", "tokens"]
    assert sorted(lines[3:]) == [["0", "3", "2", "3"], ["1", "2", "5"]]


def test_a_step_that_is_not_there(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [3, 2])
    assert "mixprep index" in cli("inspect", path, "--step", 1, status=1).err
    cli("index", path, "--batch-size", 1)
    for step in (0, 3):
        assert "are 1 to 2" in cli("inspect", path, "--step", step, status=2).err


def test_a_damaged_index_does_not_hide_the_dataset(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [3, 2])
    for name in ("good", "bad"):
        cli("index", path, "--batch-size", 1, "--name", name)
    (path / "index/bad/index.json").write_text("{")
    found = cli("inspect", path, "--json").json
    assert {name: entry["steps"] for name, entry in found["indexes"].items()} == {"good": {"train": 2}}
    assert "index 'bad' is left out" in found["warnings"][0]
