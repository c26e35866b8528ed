import json
import shutil

import pytest

from mixprep import DataError, Reader
from mixprep.dataset.shards import write_arrow
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import open_index
from mixprep.inspecting.verify import check_index
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from tests.factories import make_dataset
from tests.indexing.helpers import STRATEGIES, build, some_lengths


@pytest.fixture
def data(tmp_path):
    path = make_dataset(tmp_path / "d", some_lengths(100))
    build(path, batch_size=4, **STRATEGIES["pack"])
    return path


def problems(path):
    return check_index(open_dataset(path), "default")


def edit_record(path, edit):
    file = path / "index/default/index.json"
    record = json.loads(file.read_text())
    edit(record)
    file.write_text(json.dumps(record))


def first_epoch(record):
    return record["splits"]["train"]["epochs"][0]


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("tail", ["drop", "repeat", "keep"])
def test_a_sound_index_has_no_problem(tmp_path, strategy, tail):
    path = make_dataset(tmp_path / "d", {"train": some_lengths(99, longest=200), "test": [70] * 9})
    build(path, batch_size=4, epochs=2, tail=tail, **strategy)
    assert problems(path) == []


@pytest.mark.parametrize("folder", ["train", "index/default/train"])
@pytest.mark.parametrize("damage", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-8])])
def test_the_reader_notices_a_missing_or_short_shard_when_it_opens(data, folder, damage):
    shard = next(data.glob(f"{folder}/*.arrow"))
    damage(shard)
    with pytest.raises(DataError, match=shard.name):
        Reader(data)


def test_a_flipped_bit_is_found(data):
    shard = next(data.glob("index/default/train/*"))
    content = bytearray(shard.read_bytes())
    content[-40] ^= 1
    shard.write_bytes(content)
    assert [str(shard) in problem and "hash" in problem for problem in problems(data)] == [True]


def test_an_index_of_other_rows_is_refused(data, tmp_path):
    other = make_dataset(tmp_path / "other", some_lengths(100), first=2)
    shutil.copytree(data / "index", other / "index")
    assert "index.json was made for other rows" in problems(other)[0]
    with pytest.raises(DataError, match=f"{open_dataset(data).identity}.*{open_dataset(other).identity}"):
        Reader(other)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("rows", 100, "rows outside"),
        ("lengths", -1, "lengths are not those"),
        ("packs", None, "a pack has more than 64 tokens"),
        ("step_tokens", 1, "step_tokens are not those"),
    ],
)
def test_steps_that_do_not_fit_the_rows_are_found_although_the_hashes_agree(data, column, change, message):
    steps, tokens = open_index(open_dataset(data)).split("train").shard(0)
    columns = steps.columns | {"step_tokens": tokens}
    columns[column] = columns[column] + change if change else columns[column] * 0
    tokens = columns.pop("step_tokens")
    batch = Steps(steps.offsets, columns).to_arrow(tokens)
    file, size, sha256 = write_arrow(Folder.at(data / "index/default"), "train/steps-0", batch)
    edit_record(data, lambda record: record.update(files={file: sha256}))
    edit_record(
        data, lambda record: first_epoch(record)["shards"][0].update(file=file, bytes=size, sha256=sha256)
    )
    (problem,) = problems(data)
    assert file in problem and message in problem


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.update(format_version=3), "format version 3"),
        (lambda record: record["build_key"]["options"].update(strategy="best"), "is damaged"),
        (lambda record: first_epoch(record).update(stages=[1]), "don't add up"),
        (lambda record: first_epoch(record).update(stage_tokens=[1]), "don't add up"),
        (
            lambda record: first_epoch(record)["shards"][0].update(file="../../mixprep.json"),
            "outside its folder",
        ),
    ],
)
def test_a_bad_record_is_refused(data, edit, message):
    edit_record(data, edit)
    assert message in problems(data)[0] and "index.json" in problems(data)[0]
    with pytest.raises(DataError, match=message):
        Reader(data)


def test_wrong_counts_are_found(data):
    edit_record(data, lambda record: first_epoch(record)["counts"].update(repeated_rows=1))
    assert "index.json has counts" in problems(data)[0]
