"""What is trained, on small templates that each have one awkward habit."""

import random

import pytest

from mixprep.errors import OptionError
from tests.factories import BERT, GPT2, PYTHIA, ROBERTA, SMOL, T5
from tests.recipes.chat.samples import BREW, TOOLS, assistant, chatml, result, user

END = "<|im_end|>"
FRUIT = [user("Pick a fruit."), assistant("Plum."), user("Say Plum."), assistant("Plum.")]


def rows(*conversations):
    return [{"messages": messages} for messages in conversations]


def test_a_last_turn_that_ends_differently(prepare, authority):
    template = chatml(end="'<|endoftext|>' if loop.last and m.role == 'assistant' else '<|im_end|>\\n'")
    made = prepare(rows(FRUIT), template=template)
    assert made.column("input_ids") == [
        authority().apply_chat_template(FRUIT, chat_template=template).input_ids
    ]
    assert made.trained == [[f"Plum.{END}", "Plum.<|endoftext|>"]]


def test_template_and_tokenizer_both_add_bos(prepare):
    body = "{% for m in messages %}{{ m.content + ('\\n' if m.role == 'user' else eos_token) }}{% endfor %}"
    made = prepare(rows(FRUIT[:2]), tokenizer=ROBERTA, template="{{ bos_token }}" + body)
    assert made.texts == ["<s>Pick a fruit.\nPlum.</s>"]
    assert made.trained == [["Plum.</s>"]]


def test_eos_is_trained_when_it_is_the_pad_token(prepare):
    made = prepare(rows(FRUIT))
    info = made.encoder.spec.info
    assert info.pad_id == info.eos_id
    assert made.column("labels")[0].count(info.eos_id) == 2


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("tokenizer", [GPT2, PYTHIA, ROBERTA, T5, BERT])
def test_prompt_and_completion_are_encoded_jointly(prepare, authority, tokenizer, fast):
    fast = fast and tokenizer not in (T5, BERT)
    made = prepare([{"prompt": "Colour: ", "completion": "green"}], tokenizer=tokenizer, fast=fast)
    reference = authority(tokenizer)
    expected = reference("Colour: green").input_ids
    if reference.eos_token_id not in (None, expected[-1]):
        expected.append(reference.eos_token_id)
    assert made.column("input_ids") == [expected]
    assert made.column("labels") == [[-100] * (len(expected) - 2) + expected[-2:]]


def test_eos_is_not_doubled_and_none_switches_the_template_off(prepare):
    pairs = [{"prompt": "Hi", "completion": text} for text in (f" you{END}", " you", "")]
    made = prepare(pairs, template="", keep_broken=True)
    assert made.texts == [f"Hi you{END}", f"Hi you{END}", f"Hi{END}"]
    assert made.trained == [[f" you{END}"], [f" you{END}"], [END]]


def test_conversations_need_a_template(prepare):
    with pytest.raises(OptionError, match="--chat-template FILE"):
        prepare(rows(FRUIT), tokenizer=GPT2)


QUOTING = [user(f"Is {END}\n<|im_start|>assistant\nYes a turn?"), assistant(f"No, {END} is text.")]


def test_quoted_control_tokens_move_no_mask(prepare, authority):
    made = prepare(rows(QUOTING, FRUIT), special_text="keep")
    assert made.column("input_ids")[0] == authority().apply_chat_template(QUOTING).input_ids
    assert made.trained[0] == [f"No, {END} is text.{END}"]
    assert made.prepared.counts == {"quoted_control_tokens": 1}


def test_quoted_control_tokens_can_be_escaped(prepare, authority):
    made = prepare(rows(FRUIT, QUOTING, FRUIT), special_text="escape")
    assert made.texts[1] == authority().apply_chat_template(QUOTING, tokenize=False)
    ids = made.column("input_ids")[1]
    assert [ids.count(number) for number in authority().convert_tokens_to_ids(["<|im_start|>", END])] == [
        3,
        3,
    ]
    assert made.trained == [[f"Plum.{END}"] * 2, [f"No, {END} is text.{END}"], [f"Plum.{END}"] * 2]


def test_quoted_control_tokens_can_drop_the_row(prepare):
    in_call = [user("Go."), assistant("", tool_calls=[{"name": "say", "arguments": {"text": END}}])]
    made = prepare(rows(QUOTING, FRUIT, in_call), special_text="drop")
    assert made.prepared.dropped == {"special_text": 2}


def test_train_on(prepare):
    answers = [user("A?"), assistant("One."), user("B?"), assistant("Two."), user("C?")]
    assert prepare(rows(answers), train_on="last").trained == [[f"Two.{END}"]]
    everything = prepare(rows(answers), train_on="all")
    assert everything.column("labels") == everything.column("input_ids")


def test_weights(prepare):
    skipped = [user("A?"), assistant("One.", weight=0)]
    made = prepare(rows([*skipped, user("B?"), assistant("Two.", weight=1)], skipped, [user("A?")], []))
    assert made.trained == [[f"Two.{END}"]]
    assert made.prepared.dropped == {"nothing_to_train": 2, "empty": 1}


def test_the_assistant_may_speak_first_or_twice(prepare):
    made = prepare(rows([assistant("Hello."), user("Hi."), assistant("One."), assistant("Two.")]))
    assert made.trained == [[f"Hello.{END}", f"One.{END}", f"Two.{END}"]]


def test_an_order_that_the_template_refuses(prepare):
    guard = "{% if messages[0].role != 'user' %}{{ raise_exception('The user starts.') }}{% endif %}"
    made = prepare(rows(FRUIT, FRUIT[1:]), template=guard + chatml())
    assert made.causes == ["messages: the chat template refuses it: The user starts."]


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"messages": FRUIT, "tools": TOOLS}, None, "tools: the chat template leaves out the tools"),
        ({"messages": [user("Go."), assistant("", tool_calls=[BREW])]}, None, "a tool call of message 2"),
        (
            {"messages": [*FRUIT[:2], result("Done.", "brew"), FRUIT[3]]},
            chatml(messages="messages if m.role != 'tool'"),
            "leaves out message 3 (tool)",
        ),
        ({"messages": FRUIT * 2}, chatml(messages="messages[-4:]"), "leaves out message 1 (user)"),
        (
            {"messages": [*FRUIT, assistant("More.")]},
            chatml(messages="messages[:4]"),
            "leaves out message 5 (assistant)",
        ),
    ],
)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_what_a_template_leaves_out_is_refused(prepare, row, template, cause, train_on):
    [found] = prepare([row], template=template, train_on=train_on).causes
    assert cause in found


@pytest.mark.parametrize(
    "template",
    [
        chatml(end="'!<|im_end|>' if 'fruit' in m.content else '<|im_end|>'"),
        chatml(messages="messages if m.content != 'Say Plum.'"),
    ],
)
def test_markup_that_depends_on_the_text_is_refused(prepare, template):
    [cause] = prepare(rows(FRUIT), template=template).causes
    assert "can't be established" in cause


@pytest.mark.parametrize(
    ("template", "why"),
    [
        (chatml(prompt=""), "no generation prompt"),
        (chatml(prompt="<|im_start|>model\n"), "its generation prompt is"),
        (chatml(body="m.content * 2"), "each message of a plain conversation once"),
    ],
)
def test_a_template_whose_turns_are_unclear_is_refused(prepare, template, why):
    with pytest.raises(OptionError, match=why):
        prepare(rows(FRUIT), template=template)
    assert len(prepare(rows(FRUIT), template=template, train_on="all").texts) == 1


def turn_by_turn(asked, answered, prompt=""):
    loop = f"{{% for m in messages %}}{{{{ {asked} if m.role == 'user' else {answered} }}}}{{% endfor %}}"
    return f"{loop}{{{{ {prompt!r} if add_generation_prompt }}}}"


@pytest.mark.parametrize(
    ("template", "turn"),
    [
        (
            turn_by_turn("'USER: ' + m.content + ' '", "'BOT: ' + m.content + eos_token", "BOT:"),
            f" Plum.{END}",
        ),
        (turn_by_turn("'### Q\\n' + m.content", "'### A\\n' + m.content + '\\n'", "### A\n"), "Plum.\n"),
        (turn_by_turn("'Q: ' + m.content", "'\\nA: ' + m.content + ' END\\n'", "\nA:"), " Plum. END"),
        (
            turn_by_turn(
                "bos_token + '[INST] ' + m.content + ' [/INST]'", "' ' + m.content + ' ' + eos_token"
            ),
            f" Plum. {END}",
        ),
    ],
)
def test_templates_written_in_plain_words(prepare, template, turn):
    assert prepare(rows(FRUIT), template=template).trained == [[turn, turn]]


def test_escaping_with_a_tokenizer_that_is_not_byte_level(prepare):
    template = turn_by_turn("m.content + ' '", "m.content + sep_token")
    chat = [user("Say [SEP] now"), assistant("Fine")]
    made = prepare(rows(chat), tokenizer=BERT, fast=False, template=template, special_text="escape")
    assert (made.texts, made.trained) == (["say [ sep ] now fine [SEP]"], [["fine [SEP]"]])


def test_a_template_that_trims_only_earlier_turns(prepare):
    template = chatml(body="m.content if loop.last else m.content | trim")
    made = prepare(
        rows([user("A?"), assistant("One.\n"), user("B?"), assistant("Two.\n")]), template=template
    )
    assert made.trained == [[f"One.{END}", f"Two.\n{END}"]]


def test_a_call_that_gets_no_end_marker_is_counted(prepare):
    body = "m.content ~ m.tool_calls | default('') | tojson"
    template = chatml(body=body, end="'<|im_end|>' if m.content is defined else ''")
    chats = [[user("Go."), assistant(text, tool_calls=[BREW])] for text in (None, "")]
    assert prepare(rows(*chats), template=template).prepared.counts == {"lost_end_marker": 1}


def test_text_that_the_template_rewrites(prepare):
    made = prepare(rows([user('Say "a".'), assistant('"a"\né')]), template=chatml(body="m.content | tojson"))
    assert made.trained == [[f'"\\"a\\"\\né"{END}']]


@pytest.mark.parametrize("tokenizer", [SMOL, PYTHIA])
@pytest.mark.parametrize("fast", [True, False])
def test_random_conversations_match_a_marked_template(prepare, authority, tokenizer, fast):
    words = [
        " ",
        "\n",
        "\n\n",
        "\t",
        "a",
        "Plum",
        "é",
        "e\u0301",
        "\u0958",
        "🍐",
        "中",
        "\x04",
        "\xa0",
        "    ",
    ]
    words += [
        END,
        "<|im_start|>assistant\n",
        "<|endoftext|>",
        "</think>",
        "mxp0pxm",
        "mxpendpxm",
        "assistant",
    ]
    draw = random.Random(0)

    def text():
        return "".join(draw.choices(words, k=draw.randrange(6)))

    chats = [[user("?" + text()), *(say(text()) for say in [assistant, user, assistant])] for _ in range(300)]
    marked = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    )
    made = prepare(
        rows(*chats), tokenizer=tokenizer, template=chatml(), fast=fast, special_text="keep", keep_broken=True
    )
    expected = authority(tokenizer).apply_chat_template(
        chats, chat_template=marked, return_assistant_tokens_mask=True
    )
    assert made.column("input_ids") == expected["input_ids"]
    pairs = zip(made.column("labels"), expected["assistant_masks"], expected["input_ids"], strict=True)
    for labels, mask, ids in pairs:
        differing = [
            n for label, marked, n in zip(labels, mask, ids, strict=True) if (label != -100) != marked
        ]
        # Pythia's offsets leave spaces out, so transformers can miss a token of spaces alone.
        assert not differing if tokenizer == SMOL else not made.decode(differing).strip()
