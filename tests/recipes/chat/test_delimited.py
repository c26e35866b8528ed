"""Reading the turns off a render must change no result, and must spare the renders that it is for."""

import random

import pytest

from mixprep.recipes.chat.delimited import DelimitedTurns
from mixprep.recipes.chat.template import Template
from tests.recipes.chat.samples import assistant, call, chatml, result, system, tool, user
from tests.recipes.chat.stock import SOURCES, STOCK

ODD = [
    "",
    " ",
    "\n",
    "a",
    "name",
    "<think>",
    "</think>",
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|eot_id|>",
]
ARGUMENTS = [{}, {"what": "tea"}, {"cups": 2}, {"what": ["a", {"b": "c"}]}, {"what": "<|im_end|>"}]


def traces(draw, count, oddness):
    def text():
        words = [draw.choice(ODD if draw.random() < oddness else ["Plum", "a fig", "7"]) for _ in range(2)]
        return draw.choice(ODD) if draw.random() < oddness else "".join(words)

    def content():
        return [{"type": "text", "text": text()}] if draw.random() < oddness else text()

    for number in range(count):
        messages, thinks = [system(text())] * (draw.random() < 0.3), draw.random() < 0.7
        for _ in range(1 + (draw.random() < 3 * oddness)):
            messages.append(user(content()))
            for calls in [*draw.choices([1, 1, 1, 2], k=draw.randrange(4)), 0]:
                turn = assistant(draw.choice(["", "", None, content()]) if calls else content())
                arguments = ARGUMENTS if draw.random() < 3 * oddness else ARGUMENTS[1:2]
                turn["tool_calls"] = [call(f"brew{number}", draw.choice(arguments), n) for n in range(calls)]
                turn |= {"reasoning_content": text()} if thinks else {}
                messages += [turn, *(result(text(), f"brew{number}", n) for n in range(calls))]
        yield {"messages": messages, "tools": [tool(f"brew{number}", "what", "string")]}


def same_without_it(prepare, monkeypatch, rows, **options):
    read = prepare(rows, **options)
    with monkeypatch.context() as patch:
        patch.setattr(DelimitedTurns, "read", lambda *args: None)
        found = prepare(rows, **options).prepared
    assert vars(read.prepared) | {"kept": read.prepared.kept.tolist()} == vars(found) | {
        "kept": found.kept.tolist()
    }
    return read


@pytest.mark.parametrize("name", STOCK)
def test_on_every_stock_template(name, all_markers, prepare, monkeypatch):
    draw = random.Random(name)
    options = draw.choice([{}, {"special_text": "keep"}, {"train_on": "assistant"}, {"train_on": "last"}])
    rows = list(traces(draw, 30, 0.04))
    same_without_it(prepare, monkeypatch, rows, tokenizer=all_markers[0], template=SOURCES[name], **options)


@pytest.mark.parametrize("special_text", ["auto", "keep"])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1"])
def test_once_most_kinds_of_step_are_known(name, special_text, all_markers, prepare, monkeypatch):
    draw = random.Random(0)
    rows = [*traces(draw, 100, 0), *traces(draw, 150, 0.08)]
    options = {"tokenizer": all_markers[0], "template": SOURCES[name], "special_text": special_text}
    same_without_it(prepare, monkeypatch, rows, **options)


def test_a_template_that_ends_a_turn_later_than_it_seems_to(prepare, monkeypatch):
    template = chatml(
        body="m.content ~ (m.tool_calls[0].function.name ~ '<|im_end|>' ~ m.tool_calls if m.tool_calls)"
    )
    rows = [
        {"messages": [user("Go"), assistant("On", tool_calls=[call(f"f{n}", {"a": "tea"})])]}
        for n in range(3)
    ]
    made = same_without_it(prepare, monkeypatch, rows, template=template)
    assert ["tea" in turn for [turn] in made.trained] == [True] * 3


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3", "lfm2_2_5_v3"])
def test_a_text_that_looks_like_an_empty_think_block(name, all_markers, prepare, monkeypatch):
    answers = [
        assistant("Plum", reasoning_content=thought) for thought in ("Hm", "", "</think>", "</think>Hm")
    ]
    answers += [assistant(text) for text in ("Plum", "</think>Plum", "<think>\n\n</think>\n\nPlum")]
    rows = [{"messages": [user("Go"), answer]} for answer in answers * 2]
    options = {"tokenizer": all_markers[0], "template": SOURCES[name], "special_text": "keep"}
    same_without_it(prepare, monkeypatch, rows, **options)


def test_a_trace_of_known_steps_is_rendered_once(all_markers, prepare, monkeypatch):
    renders, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args: renders.append(1) or render(*args))
    rows, counts = list(traces(random.Random(0), 600, 0)), []
    for some in (rows[:400], rows):
        renders.clear()
        assert len(prepare(some, tokenizer=all_markers[0], template=SOURCES["qwen3"]).texts) == len(some)
        counts.append(len(renders))
    assert 200 <= counts[1] - counts[0] < 260
