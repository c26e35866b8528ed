import json

import pytest

from mixprep import IndexOptions, OptionError, Reader
from tests.factories import make_dataset
from tests.indexing.helpers import files_of, some_lengths


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "d", {"train": some_lengths(200), "validation": [4, 5, 6]})


def test_it_prints_the_waste_beside_that_of_random(cli, data):
    arguments = "index", data, "--strategy", "bins", "--batch-size", 4, "--world-size", 2
    result, text = cli(*arguments, "--json").json, cli(*arguments).out
    train = result["splits"]["train"]
    assert (result["changed"], result["world_size"], train["steps"]) == (True, 2, len(Reader(data)))
    for share in (train["padding"], train["idle"], *train["random"].values()):
        assert f"{share:.1%}" in text


def test_packs_get_their_fill_and_no_comparison_with_single_rows(cli, data):
    arguments = "index", data, "--strategy", "pack", "--pack-length", 64, "--batch-size", 4
    train, text = cli(*arguments, "--json").json["splits"]["train"], cli(*arguments).out
    assert f"{train['fill']:.1%}" in text and "with random" not in text


def test_running_again(cli, data):
    arguments = "index", data, "--strategy", "bins", "--window", "all", "--batch-size"
    first, before = cli(*arguments, 8, "--json").json, files_of(data)
    again = cli(*arguments, 8, "--json")
    assert again.json == first | {"changed": False} and "up to date" in again.err
    assert not cli(*arguments, 8, "--world-size", 2, "--json").json["changed"]
    assert "batch_size was 8 and is now 4" in cli(*arguments, 4, status=1).err
    assert cli(*arguments, 8, "--overwrite", "--json").json["changed"]
    assert files_of(data) == before


def test_overwrite_removes_the_old_shards_and_nothing_else(cli, data):
    cli("index", data, "--batch-size", 8, "--epochs", 3)
    cli("index", data, "--batch-size", 2, "--name", "small")
    (data / "index/default/notes.txt").write_text("mine")
    cli("index", data, "--batch-size", 4, "--overwrite")
    listed = json.loads((data / "index/default/index.json").read_text())["files"]
    assert set(files_of(data / "index/default")) == {*listed, "index.json", "notes.txt"}
    assert (len(Reader(data)), len(Reader(data, index="small"))) == (50, 100)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("train/*")).unlink(), "missing or damaged"),
        (lambda folder: (folder / "index.json").write_text("{"), "index.json is damaged"),
        (lambda folder: (folder / "index.json").unlink(), "is not an index"),
    ],
)
def test_a_damaged_index_is_refused_until_overwritten(cli, data, damage, message):
    cli("index", data, "--batch-size", 8)
    before = files_of(data)
    damage(data / "index/default")
    assert message in cli("index", data, "--batch-size", 8, status=1).err
    cli("index", data, "--batch-size", 8, "--overwrite")
    assert files_of(data) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 0", "batch_size is 0"),
        ("--batch-size 4 --epochs 0", "epochs is 0"),
        ("--batch-size 4 --strategy pack", "needs a pack_length"),
        ("--batch-size 4 --pack-length 8", "pack_length has no effect on strategy random"),
        ("--batch-size 4 --strategy balanced --order ascending", "order has no effect"),
        ("--batch-size 4 --strategy bins --window 0", "window is 0"),
        ("--batch-size 4 --strategy bins --window most", "window is 'most'"),
        ("--batch-size 4 --by-source", "--by-source needs a mixture"),
        ("--batch-size 4 --name ../train", "can't name an index"),
        ("--batch-size 4 --name ..", "can't name an index"),
    ],
)
def test_bad_options_are_refused_before_any_work(cli, data, flags, message):
    assert message in cli("index", data, *flags.split(), status=2).err
    assert not (data / "index").exists()


@pytest.mark.parametrize(
    "options", [{"batch_size": None}, {"batch_size": 4, "seed": "1"}, {"batch_size": 2.0}]
)
def test_options_from_python_are_checked_too(options):
    with pytest.raises(OptionError, match="whole number"):
        IndexOptions(**options)


def test_a_folder_that_is_no_dataset_is_left_alone(cli, tmp_path):
    assert "is not a prepared dataset" in cli("index", tmp_path, "--batch-size", 4, status=1).err
    assert list(tmp_path.iterdir()) == []


def test_datasets_still_opens_the_folder(cli, data):
    from datasets import load_from_disk

    cli("index", data, "--batch-size", 8)
    assert load_from_disk(data).num_rows == {"train": 200, "validation": 3}
