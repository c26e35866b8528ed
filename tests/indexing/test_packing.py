import numpy as np
import pytest

from mixprep import DataError, Reader
from mixprep.indexing import strategies
from mixprep.indexing.packing import pack_rows
from tests.factories import make_dataset
from tests.indexing.helpers import build, rows_of, stored_steps


def first_fit_decreasing(sizes, capacity):
    rooms = []
    for size in sorted(sizes, reverse=True):
        at = next((at for at, room in enumerate(rooms) if room >= size), None)
        if at is None:
            rooms.append(capacity - size)
        else:
            rooms[at] -= size
    return len(rooms)


@pytest.mark.parametrize("seed", range(60))
def test_packs_hold_every_token_once_and_are_as_few_as_first_fit_makes(seed):
    random = np.random.default_rng(seed)
    capacity = int(random.choice([2, 3, 16, 17, 100, 1024]))
    shortest = int(random.integers(1, capacity + 1) * random.random() ** 2) + 1
    longest = shortest + int(capacity * random.choice([0, 0.1, 0.5, 1, 3]))
    lengths = random.integers(shortest, longest + 1, random.choice([1, 2, 30, 400]))
    packs = pack_rows(lengths, capacity, seed)
    totals = packs.totals(packs["lengths"])
    assert 0 < totals.min() <= totals.max() <= capacity
    pieces = sorted(zip(packs["rows"], packs["starts"], packs["lengths"], strict=True))
    assert pieces == [
        (row, start, min(capacity, length - start))
        for row, length in enumerate(lengths)
        for start in range(0, length, capacity)
    ]
    assert len(packs) <= first_fit_decreasing(packs["lengths"].tolist(), capacity) * 1.005 + 1


def test_rows_of_a_narrow_range_fill_their_packs():
    lengths = np.random.default_rng(0).gamma(3, 35, 3000).astype(int) + 90
    packs = pack_rows(lengths, 1024, 0)
    assert lengths.sum() / (len(packs) * 1024) > 0.995
    assert lengths.sum() / (first_fit_decreasing(lengths.tolist(), 1024) * 1024) < 0.985


def test_text_is_split_and_no_token_is_lost(tmp_path):
    path = make_dataset(tmp_path / "d", [41, 9, 7, 3])
    counts = build(path, strategy="pack", pack_length=16, batch_size=2, tail="keep")["splits"]["train"]
    ids = np.concatenate([batch["input_ids"].ravel() for batch in Reader(path)])
    assert sorted(ids[ids != 0]) == list(range(1, 61))
    assert (counts["packs"], counts["split_rows"], counts["fill"]) == (4, 1, 60 / 64)


@pytest.mark.parametrize("kind", [{"prompt": 2}, {"prompt": 0}, {"prompt": 2, "pairs": True}])
def test_chats_and_pairs_are_never_split(tmp_path, kind):
    path = make_dataset(tmp_path / "d", [9, 41, 7, 3], **kind)
    with pytest.raises(DataError, match=r"row 1 with 41 tokens. Use --pack-length 41 .* --max-length 16"):
        build(path, strategy="pack", pack_length=16, batch_size=2)


@pytest.mark.parametrize("seed", range(4))
def test_the_pieces_of_a_text_in_a_tail_are_counted(tmp_path, seed):
    path = make_dataset(tmp_path / "d", [100, 50, 9, 7])
    options = {"strategy": "pack", "pack_length": 16, "batch_size": 4, "seed": seed}
    counts = build(path, **options)["splits"]["train"]
    tokens = np.zeros(4, int)
    for step in stored_steps(path):
        np.add.at(tokens, step["rows"], step["lengths"])
    assert counts["dropped_tokens"] == 166 - tokens.sum() > 0
    assert counts["dropped_rows"] == (tokens < [100, 50, 9, 7]).sum()
    counts = build(path, **options, tail="repeat")["splits"]["train"]
    pieces = [
        piece for step in stored_steps(path) for piece in zip(step["rows"], step["starts"], strict=True)
    ]
    assert (counts["dropped_tokens"], counts["repeated_rows"]) == (0, len(pieces) - len(set(pieces)))


def test_a_large_window_is_packed_in_parts_and_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(strategies, "_RUN_ROWS", 100)
    path = make_dataset(tmp_path / "d", [3, 5, 7] * 150)
    build(path, strategy="pack", pack_length=16, batch_size=3, window="all", tail="keep")
    assert sorted(rows_of(stored_steps(path))) == list(range(450))


def test_packs_stay_within_their_window(tmp_path):
    path = make_dataset(tmp_path / "d", [3, 5] * 400)
    build(path, batch_size=1)
    place = {step["rows"][0]: number for number, step in enumerate(stored_steps(path))}
    build(path, strategy="pack", pack_length=16, batch_size=2, window=4)
    places = [place[row] for step in stored_steps(path) for row in step["rows"]]
    # A window has 128 tokens, which is at most 42 rows.
    assert 8 < np.abs(np.array(places) - np.arange(len(places))).max() <= 42
