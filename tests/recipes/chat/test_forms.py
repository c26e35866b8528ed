"""The shapes in which conversations come."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest

from mixprep.inputs.rows import RawRows
from tests.recipes.chat.samples import TOOL_TEMPLATE, TOOLS, assistant, call, chatml, result, system, user

CHAT = [system("Be kind."), user("Hi."), assistant("Hello."), user("Add.\n1 2"), assistant("3")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
ALPACA = {
    "system": "Be kind.",
    "history": [["Hi.", "Hello."]],
    "instruction": "Add.",
    "input": "1 2",
    "output": "3",
}


def as_parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:], "image_url": None}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT), "tools": "", "images": ""},
        {"messages": str(CHAT)},
        {" Messages": [{" Role": m["role"].upper() + " ", "CONTENT ": m["content"]} for m in CHAT]},
        {"messages": [m | {"content": as_parts(m["content"])} for m in CHAT]},
        {"messages": [m | {"tool_calls": None, "name": None} for m in CHAT], "tools": []},
        {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]},
        {"system": "Be kind.", "conversations": CHAT[1:], "tools": "[]"},
        ALPACA,
        ALPACA | {"history": '[["Hi.", "Hello."]]'},
        ALPACA | {"input": None, "context": "1 2"},
    ],
)
def test_each_form_gives_the_same_row(prepare, authority, row):
    made = prepare([row])
    assert made.column("input_ids") == [authority().apply_chat_template(CHAT).input_ids]
    assert made.trained == [["Hello.<|im_end|>", "3<|im_end|>"]]


def test_only_the_completion_of_a_conversational_prompt_is_trained(prepare):
    assert prepare([{"prompt": CHAT[:-1], "completion": CHAT[-1:]}]).trained == [["3<|im_end|>"]]


def test_mapped_columns_win(prepare):
    row = {"messages": CHAT, "input": "Ask", "gold": "Say", "output": "Other"}
    made = prepare(
        replace(RawRows.of([row]), roles={"instruction": "input", "completion": "gold"}), template=chatml()
    )
    assert made.texts == ["<|im_start|>user\nAsk<|im_end|>\n<|im_start|>assistant\nSay<|im_end|>\n"]


def test_a_mapped_input_follows_the_prompt(prepare):
    row = {"messages": CHAT, "passage": "Text", "question": "Ask", "gold": "Say"}
    batch = replace(RawRows.of([row]), roles={"input": "passage", "answer": "gold"})
    assert "user\nAsk\nText<|im_end|>" in prepare(batch).texts[0]


def test_a_result_gets_the_name_of_its_call_if_the_template_needs_it(prepare):
    body = "m.name + m.content if m.role == 'tool' else m.content + m.tool_calls | default('') | tojson"
    [row] = calling(call("brew", {"cups": 2}))
    row["messages"].append({"role": "tool", "content": " ran"})
    assert "brew ran" in prepare([row], template=chatml(body=body)).texts[0]


def test_other_keys_and_speakers(prepare):
    messages = [{"who": "Customer", "said": "Hi."}, {"who": "user", "said": "Hello."}]
    options = {
        "message_keys": ("role=who", "content=said"),
        "role_names": ("user=customer", "assistant=user"),
    }
    assert prepare([{"messages": messages}], **options).trained == [["Hello.<|im_end|>"]]


def test_an_answer_that_spells_out_messages_stays_text(prepare):
    answer = json.dumps([assistant("Hi")])
    assert prepare([{"prompt": "JSON?", "completion": answer}]).trained == [[answer + "<|im_end|>"]]


def calling(*calls):
    return [{"messages": [user("Go."), {"role": "assistant", "tool_calls": [one]}]} for one in calls]


def printed(made):
    return [turn.removesuffix("<|im_end|>") for [turn] in made.trained]


def test_tool_calls_keep_their_own_keys_and_are_encoded_once(prepare):
    calls = [
        call("brew", {"cups": 2}),
        call("dim", {"room": "hall", "level": None}),
        call("go", '{"z":1,"a":"é"}'),
    ]
    assert printed(prepare(calling(*calls), template=TOOL_TEMPLATE)) == [
        '{"name": "brew", "arguments": {"cups": 2}}',
        '{"name": "dim", "arguments": {"room": "hall", "level": null}}',
        '{"name": "go", "arguments": {"z": 1, "a": "é"}}',
    ]


def test_a_template_that_wants_arguments_as_text(prepare):
    body = "m.content + (m.tool_calls[0].function.values() | join if m.tool_calls else '')"
    made = prepare(calling(call("brew", {"cups": 2}), call("go", '{"z":1}')), template=chatml(body=body))
    assert printed(made) == ['brew{"cups": 2}', 'go{"z":1}']


def test_the_nulls_that_arrow_fills_structs_with_are_removed(prepare):
    rows = calling(call("brew", {"cups": 2}), call("dim", {"room": "hall"}))
    rows = [row | {"tools": [tool]} for row, tool in zip(rows, TOOLS, strict=True)]
    table = pa.RecordBatch.from_pylist(rows)
    assert table.to_pylist() != rows
    filled = replace(RawRows.of(table.to_pylist()), table=table)
    assert prepare(filled, template=TOOL_TEMPLATE).texts == prepare(rows, template=TOOL_TEMPLATE).texts


def test_sharegpt_function_and_observation_turns(prepare):
    said = {
        "human": "Go.",
        "function_call": '{"name": "brew", "arguments": {"cups": 2}}',
        "observation": "Done",
        "gpt": "Enjoy.",
    }
    share_gpt = {
        "conversations": [{"from": speaker, "value": text} for speaker, text in said.items()],
        "tools": json.dumps([TOOLS[0]["function"]]),
    }
    calls = assistant("", tool_calls=[call("brew", {"cups": 2})])
    open_ai = {
        "messages": [user("Go."), calls, result("Done", "brew"), assistant("Enjoy.")],
        "tools": TOOLS[:1],
    }
    made = prepare([share_gpt, open_ai], template=TOOL_TEMPLATE)
    assert made.texts[0] == made.texts[1]
    assert made.trained[0] == [said["function_call"] + "<|im_end|>", "Enjoy.<|im_end|>"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_under_each_name(prepare, key):
    template = chatml(body="m.reasoning_content ~ m.content")
    made = prepare([{"messages": [user("Hi."), assistant("Yes.", **{key: "Hm. "})]}], template=template)
    assert made.trained == [["Hm. Yes.<|im_end|>"]]
    assert not made.prepared.counts


def asking(content, **more):
    return {"messages": [user(content) | more, assistant("Yes.")]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asking("Hi", role="narrator"), "messages: message 1: the role 'narrator' is unknown"),
        (asking(None), "messages: message 1: content: it is missing or null"),
        (asking(7), "messages: message 1: content: it is a number"),
        (asking("Hi \ud83d"), "messages: message 1: content: it holds half of a surrogate pair"),
        (asking([{"type": "image_url", "image_url": {"url": "a.png"}}]), "the type 'image_url'"),
        (asking([{"type": "input_audio", "input_audio": {}}]), "the type 'input_audio'"),
        (asking("Hi", images=["a.png"]), "message 1: it has images"),
        (asking("<image>Hi") | {"images": ["a.png"]}, "images: the row has images"),
        (asking("Hi") | {"tools": "[{"}, "tools: it is text that is not JSON"),
        ({"messages": [user("Hi"), assistant("Yes", weight=0.5)]}, "its weight is 0.5"),
        ({"messages": ["Hi"]}, "message 1: it must be an object"),
        ({"messages": [{"speaker": "user"}]}, "--message-keys"),
        ({"messages": 3}, "messages: it must be a list"),
        ({"messages": None}, "messages: it is missing or null"),
        ({"question": "Six?", "answer": True}, "answer: it is true or false"),
        ({"question": "Six?", "answer": None}, "answer: it is missing or null"),
        ({"question": None, "answer": "Six"}, "question: it is missing or null"),
        (ALPACA | {"history": ["Hi."]}, "history: it must be a list of [question, answer] pairs"),
        (calling(call("go", {"to": "\udc00"}))[0], "half of a surrogate pair"),
    ],
)
def test_a_bad_row_is_named_and_its_neighbours_stay(prepare, row, cause):
    made = prepare([asking("Hi"), row, asking("Ho")], template=TOOL_TEMPLATE)
    assert made.prepared.kept.tolist() == [0, 2]
    assert cause in made.causes[0]
