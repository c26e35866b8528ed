import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from mixprep import DataError, OptionError
from mixprep.weighting import make_policy

# Made-up losses, and the weights that the code of Albalak et al. computes from them.
RUNS = [json.loads(line) for line in Path(__file__).with_name("original_runs.jsonl").read_text().splitlines()]
LEARNING = ["ema", "exp3", "smoothed_mean", "smoothed_softmax", "validation"]
START = {"web": 0.5, "code": 0.3, "math": 0.2}
LOSSES = {"web": 3.0, "code": 1.0, "math": 2.0}


def assert_shares(weights):
    assert all(0 <= weight <= 1 for weight in weights.values())
    assert sum(weights.values()) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("run", RUNS, ids=[run["method"] for run in RUNS])
def test_matches_the_original_code(run, resumed):
    policy = make_policy(run["method"], run["initial"], **run["options"])
    assert len(run["updates"]) == 40
    for update in run["updates"]:
        if resumed:
            state = json.loads(json.dumps(policy.state_dict(), sort_keys=True))
            policy = make_policy(run["method"], run["initial"], **run["options"])
            policy.load_state_dict(state)
        assert policy.update(update["step"], update["losses"]) == pytest.approx(update["weights"], abs=1e-9)


def test_static_only_normalises():
    assert make_policy("static", {"a": 3, "b": 1}).update(5, {"a": 9.0}) == {"a": 0.75, "b": 0.25}


def test_ema_starts_from_the_weights_as_given():
    assert make_policy("ema", {"a": 6, "b": 2}).update(3, {"a": 2.0}) == pytest.approx(
        {"a": 4 / 6, "b": 2 / 6}
    )


def test_weights_change_only_after_warmup_and_at_multiples():
    policy = make_policy("smoothed_mean", START, warmup_steps=20, update_every=10)
    seen = [policy.weights] + [policy.update(step, LOSSES) for step in range(1, 51)]
    assert [step for step in range(1, 51) if seen[step] != seen[step - 1]] == [30, 40, 50]


@pytest.mark.parametrize(("accumulate", "score"), [(False, 0.0), (True, 2 * 3.0 / 10 / 0.5)])
def test_accumulate_decides_whether_losses_between_updates_count(accumulate, score):
    policy = make_policy("exp3", START, update_every=10, accumulate=accumulate)
    for step in (8, 9):
        assert policy.update(step, {"web": 3.0}) == START
    assert policy.metrics()["score/web"] == pytest.approx(score)


@pytest.mark.parametrize("method", LEARNING)
def test_a_source_at_zero_takes_no_part(method):
    with_zero, without = make_policy(method, START | {"off": 0}), make_policy(method, START)
    for step in range(5, 100, 5):
        assert with_zero.update(step, LOSSES | {"off": 9.0}) == without.update(step, LOSSES) | {"off": 0}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("method", LEARNING)
def test_a_non_finite_loss_is_skipped_with_a_warning(method, bad, caplog):
    policy, clean = make_policy(method, START), make_policy(method, START)
    assert policy.update(10, {"web": bad}) == START
    assert policy.update(20, LOSSES | {"web": bad}) == clean.update(20, {"code": 1.0, "math": 2.0})
    assert "step 20: skipped the loss of 'web'" in caplog.text


@pytest.mark.parametrize("spike", [1e4, 1.7e308, 0.0, -1e4])
@pytest.mark.parametrize("method", LEARNING)
def test_extreme_losses_overflow_nothing(method, spike):
    policy = make_policy(method, START)
    for step in range(1, 60):
        assert_shares(
            policy.update(step, dict.fromkeys(START, spike) if step % 7 == 1 else LOSSES | {"web": spike})
        )
    json.dumps([policy.state_dict(), policy.metrics()], allow_nan=False)


@pytest.mark.parametrize("method", LEARNING)
def test_scores_of_a_million_steps_overflow_nothing(method):
    policy = make_policy(method, START)
    policy.update(1, LOSSES)
    # No rule adds more than loss / 10 / floor in a step, and the floor stays above 1e-4.
    policy.load_state_dict(policy.state_dict() | {"scores": {"web": 1e6 * 3e3, "code": 1e6, "math": 1.0}})
    for step in range(10**6, 10**6 + 5):
        weights = policy.update(step, LOSSES)
        assert_shares(weights)
    assert weights["web"] > 0.99


def test_equal_validation_losses_favour_nobody():
    policy = make_policy("validation", START)
    assert policy.update(50, dict.fromkeys(START, 2.0)) == pytest.approx(dict.fromkeys(START, 1 / 3))


def test_validation_warns_once_of_a_missing_source(caplog):
    policy = make_policy("validation", START)
    for step in (10, 20):
        policy.update(step, {"web": 2.0, "code": 1.0})
    assert caplog.text.count("got none for 'math'") == 1


def test_set_weights_turns_a_source_off_and_on_again():
    policy = make_policy("exp3", START)
    policy.update(10, LOSSES)
    policy.set_weights({"web": 0, "code": 3, "math": 1})
    assert policy.weights == {"web": 0, "code": 0.75, "math": 0.25}
    assert policy.update(11, LOSSES)["web"] == 0
    policy.set_weights(START)
    metrics = policy.metrics()
    assert metrics["score/web"] == pytest.approx((metrics["score/code"] + metrics["score/math"]) / 2)
    assert metrics["weight/web"] == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_policy("exp", START), "Did you mean 'exp3'"),
        (lambda: make_policy("exp3", START, warmup_step=3), "Did you mean 'warmup_steps'"),
        (lambda: make_policy("exp3", START, update_every=0), "update_every is 0"),
        (lambda: make_policy("exp3", START, smoothing=1), "smoothing is 1"),
        (lambda: make_policy("exp3", {}), "the sum is 0"),
        (lambda: make_policy("exp3", {"a": 0}), "the sum is 0"),
        (lambda: make_policy("exp3", {"a": -1, "b": 2}), "the weight of 'a' is -1"),
        (lambda: make_policy("exp3", {"a": math.nan}), "the weight of 'a' is nan"),
        (lambda: make_policy("static", START).update(1, {"wbe": 1.0}), "no source 'wbe'. Did you mean 'web'"),
        (lambda: make_policy("exp3", START).update(0, LOSSES), "count from 1"),
        (lambda: make_policy("exp3", START).update(1, 3.2), "one number by source"),
        (lambda: make_policy("exp3", START).set_weights({"web": 1}), "'code' has no weight"),
    ],
)
def test_bad_calls_name_the_fix(call, message):
    with pytest.raises(OptionError, match=message):
        call()


def test_a_state_of_another_method_or_a_later_release_is_refused():
    state = make_policy("ema", START).state_dict()
    with pytest.raises(DataError, match="method 'ema'"):
        make_policy("exp3", START).load_state_dict(state)
    with pytest.raises(DataError, match="Upgrade mixprep"):
        make_policy("ema", START).load_state_dict(state | {"format_version": 99})


def test_policies_import_nothing_heavy():
    code = "import sys, mixprep.weighting; print({'torch', 'pyarrow', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
