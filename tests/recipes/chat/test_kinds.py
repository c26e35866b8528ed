"""Unpaired rows, prompts, a row for each turn, the text kept beside them, and the choice of recipe."""

from dataclasses import replace

import pytest

from mixprep.errors import OptionError
from mixprep.inputs.rows import RawRows
from mixprep.recipes.chat.recipes import PreferenceRecipe, PromptRecipe, UnpairedRecipe
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.registry import choose_recipe
from tests.factories import GPT2, ROBERTA
from tests.recipes.chat.samples import BREW, TOOL_TEMPLATE, TOOLS, assistant, chatml, load, system, user
from tests.recipes.chat.stock import SOURCES

END = "<|im_end|>"
ASK, SAY = user("Fruit?"), assistant("Plum.")
EARLIER = [user("Hi."), assistant("Hello.")]
EXCHANGE = {"prompt": "Fruit?", "completion": "Plum."}


@pytest.mark.parametrize(
    ("row", "roles", "recipe"),
    [
        (EXCHANGE | {"label": False}, {}, "unpaired"),
        (EXCHANGE | {"label": "True"}, {}, "unpaired"),
        (EXCHANGE | {"good": 1}, {"label": "good"}, "unpaired"),
        ({"talk": [ASK, SAY], "label": True}, {"messages": "talk"}, "unpaired"),
        (EXCHANGE | {"label": 1}, {}, "chat"),
        (EXCHANGE | {"label": "fruit"}, {}, "chat"),
        ({"messages": [system("Be kind."), ASK]}, {}, "prompt"),
        ({"prompt": [*EARLIER, ASK], "reward_model": {"ground_truth": "plum"}}, {}, "prompt"),
        ({"question": "Fruit?"}, {}, "prompt"),
        ({"messages": [*EARLIER, ASK]}, {}, "chat"),
        ({"task": "Fruit?", "answer": "Plum."}, {"prompt": "task"}, "chat"),
        ({"task": "Fruit?", "chosen": "Plum.", "rejected": "Brick."}, {"prompt": "task"}, "preference"),
        ({"prompt": "Fruit?", "chosen": "Plum.", "rejected": "Brick."}, {"completion": "chosen"}, "chat"),
        ({"messages": [ASK, SAY], "rejected": False}, {}, "chat"),
        ({"prompt": "Write.", "text": "Plums."}, {}, "text"),
        ({"query": "Fruit?", "response": "Plum.", "text": "Plums."}, {}, "text"),
        ({"question": "Fruit?", "best_answer": "Plum."}, {}, None),
        ({"messages": [ASK, SAY], "body": "Plums."}, {"txt": "body"}, "chat"),
        ({"body": "Plums."}, {}, None),
    ],
)
def test_auto(row, roles, recipe):
    assert choose_recipe(replace(RawRows.of([row]), roles=roles), RecipeOptions()) == recipe


def test_answers_marked_bad_keep_their_mark(prepare, authority):
    batch = load("kto_label_false")
    assert choose_recipe(batch, RecipeOptions()) == "unpaired"
    made, apply = prepare(batch, recipe=UnpairedRecipe), authority().apply_chat_template
    assert made.column("input_ids") == [apply(row["messages"]).input_ids for row in batch.rows]
    assert (made.trained, made.column("label")) == ([[f"5{END}"], [f"4{END}"]], [False, True])
    assert (
        made.column("prompt_length") == [len(apply([user("2+2?")], add_generation_prompt=True).input_ids)] * 2
    )
    assert made.warnings == []


def test_only_the_labelled_answer_is_trained_and_the_label_is_part_of_the_hash(prepare):
    rows = [
        {"messages": [*EARLIER, ASK, SAY], "label": True},
        {"prompt": [*EARLIER, ASK], "completion": [SAY], "kto_tag": "1"},
        {"history": [["Hi.", "Hello."]], "instruction": "Fruit?", "output": "Plum.", "label": 0},
        EXCHANGE | {"label": 2},
        {"messages": [*EARLIER, ASK], "label": True},
    ]
    made = prepare(rows, recipe=UnpairedRecipe, keep_text=True)
    assert made.trained == [[f"Plum.{END}"]] * 3
    good, same, bad = made.column("row_hash")
    assert good == same != bad
    assert made.prepared.text_columns == {"prompt": [[*EARLIER, ASK]] * 3, "completion": [[SAY]] * 3}
    assert [cause[:22] for cause in made.causes] == ["label: it is 2, and mu", "messages: it must end "]


def test_a_prompt_ends_with_the_generation_prompt(prepare, authority):
    asked = [*EARLIER, ASK]
    rows = [{"prompt": asked}, {"messages": [*asked, SAY]}, {"question": "Fruit?", "answer": "Plum."}]
    options = {"template": SOURCES["qwen3"], "template_vars": ("enable_thinking=false",)}
    made = prepare(rows, recipe=PromptRecipe, **options)
    expected = authority().apply_chat_template(
        [asked, asked, [ASK]],
        chat_template=SOURCES["qwen3"],
        add_generation_prompt=True,
        enable_thinking=False,
    )
    assert made.column("input_ids") == expected.input_ids
    assert made.column("trained_length") == [0, 0, 0]
    assert made.prepared.text_columns == {
        "prompt": [asked, asked, [ASK]],
        "chat_template_kwargs": [{"enable_thinking": False}] * 3,
    }
    assert made.warnings == []


@pytest.mark.parametrize(("tokenizer", "text"), [(GPT2, "Fruit?"), (ROBERTA, "<s>Fruit?")])
def test_a_prompt_with_no_template_gets_no_eos(prepare, tokenizer, text):
    made = prepare([{"prompt": "Fruit?"}], recipe=PromptRecipe, tokenizer=tokenizer)
    assert (made.texts, made.prepared.text_columns) == ([text], {"prompt": ["Fruit?"]})


def test_a_long_prompt_loses_turns_and_never_its_end(prepare):
    rows = [{"prompt": [*EARLIER, user(" word" * 60), assistant("Hm."), ASK]}]
    options = {"recipe": PromptRecipe, "template": chatml(), "max_length": 40}
    made = prepare(rows, overlong="drop-oldest-turns", **options)
    assert made.texts[0].endswith(f"Hello.{END}\n<|im_start|>user\nFruit?{END}\n<|im_start|>assistant\n")
    assert made.prepared.text_columns == {"prompt": [[*EARLIER, ASK]]}
    assert prepare(rows, **options).prepared.drops == {"overlong": [0]}
    with pytest.raises(OptionError, match="Give --overlong drop or drop-oldest-turns"):
        prepare(rows, overlong="truncate", **options)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_each_turn_is_trained_with_its_reasoning_after_the_history_as_it_will_be_seen(
    prepare, authority, name
):
    batch = load("history_empty_think_trained")
    made, messages = prepare(batch, template=SOURCES[name], train_on="each"), batch.rows[0]["messages"]
    for text, [trained], end in zip(made.texts, made.trained, (1, 3), strict=True):
        options = {"chat_template": SOURCES[name], "add_generation_prompt": True, "tokenize": False}
        assert text.startswith(authority().apply_chat_template(messages[:end], **options) + trained)
        assert messages[end]["reasoning_content"] in trained
    assert made.prepared.kept.tolist() == [0, 0]
    assert made.prepared.counts == {"split_documents": 1, "extra_rows_from_splitting": 1}
    assert [warning for warning in made.warnings if "reasoning" in warning] == []


def test_each_skips_turns_with_no_weight_and_accounts_for_those_too_long(prepare):
    long = [user(" word" * 60), SAY]
    rows = [[ASK, SAY | {"weight": 0}, *EARLIER], [*EARLIER, *long], [*long, *EARLIER], [ASK]]
    made = prepare([{"messages": row} for row in rows], template=chatml(), train_on="each", max_length=50)
    assert made.trained == [[f"Hello.{END}"]] * 2
    assert made.prepared.drops == {"overlong": [1, 2, 2], "nothing_to_train": [3]}
    assert made.prepared.counts == {"split_documents": 2, "extra_rows_from_splitting": 2}


def test_kept_text_renders_to_the_same_ids(prepare, authority):
    share_gpt = [{"from": "human", "value": "Go."}, {"from": "gpt", "value": "", "tool_calls": [BREW]}]
    made = prepare(
        [{"conversations": share_gpt, "tools": TOOLS}, EXCHANGE], template=TOOL_TEMPLATE, keep_text=True
    )
    text = made.prepared.text_columns
    assert made.column("input_ids") == [
        authority().apply_chat_template(messages, tools, chat_template=TOOL_TEMPLATE).input_ids
        for messages, tools in zip(text["messages"], text["tools"], strict=True)
    ]
    assert prepare([EXCHANGE]).prepared.text_columns == {}


def test_a_pair_keeps_its_prompt_apart_from_its_answers(prepare):
    rows = [{"chosen": [*EARLIER, ASK, SAY], "rejected": [*EARLIER, ASK, assistant("Brick.")]}]
    assert prepare(rows, recipe=PreferenceRecipe, keep_text=True).prepared.text_columns == {
        "prompt": [[*EARLIER, ASK]],
        "chosen": [[SAY]],
        "rejected": [[assistant("Brick.")]],
    }
    rows = [{"prompt": "Fruit?", "chosen": " Plum.", "rejected": " Brick."}]
    as_text = prepare(rows, recipe=PreferenceRecipe, keep_text=True, template="").prepared.text_columns
    assert as_text == {name: [text] for name, text in rows[0].items()}
