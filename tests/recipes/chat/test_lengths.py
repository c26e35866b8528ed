from itertools import chain

import pytest

from mixprep.errors import OptionError
from mixprep.recipes.chat.recipes import PreferenceRecipe
from mixprep.recipes.chat.template import Template
from tests.recipes.chat.samples import BREW, TOOL_TEMPLATE, assistant, call, chatml, result, system, user
from tests.recipes.chat.stock import SOURCES

SHORT = {"prompt": "Hi", "completion": "Yes"}
LONG_PROMPT = {"prompt": " word" * 200, "completion": "Yes"}
LONG_ANSWER = {"prompt": "Hi", "completion": "Yes" + " word" * 200}


def test_overlong_rows_are_dropped_by_default(prepare):
    made = prepare([LONG_PROMPT, SHORT, LONG_ANSWER], template=chatml(), max_length=32)
    assert (made.prepared.kept.tolist(), made.prepared.dropped) == ([1], {"overlong": 2})


def test_truncation_drops_a_row_with_nothing_left_to_train(prepare):
    made = prepare([LONG_PROMPT, SHORT, LONG_ANSWER], template=chatml(), max_length=32, overlong="truncate")
    assert made.prepared.dropped == {"nothing_to_train": 1}
    assert made.prepared.counts == {"truncated": 1, "lost_end_marker": 1}
    assert made.column("length")[1] == 32
    assert made.trained[1][0].startswith("Yes word")


def test_the_limit_is_inclusive_and_a_cut_after_the_end_marker_loses_none(prepare):
    [length] = prepare([SHORT]).column("length")
    assert prepare([SHORT], max_length=length).column("length") == [length]
    assert prepare([SHORT], max_length=length - 1, overlong="truncate").prepared.counts == {"truncated": 1}


def test_dropping_the_oldest_turns_keeps_the_first_exchange_and_all_that_fits(prepare):
    turns = [say for n in range(9) for say in (user(f"Ask {n}?"), assistant(f"Say {n}.", weight=n % 2))]
    endings = [{"messages": [system("Be kind."), *turns[:2], *turns[start:]]} for start in range(2, 16, 2)]
    whole = prepare(endings)
    for row, length in enumerate(whole.column("length")):
        made = prepare(endings[:1], max_length=length + 1, overlong="drop-oldest-turns")
        assert made.column("labels") == [whole.column("labels")[row]]
        assert made.prepared.counts == ({"truncated": 1} if row else {})
    made = prepare([endings[0], LONG_ANSWER], max_length=20, overlong="drop-oldest-turns")
    assert made.prepared.dropped == {"overlong": 2}


def step(number):
    return [
        assistant("", tool_calls=[call("look", {"n": number})]),
        result(f"Seen {number}." + " word" * 20, "look"),
    ]


def test_an_agent_keeps_its_task_and_its_latest_steps(prepare):
    task, steps, options = user("Mend the gate."), [step(n) for n in range(9)], {"template": TOOL_TEMPLATE}
    shorter = prepare([{"messages": [task, *steps[7], *steps[8], assistant("Done.")]}], **options)
    row = {"messages": [task, *chain.from_iterable(steps), assistant("Done.")]}
    made = prepare([row], max_length=shorter.column("length")[0] + 5, overlong="drop-oldest-turns", **options)
    assert made.column("labels") == shorter.column("labels")


def test_an_answer_whose_steps_are_dropped_is_only_context(prepare):
    messages = [
        user("Tide?"),
        *step(0),
        *step(1),
        assistant("At six."),
        user("Thanks."),
        assistant("Welcome."),
    ]
    made = prepare(
        [{"messages": messages}], template=TOOL_TEMPLATE, max_length=50, overlong="drop-oldest-turns"
    )
    assert "Tide?" in made.texts[0] and "At six." in made.texts[0] and "Seen" not in made.texts[0]
    assert made.trained == [["Welcome.<|im_end|>"]]


def test_the_first_request_outlasts_its_answer_and_is_never_dropped(prepare):
    long = " word" * 99
    rows = [
        [user("Task."), assistant(long), user("Go."), assistant("Yes")],
        [user(long), assistant("Hm.")] * 2,
    ]
    made = prepare([{"messages": row} for row in rows], max_length=70, overlong="drop-oldest-turns")
    assert "Task." in made.texts[0] and made.prepared.drops == {"overlong": [1]}


@pytest.mark.parametrize("overlong", ["drop", "truncate", "drop-oldest-turns"])
@pytest.mark.parametrize("train_on", ["each", "auto"])
def test_rows_that_cannot_fit_are_counted_and_not_rendered(prepare, monkeypatch, train_on, overlong):
    def run(turns):
        messages = [
            message
            for n in range(turns)
            for message in (
                user(f"What is {n} and one more?"),
                assistant("Hard to say.", reasoning_content=f"Hm {n}."),
            )
        ]
        options = {
            "template": SOURCES["qwen3"],
            "train_on": train_on,
            "max_length": 100,
            "overlong": overlong,
        }
        sizes.clear()
        return prepare([{"messages": messages}], **options), sum(sizes)

    sizes, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: sizes.append(len(given[1])) or render(*given))
    (few, few_printed), (many, many_printed) = run(20), run(80)
    assert many_printed < 5 * few_printed
    assert len(many.prepared.kept) + sum(many.prepared.dropped.values()) == 80
    monkeypatch.setattr("mixprep.recipes.chat.recipes._FEW_TURNS", 99)
    assert (few.column("labels"), few.prepared.drops) == (
        (slow := run(20)[0]).column("labels"),
        slow.prepared.drops,
    )


def test_conversations_are_never_split(prepare):
    with pytest.raises(OptionError, match="split doesn't suit"):
        prepare([SHORT], max_length=8, overlong="split")


def exchanges(count, **keys):
    return [turn for n in range(count) for turn in (user(f"Ask {n}."), assistant(f"Say {n}.", **keys))]


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("train_on", ["auto", "all"])
def test_dropping_last_turns_keeps_the_most_whole_exchanges_that_fit(prepare, copies, train_on):
    starts = prepare([{"messages": exchanges(n)} for n in range(1, 10)], train_on=train_on)
    limit = starts.column("length")[5]
    chats = [exchanges(2), exchanges(7), exchanges(9), [user("word " * limit), *exchanges(2)[1:]]]
    rows = [{"messages": chat} for chat in chats for _ in range(copies)]
    for max_length, last in ((limit, 5), (limit - 1, 4)):
        made = prepare(rows, max_length=max_length, overlong="drop-last-turns", train_on=train_on)
        for name in ("input_ids", "labels"):
            assert made.column(name) == [
                starts.column(name)[n] for n in (1, last, last) for _ in range(copies)
            ]
        assert (made.prepared.counts, made.prepared.dropped) == (
            {"truncated": 2 * copies},
            {"overlong": copies},
        )


def test_only_the_first_exchange_loses_single_steps(prepare):
    step, template = [assistant("", tool_calls=[BREW]), result("word " * 50, "brew")], SOURCES["qwen2_5"]
    trace = [user("Tea?"), *step * 3, assistant("Done.")]
    expected = prepare([{"messages": trace[:4]}, {"messages": exchanges(1)}], template=template)
    rows = [{"messages": trace}, {"messages": exchanges(1) + trace}]
    made = prepare(
        rows, template=template, max_length=expected.column("length")[0], overlong="drop-last-turns"
    )
    assert made.texts == expected.texts


def test_dropping_last_turns_keeps_the_reasoning_and_never_trains_a_prompt(prepare):
    options = {"template": SOURCES["qwen3"], "overlong": "drop-last-turns"}
    expected = prepare([{"messages": exchanges(2, reasoning_content="Hm.")}], **options)
    rows = [
        {"messages": exchanges(4, reasoning_content="Hm.")},
        {"prompt": exchanges(9)[:-1], "completion": "So."},
    ]
    made = prepare(rows, max_length=expected.column("length")[-1], **options)
    assert (made.trained, made.prepared.drops) == (expected.trained, {"overlong": [0, 0, 1]})


@pytest.mark.parametrize("options", [{"recipe": PreferenceRecipe}, {"train_on": "last"}])
def test_the_last_turn_cannot_go_where_it_is_the_answer(prepare, options):
    with pytest.raises(OptionError, match="drop-last-turns"):
        prepare([], overlong="drop-last-turns", **options)
