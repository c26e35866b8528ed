import numpy as np
import pytest

from mixprep import DataError, OptionError
from mixprep.weighting import Policy, Schedule
from mixprep.weighting.history import Entry, append_entry, drop_torn_line, read_history
from mixprep.weighting.weights import within_bounds

POINTS = {1: {"a": 1, "b": 0}, 11: {"a": 1, "b": 1}}


def test_a_schedule_holds_or_interpolates():
    held, moving = Schedule(POINTS), Schedule(POINTS, interpolate=True)
    assert isinstance(held, Policy)
    assert [held.at(step)["b"] for step in (1, 10, 11, 99)] == [0, 0, 0.5, 0.5]
    assert [moving.at(step)["b"] for step in (1, 6, 11, 99)] == [0, 0.25, 0.5, 0.5]
    assert moving.update(6, {"a": 3.0}) == {"a": 0.75, "b": 0.25}
    assert moving.metrics() == {"weight/a": 0.75, "weight/b": 0.25}


@pytest.mark.parametrize(
    ("points", "message"),
    [({5: {"a": 1}}, "no weights for step 1"), ({1: {"a": 1, "b": 1}, 9: {"a": 1}}, "step 9: 'b' has no")],
)
def test_a_schedule_covers_every_step_and_source(points, message):
    with pytest.raises(OptionError, match=message):
        Schedule(points)


def test_bounds_agree_with_a_search_for_the_common_scale():
    rng = np.random.default_rng(0)
    for _ in range(200):
        weights, inside = rng.dirichlet(np.ones(5) / 2), rng.dirichlet(np.ones(5))
        low, high = inside * rng.random(5), inside + rng.random(5) / 5
        small, large = 1e-30, 1e30
        for _ in range(80):
            scale = (small * large) ** 0.5
            small, large = (scale, large) if np.clip(scale * weights, low, high).sum() < 1 else (small, scale)
        found = within_bounds(dict(enumerate(weights)), dict(enumerate(zip(low, high, strict=True))))
        assert list(found.values()) == pytest.approx(np.clip(scale * weights, low, high), abs=1e-9)


def test_bounds_leave_zero_alone_and_stretch_if_they_must():
    bounds = {"a": (0.3, 1), "b": (0, 0.1), "c": (0, 0.3)}
    assert within_bounds({"a": 0, "b": 0.5, "c": 0.5}, bounds) == pytest.approx(
        {"a": 0, "b": 0.25, "c": 0.75}
    )


def test_history_follows_the_resumed_run_and_survives_a_torn_line(tmp_path):
    path = tmp_path / "run" / "weights.jsonl"
    for step in (1, 2, 3, 4):
        append_entry(path, Entry(step=step, weights={"first": 1.0}))
    path.write_bytes(path.read_bytes()[:-9])
    assert [entry.step for entry in read_history(path)] == [1, 2, 3]
    drop_torn_line(path)
    append_entry(path, Entry(step=2, weights={"second": 1.0}))
    assert [(entry.step, *entry.weights) for entry in read_history(path)] == [(1, "first"), (2, "second")]


def test_a_file_that_is_no_history_is_named(tmp_path):
    (tmp_path / "other.jsonl").write_text('{"text": "hello"}\n')
    with pytest.raises(DataError, match="line 1 of the weights' history"):
        read_history(tmp_path / "other.jsonl")
    with pytest.raises(DataError, match="can't read"):
        read_history(tmp_path / "absent.jsonl")
