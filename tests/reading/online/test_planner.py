import json
import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from mixprep import OnlineReader, OptionError
from mixprep.weighting import Schedule, make_policy
from mixprep.weighting.history import read_history
from tests.reading.online.runs import made_up_losses, take

ONLY = {name: {"web": 0, "chat": 0, "tiny": 0} | {name: 1} for name in ("web", "chat", "tiny")}


class Hardest:
    """A user's policy: all weight on the source with the highest loss so far."""

    def __init__(self):
        self.worst = np.zeros(3)

    def update(self, step, losses):
        self.worst = np.maximum(self.worst, [losses.get(name, 0) for name in ONLY])
        return list(ONLY.values())[self.worst.argmax()]

    def state_dict(self):
        return {"worst": self.worst}

    def load_state_dict(self, state):
        self.worst = np.array(state["worst"])


def sources_of(reader, steps=1):
    return {name for name, _ in take(reader, steps)}


@pytest.mark.parametrize("delay", [1, 2, 5])
def test_a_report_takes_effect_delay_steps_later(folders, delay):
    reader = OnlineReader(folders, 4, Hardest(), weights=ONLY["web"], delay=delay)
    take(reader, 3)
    reader.report(3, {"chat": 2.0})
    assert [sources_of(reader) for _ in range(delay)] == [{"web"}] * (delay - 1) + [{"chat"}]
    assert json.loads(reader.state_dict()["policy"]) == {"worst": [0, 2, 0]}


def test_the_stream_is_the_same_whenever_the_reports_come(folders):
    def stream(moments, look):
        reader, rows = OnlineReader(folders, 16, "smoothed_mean", delay=3), []
        for step in range(1, 31):
            rows += take(reader, 1)
            assert not look or sum(reader.weights.values()) == pytest.approx(1)
            for reported in moments(step):
                reader.report(reported, made_up_losses(reported) or {})
        return rows

    prompt = stream(lambda step: [step], look=False)
    assert stream(lambda step: [step - 2] if step > 2 else [], look=True) == prompt
    assert stream(lambda step: [step, step - 1, step - 2] if step % 3 == 0 else [], look=True) == prompt
    assert stream(lambda step: [], look=False) != prompt


def test_a_missing_or_non_finite_report_changes_nothing(folders, caplog):
    reader, static = OnlineReader(folders, 8, "exp3"), OnlineReader(folders, 8)
    for step in range(1, 9):
        assert take(reader, 1) == take(static, 1)
        if step % 2:
            reader.report(step, {"web": math.nan})
            json.dumps(reader.state_dict(), allow_nan=False)
    assert caplog.text.count("skipped the loss of 'web'") == 4


@pytest.mark.parametrize(
    ("step", "losses", "message"),
    [
        (2, {"web": 1}, "step 2 is late.*delay=3"),
        (5, {"web": 1}, "step 5 is not read yet"),
        (4, {"web": 1}, "step 4 has been reported already"),
        (3, {"cat": 1}, "no source 'cat'. Did you mean 'chat'"),
    ],
)
def test_bad_reports_are_refused_and_change_nothing(folders, step, losses, message):
    reader = OnlineReader(folders, 4, "exp3", delay=2)
    take(reader, 4)
    reader.report(4, {"chat": 1})
    before = reader.state_dict()
    with pytest.raises(OptionError, match=message):
        reader.report(step, losses)
    assert reader.state_dict() == before


def test_the_weights_are_the_policys_and_the_draw_follows_them(folders):
    reader = OnlineReader(folders, 16, "smoothed_mean", smoothing=0.5, warmup_steps=3)
    policy, promised, drawn = (
        make_policy("smoothed_mean", reader.weights, smoothing=0.5, warmup_steps=3),
        Counter(),
        Counter(),
    )
    for batch in islice(reader, 100):
        assert {key: reader.metrics()[key] for key in policy.metrics()} == pytest.approx(policy.metrics())
        promised.update({name: 16 * weight for name, weight in policy.weights.items()})
        drawn.update(batch["sources"].tolist())
        if losses := made_up_losses(batch["step"]):
            reader.report(batch["step"], losses)
            policy.update(batch["step"], losses)
    assert drawn == pytest.approx(promised, abs=1)
    assert drawn["chat"] > drawn["web"] > drawn["tiny"]


def test_a_policy_made_apart_may_list_the_sources_in_any_order(folders):
    weights = {"tiny": 1, "chat": 2, "web": 5}
    made, named = (
        OnlineReader(folders, 8, make_policy("exp3", weights)),
        OnlineReader(folders, 8, "exp3", weights=weights),
    )
    for step in range(1, 30):
        assert take(made, 1) == take(named, 1)
        for reader in (made, named):
            reader.report(step, {"web": 9.0, "tiny": 1.0})


def test_bounds_hold_whatever_the_policy_wants(folders):
    reader = OnlineReader(folders, 10, "ema", bounds={"chat": (0, 0.4), "tiny": (0.2, 1)})
    for batch in islice(reader, 20):
        reader.report(batch["step"], {"chat": 100.0, "web": 1.0, "tiny": 0.001})
    assert reader.weights == pytest.approx({"web": 0.4, "chat": 0.4, "tiny": 0.2})
    assert Counter(name for name, _ in take(reader, 10)) == pytest.approx(
        {"web": 40, "chat": 40, "tiny": 20}, abs=1
    )


def test_a_source_that_has_ended_leaves_the_policy(folders):
    reader = OnlineReader(folders, 10, "smoothed_mean", max_epochs={"tiny": 1})
    for batch in islice(reader, 200):
        reader.report(batch["step"], {"tiny": 30.0, "chat": 3.0, "web": 1.0})
    assert reader.weights["tiny"] == 0 and reader.weights["chat"] > 0.8


def test_set_weights_holds_from_the_next_step_even_in_the_middle_of_one(folders):
    reader = OnlineReader(folders, 4, "exp3", weights=ONLY["web"], micro_batches=2, delay=4)
    batches = iter(reader)
    next(batches)
    reader.set_weights(ONLY["chat"])
    assert reader.weights == ONLY["chat"]
    assert [set(batch["sources"]) for batch in islice(batches, 3)] == [{"web"}, {"chat"}, {"chat"}]
    reader.report(2, {"web": 9.0, "chat": 1.0})
    assert sources_of(reader, 10) == {"chat"}


def test_a_schedule_needs_no_reports_and_has_no_delay(folders):
    reader = OnlineReader(folders, 4, Schedule({1: ONLY["web"], 3: ONLY["tiny"], 4: ONLY["chat"]}), delay=3)
    assert [sources_of(reader) for _ in range(5)] == [{"web"}, {"web"}, {"tiny"}, {"chat"}, {"chat"}]
    with pytest.raises(OptionError, match="a Schedule decides"):
        reader.set_weights(ONLY["web"])


def test_bad_weights_from_a_users_policy_are_named(folders):
    policy = Hardest()
    policy.update = lambda step, losses: ONLY["web"] | {"chat": math.nan}
    reader = OnlineReader(folders, 4, policy)
    take(reader, 1)
    reader.report(1, {"web": 1.0})
    with pytest.raises(OptionError, match="the policy's weights at step 1: the weight of 'chat' is nan"):
        take(reader, 1)


def test_rank_0_writes_the_history_of_the_run_that_counts(folders, tmp_path):
    def train(rank, steps, state=None):
        reader = OnlineReader(folders, 8, "ema", rank, 2, history=tmp_path / f"{rank}.jsonl", update_every=2)
        if state:
            reader.load_state_dict(state)
        for batch in islice(reader, steps):
            reader.report(batch["step"], {"web": 2.0} if batch["step"] % 2 == 0 else {})
        return reader

    train(1, 5)
    assert not (tmp_path / "1.jsonl").exists()
    checkpoint = train(0, 4).state_dict()
    train(0, 9, checkpoint)
    metrics = train(0, 3, checkpoint).metrics()
    entries = read_history(tmp_path / "0.jsonl")
    assert [(entry.step, entry.losses) for entry in entries] == [(1, {})] + [
        (s, {"web": 2.0}) for s in (3, 5, 7)
    ]
    assert sum(entries[-1].drawn.values()) == 7 * 8
    assert entries[-1].weights == {name: metrics[f"weight/{name}"] for name in folders}
    assert entries[-1].epochs["web"] == entries[-1].drawn["web"] / 70


def test_a_history_at_a_url_is_refused_before_the_first_step(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OptionError, match="only to a local file"):
        OnlineReader(folders, 4, history="memory://run/weights.jsonl")
    assert list(tmp_path.iterdir()) == []
