"""dedup on a log of API calls, in which a conversation is the start of another."""

import random
from collections import Counter
from itertools import permutations

import pytest

from mixprep import inspect, table
from tests.factories import SMOL, TEMPLATE
from tests.recipes.chat.stock import SOURCES


def call(name, answers, system=None, answer="Answer {name}{n}."):
    messages = [{"role": "system", "content": system}] if system else []
    for n in range(answers):
        messages.append({"role": "user", "content": f"Question {name}{n}?"})
        messages.append({"role": "assistant", "content": answer.format(name=name, n=n)})
    return {"messages": messages}


def kept_lines(result):
    return sorted(set(table(result["path"])["line"]))


@pytest.fixture
def keys(tiny):
    return {"tokenizer": str(tiny), "chat_template": TEMPLATE}


@pytest.mark.parametrize("dedup", [True, "near"])
@pytest.mark.parametrize("form", ["raw", "plain", "each", "all", "qwen3", "gptoss"])
def test_only_the_longest_of_each_branch_stays(bench, keys, dedup, form):
    branch = call("a", 2)
    branch["messages"][-1]["content"] = "Something else entirely."
    rows = [call("a", 1), call("a", 3), call("a", 2), call("b", 1), call("b", 2, "Be brief."), branch]
    bench.raw("log.jsonl", rows)
    source = {"raw": {}, "plain": keys}.get(form)
    if form in ("each", "all"):
        source = keys | {"train_on": form}
    if source is None:
        source = {"tokenizer": SMOL, "chat_template": SOURCES[form]}
        if form == "gptoss":
            source["chat_template"] = source["chat_template"].replace("<|end|>", "<|im_end|>")
            source["chat_template"] = source["chat_template"].replace("<|return|>", "<|endoftext|>")
    result = bench.mix({"path": "log.jsonl"} | source, dedup=dedup)
    ledger = {
        row["line"]: (row["reason"], row["detail"]) for row in inspect(result["path"], dropped=True)["rows"]
    }
    assert ledger == dict.fromkeys([1, 3], ("prefix", "the start of log: log.jsonl, line 2"))
    assert kept_lines(result) == [2, 4, 5, 6]


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("template", "kept"), [(TEMPLATE, [1, 2]), (SOURCES["qwen3"], [0, 1, 2])], ids=["plain", "qwen3"]
)
def test_rows_that_train_every_token_are_judged_alike_in_any_order(bench, tiny, order, template, kept):
    """Qwen gives only the last answer a think block, so the longer one doesn't train that of the shorter."""
    rows = [call("a", 1), call("a", 3), call("b", 1)]
    bench.raw("log.jsonl", [rows[number] for number in order])
    tokenizer = str(tiny) if template == TEMPLATE else SMOL
    source = {"path": "log.jsonl", "train_on": "all", "tokenizer": tokenizer, "chat_template": template}
    assert sorted(order[line - 1] for line in kept_lines(bench.mix(source, dedup=True))) == kept


def test_nothing_goes_that_the_longer_one_does_not_train(bench, keys):
    bench.raw(
        "last.jsonl", [call("a", 1), call("a", 2), call("b", 1, answer="Yes."), call("b", 2, answer="Yes.")]
    )
    assert kept_lines(bench.mix({"path": "last.jsonl", "train_on": "last"} | keys, dedup=True)) == [
        1,
        2,
        3,
        4,
    ]
    masked = call("a", 3)
    masked["messages"][1]["weight"] = 0
    bench.raw("masked.jsonl", [call("a", 1), masked])
    assert kept_lines(bench.mix({"path": "masked.jsonl"} | keys, dedup=True)) == [1, 2]
    bench.raw("kto.jsonl", [call("a", n) | {"label": True} for n in (1, 2)])
    for source in ({}, keys):
        assert kept_lines(bench.mix({"path": "kto.jsonl"} | source, dedup=True)) == [1, 2]


def test_a_longer_one_that_is_not_trained_takes_nothing(bench, keys):
    bench.raw("short.jsonl", [call("a", 1) | {"ok": True}, call("a", 2) | {"ok": False}])
    bench.raw("long.jsonl", [call("a", 3), call("b", 1), call("c", 1)])
    short, idle = {"path": "short.jsonl", "where": "ok"}, {"path": "long.jsonl", "rows": 0, "holdout_rows": 1}
    assert kept_lines(bench.mix(short, idle, dedup=True, **keys)) == [1]


@pytest.mark.parametrize("seed", range(4))
def test_each_answer_is_kept_once_and_each_line_is_kept_or_in_the_ledger(bench, keys, seed):
    chance = random.Random(seed)
    longest = {f"d{n}": chance.randint(1, 5) for n in range(25)}
    rows = [call(name, n + 1) for name, turns in longest.items() for n in range(turns)]
    rows += [*chance.sample(rows, 5), call("loop", 1, answer="Again and again. " * 20)]
    rows = [row | {"score": chance.random()} for row in chance.sample(rows, len(rows))]
    bench.raw("a.jsonl", rows[:40])
    bench.raw("b.jsonl", rows[40:])
    sources = [{"path": f"{name}.jsonl", "where": "repetition < 0.9"} for name in "ab"]
    config = {"dedup": chance.choice([True, "near"]), "shard_bytes": chance.choice([900, 1 << 20])}
    result = bench.mix(*sources, order_by="score", **config, **keys)
    ledger = inspect(result["path"], dropped=True)
    kept = [
        line - 1 + 40 * (file == "b.jsonl") for file, line in table(result["path"])[["file", "line"]].values
    ]
    gone = [row["line"] - 1 + 40 * (row["file"] == "b.jsonl") for row in ledger["rows"]]
    assert sorted(kept + gone) == list(range(len(rows)))
    answers = Counter(message["content"] for at in kept for message in rows[at]["messages"][1::2])
    assert answers == {f"Answer {name}{n}.": 1 for name, turns in longest.items() for n in range(turns)}
    counted = sum((Counter(source["tally"]["dropped"]) for source in result["mixture"]["sources"]), Counter())
    assert counted == ledger["reasons"] and counted["where"] == 1 and counted["prefix"] == len(rows) - 31
