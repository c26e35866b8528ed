import json
from itertools import cycle, islice
from pathlib import Path

import pytest

from mixprep import DataError, OnlineReader
from mixprep.weighting import Schedule
from tests.factories import make_dataset
from tests.reading.online.runs import contents, run, take

STEPS = 14
EVEN = {"web": 1, "chat": 1, "tiny": 1}
RUNS = {
    "rows": {"method": "exp3"},
    "delayed tokens": {"method": "smoothed_mean", "unit": "tokens", "delay": 3, "micro_batches": 2},
    "packs": {"method": "ema", "pack_length": 32, "delay": 2, "bounds": {"tiny": (0.1, 0.2)}},
    "by source, capped": {"method": "exp3", "by_source": True, "micro_batches": 3, "max_epochs": {"tiny": 3}},
    "schedule": {"method": Schedule({1: EVEN, 9: EVEN | {"web": 0}}, interpolate=True)},
}


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_resuming_at_every_step_on_changing_world_sizes_gives_the_unbroken_stream(folders, options):
    options = {"batch_size": 12, **options}
    unbroken, states = run(folders, 2, STEPS, **options)
    joined, state = [], None
    for expected, world_size in zip(states, cycle([8, 3, 1, 5]), strict=False):
        part, (state,) = run(folders, world_size, 1, state, **options)
        joined += part
        assert state == expected
    assert joined == unbroken
    rest, _ = run(folders, 1, STEPS - 4, states[3], **options)
    assert rest == unbroken[-len(rest) :]


@pytest.mark.parametrize("name", ["delayed tokens", "packs"])
def test_a_state_of_format_1_goes_on_with_the_rows_it_always_did(folders, name):
    """If this fails, a change of the shuffle, the packer or the draw would break users' checkpoints."""
    saved = json.loads(Path(__file__).with_name("states_of_format_1.json").read_text())[name]
    reader = OnlineReader(folders, 12, **RUNS[name])
    reader.load_state_dict(saved["state"])
    assert " ".join(f"{source}{row}" for source, row in take(reader, 3)) == saved["rows"]


def test_a_state_taken_in_the_middle_of_a_step_reads_that_step_again(folders):
    reader = OnlineReader(folders, 8, "exp3", micro_batches=2)
    seen = [contents(batch) for batch in islice(reader, 3)]
    reader.report(2, {"web": 3.0})
    resumed = OnlineReader(folders, 8, "exp3", micro_batches=2)
    resumed.load_state_dict(reader.state_dict())
    assert contents(next(iter(resumed))) == seen[2]
    resumed.report(2, {"web": 3.0})


def test_a_state_loaded_inside_the_loop_rewinds_it(folders):
    reader = OnlineReader(folders, 8, micro_batches=2)
    start, batches = reader.state_dict(), iter(reader)
    first = [contents(batch) for batch in islice(batches, 5)]
    reader.load_state_dict(start)
    assert [contents(batch) for batch in islice(batches, 5)] == first


@pytest.mark.parametrize("method", ["static", "exp3", "ema"])
def test_with_new_weights_and_a_new_source_each_goes_on_at_its_next_unseen_row(folders, method):
    old = {name: folders[name] for name in ("web", "chat")}
    first = OnlineReader(old, 8, method, weights={"web": 3, "chat": 1})
    rows = take(first, 4)
    first.report(4, {"web": 2.0})
    rows += take(first, 1)
    second = OnlineReader(
        dict(reversed(folders.items())), 10, method, weights={"web": 2, "chat": 7, "tiny": 1}
    )
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.weights == pytest.approx({"web": 0.2, "chat": 0.7, "tiny": 0.1})
    rows += take(second, 6)
    for name in folders:
        own = [row for row in rows if row[0] == name]
        assert own and own == take(OnlineReader({name: folders[name]}, 1), len(own))
    assert second.state_dict()["step"] == 11
    assert second.metrics()["score/web"] == first.metrics()["score/web"] or method == "static"


def test_a_state_loads_on_a_new_mixture_of_the_same_rows(make_mixture):
    first = OnlineReader(make_mixture({"web": {}, "chat": {}}), 8)
    seen = [row for batch in islice(first, 5) for row in contents(batch)]
    second = OnlineReader(
        make_mixture({"tiny": {}, "chat": {"epochs": 2}, "web": {}}, seed=5), 8, max_epochs=1
    )
    second.load_state_dict(first.state_dict())
    seen += [row for batch in second for row in contents(batch)]
    assert len(seen) == len({tuple(ids) for _, ids in seen}) == 113


def test_weights_set_by_hand_survive_a_resume(folders):
    first = OnlineReader(folders, 8)
    for steps in (0, 2):
        first.set_weights({"web": 0, "chat": 1 + steps, "tiny": 1})
        take(first, steps)
        second = OnlineReader(folders, 8)
        second.load_state_dict(first.state_dict())
        assert take(second, 3) == take(first, 3)


def test_a_raised_cap_brings_a_source_back(folders):
    first = OnlineReader(folders, 9, "exp3", weights=EVEN, max_epochs={"tiny": 1})
    take(first, 4)
    second = OnlineReader(folders, 9, "exp3", weights=EVEN, max_epochs={"tiny": 2})
    second.load_state_dict(first.state_dict())
    assert sorted(row for name, row in take(second, 4) if name == "tiny") == [0, 1, 2]


def test_another_method_keeps_the_cursors_and_says_so(folders, caplog):
    first, second = OnlineReader(folders, 8), OnlineReader(folders, 8, "exp3")
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert take(second, 3) == take(first, 3)
    assert "'exp3' starts afresh" in caplog.text


def test_a_source_with_other_rows_is_refused_with_both_identities(folders, tmp_path):
    state = OnlineReader(folders, 8).state_dict()
    other = OnlineReader(folders | {"chat": make_dataset(tmp_path / "chat", [5] * 40, prompt=2)}, 8)
    old, new = (found["sources"]["chat"]["identity"] for found in (state, other.state_dict()))
    with pytest.raises(DataError, match=f"'chat' has other rows.*{old} and is {new}"):
        other.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["settings"].update(seed=3), "saved with seed=3"),
        (lambda state: state["settings"].update(pack_length=64), "saved with pack_length=64"),
        (
            lambda state: state["sources"].update(gone=state["sources"]["web"]),
            "'gone', which this reader lacks",
        ),
        (lambda state: state["sources"]["web"].update(cursor=[0, 0, 70]), "damaged"),
        (lambda state: state.update(pending="[3]"), "damaged"),
        (lambda state: state.pop("sources"), "doesn't fit"),
        (lambda state: state.update(format_version=3), "Upgrade mixprep"),
    ],
)
def test_a_state_that_would_mean_other_rows_is_refused(folders, change, message):
    reader = OnlineReader(folders, 8)
    state = reader.state_dict()
    change(state)
    with pytest.raises(DataError, match=message):
        reader.load_state_dict(state)
