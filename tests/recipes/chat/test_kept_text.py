"""From the kept text, TRL gets our tokens, or the row is counted as `text_differs`."""

import pytest

from mixprep.recipes.chat.recipes import ChatRecipe, PreferenceRecipe, PromptRecipe, UnpairedRecipe
from tests.recipes.chat.samples import BREW, TOOLS, assistant, chatml, result, user
from tests.recipes.chat.stock import SOURCES

ASK, SAY = user("Fruit?"), assistant("Plum.")
PAIR = {"prompt": [ASK], "chosen": [SAY], "rejected": [assistant("Brick.")]}
THINKING = [ASK, assistant("Plum.", reasoning_content="Hm.")]


@pytest.mark.parametrize(
    ("template", "own", "given"),
    [
        ("qwen3", {}, ("enable_thinking=false",)),
        (
            "qwen3",
            {"chat_template_kwargs": {"enable_thinking": False}, "tools": TOOLS},
            ("enable_thinking=true",),
        ),
        ("qwen3", {}, ()),
        ("qwen2_5", {"tools": TOOLS}, ()),
        ("llama3_2", {}, ()),
    ],
)
def test_trl_prints_a_pair_as_we_do(prepare, all_markers, template, own, given):
    from trl.data_utils import apply_chat_template

    folder, tokenizer = all_markers
    options = {"template": SOURCES[template], "template_vars": given, "keep_text": True}
    made = prepare([PAIR | own], recipe=PreferenceRecipe, tokenizer=folder, **options)
    row = {name: values[0] for name, values in made.prepared.text_columns.items()}
    theirs = apply_chat_template(row, tokenizer, row.pop("tools", None), chat_template=SOURCES[template])
    assert made.pairs == [(theirs["prompt"], theirs["chosen"], theirs["rejected"])]
    assert "text_differs" not in made.prepared.counts


def test_no_row_has_null_for_its_variables(prepare):
    made = prepare([{"messages": THINKING}], template=SOURCES["qwen3"], keep_text=True).prepared
    assert (made.text_columns["chat_template_kwargs"], made.counts) == ([{}], {})


@pytest.mark.parametrize(
    ("recipe", "row", "options", "count"),
    [
        (ChatRecipe, {"messages": [ASK, SAY, ASK, SAY]}, {}, 0),
        (ChatRecipe, {"messages": [ASK, SAY | {"weight": 0}, ASK, SAY]}, {}, 1),
        (ChatRecipe, {"messages": [ASK, assistant(""), ASK, SAY]}, {}, 1),
        (ChatRecipe, {"messages": [ASK, SAY, ASK, SAY]}, {"train_on": "last"}, 1),
        (ChatRecipe, {"messages": THINKING * 3}, {"template": SOURCES["qwen3"]}, 2),
        (
            ChatRecipe,
            {"messages": [ASK, assistant(" word" * 99)]},
            {"max_length": 50, "overlong": "truncate"},
            1,
        ),
        (PreferenceRecipe, PAIR | {"prompt": "Is <|im_end|> a turn?"}, {}, 1),
        (PreferenceRecipe, PAIR | {"prompt": "Is <|im_end|> a turn?"}, {"special_text": "keep"}, 0),
        (PreferenceRecipe, PAIR, {"template": SOURCES["qwen3_thinking_2507"]}, 1),
        (UnpairedRecipe, {"messages": [ASK, SAY, ASK, SAY], "label": True}, {}, 0),
        (
            UnpairedRecipe,
            {
                "prompt": [ASK],
                "completion": [assistant("", tool_calls=[BREW]), result("Done", "brew"), SAY],
                "label": True,
            },
            {"template": SOURCES["qwen2_5"]},
            1,
        ),
        (PromptRecipe, {"prompt": [ASK, SAY, ASK]}, {"template": SOURCES["qwen3"]}, 0),
        (PromptRecipe, {"prompt": [ASK, assistant("So:")]}, {}, 1),
        (PromptRecipe, {"prompt": [ASK]}, {"template": "{{ strftime_now('%Y') }}" + chatml()}, 1),
    ],
)
def test_a_row_that_a_trainer_would_read_otherwise_is_counted(prepare, recipe, row, options, count):
    made = prepare([row], recipe=recipe, keep_text=True, **options).prepared
    assert len(made.kept) and made.counts.get("text_differs", 0) == count
    assert "mxq" not in str(made.text_columns)
