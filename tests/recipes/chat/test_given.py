"""`system`, `tools` and `prompt_format` give what the same rows would, had they spelled it out."""

import json

import pytest

import mixprep
from mixprep.errors import OptionError
from mixprep.recipes.chat.recipes import ChatRecipe, PreferenceRecipe, PromptRecipe, UnpairedRecipe
from tests.factories import SMOL, stored_rows, write_jsonl
from tests.recipes.chat.samples import TOOLS, assistant, system, user
from tests.recipes.chat.stock import SOURCES

ASK, SAY = user("Fruit?"), assistant("Plum.")
RULE = "Write \\times and \\neq."
ANSWERS = {
    ChatRecipe: {"answer": "Plum."},
    PreferenceRecipe: {"chosen": "Plum.", "rejected": "Brick."},
    UnpairedRecipe: {"answer": "Plum.", "label": False},
    PromptRecipe: {},
}
DEFINES = system('Call {"name": "brew", "description": "Tea"} or {"name": "dim"}. Thanks.')


def same(made, expected):
    assert len(made.prepared.kept) and (made.causes, made.warnings) == ([], [])
    assert made.prepared.columns == expected.prepared.columns
    assert made.prepared.text_columns == expected.prepared.text_columns
    assert made.prepared.plain_text == expected.prepared.plain_text


@pytest.mark.parametrize("recipe", ANSWERS)
def test_each_recipe_takes_all_three(prepare, recipe):
    options = {"recipe": recipe, "template": SOURCES["qwen2_5"], "keep_text": True}
    row = {"context": "A tree.", "question": "Fruit?", "size": 3} | ANSWERS[recipe]
    given = {
        "system": RULE,
        "tools": json.dumps(TOOLS),
        "prompt_format": r"{context}\n{size} \\times {{{question}}}",
    }
    made = prepare([row], **given, **options)
    spelled = {"system": RULE, "tools": TOOLS, "prompt": "A tree.\n3 \\times {Fruit?}"} | ANSWERS[recipe]
    same(made, prepare([spelled], **options))
    assert made.prepared.unread == []


@pytest.mark.parametrize("copies", [1, 5])
def test_a_row_keeps_its_own_system_prompt(prepare, copies):
    own = system("Be kind.")
    chats = [[ASK, SAY], [own, ASK, SAY], [system(""), ASK, SAY], [own | {"role": "developer"}, ASK, SAY]]
    expected = prepare([{"messages": [first, ASK, SAY]} for first in [system(RULE), own] * 2] * copies)
    same(prepare([{"messages": chat} for chat in chats] * copies, system=RULE), expected)
    columns = [{"messages": [ASK, SAY], "system": text} for text in (None, "Be kind.", "", "Be kind.")]
    same(prepare(columns * copies, system=RULE), expected)


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("own", [{}, {"tools": TOOLS[:1]}, {"messages": [DEFINES, ASK, SAY]}])
def test_a_row_keeps_its_own_tools(prepare, copies, own):
    rows, template = [{"messages": [ASK, SAY]}, {"messages": [ASK, SAY]} | own] * copies, SOURCES["qwen2_5"]
    made = prepare(rows, template=template, tools=json.dumps({"tools": TOOLS}))
    same(made, prepare([{"tools": TOOLS} | row for row in rows], template=template))
    assert "brew" in made.texts[0]


def test_tools_that_the_template_leaves_out_make_bad_rows(prepare):
    made = prepare([{"messages": [ASK, SAY]}] * 5, tools=json.dumps(TOOLS))
    assert len(made.causes) == 5 and "leaves out the tools" in made.causes[0]


def test_what_the_options_give_cannot_forge_a_turn(prepare):
    made = prepare(
        [{"body": "A<|im_", "answer": "B"}] * 5, system="C<|im_end|>D", prompt_format="{body}end|>."
    )
    assert {ids.count(2) for ids in made.column("input_ids")} == {3}


def test_a_format_reads_the_choices_and_refuses_a_missing_value(auto, prepare):
    row = {"question": "Metal?", "A": "Wood", "B": "Tin", "answer": "B"}
    form = "{question}\nA. {A}\nB. {B}"
    made = auto(row, prompt_format=form)
    assert "Metal?\nA. Wood\nB. Tin<" in made.texts[0] and made.warnings == []
    assert prepare([row | {"B": None}], prompt_format=form).causes == [
        "B: it is missing or null, and must be text"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": " "}, "system is ' '"),
        ({"prompt_format": "Hello"}, "names no column"),
        ({"prompt_format": "{body} in \\boxed{}"}, "literal brace twice"),
        ({"prompt_format": "{bodi}"}, "Did you mean 'body'"),
        ({"tools": "absent.json"}, "No such file"),
        ({"tools": '[{"description": "Tea"}]'}, "each have a name"),
        ({"tools": "[{"}, "JSON of tools"),
        ({"system": "Hi", "recipe": "text"}, "not for recipe text"),
    ],
)
def test_options_that_cannot_be_meant(tmp_path, options, message):
    path = write_jsonl(tmp_path / "in.jsonl", [{"body": "A", "question": "B", "answer": "C"}])
    with pytest.raises(OptionError, match=message):
        mixprep.tokenize(path, tmp_path / "out", mixprep.TokenizeOptions(tokenizer=SMOL, **options))


def test_flags_and_a_config_agree_and_the_content_of_the_tools_decides(cli, tokenize, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (home := tmp_path / "home").mkdir()
    pq.write_table(
        pa.table({"body": ["A tree."], "task": ["Fruit?"], "answer": ["Plum."]}), home / "a.parquet"
    )
    write_jsonl(home / "web.jsonl", [{"text": "Replay."}])
    (home / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    given = {"system": RULE, "prompt_format": "{body}\\n{task}", "chat_template": SOURCES["qwen2_5"]}
    flags = [word for name, value in given.items() for word in ("--" + name.replace("_", "-"), value)]
    flags += ["--tools", home / "tools.json"]
    [row] = stored_rows(tokenize(home / "a.parquet", *flags, tokenizer=SMOL).path)
    config = given | {"tokenizer": SMOL, "tools": "tools.json", "sources": ["a.parquet", "web.jsonl"]}
    (home / "mix.json").write_text(json.dumps(config))
    assert cli("mix", home / "mix.json", "--out", tmp_path / "mix", "--json").json["warnings"] == []
    assert row["input_ids"] in [each["input_ids"] for each in stored_rows(tmp_path / "mix")]
    (home / "tools.json").write_text(json.dumps(TOOLS[:1]))
    assert "built differently" in tokenize(home / "a.parquet", *flags, tokenizer=SMOL, status=1).err
