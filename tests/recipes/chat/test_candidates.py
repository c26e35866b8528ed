"""From a list of scored answers to the best one, or to a pair."""

import json
import random
from collections import Counter

import pytest

from mixprep.dataset.ledger import read_ledger
from mixprep.recipes.chat.recipes import ChatRecipe, PreferenceRecipe
from mixprep.remote.opening import open_dataset
from tests.factories import SMOL, stored_lines, stored_rows, write_jsonl
from tests.inputs.writers import FORMATS
from tests.recipes.chat.samples import assistant, user
from tests.recipes.chat.stock import SOURCES

END = "<|im_end|>"
TEXTS = ["Wood.", "Tin.", "Cheese."]
SCORES = [5, 9, 2]


def objects(key="response", scores=SCORES, wrap=str):
    return [{key: wrap(text), "score": score} for text, score in zip(TEXTS, scores, strict=True)]


ULTRAFEEDBACK = {
    "source": "made_up",
    "models": ["a", "b", "c"],
    "gens": [
        {"model": "a", "critique": "Fine.", "response": text, "annotations": {"honesty": {"Rating": rating}}}
        for text, rating in zip([*TEXTS, "Air."], ["3", "5", "1", "N/A"], strict=True)
    ],
    "correct_answers": ["None"],
    "incorrect_answers": ["None"],
}
OPENR1 = {
    "solution": "A worked solution.",
    "answer": "tin",
    "gens": ["Cheese.", "Tin is", "Tin or", "Tin."],
    "correctness_math_verify": [False, True, True, True],
    "correctness_llama": [False, False, True, True],
    "finish_reasons": ["stop", "length", None, "stop"],
    "is_reasoning_complete": [True, True, False, True],
    "messages": [user("Metal?"), assistant("Tin is")],
}


@pytest.mark.parametrize(
    ("row", "score"),
    [
        (ULTRAFEEDBACK, "annotations.honesty.Rating"),
        (OPENR1, "correctness_math_verify"),
        ({"gens": objects()}, None),
        ({"gens": objects(), "score": 7}, "score desc"),
        ({"gens": json.dumps(objects("text"))}, None),
        ({"gens": [each | {"answer": "42"} for each in objects("text")]}, None),
        ({"gens": [each | {"role": "assistant"} for each in objects("content")]}, None),
        ({"gens": objects("message", wrap=assistant)}, None),
        ({"gens": objects("messages", wrap=lambda text: [user("Metal?"), assistant(text)])}, None),
        ({"gens": objects("response", wrap=lambda text: {"choices": [{"text": text}]})}, None),
        ({"gens": {"text": TEXTS, "score": SCORES}}, None),
        ({"gens": TEXTS, "rank": [2, 1, 3]}, "rank ASC"),
        ({"gens": TEXTS, "rank": [1, 0, 2]}, "rank ASC"),
        ({"gens": TEXTS, "score": ["9", "10", "-1.5"]}, None),
        ({"gens": [None, "Air.", *TEXTS, None], "score": [99, float("nan"), *SCORES, -99]}, None),
        ({"gens": ["", "<think>\nHm", *TEXTS], "score": [99, 98, *SCORES]}, None),
        ({"gens": [{"text": "Tin is", "score": 99, "finish_reason": "length"}, *objects("text")]}, None),
    ],
    ids=range(17),
)
def test_the_best_sound_answer_is_chosen_and_the_worst_rejected(prepare, row, score):
    rows, options = [{"problem": "Metal?"} | row], {"candidates": "gens", "score": score}
    for recipe, spelled in [
        (ChatRecipe, {"answer": "Tin."}),
        (PreferenceRecipe, {"chosen": "Tin.", "rejected": "Cheese."}),
    ]:
        made = prepare(rows, recipe=recipe, **options)
        assert (made.causes, made.warnings) == ([], [])
        assert (
            made.prepared.columns == prepare([{"prompt": "Metal?"} | spelled], recipe=recipe).prepared.columns
        )


@pytest.mark.parametrize(
    ("texts", "scores", "of_chat", "of_pair"),
    [
        (TEXTS, [3, 3, 3], None, "small_margin"),
        (TEXTS, [0.3, 0.2, 0.15], None, "small_margin"),
        (TEXTS, [0.3, 0.2, 0.1], None, None),
        (TEXTS, [-3, -1, -2], None, None),
        (["Tin."], [1], None, "small_margin"),
        (TEXTS, [False] * 3, "no_right_answer", "small_margin"),
        (["<think>\nHm", "Wood."], [1, 0], "no_right_answer", "small_margin"),
        (["Tin.", "<think>\nHm"], [1, 0], None, None),
        (["<think>\nHm", " "], [2, 1], "cut_off", "cut_off"),
        ([None, None], [2, 1], "empty_answer", "empty_answer"),
        ([], [], "empty_answer", "empty_answer"),
        (TEXTS, [None, "N/A", None], "no_score", "no_score"),
        (["Tin.", "Tin."], [2, 1], None, "identical_pair"),
    ],
)
def test_rows_with_nothing_to_choose_are_dropped(prepare, texts, scores, of_chat, of_pair):
    rows = [{"prompt": "Metal?", "gens": texts, "score": scores}]
    chat = prepare(rows, candidates="gens").prepared
    pair = prepare(rows, recipe=PreferenceRecipe, candidates="gens", min_margin=0.2).prepared
    assert chat.bad == pair.bad == []
    assert [next(iter(made.dropped), None) for made in (chat, pair)] == [of_chat, of_pair]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"gens": TEXTS, "score": [1, 2]}, "score: it must be a list with a score for each of the 3"),
        ({"gens": 3}, "gens: it must be a list"),
        ({}, "gens: it is missing"),
        ({"gens": objects("reply")}, "gens: no answer has a known key. They have reply"),
    ],
)
def test_rows_that_are_refused(prepare, row, cause):
    [found] = prepare([{"prompt": "Metal?"} | row], candidates="gens").causes
    assert found.startswith(cause)


def test_only_the_answer_is_trained_with_its_reasoning_and_other_keys_are_named_as_unread(prepare):
    gens = [each | {"reasoning": f"Is it {each['reply']}", "model": "a"} for each in objects("reply")]
    history = [{"role": role, "reply": "Hi"} for role in ("user", "assistant", "user")]
    options = {"template": SOURCES["qwen3"], "message_keys": ("content=reply",)}
    made = prepare([{"messages": history, "gens": gens}], candidates="gens", **options)
    assert made.trained == [[f"<think>\nIs it Tin.\n</think>\n\nTin.{END}"]]
    assert (made.prepared.unread, made.warnings) == (["gens.model"], [])


def test_broken_answers_can_be_kept(prepare):
    row = {
        "prompt": "Metal?",
        "gens": ["Tin is", "Tin."],
        "score": [2, 1],
        "finish_reason": ["length", "stop"],
    }
    assert prepare([row], candidates="gens", keep_broken=True).trained == [[f"Tin is{END}"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--candidates", "gen"], "Did you mean 'gens'"),
        (["--candidates", "gens", "--score", "scor"], "Did you mean 'score'"),
        (["--candidates", "gens", "--recipe", "prompt"], "candidates is for preference and chat"),
        (["--candidates", "gens", "--recipe", "chat", "--min-margin", 1], "min_margin is for preference"),
        (["--recipe", "chat", "--score", "score"], "--score needs --candidates"),
    ],
)
def test_options_that_cannot_be_meant(tokenize, tmp_path, flags, message):
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Metal?", "gens": objects()}])
    assert message in tokenize(path, *flags, tokenizer=SMOL, status=2).err


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_every_format_gives_the_same(tokenize, tmp_path, format):
    rows = [{"problem": "Metal?"} | OPENR1]
    flags = ["--candidates", "gens", "--score", "correctness_math_verify", "--min-margin", 1]
    expected = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), *flags, tokenizer=SMOL, out="expected")
    if format == "csv":
        rows = [
            {key: value if isinstance(value, str) else json.dumps(value) for key, value in rows[0].items()}
        ]
    (tmp_path / f"in.{format}").write_bytes(FORMATS[format](rows))
    made = tokenize(tmp_path / f"in.{format}", *flags, tokenizer=SMOL)
    assert (stored_rows(made.path), made.json["warnings"]) == (stored_rows(expected.path), [])
    assert made.json["recipe"] == "preference"


@pytest.mark.parametrize("seed", range(4))
def test_each_line_is_stored_or_in_the_ledger(tokenize, tmp_path, seed):
    draw = random.Random(seed)

    def text():
        return draw.choice(
            [None, "", "<think>\nHm", "<|im_end|>?", *("word " * n + "." for n in (1, 2, 9, 40))]
        )

    def row():
        count = draw.randrange(4)
        turns = [message(text() or "") for _ in range(count) for message in (user, assistant)]
        scores = draw.choices([None, 0, 1, 2.5], k=count + (draw.random() < 0.1))
        return {"messages": turns, "ask": text(), "gens": [text() for _ in range(count)], "score": scores}

    flags = [
        ["--candidates", "gens", "--prompt-format", "Q: {ask}", "--overlong", "truncate"],
        ["--candidates", "gens", "--min-margin", 1.5, "--overlong", "drop-oldest-turns"],
        ["--overlong", "drop-last-turns"],
        ["--overlong", "drop-last-turns", "--train-on", "each", "--tools", '[{"name": "brew"}]'],
    ][seed]
    flags += [
        "--system",
        "Be kind.",
        "--chat-template",
        SOURCES["qwen3"],
        "--max-length",
        [50, 50, 50, 170][seed],
    ]
    path = write_jsonl(tmp_path / "in.jsonl", [row() for _ in range(150)])
    made = tokenize(
        path, *flags, "--on-error", "skip", "--max-errors", 1, "--shard-bytes", 9000, tokenizer=SMOL
    )
    summary = made.json["splits"]["train"]
    entries = [entry for batch in read_ledger(open_dataset(made.path)) for entry in batch.to_pylist()]
    assert Counter(entry["reason"] for entry in entries) == summary["dropped"] and len(summary["dropped"]) > 2
    lines = stored_lines(made.path) + [entry["line"] for entry in entries]
    assert set(lines) == set(range(1, 151))
    assert len(lines) == 150 + summary["counts"].get("extra_rows_from_splitting", 0)
