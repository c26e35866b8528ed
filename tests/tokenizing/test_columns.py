"""What a run says about the columns that it read and left, and about what it lost."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixprep
from mixprep.inputs.finding import find_inputs
from mixprep.inputs.rows import lookup, parse_cell
from mixprep.recipes.text import TextRecipe
from mixprep.tokenizing.planning import make_plan
from tests.factories import SMOL, stored_texts, write_jsonl
from tests.inputs.writers import FORMATS
from tests.recipes.chat.samples import BREW, DIM, TOOL_TEMPLATE, TOOLS, assistant, user

PLAIN = ["--chat-template", "none"]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "arrow"])
def test_columns_are_read_by_role_or_unread(tokenize, tmp_path, format):
    (path := tmp_path / f"in.{format}").write_bytes(FORMATS[format]([{"id": "1", "Body": "a", "url": "b"}]))
    made = tokenize(path, "--columns", "text=body")
    columns = {"read": {"text": "Body"}, "unread": ["id", "url"]}
    assert made.json["columns"] == columns and made.json["warnings"] == []
    assert json.loads((made.path / "mixprep.json").read_text())["columns"] == columns


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "value",
    [
        {"is_good": False},
        {"passages": ["c"]},
        {"other": [{"role": "user", "content": "c"}]},
        {"loss_weights": [0.0, 1.0]},
    ],
    ids=str,
)
def test_unread_data_gets_a_warning_that_can_be_silenced(tokenize, tmp_path, format, value):
    [name], path = value, tmp_path / f"in.{format}"
    path.write_bytes(
        FORMATS[format](
            [{"prompt": "a", "completion": "b", name: None}, {"prompt": "a", "completion": "b"} | value]
        )
    )
    [warning] = tokenize(path, *PLAIN).json["warnings"]
    assert re.match(rf".*in.{format}, (line|row) 2: '{name}' is not read", warning)
    made = tokenize(path, *PLAIN, "--ignore-columns", name, out="quiet")
    assert made.json["warnings"] == [] and made.json["columns"]["unread"] == [name]


def test_a_column_of_a_late_row_is_named(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a" * 999}] * 99 + [{"text": "b", "late": 1}])
    assert tokenize(path, "--shard-bytes", 30_000).json["columns"]["unread"] == ["late"]


@pytest.mark.parametrize("option", [["--ignore-columns", "prompt"], ["--only-columns", "text", "absent"]])
def test_hidden_columns_choose_no_recipe(tokenize, tmp_path, option):
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "completion": "b", "text": "c"}])
    made = tokenize(path, *option)
    assert stored_texts(made.path) == ["c"] and made.json["columns"]["unread"] == ["prompt", "completion"]


@pytest.mark.parametrize(
    "options",
    [
        ["--ignore-columns", "id"],
        ["--only-columns", "messages", "tools"],
        ["--columns", "tools=meta.tools", "--ignore-columns", "tools"],
        ["--map", "rename.py:rename"],
    ],
    ids=" ".join,
)
def test_no_option_brings_back_the_nulls_that_fill_a_parquet_struct(tokenize, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rename.py").write_text(
        "def rename(row):\n"
        "    assert row['messages'][0]['tool_calls'] is None\n"
        "    return {'conversation': row['messages'], 'tools': row['meta']['tools']}\n"
    )
    chats = [[user("Go."), assistant("", tool_calls=[call])] for call in (BREW, DIM)]
    rows = [{"id": "a", "messages": chat, "tools": TOOLS, "meta": {"tools": TOOLS}} for chat in chats]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    template = ["--chat-template", TOOL_TEMPLATE]
    twin = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), *template, tokenizer=SMOL, out="twin")
    made = tokenize("in.parquet", *template, *options, tokenizer=SMOL)
    assert stored_texts(made.path) == stored_texts(twin.path)


def test_a_mapped_column_that_no_row_has_gets_a_warning_that_lasts(tokenize, tiny, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "completion": "b", "system_text": "c"}])
    first, again = (tokenize(path, *PLAIN, "--columns", "system=sytem_text").json for _ in range(2))
    assert any("'sytem_text'" in text and "Did you mean 'system_text'" in text for text in first["warnings"])
    assert not again["changed"] and again["warnings"] == first["warnings"]
    options = mixprep.TokenizeOptions(
        tokenizer=str(tiny), chat_template="none", columns=["system=sytem_text"]
    )
    assert mixprep.tokenize(path, tmp_path / "out", options)["warnings"] == first["warnings"]


def test_a_needed_column_that_is_misspelt_gets_the_nearest_name(tokenize, tmp_path):
    (path := tmp_path / "in.parquet").write_bytes(FORMATS["parquet"]([{"body": "a"}]))
    assert "Did you mean 'body'?" in tokenize(path, "--columns", "text=bdy", status=1).err


def test_a_large_share_of_drops_gets_a_warning_with_the_fix(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in ("a", "b", "too long")])
    [warning] = tokenize(path, "--max-length", 4, "--overlong", "drop").json["warnings"]
    assert "33.3%" in warning and "in.jsonl, line 3" in warning and "--max-length" in warning


def test_notes_on_wrapped_text_and_on_a_split_column(tokenize, tmp_path):
    (text := tmp_path / "in.txt").write_text("A line that was\nwrapped.\n")
    assert "--text-rows" in tokenize(text).err
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "split": s} for s in ("train", "valid1")])
    made, hint = tokenize(path, out="all"), "split != 'valid1'"
    assert "line 2" in made.err and hint in made.err and made.json["warnings"] == []
    assert hint not in tokenize(path, "--where", hint, out="train").err


def test_an_empty_list_is_the_default_and_a_revision_is_not(tiny, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])

    def changed(**options):
        options = mixprep.TokenizeOptions(tokenizer=str(tiny), **options)
        return mixprep.tokenize(path, tmp_path / "out", options)["changed"]

    assert changed() and not changed(keep_columns=[], template_vars=[])
    monkeypatch.setattr(TextRecipe, "revision", TextRecipe.revision + 1)
    with pytest.raises(mixprep.MixprepError, match="the recipe text has changed"):
        changed()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('[{"a": null}]', [{"a": None}]),
        (
            "[{'a': None, 'b': \"it's\"}\n {'a': True, 'b': '} {'}]",
            [{"a": None, "b": "it's"}, {"a": True, "b": "} {"}],
        ),
        ("['a' 'b']", ["a", "b"]),
        ("[ 1 -2]", [1, -2]),
        ("{'calls': array([{'n': 1},\n       {'n': -2}], dtype=object)}", {"calls": [{"n": 1}, {"n": -2}]}),
    ],
)
def test_cells_as_pandas_and_datasets_write_them(text, value):
    assert parse_cell(text) == value


@pytest.mark.parametrize(
    "text", ["[a] b", "[len('a')]", "[1 2 ... 9]", "[1] # note", "{'a', 'b'}", "[" * 999, "a"]
)
def test_other_cells_stand_for_no_value(text):
    with pytest.raises(ValueError):
        parse_cell(text)


def test_a_path_reaches_into_json_text():
    assert lookup({"metadata": '{"tools": [1]}'}, "metadata.tools") == [1]


def test_options_from_the_top_of_a_config_are_dropped_where_they_do_not_suit(tiny, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"body": "a", "rules": "b"}])
    given = {"train_on": "last", "overlong": "drop-oldest-turns", "max_length": 9}
    given["columns"] = ("text=body", "system=rules", "messages=absent")
    options = mixprep.TokenizeOptions(tokenizer=str(tiny), **given)
    plan = make_plan(find_inputs([str(path)]), options, mixprep.RunOptions(), optional=given)
    assert plan.options == mixprep.TokenizeOptions(
        tokenizer=str(tiny), recipe="text", max_length=9, columns=("text=body",)
    )


def test_news_comparisons_alone_leave_no_empty_train_split(tokenize, tmp_path):
    summaries = [{"text": " a", "policy": "p"}, {"text": " b", "policy": "q"}]
    path = write_jsonl(
        tmp_path / "in.jsonl", [{"info": {"article": "News."}, "summaries": summaries, "choice": 0}]
    )
    (empty := tmp_path / "empty.jsonl").touch()
    made = tokenize(path, f"test={empty}").json
    assert list(made["splits"]) == ["test", "train_cnndm"]
    assert made["warnings"] == ["split test has no rows, and is left out"]


@pytest.mark.parametrize("preview", [True, False])
def test_a_kept_column_is_told_from_one_that_is_lost(cli, tmp_path, preview):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "2 + 2?", "answer": "4", "id": 1}])
    words = ["tokenize", path, "--tokenizer", SMOL, "--recipe", "prompt", "--keep-columns", "answer"]
    words += ["--preview", 1] if preview else ["--out", tmp_path / "out"]
    assert "\nkept but unread: answer\nunread: id\n" in cli(*words).out
    assert cli(*words, "--json").json["columns"]["unread"] == ["answer", "id"]


@pytest.mark.parametrize(
    ("flags", "choices"),
    [
        (["--recipe", "text", "--overlong", "drop"], "give --overlong split or truncate."),
        (["--recipe", "chat"], "give --overlong truncate or drop-oldest-turns or drop-last-turns."),
        (
            ["--recipe", "chat", "--overlong", "drop-oldest-turns"],
            "give --overlong truncate or drop-last-turns.",
        ),
        (["--recipe", "prompt"], "give --overlong drop-oldest-turns."),
    ],
)
def test_when_all_rows_are_overlong_the_longest_and_the_choices_are_named(tokenize, tmp_path, flags, choices):
    texts = ["one two " * count for count in (5, 30, 9)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "question": t, "answer": "Yes."} for t in texts])
    longest = tokenize(path, *flags, tokenizer=SMOL).json["splits"]["train"]["length"]["max"]
    error = tokenize(path, *flags, "--max-length", 4, tokenizer=SMOL, out="short", status=1).err
    assert f"The longest has {longest} tokens, and the limit is 4. Raise --max-length, or {choices}" in error


def test_a_row_that_the_template_can_t_print_is_not_said_to_need_mending(tokenize, tmp_path):
    call = {"type": "function", "function": {"name": "brew", "arguments": {"cups": 2}}}
    sound = {"messages": [user("Tea?"), {"role": "assistant", "content": "", "tool_calls": [call]}]}
    plain, broken = {"messages": [user("Tea?"), assistant("Yes.")]}, {"messages": 7}
    error = tokenize(write_jsonl(tmp_path / "a.jsonl", [plain, sound, broken]), tokenizer=SMOL, status=1).err
    assert "leaves out a tool call" in error and "The row is sound" in error and "Mend" not in error
    error = tokenize(write_jsonl(tmp_path / "b.jsonl", [plain, broken, sound]), tokenizer=SMOL, status=1).err
    assert "Mend that row" in error


def test_a_preview_says_which_rows_its_counts_are_of(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("a", "b", "long")])
    assert "are of the first 3 row(s)" in tokenize(path, "--preview", 1, "--where", "text != 'long'").err
    assert "are of the first" not in tokenize(path, "--preview", 1).err
