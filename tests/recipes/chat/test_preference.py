import json
from dataclasses import replace
from functools import partial

import pytest

from mixprep.inputs.rows import RawRows
from mixprep.recipes.chat.recipes import PreferenceRecipe
from tests.factories import GPT2
from tests.recipes.chat.samples import assistant, chatml, user

END = "<|im_end|>\n"
ASKED = f"<|im_start|>user\nFruit?{END}<|im_start|>assistant\n"
YES, NO = assistant("A plum."), assistant("A brick.")


@pytest.fixture
def pairs(prepare):
    return partial(prepare, recipe=PreferenceRecipe, template=chatml())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Fruit?", "chosen": "A plum.", "rejected": "A brick."},
        {"prompt": [user("Fruit?")], "chosen": [YES], "rejected": [NO]},
        {"prompt": [user("Fruit?")], "chosen": "A plum.", "rejected": "A brick."},
        {"chosen": [user("Fruit?"), YES], "rejected": [user("Fruit?"), NO]},
        {"prompt": "Fruit?", "chosen": [user("Fruit?"), YES], "rejected": [user("Fruit?"), NO]},
        {"instruction": "Fruit?", "input": "", "chosen": "A plum.", "rejected": "A brick."},
        {"system": "", "question": "Fruit?", "chosen": "A plum.", "rejected": "A brick."},
        {"messages": [user("Fruit?"), YES], "prompt": "Fruit?", "chosen": "A plum.", "rejected": "A brick."},
        {
            "conversations": [{"from": "human", "value": "Fruit?"}],
            "chosen": {"from": "gpt", "value": "A plum."},
            "rejected": {"from": "gpt", "value": "A brick."},
        },
    ],
)
def test_each_form_gives_the_same_pair(pairs, row):
    expected = [(ASKED, f"A plum.{END}", f"A brick.{END}")]
    assert pairs([row]).pairs == expected
    cells = {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
    assert pairs(replace(RawRows.of([cells]), all_text=True)).pairs == expected


def test_ids_are_those_of_transformers_and_earlier_answers_are_prompt(pairs, authority):
    before = [user("Hi."), assistant("Hello."), user("Fruit?")]
    made = pairs([{"chosen": [*before, YES], "rejected": [*before, NO]}], template=None)
    apply = authority().apply_chat_template
    assert made.column("chosen_ids") == [apply([*before, YES]).input_ids]
    assert made.column("rejected_ids") == [apply([*before, NO]).input_ids]
    assert made.column("prompt_length") == [len(apply(before, add_generation_prompt=True).input_ids)]


def test_without_a_template_a_straddling_token_goes_to_the_answers(pairs):
    made = pairs(
        [{"prompt": "Colour: ", "chosen": "green", "rejected": "\nred"}], tokenizer=GPT2, template=""
    )
    assert made.pairs == [("Colour:", " green<|endoftext|>", " \nred<|endoftext|>")]


def test_two_texts_share_their_start_as_the_prompt(pairs):
    made = pairs([{"chosen": "Q: Fruit? A: plum", "rejected": "Q: Fruit? A: plank"}])
    assert made.pairs == [("Q: Fruit? A:", " plum<|im_end|>", " plank<|im_end|>")]


def test_truncation_keeps_one_prompt_and_something_to_train_on_each_side(pairs):
    long = " word" * 60
    rows = [
        {"prompt": "Fruit?", "chosen": "Plum", "rejected": "No" + long},
        {"prompt": "Fruit?", "chosen": f"No{long} yes", "rejected": f"No{long} no"},
        {"prompt": long, "chosen": "Plum", "rejected": "No"},
        {"prompt": "Fruit?", "chosen": "Same", "rejected": "Same"},
    ]
    made = pairs(rows, max_length=24, overlong="truncate")
    [(prompt, chosen, rejected)] = made.pairs
    assert (prompt, chosen, rejected[:7]) == (ASKED, f"Plum{END}", "No word")
    assert made.column("length") == [24]
    assert made.prepared.dropped == {"identical_pair": 2, "nothing_to_train": 1}
    assert pairs(rows, max_length=24).prepared.dropped == {"overlong": 3, "identical_pair": 1}


def test_both_sides_lose_the_same_oldest_turns(pairs):
    prompt = [user("Hi."), assistant("Hm."), user(" word" * 60), assistant("Ah."), user("Fruit?")]
    made = pairs(
        [{"prompt": prompt, "chosen": [YES], "rejected": [NO]}], max_length=40, overlong="drop-oldest-turns"
    )
    first = f"<|im_start|>user\nHi.{END}<|im_start|>assistant\nHm.{END}"
    assert made.pairs == [(first + ASKED, f"A plum.{END}", f"A brick.{END}")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"chosen": [user("A?"), YES], "rejected": [user("B?"), NO]},
            "rejected: the sides must share a prompt",
        ),
        ({"chosen": [user("A?"), YES], "rejected": [user("A?")]}, "rejected: the sides must share a prompt"),
        ({"prompt": "A?", "chosen": "Yes", "rejected": None}, "rejected: it is missing or null"),
        ({"prompt": "A?", "chosen": [], "rejected": [NO]}, "chosen: it has no messages"),
    ],
)
def test_bad_pairs(pairs, row, cause):
    [found] = pairs([row]).causes
    assert found.startswith(cause)
