"""The short cut for plain chats must change no result."""

import random
from datetime import datetime

import pytest

from mixprep.recipes.chat import plain
from mixprep.recipes.chat.masking import HOLE, hole
from mixprep.recipes.chat.template import Template
from mixprep.recipes.chat.tracing import TemplateTracer
from tests.recipes.chat.samples import assistant, chatml, system, user
from tests.recipes.chat.stock import SOURCES

ODD = [
    " ",
    "\n",
    "\xa0",
    "é",
    "{0}",
    "%s",
    '"',
    "[",
    "]",
    "<",
    "<|im_end|>",
    "<think>",
    "</think>",
    "mxp0pxm",
]
ODD += [
    "<tool_response>",
    "/nothink",
    "### Response:",
    "[INST]",
    '{"role": "user", "content": "a"}',
    "\ud83d",
]
SHAPES = [[user, assistant], [system, user, assistant, user, assistant], [user, assistant, assistant], [user]]


def chats(count=120):
    draw = random.Random(0)

    def text():
        words = [draw.choice(ODD if draw.random() < 0.06 else ["Plum", "a fig", "7"]) for _ in range(3)]
        return "" if draw.random() < 0.02 else "".join(words)

    return [[say(text()) for say in draw.choice(SHAPES)] for _ in range(count)]


@pytest.fixture
def compare(prepare, monkeypatch):
    """Checks that rows give the same with and without the short cut. Returns how many of them took it."""

    def run(rows, **options):
        taken, examples = [], plain.PlainChats.examples
        with monkeypatch.context() as patch:
            patch.setattr(
                plain.PlainChats, "examples", lambda *args: taken.extend(made := examples(*args)) or made
            )
            short = prepare(rows, **options).prepared
            patch.setattr(plain.PlainChats, "examples", lambda *args: [])
            usual = prepare(rows, **options).prepared
        assert vars(short) | {"kept": short.kept.tolist()} == vars(usual) | {"kept": usual.kept.tolist()}
        return len(taken)

    return run


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3_1", "qwen2_5", "qwen3", "mistral", "gemma3", "glm4moe", "phi4"]
)
def test_stock_templates_take_it(compare, name):
    assert compare([{"messages": chat} for chat in chats()], template=SOURCES[name]) > 15


@pytest.mark.parametrize(
    "options", [{"train_on": "last"}, {"train_on": "all"}, {"max_length": 50, "overlong": "truncate"}]
)
def test_with_options(compare, options):
    assert compare([{"messages": chat} for chat in chats()], **options) > 15


def test_other_forms_take_it(compare):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [[{"from": names[m["role"]], "value": m["content"]} for m in chat] for chat in chats()]
    assert compare([{"conversations": chat} for chat in [*share_gpt, "[", [3], None, *chats(9)]]) > 15
    texts = [[message["content"] for message in chat] for chat in chats()]
    assert compare([{"instruction": a, "output": b[-1], "context": b[0]} for a, *b in texts if b]) > 15


def with_reasoning(keys=("reasoning_content",), nulls=False):
    draw, rows = random.Random(2), []
    for chat, other in zip(chats(240), chats(241)[1:], strict=True):
        thought = draw.choice(["", "\n"]) + other[0]["content"] + draw.choice(["", "\n"])
        earlier = [dict.fromkeys(keys if nulls else ()) | message for message in chat[:-1]]
        rows.append({"messages": [*earlier, chat[-1] | dict.fromkeys(keys, thought)]})
    return rows


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "glm4moe"])
def test_reasoning_takes_it_whether_the_template_prints_it_or_not(compare, name):
    assert compare(with_reasoning(), template=SOURCES[name]) > 30


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (["thinking"], {}),
        (["reasoning", "reasoning_content"], {}),
        (["thought"], {"message_keys": ("reasoning=thought",)}),
        (["reasoning_content"], {"system": "Be brief.", "train_on": "last"}),
        (["reasoning_content"], {"max_length": 40, "overlong": "drop-last-turns"}),
    ],
)
@pytest.mark.parametrize("nulls", [False, True])
def test_reasoning_takes_it_under_any_name(compare, keys, options, nulls):
    assert compare(with_reasoning(keys, nulls), template=SOURCES["qwen3"], **options) > 30


def test_two_texts_of_reasoning_in_one_message_do_not_take_it(compare):
    answer = assistant("Yes.") | {"reasoning_content": "Hm.", "thinking": "Well."}
    assert compare([{"messages": [user("Is it?"), answer]}] * 9, template=SOURCES["qwen3"]) == 0


def test_the_search_by_first_characters_misses_no_special_text():
    draw, tags = random.Random(1), frozenset(["|", "<think>", "\uff5cend", "fig"])
    spaces = [chr(point) for point in range(0x3001) if chr(point).isspace()]
    parts = [*ODD, *spaces, *tags, "ASSISTANT:", *["Plum", "fi", "g", "\uff5c"] * 9]
    texts = ["".join(draw.choices(parts, k=draw.randrange(4))) for _ in range(5000)]
    expected = [
        not text
        or text != text.strip()
        or text.startswith(plain._OPENING)
        or text.endswith(plain._CLOSING)
        or any(tag in text for tag in (*tags, "\ud83d"))
        for text in texts
    ]
    assert plain._special_texts(texts, tags).tolist() == expected
    assert 500 < sum(expected) < 4500


def searched(body, setup=""):
    tracer = TemplateTracer(Template(setup + chatml(body=body), datetime(2025, 1, 1), {}), HOLE)
    return tracer.searched_for([user(hole(0)), assistant(hole(1))], None, {})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(' ' ~ m.content) | trim if m.content is string and 'content' in m", set()),
        ("m.get('content').lstrip('\\n') if m.content != ''", set()),
        ("m.content.split('|')[-1] if 'fig' not in m.content", {"|", "fig"}),
        ("'!' if m.content == 'Hi' or m.content.endswith('?') else m.content", {"Hi", "?"}),
    ],
)
def test_the_tracer_lists_what_a_template_searches_for(body, expected):
    assert searched(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "m.content[:100]",
        "m.content | truncate(100)",
        "m.content if m.content | length < 100",
        "m.content | lower",
        "m.content | tojson",
        "m.content.strip('.')",
        "m.content.split() | join(' ')",
        "m.content if 'user: Hi' not in m.role ~ ': ' ~ m.content",
        "m.content if m.content not in ['Hi']",
        "m.content if m != messages[0] or loop.first",
        "m.content if m.content != messages[0].content",
        "m.content if m.content > 'a'",
        "m.content if messages | selectattr('content', 'ne', 'Hi') | list",
        "messages | map(attribute='content') | unique | first",
        "{'Hi': 'Hello'}.get(m.content, m.content)",
        "{'Hi': 'Hello'}[m.content] | default(m.content)",
        "'%.100s' % m.content",
        "'{:.100}'.format(m.content)",
        "[m.content]",
        "'' ~ m",
        "shorten(m.content)",
    ],
)
def test_the_tracer_sees_any_other_use_of_a_text(body):
    assert searched(body, "{% macro shorten(t) %}{% for c in t %}{{ c }}{% endfor %}{% endmacro %}") is None
