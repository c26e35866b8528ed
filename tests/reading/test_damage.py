"""A flipped bit stops a reader before it gives a batch that differs from the sound one."""

import shutil
from itertools import islice

import numpy as np
import pytest

from mixprep import DataError, OnlineReader, Reader
from mixprep.dataset.arrow_streams import read_arrow
from mixprep.dataset.columns import unpaired_columns
from mixprep.ragged import Ragged, offsets_of
from tests.factories import make_dataset
from tests.indexing.helpers import build, make_mixture, some_lengths, write_columns

LENGTHS = {"train": some_lengths(12, longest=30), "validation": some_lengths(5, 1, longest=30)}
PACKS = {"strategy": "pack", "pack_length": 32}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    make_dataset(folder / "text", LENGTHS | {"train": [*LENGTHS["train"], 100]}, size=999)
    make_dataset(folder / "chat", LENGTHS, first=500, size=999, prompt=2)
    make_dataset(folder / "pairs", LENGTHS, size=999, prompt=2, pairs=True)
    offsets = offsets_of(LENGTHS["train"])
    ids = Ragged(np.arange(offsets[-1]) % 9, offsets)
    marked = unpaired_columns(ids, ~ids.leading(np.full(12, 2)), np.arange(12) % 3 == 0, 10)
    write_columns(folder / "unpaired", marked, "unpaired")
    make_mixture(folder, {"text": {}, "chat": {}}, "mixed")
    make_mixture(folder, {"text": {}, "chat": {}}, "linked", materialize=False)
    for name in ("text", "chat", "pairs", "unpaired", "mixed", "linked"):
        build(folder / name, batch_size=3, tail="keep")
        build(folder / name, name="packs", batch_size=2, tail="keep", **PACKS)
    build(folder / "text", name="concat", strategy="concat", pack_length=16, batch_size=2, tail="keep")
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def indexed(name, index="default", **options):
    return lambda folder: Reader(folder / name, index=index, **options)


def online(*names, **options):
    def open_reader(folder):
        path = {name: folder / name for name in names} if len(names) > 1 else folder / names[0]
        return islice(OnlineReader(path, 3, max_epochs=1, **options), 50)

    return open_reader


# How it is read, and the file that is damaged.
CASES = {
    "text": (indexed("text"), "text/train/*"),
    "split text": (indexed("text", "packs"), "text/train/*"),
    "concat": (indexed("text", "concat"), "text/train/*"),
    "chat": (indexed("chat"), "chat/train/*"),
    "packed chat": (indexed("chat", "packs"), "chat/train/*"),
    "pairs": (indexed("pairs"), "pairs/train/*"),
    "packed pairs": (indexed("pairs", "packs"), "pairs/train/*"),
    "unpaired": (indexed("unpaired"), "unpaired/train/*"),
    "mixture": (indexed("mixed", "packs"), "mixed/train/*"),
    "extra column": (indexed("mixed", columns=["source_row"]), "mixed/train/*"),
    "links": (indexed("linked"), "linked/train/*"),
    "linked text": (indexed("linked", "packs"), "text/train/*"),
    "linked chat": (indexed("linked"), "chat/train/*"),
    "index": (indexed("mixed", "packs"), "mixed/index/packs/train/*"),
    "online": (online("mixed", pack_length=32), "mixed/train/*"),
    "online links": (online("linked"), "linked/train/*"),
    "online folders": (online("text", "chat"), "chat/train/*"),
    "held out": (lambda folder: Reader(folder / "mixed").held_out(), "mixed/validation/*"),
}
STRIDE = 23


def flip(file, position, bit):
    with file.open("r+b") as opened:
        opened.seek(position)
        byte = opened.read(1)[0]
        opened.seek(position)
        opened.write(bytes([byte ^ 1 << bit]))


def content(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


@pytest.mark.parametrize(("open_reader", "pattern"), CASES.values(), ids=CASES)
def test_wherever_a_bit_is_flipped_no_wrong_batch_comes(folder, open_reader, pattern):
    expected, (file,) = list(map(content, open_reader(folder))), folder.glob(f"{pattern}.arrow")
    random, refused = np.random.default_rng(0), 0
    for position in range(0, file.stat().st_size, STRIDE):
        flip(file, position, bit := int(random.integers(8)))
        found = []
        try:
            for batch in open_reader(folder):
                found.append(content(batch))
            assert len(found) == len(expected), position
        except DataError as error:
            assert "damaged" in str(error), position
            refused += 1
        assert found == expected[: len(found)], position
        flip(file, position, bit)
    assert refused > 5


@pytest.mark.parametrize("column", ["input_ids", "labels"])
def test_the_error_names_the_step_the_shard_and_the_row_and_earlier_steps_are_read(folder, column):
    reader, (file,) = Reader(folder / "chat"), folder.glob("chat/train/*.arrow")
    row = reader.rows(3)[1]
    stored = Ragged.from_arrow(read_arrow(file)[column])[row].tobytes()
    flip(file, file.read_bytes().index(stored), 0)
    batches = iter(reader)
    assert [batch["step"] for batch in islice(batches, 2)] == [1, 2]
    with pytest.raises(
        DataError, match=f"step 3 can't be read: .*{file.name} is damaged: row {row} of 'train'"
    ):
        next(batches)
    assert reader.state_dict()["step"] == 2
