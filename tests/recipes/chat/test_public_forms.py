"""Rows shaped like those of public datasets, each against the conversation that its author meant.

The files in tests/recipes/cases are made up, and are named for the dataset or the habit that they copy.
"""

import json
from dataclasses import replace

import pytest

from mixprep.inputs.rows import RawRows
from mixprep.recipes.forms import FORMS
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.registry import choose_recipe, plain_text_of
from tests.conftest import ROOT
from tests.recipes.chat.samples import assistant, load, system, user
from tests.recipes.chat.stock import SOURCES

END = "<|im_end|>"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "City"}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "Weather of a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
ASKED, ANSWERED = user("Weather in Oslo?"), assistant("It is 3 C.")
BIRDS = [user("Name a bird."), assistant("Wren."), user("Another?"), assistant("Robin.")]
RETRY = [user("2+2?"), assistant("5"), user("Try again."), assistant("4")]


def calls(*cities, name="get_weather", key="city", **more):
    made = [{"type": "function", "function": {"name": name, "arguments": {key: city}}} for city in cities]
    return assistant("", tool_calls=made, **more)


def printed(city, name="get_weather", key="city"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"{key}": "{city}"}}}}\n</tool_call>'


def tool(text):
    return {"role": "tool", "content": text}


def ids_of(authority, template, messages, tools=None, **more):
    return (
        authority()
        .apply_chat_template(messages, tools, chat_template=SOURCES.get(template), **more)
        .input_ids
    )


ONE_CALL = [ASKED, calls("Oslo"), tool("3 C"), ANSWERED]
CALL_THEN_ANSWER = [printed("Oslo"), "It is 3 C."]
ROW_TOOLS = {"tools": TOOLS}
TIDE = load("tool_results_out_of_order").rows[0]["tools"]
CHATS = [
    ("turn_flag_loss", None, RETRY, None, ["4"]),
    ("turn_flag_loss_weight", None, RETRY, None, ["4"]),
    ({"messages": [*RETRY[:1], RETRY[1] | {"masked": True}, *RETRY[2:]]}, None, RETRY, None, ["4"]),
    ({"messages": [*RETRY[:1], RETRY[1] | {"Train": "false"}, *RETRY[2:]]}, None, RETRY, None, ["4"]),
    ("turn_flag_part_train", None, [user("2+2?"), assistant("Maybe 5. It is 4.")], None, [" It is 4."]),
    (
        "row_message_loss_mask",
        None,
        [user("Six times seven?"), assistant("Forty."), user("Try again."), assistant("Forty-two.")],
        None,
        ["Forty-two."],
    ),
    (
        "context_question_answer",
        None,
        [user("List all birds.\nCREATE TABLE birds (name TEXT)"), assistant("SELECT name FROM birds")],
        None,
        ["SELECT name FROM birds"],
    ),
    ({"context": "bird", "prompt": "Name a bird.", "response": "Wren."}, None, BIRDS[:2], None, ["Wren."]),
    (
        "reasoning_content_column",
        "qwen3",
        [user("Which bird is smallest?"), assistant("The wren.", reasoning_content="Compare their weights.")],
        None,
        ["<think>\nCompare their weights.\n</think>\n\nThe wren."],
    ),
    ({"input": BIRDS[:1], "output": "Wren.", "reasoning": "off"}, None, BIRDS[:2], None, ["Wren."]),
    ("acemath_messages_answer", None, BIRDS, None, ["Wren.", "Robin."]),
    ({"messages": BIRDS, "answer": "robin"}, None, BIRDS, None, ["Wren.", "Robin."]),
    (
        {"history": BIRDS[:2], "query": "Another?", "response": "Robin."},
        None,
        BIRDS,
        None,
        ["Wren.", "Robin."],
    ),
    ({"problem": "Name a bird.", "solution": "Wren."}, None, BIRDS[:2], None, ["Wren."]),
    (
        "metamathqa",
        None,
        [user("What are six sevens?"), assistant("The answer is: 42")],
        None,
        ["The answer is: 42"],
    ),
    (
        {"question": "Name a bird.", "answers": {"text": ["Wren."], "answer_start": [3]}},
        None,
        BIRDS[:2],
        None,
        ["Wren."],
    ),
    (
        {"conversations": {"from": ["human", "gpt"], "value": ["Name a bird.", "Wren."]}},
        None,
        BIRDS[:2],
        None,
        ["Wren."],
    ),
    (
        {"prompt": "Hi.", "response": "<|begin_of_thought|>Hm.<|end_of_thought|>Ho."},
        None,
        [user("Hi."), assistant("<|begin_of_thought|>Hm.<|end_of_thought|>Ho.")],
        None,
        ["<|begin_of_thought|>Hm.<|end_of_thought|>Ho."],
    ),
    (
        {
            "tools": [
                {
                    "toolSpec": {
                        "name": "get_weather",
                        "description": "Weather of a city",
                        "inputSchema": {"json": CITY},
                    }
                }
            ],
            "messages": [
                user([{"text": "Weather in Oslo?"}]),
                assistant(
                    [{"toolUse": {"toolUseId": "a", "name": "get_weather", "input": {"city": "Oslo"}}}]
                ),
                user([{"toolResult": {"toolUseId": "a", "content": [{"json": {"c": 3}}]}}]),
                ANSWERED,
            ],
        },
        "qwen2_5",
        [*ONE_CALL[:2], tool('{"c": 3}'), ANSWERED],
        TOOLS,
        CALL_THEN_ANSWER,
    ),
    ("gemini_contents", None, [system("Be brief."), *BIRDS[:2]], None, ["Wren."]),
    ("human_assistant_pairs", None, [system("Be brief."), *BIRDS], None, ["Wren.", "Robin."]),
    ({"conversation": [{"input": "Name a bird.", "output": "Wren."}]}, None, BIRDS[:2], None, ["Wren."]),
    (
        {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "x"}}],
            "messages": BIRDS[:2],
        },
        None,
        [system("Be brief."), *BIRDS[:2]],
        None,
        ["Wren."],
    ),
    (
        "datasets_to_csv",
        None,
        [user("Name a bird."), assistant("A wren."), user("Another?"), assistant("A robin.")],
        None,
        ["A wren.", "A robin."],
    ),
    (
        "parallel_calls_consecutive",
        "qwen2_5",
        [
            user("Weather in Oslo and Rome?"),
            calls("Oslo", "Rome"),
            tool("3 C"),
            tool("20 C"),
            assistant("3 and 20."),
        ],
        TOOLS,
        [f"{printed('Oslo')}\n{printed('Rome')}", "3 and 20."],
    ),
    (
        {"messages": [ASKED, assistant("Let me look."), calls("Oslo")], **ROW_TOOLS},
        "qwen2_5",
        [ASKED, calls("Oslo") | {"content": "Let me look."}],
        TOOLS,
        [f"Let me look.\n{printed('Oslo')}"],
    ),
    (
        {"messages": [BIRDS[0], assistant("", thinking="Hm."), BIRDS[1]]},
        "qwen3",
        [BIRDS[0], assistant("Wren.", reasoning_content="Hm.")],
        None,
        ["<think>\nHm.\n</think>\n\nWren."],
    ),
    (
        "tools_on_system_message",
        "qwen3",
        [
            *(system("Be brief."), user("Tide at Norvik?")),
            calls("Norvik", name="tide", key="port", reasoning_content="The tool knows."),
        ],
        TIDE,
        [f"<think>\nThe tool knows.\n</think>\n\n{printed('Norvik', 'tide', 'port')}"],
    ),
    (
        "tool_results_out_of_order",
        "qwen2_5",
        [
            *(user("Tides at Norvik and Selby?"), calls("Norvik", "Selby", name="tide", key="port")),
            *(tool("06:10"), tool("18:45"), assistant("Norvik at 06:10, Selby at 18:45.")),
        ],
        TIDE,
        [
            f"{printed('Norvik', 'tide', 'port')}\n{printed('Selby', 'tide', 'port')}",
            "Norvik at 06:10, Selby at 18:45.",
        ],
    ),
    (
        "hermes_function_calling",
        "qwen2_5",
        [
            system(load("hermes_function_calling").rows[0]["conversations"][0]["value"]),
            *(ASKED, assistant(printed("Oslo")), tool('{"temp": 3}'), ANSWERED),
        ],
        None,
        CALL_THEN_ANSWER,
    ),
    ("pythonic_args_twice", "qwen3", ONE_CALL[:2], TOOLS, [printed("Oslo")]),
    ("anthropic_tool_use", "qwen3", ONE_CALL, TOOLS, [printed("Oslo"), "It is 3 C."]),
    ("xlam", "qwen2_5", ONE_CALL[:2], TOOLS, [printed("Oslo")]),
    ("swift_tool_response_role", "qwen2_5", ONE_CALL, TOOLS, CALL_THEN_ANSWER),
    ("dolci_environment", "qwen2_5", [system("Use tools."), *ONE_CALL], TOOLS, CALL_THEN_ANSWER),
    (
        "think_inside_function_call",
        "qwen3",
        [ASKED, calls("Oslo", reasoning_content="I need the tool."), *ONE_CALL[2:]],
        TOOLS,
        [f"<think>\nI need the tool.\n</think>\n\n{printed('Oslo')}", "It is 3 C."],
    ),
    (
        {
            "tools": [{"functionDeclarations": [WEATHER]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Weather in Oslo?"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}}],
                },
                {
                    "role": "user",
                    "parts": [{"functionResponse": {"name": "get_weather", "response": {"c": 3}}}],
                },
                {"role": "model", "parts": [{"text": "It is 3 C."}]},
            ],
        },
        "qwen2_5",
        [*ONE_CALL[:2], tool('{"c": 3}'), ANSWERED],
        TOOLS,
        CALL_THEN_ANSWER,
    ),
    (
        {
            "messages": [
                ASKED,
                {
                    "type": "function_call",
                    "call_id": "a",
                    "name": "get_weather",
                    "arguments": '{"city":"Oslo"}',
                },
                {"type": "function_call_output", "call_id": "a", "output": "3 C"},
                ANSWERED,
            ],
            **ROW_TOOLS,
        },
        "qwen2_5",
        ONE_CALL,
        TOOLS,
        CALL_THEN_ANSWER,
    ),
    (
        {
            "messages": [
                user([{"type": "text", "value": "Weather in Oslo?"}]),
                assistant(
                    [
                        {"type": "reasoning", "value": "Hm."},
                        {
                            "type": "tool_call",
                            "value": '{"name": "get_weather", "arguments": {"city": "Oslo"}}',
                        },
                    ]
                ),
            ],
            **ROW_TOOLS,
        },
        "qwen3",
        [ASKED, calls("Oslo", reasoning_content="Hm.")],
        TOOLS,
        [f"<think>\nHm.\n</think>\n\n{printed('Oslo')}"],
    ),
]


def names(cases):
    return [case if isinstance(case, str) else f"row of {', '.join(case)}" for case, *_ in cases]


@pytest.mark.parametrize(("case", "template", "messages", "tools", "trained"), CHATS, ids=names(CHATS))
def test_a_chat_is_read_as_meant_with_no_option(auto, authority, case, template, messages, tools, trained):
    made = auto(case, template)
    assert made.column("input_ids") == [ids_of(authority, template, messages, tools)]
    assert made.trained == [[text + END for text in trained]]
    assert made.warnings == []


METAL = [user("Name a metal.")], assistant("Tin."), assistant("Cheese.")
PAIRS = [
    ("swift_rejected_response", None, [user("2+2?")], assistant("4"), assistant("5")),
    (
        "pair_context_column",
        None,
        [user("Which way does the Orrin flow?")],
        assistant("East."),
        assistant("Uphill."),
    ),
    ("pair_sides_are_json_text", None, *METAL),
    ("pair_sides_hold_messages", None, *METAL),
    ({"query": "Name a metal.", "response": "Tin.", "rejected_response": "Cheese."}, None, *METAL),
    ({"context": "Name a metal.", "chosen": "Tin.", "rejected": "Cheese."}, None, *METAL),
    ({"messages": [*METAL[0], METAL[1]], "rejected_messages": [*METAL[0], METAL[2]]}, None, *METAL),
    ({"messages": [*METAL[0], METAL[1]], "chosen": "Tin.", "rejected": "Cheese."}, None, *METAL),
    ("openai_dpo_tools", "qwen2_5", [ASKED], calls("Oslo"), assistant("No idea.")),
]


@pytest.mark.parametrize(("case", "template", "prompt", "chosen", "rejected"), PAIRS, ids=names(PAIRS))
def test_a_pair_is_read_as_meant_with_no_option(auto, authority, case, template, prompt, chosen, rejected):
    made, tools = auto(case, template), TOOLS if template else None
    assert made.column("chosen_ids") == [ids_of(authority, template, [*prompt, chosen], tools)]
    assert made.column("rejected_ids") == [ids_of(authority, template, [*prompt, rejected], tools)]
    asked = ids_of(authority, template, prompt, tools, add_generation_prompt=True)
    assert made.column("prompt_length") == [len(asked)]
    assert made.warnings == []


def test_keys_that_the_template_prints_itself_are_left_to_it(auto, authority):
    made = auto("dolci_environment", "olmo3_instruct")
    [row] = load("dolci_environment").rows
    assert made.column("input_ids") == [ids_of(authority, "olmo3_instruct", row["messages"])]
    assert made.trained == [
        [f'<function_calls>get_weather(city="Oslo")</function_calls>{END}', f"It is 3 C.{END}"]
    ]
    assert made.warnings == []


@pytest.mark.parametrize(
    ("parts", "template", "trained"),
    [
        ([("One.", True), (" Two.", False), (" Three.", True)], None, ["One.", f" Three.{END}"]),
        ([("One.", True), (" One.", False)], None, ["One.", END]),
        ([("<think>\nHm.\n</think>\n\n", False), ("Yes.", True)], "qwen3", [f"Yes.{END}"]),
    ],
)
def test_only_the_marked_parts_of_a_message_are_masked(auto, parts, template, trained):
    content = [{"type": "text", "text": text, "train": train} for text, train in parts]
    assert auto({"messages": [user("One. Two."), assistant(content)]}, template).trained == [trained]


SAID = [user("Hi."), assistant("Hello.")]
EXCHANGE = {"prompt": "Hi.", "completion": "Hello."}
WARNED = [
    (
        "answer_before_response",
        None,
        ["'answer' is not read", "'response' is trained", "--columns answer=answer"],
    ),
    ("mapped_column_typo", None, ["--columns system=system_text"]),
    ("nemotron_v1_tools_in_metadata", "qwen3", ["doesn't define", "--columns tools=metadata.tools"]),
    ("smoltalk2", "qwen3", ["'custom_instructions'", "'xml_tools'"]),
    ("pair_prompt_already_templated", None, ["--chat-template none"]),
    ("question_with_body", None, ["'body' is not read", "longest text"]),
    ("pair_in_nemo_markers", None, ["<extra_id_0>", "<extra_id_1>", "Remove them"]),
    (EXCHANGE | {"meta": {"finish_reason": "length"}}, None, ["--columns finish_reason=meta.finish_reason"]),
    ({"messages": SAID, "input_ids": [1, 2], "labels": [-100, 2]}, None, ["--recipe tokens"]),
    ("history_empty_think_trained", None, ["leaves out the reasoning. Give"]),
    ({"question": "", "answer": "Yes."}, None, ["user is empty"]),
    ({"instruction": None, "input": "1 2", "output": "3"}, None, ["instruction is missing"]),
    ({"messages": SAID}, "llama3_1", ["lacks the chat template's markers <|eot_id|>"]),
    ({"chosen": "The Loire.", "rejected": "The puddle."}, None, ["no prompt"]),
    ({"chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}, None, ["no prompt"]),
    ({"prompt": "Hi.", "completion": json.dumps(SAID[1:])}, None, ["JSON source"]),
    ({"messages": [user("[INST] Hi. [/INST]"), SAID[1]]}, None, ["already has a chat template's markers"]),
    ({"messages": [*SAID, assistant("More.")]}, None, ["twice in a row"]),
    ({"messages": [SAID[0] | {"train": True}, SAID[1]]}, None, ["--train-on all"]),
    ({"messages": [SAID[0], SAID[1] | {"learn": False}]}, None, ["--message-keys weight=learn"]),
    ({"messages": [SAID[0], SAID[1] | {"loss_weight": 0.5}]}, None, ["'messages.loss_weight' is not read"]),
    ({"messages": [SAID[0] | {"name": "Ann"}, SAID[1]]}, "qwen2_5", ["'messages.name' is not read"]),
    (
        {"messages": [user([{"type": "text", "text": "Hi.", "lang": "en"}]), SAID[1]]},
        None,
        ["'messages.lang'"],
    ),
    ({"messages": SAID, "is_correct": False}, None, ["'is_correct' is not read", "--where"]),
    (EXCHANGE | {"label": 0}, None, ["--recipe unpaired --columns label=label"]),
    ({"messages": SAID, "keep": [True, False]}, None, ["--columns message_loss_mask=keep"]),
    (EXCHANGE | {"dialog": BIRDS}, None, ["--columns messages=dialog"]),
    ({"messages": SAID, "conversations": BIRDS}, None, ["--columns conversations=conversations"]),
    ({"messages": [system("Be kind."), *SAID], "system": "Be brief."}, None, ["'system' is not read"]),
    ({"prompt": SAID, "completion": [assistant(" More.")]}, None, ["twice in a row"]),
    ({"prompt": SAID[:1], "system_text": "Be brief."}, None, ["--columns system=system_text"]),
    ({"messages": SAID, "passage": "Birds sing."}, None, ["'passage' is not read", "--map"]),
    (EXCHANGE | {"label": "bad"}, None, ["--recipe unpaired"]),
    (EXCHANGE | {"A": "Yes", "B": "No"}, None, ["'A' is not read"]),
    (EXCHANGE | {"instructions": "Be brief."}, None, ["--columns system=instructions"]),
    ({"question": "Hi.", "answers": ["Hello.", "Hey."]}, None, ["the first is trained"]),
    (
        {"prompt": "\n\nHuman: Hi.\n\nAssistant:", "chosen": " Hello.", "rejected": " No."},
        None,
        ["--chat-template none"],
    ),
    (
        {"prompt": "Hi.", "chosen": [SAID[1] | {"loss": False}], "rejected": [assistant("No.")]},
        None,
        ["a pair has no mask"],
    ),
    (
        {"query": "Hi.", "response": '[{"name": "get_weather", "arguments": {}}]', **ROW_TOOLS},
        "qwen2_5",
        ["--columns answers=NAME"],
    ),
    ({"messages": [SAID[0], assistant('[{"type": "text", "text": "Hello."}]')]}, None, ["JSON source"]),
    (EXCHANGE | {"input": "1 2"}, None, ["--columns context=input"]),
    (EXCHANGE | {"sql_context": "CREATE TABLE a"}, None, ["--columns context=sql_context"]),
    (EXCHANGE | {"Complex_CoT": "Hm."}, None, ["--columns reasoning=Complex_CoT"]),
    (EXCHANGE | {"story": "Birds sing."}, None, ["--columns context=story"]),
    (EXCHANGE | {"text": "Birds sing."}, None, ["--columns context=text"]),
    (
        EXCHANGE | {"generated_solution": "I greet you too."},
        None,
        ["--columns completion=generated_solution"],
    ),
    (EXCHANGE | {"dispreferred": "Go away."}, None, ["--columns rejected=dispreferred"]),
    (EXCHANGE | {"rating": "thumbs_down"}, None, ["--columns label=rating"]),
    (EXCHANGE | {"correctness": 0}, None, ["--columns label=correctness"]),
    (EXCHANGE | {"meta": {"is_correct": False}}, None, ["--columns label=meta.is_correct"]),
    ({"messages": SAID, "meta": {"loss_mask": [0, 0]}}, None, ["--columns message_loss_mask=meta.loss_mask"]),
    ({"messages": SAID, "loss_scale": [0, 0.5]}, None, ["'loss_scale' is not read"]),
    ({"messages": SAID, "instruction": "Be a pirate."}, None, ["'instruction' is not read"]),
    ({"messages": SAID[1:]}, None, ["Only the assistant speaks"]),
    (
        {"prompt": BIRDS[:2], "chosen": SAID, "rejected": [SAID[0], assistant("No.")]},
        None,
        ["'prompt' is not"],
    ),
    ({"messages": [SAID[0], SAID[1] | {"mask": True}]}, None, ["masked=mask if false does"]),
    (
        {"messages": [ASKED, assistant("", tool_calls=[calls("Oslo")["tool_calls"][0] | {"weight": 0}])]},
        "qwen2_5",
        ["'messages.weight' is not read, though it has a value inside a message. Put it"],
    ),
    ({"text": "Hi.", "response": "Hello."}, None, ["--columns prompt=NAME completion=response"]),
]
QUIET = [
    EXCHANGE | {"system_fingerprint": "fp_a", "document_path": "a/b.txt", "schema_version": "v1"},
    EXCHANGE | {"text": "Question: Hi. Answer: Hello.", "expected_answer": "Hey", "meta": {"is_new": True}},
    {"messages": BIRDS, "prompt": "name a  Bird"},
    {"text": "Question: Hi. Answer: Hello.", "answer": "Hello."},
]


@pytest.mark.parametrize("row", QUIET, ids=", ".join)
def test_metadata_and_copies_get_no_warning(auto, row):
    assert auto(row).warnings == []


def test_a_question_beside_several_completions_is_not_taken_for_a_lone_prompt():
    row = {"instruction": "Hi.", "completions": [{"model": "a", "response": "Hello."}]}
    assert choose_recipe(load(row), RecipeOptions()) is None


def test_a_list_of_answers_is_read_from_a_csv_cell_too(prepare):
    rows = [{"question": "Hi.", "answers": cell} for cell in ('{"text": ["Hello."]}', "['Hello.']", "Hello.")]
    assert prepare(replace(RawRows.of(rows), all_text=True)).trained == [[f"Hello.{END}"]] * 3


@pytest.mark.parametrize(("case", "template", "phrases"), WARNED, ids=names(WARNED))
def test_what_is_almost_never_meant_gets_a_warning(auto, case, template, phrases):
    warnings = " ".join(auto(case, template).warnings)
    assert [phrase for phrase in phrases if phrase not in warnings] == []
    assert "--special-text" not in warnings


@pytest.mark.parametrize(
    ("case", "template", "hint", "trained", "prompt"),
    [
        ("answer_before_response", None, {}, ["Six sevens make 42, so the answer is 42."], "6 times 7?"),
        ("answer_before_response", None, {"roles": {"answer": "answer"}}, ["42"], "6 times 7?"),
        ("acemath_messages_answer", None, {"roles": {"answer": "answer"}}, ["Wren.", "Robin."], "Another?"),
        (
            "nemotron_v1_tools_in_metadata",
            "qwen3",
            {"roles": {"tools": "metadata.tools"}},
            [printed("Oslo")],
            json.dumps(TOOLS[0]),
        ),
        (
            {"messages": [{"role": "developer", "content": "Be kind."}, *SAID]},
            "qwen3",
            {"role_names": ("system=developer",), "template_vars": ("enable_thinking=false",)},
            ["Hello."],
            "system\nBe kind.",
        ),
        (
            {"messages": [*RETRY[:1], RETRY[1] | {"learn": False}, *RETRY[2:]]},
            None,
            {"message_keys": ("weight=learn",)},
            ["4"],
            "Try again.",
        ),
        (
            {"messages": RETRY, "keep": [0, 0, 0, 1]},
            None,
            {"roles": {"message_loss_mask": "keep"}},
            ["4"],
            "2+2?",
        ),
        (EXCHANGE | {"text": "1 2"}, None, {"roles": {"context": "text"}}, ["Hello."], "Hi.\n1 2"),
        (
            {"problem": "Hi.", "answer": "4", "long_answer": "It must be 4."},
            None,
            {"roles": {"completion": "long_answer"}},
            ["It must be 4."],
            "Hi.",
        ),
        (
            {"messages": RETRY, "meta": {"loss_mask": [0, 0, 0, 1]}},
            None,
            {"roles": {"message_loss_mask": "meta.loss_mask"}},
            ["4"],
            "2+2?",
        ),
        (EXCHANGE | {"input": "1 2"}, None, {"roles": {"context": "input"}}, ["Hello."], "Hi.\n1 2"),
        (
            EXCHANGE | {"Complex_CoT": "Hm."},
            "qwen3",
            {"roles": {"reasoning": "Complex_CoT"}},
            ["<think>\nHm.\n</think>\n\nHello."],
            "Hi.",
        ),
    ],
)
def test_a_hint_works_when_it_is_followed(auto, case, template, hint, trained, prompt):
    made = auto(case, template, **hint)
    assert made.trained == [[text + END for text in trained]]
    assert prompt in made.texts[0]
    assert len(made.warnings) == (0 if hint else 1)


def test_text_that_has_its_markers_is_taken_as_it_is_with_no_template(auto):
    made = auto("pair_prompt_already_templated", "")
    [row] = load("pair_prompt_already_templated").rows
    assert (made.pairs, made.warnings) == ([(row["prompt"], row["chosen"], row["rejected"])], [])


def test_an_empty_prompt_is_counted(prepare):
    made = prepare([EXCHANGE, EXCHANGE | {"prompt": " "}])
    assert made.prepared.counts == {"empty_prompt": 1}
    assert [(finding.rows, finding.position) for finding in made.prepared.findings] == [(1, 1)]


def test_each_column_and_key_is_read_or_named_even_in_a_late_row(prepare):
    plain = {"id": 0, "Messages": SAID, "prompt": "Hi.", "url": "a", "parallel_tool_calls": False}
    late = plain | {
        "Messages": [SAID[0] | {"id": "m1", "note": ""}, SAID[1] | {"mood": "glad"}],
        "system": "Hm.",
    }
    made = prepare([plain] * 50 + [late]).prepared
    assert made.read == {"messages": "Messages", "system": "system"}
    assert made.unread == [
        "id",
        "prompt",
        "url",
        "parallel_tool_calls",
        "messages.id",
        "messages.note",
        "messages.mood",
    ]
    assert [(finding.remark.unread, finding.rows, finding.position) for finding in made.findings] == [
        ("messages.mood", 1, 50)
    ]


def test_plain_text_has_no_markup_and_needs_no_tokenizer(prepare):
    rows = [{"messages": [system("Be kind."), *ONE_CALL], **ROW_TOOLS}, EXCHANGE]
    told = "Be kind.\n" + json.dumps(ROW_TOOLS["tools"], sort_keys=True, separators=(",", ":"))
    rest = "get_weather\n{'city': 'Oslo'}\x1e3 C\x1eIt is 3 C."
    expected = [("Weather in Oslo?", rest, told), ("Hi.", "Hello.", "")]
    assert prepare(rows, template=SOURCES["qwen2_5"]).prepared.plain_text == expected
    others = [
        {"prompt": "A?", "chosen": "B", "rejected": "C"},
        {"question": "D?"},
        {"text": "E"},
        {"messages": 3},
    ]
    expected += [("A?", "B\x1eC", ""), ("D?", "", ""), None, None]
    assert plain_text_of(RawRows.of(rows + others)) == expected


def test_the_docs_show_the_table_of_forms():
    lines = [
        f"| {place} | {meaning} | `{' '.join(spellings)}` |"
        for place, table in FORMS.items()
        for meaning, spellings in table.items()
    ]
    assert "\n".join(lines) in (ROOT / "docs/chat.md").read_text()
