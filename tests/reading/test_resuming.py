import json
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest

from mixprep import DataError, OnlineReader, OptionError, Reader
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.indexing.helpers import SHAPES, STRATEGIES, build, some_lengths


@pytest.fixture
def data(tmp_path):
    path = make_dataset(tmp_path / "d", {"train": some_lengths(40), "test": some_lengths(40)})
    build(path, batch_size=8, epochs=2)
    return path


def resumed(path, state, **arguments):
    reader = Reader(path, **arguments)
    reader.load_state_dict(json.loads(json.dumps(state)))
    return reader


@pytest.mark.parametrize("strategy", (STRATEGIES | SHAPES).values(), ids=STRATEGIES | SHAPES)
def test_stopped_on_8_ranks_and_resumed_on_6_then_on_1(tmp_path, strategy):
    path = make_dataset(tmp_path / "d", some_lengths(700))
    build(path, epochs=2, **strategy if strategy in SHAPES.values() else {"batch_size": 16} | strategy)
    unbroken = [(batch["step"], sorted(batch["rows"])) for batch in Reader(path)]
    state, joined = Reader(path).state_dict(), []
    for world_size, count in ((8, 5), (6, len(unbroken) // 2), (1, None)):
        readers = [resumed(path, state, rank=rank, world_size=world_size) for rank in range(world_size)]
        for parts in islice(zip(*readers, strict=True), count):
            joined.append((parts[0]["step"], sorted(row for batch in parts for row in batch["rows"])))
        state = readers[0].state_dict()
        assert all(reader.state_dict() == state for reader in readers)
    assert joined == unbroken


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_stopping_at_each_step_twice_in_a_row_across_an_epoch(data, strategy):
    build(data, batch_size=3, epochs=2, tail="keep", **strategy)
    place = {"rank": 1, "world_size": 2}
    unbroken = list(Reader(data, **place))
    for stop in range(len(unbroken) + 1):
        reader, joined = Reader(data, **place), []
        for count in (stop, 0, 1, None):
            joined += islice(reader, count)
            reader = resumed(data, reader.state_dict(), **place)
        assert [(b["step"], b["input_ids"].tobytes()) for b in joined] == [
            (b["step"], b["input_ids"].tobytes()) for b in unbroken
        ]


def test_a_step_that_was_left_among_its_micro_batches_comes_again_whole(data):
    reader = Reader(data, micro_batches=3)
    assert len(reader) == 30 and reader.steps == 10
    assert [reader.state_dict()["step"] for _ in islice(reader, 5)] == [0, 0, 1, 1, 1]
    for going_on in (resumed(data, reader.state_dict(), micro_batches=2), reader):
        batch = next(iter(going_on))
        assert (batch["step"], batch["micro_batch"]) == (2, 0)


def test_a_running_loop_follows_a_seek(data):
    reader = Reader(data, micro_batches=2)
    batches = iter(reader)
    next(batches)
    reader.seek(10)
    assert [(batch["step"], batch["micro_batch"]) for batch in batches] == [(10, 0), (10, 1)]


def test_any_batch_can_be_had_without_moving_the_state(data):
    reader, other = Reader(data, rank=0, world_size=2), Reader(data, rank=1, world_size=2, start_step=7)
    batch = next(iter(other))
    np.testing.assert_equal(reader.batch(7, rank=1), batch)
    np.testing.assert_equal(reader.for_rank(1, 2).batch(7), batch)
    assert reader.rows(7, rank=1) == batch["rows"].tolist()
    assert reader.state_dict(after_step=7) == other.state_dict()
    assert reader.state_dict()["step"] == 0 and len(other) == 10


def test_a_rank_between_two_others_is_refused_and_not_given_empty_batches(data):
    for open_it in (
        lambda: Reader(data, rank=1 / 2, world_size=2),
        lambda: Reader(data, rank=0, world_size=5 / 2),
        lambda: OnlineReader({"a": data}, 2, rank=1 / 2, world_size=2),
        lambda: Reader(data, rank=0, world_size=2).batch(1, rank=1 / 2),
        lambda: Reader(data, micro_batches=2).rows(1, 1 / 2),
    ):
        with pytest.raises(OptionError, match=r"[02]\.5"):
            open_it()
    assert Reader(data, rank=2 / 2, world_size=4 / 2).rows(1) == Reader(data, rank=1, world_size=2).rows(1)


def test_a_state_that_could_not_be_loaded_is_not_given(data):
    reader = Reader(data)
    assert [reader.state_dict(after_step=step)["step"] for step in (0, reader.steps)] == [0, reader.steps]
    for step in (-1, reader.steps + 1):
        with pytest.raises(OptionError, match=f"after_step is {step}"):
            reader.state_dict(after_step=step)


def test_a_pickled_reader_goes_on_and_carries_no_tokens(tmp_path):
    path = make_dataset(tmp_path / "d", [500] * 400)
    build(path, batch_size=8)
    reader = Reader(path)
    next(iter(reader))
    pickled = pickle.dumps(reader)
    assert len(pickled) < 20_000
    np.testing.assert_equal(next(iter(pickle.loads(pickled))), next(iter(reader)))


def test_a_second_pass_over_a_finished_reader_warns(data, caplog):
    reader = Reader(data, "test")
    assert len(list(reader)) == 5 and not caplog.text
    assert list(reader) == [] and "seek(1)" in caplog.text
    reader.seek(1)
    assert len(list(reader)) == 5


def test_a_state_survives_a_move_and_more_epochs(data, tmp_path):
    state = Reader(data).state_dict(after_step=10)
    moved = shutil.move(data, tmp_path / "elsewhere")
    build(moved, batch_size=8, epochs=3, name="longer")
    assert [batch["epoch"] for batch in resumed(moved, state, index="longer")] == [3] * 5
    build(moved, batch_size=8, epochs=1)
    with pytest.raises(DataError, match="after step 10, and this index has 5 steps"):
        resumed(moved, state)


def test_a_state_of_other_rows_is_refused_with_both_identities(data, tmp_path):
    other = make_dataset(tmp_path / "other", {"train": some_lengths(40), "test": some_lengths(40)}, first=2)
    build(other, batch_size=8, epochs=2)
    with pytest.raises(DataError, match=f"{open_dataset(data).identity}.*{open_dataset(other).identity}"):
        resumed(other, Reader(data).state_dict())


def test_a_state_of_another_split_or_index_is_refused(data):
    state = Reader(data).state_dict(after_step=2)
    with pytest.raises(DataError, match="saved on split 'train'"):
        resumed(data, state, split="test")
    build(data, batch_size=8, epochs=2, seed=1)
    with pytest.raises(DataError, match=r"index with other steps.*after: \{path: OLD, step: 2\}"):
        resumed(data, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"step": "3"}, "damaged"),
        ({"step": -1}, "after step -1"),
    ],
)
def test_a_bad_state_is_refused(data, change, message):
    with pytest.raises(DataError, match=message):
        resumed(data, Reader(data).state_dict() | change)


def test_a_state_on_an_index_with_twice_the_batch_gets_no_advice_that_repeats_rows(data):
    state = Reader(data).state_dict(after_step=2)
    build(data, batch_size=16, epochs=2)
    with pytest.raises(DataError, match="mix with `after") as refusal:
        resumed(data, state)
    assert "start_step" not in str(refusal.value)


def test_start_step_and_a_state_of_another_step_are_refused_together(data):
    state = Reader(data).state_dict(after_step=2)
    with pytest.raises(OptionError, match="start_step=7, and the state goes on at step 3"):
        resumed(data, state, start_step=7)
    assert next(iter(resumed(data, state, start_step=3)))["step"] == 3
    moved_on = Reader(data, start_step=2)
    assert len(list(moved_on)) == 9
    moved_on.load_state_dict(state)
    assert moved_on.steps_left == 8


def test_skipped_steps_are_left_out_and_stay_so_after_any_stop(data):
    skips, whole = [1, 4, 5, 10], {batch["step"]: sorted(batch["rows"]) for batch in Reader(data)}
    kept = [step for step in whole if step not in skips]
    for stop in range(len(kept) + 1):
        reader = Reader(data, skip_steps=skips, micro_batches=2)
        assert [batch["step"] for batch in islice(reader, 2 * stop)][::2] == kept[:stop]
        assert (len(reader), reader.steps_done, reader.steps_left) == (12, stop, 6 - stop)
        ranks = [resumed(data, reader.state_dict(), rank=rank, world_size=3) for rank in range(3)]
        rest = {
            parts[0]["step"]: sorted(row for b in parts for row in b["rows"])
            for parts in zip(*ranks, strict=True)
        }
        assert rest == {step: whole[step] for step in kept[stop:]}


def test_steps_to_skip_are_added_to_those_of_a_state_unless_they_were_trained_on(data):
    state = Reader(data, skip_steps=[2, 9]).state_dict(after_step=4)
    reader = resumed(data, state, skip_steps=range(4, 7))
    assert (reader.skip_steps, reader.steps_done) == ([2, 5, 6, 9], 3)
    assert [batch["step"] for batch in reader.for_rank(1, 2)] == [7, 8, 10]


@pytest.mark.parametrize("skips", [[0], [11], range(1, 10**12), 3, ["3"], [2.0]], ids=str)
def test_steps_that_cannot_be_skipped_are_refused(data, skips):
    with pytest.raises(OptionError, match="skip"):
        Reader(data, skip_steps=skips)


def test_an_index_that_is_replaced_under_a_running_reader_is_named(data):
    batches = iter(Reader(data))
    next(batches)
    build(data, batch_size=4)
    with pytest.raises(DataError, match=r"step 6 .*the index .*default was replaced"):
        list(batches)
