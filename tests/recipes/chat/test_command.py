"""The recipes through the command line, on files."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.factories import SMOL, write_jsonl
from tests.recipes.chat.samples import TOOL_TEMPLATE, assistant, call, user


def train_columns(folder):
    shards = [
        pa.ipc.open_stream(path.read_bytes()).read_all() for path in sorted(folder.glob("train/*.arrow"))
    ]
    return pa.concat_tables(shards).to_pydict()


@pytest.fixture
def tokenize(cli, tmp_path):
    """The columns of the train split, and what `inspect` says of it."""

    def run(source, *options, template=None):
        out = tmp_path / f"{source.name}.out"
        if template:
            (tmp_path / "template.jinja").write_text(template)
            options += ("--chat-template", tmp_path / "template.jinja")
        cli("tokenize", source, "--out", out, "--tokenizer", SMOL, "--workers", 1, *options)
        return train_columns(out), cli("inspect", out, "--json").json["splits"]["train"]

    return run


def test_tool_calls_are_the_same_from_json_lines_csv_and_parquet(tokenize, tmp_path, authority):
    calls = [call("brew", {"cups": 2}), call("dim", {"room": "hall"})]
    rows = [{"messages": [user("Go."), assistant("", tool_calls=[one])]} for one in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    with (tmp_path / "calls.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Messages"], *([json.dumps(row["messages"])] for row in rows)])
    expected = authority().apply_chat_template([row["messages"] for row in rows], chat_template=TOOL_TEMPLATE)
    for source in (
        write_jsonl(tmp_path / "calls.jsonl", rows),
        tmp_path / "calls.csv",
        tmp_path / "calls.parquet",
    ):
        assert tokenize(source, template=TOOL_TEMPLATE)[0]["input_ids"] == expected.input_ids


def test_pairs_of_messages_in_csv(tokenize, tmp_path):
    row = {"chosen": [user("Fruit?"), assistant("Plum.")], "rejected": [user("Fruit?"), assistant("Brick.")]}
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    assert tokenize(tmp_path / "pairs.csv")[0] == tokenize(write_jsonl(tmp_path / "pairs.jsonl", [row]))[0]


def test_a_bad_row_names_its_line_and_no_rows_kept_is_a_failure(cli, tmp_path):
    good = {"messages": [user(" word" * 200), assistant("Yes.")]}
    source = write_jsonl(
        tmp_path / "chats.jsonl", [good, {"messages": [{"role": "ghost", "content": "Boo"}]}]
    )
    command = ["--out", tmp_path / "out", "--tokenizer", SMOL, "--workers", 1]
    error = " ".join(cli("tokenize", source, *command, status=1).err.split())
    assert "line 2" in error and "'ghost' is unknown" in error
    write_jsonl(source, [good])
    assert (
        "nothing_to_train"
        in cli("tokenize", source, *command, "--max-length", 32, "--overlong", "truncate", status=1).err
    )


@pytest.mark.parametrize(
    ("name", "rows", "template", "kind"),
    [
        ("openai_chat.jsonl", 5, None, "sequences"),
        ("gsm8k_test.jsonl", 1319, None, "sequences"),
        ("humaneval.jsonl.gz", 164, None, "sequences"),
        ("llamafactory/alpaca_en_demo.json", 999, None, "sequences"),
        ("llamafactory/identity.json", 91, None, "sequences"),
        ("llamafactory/dpo_en_demo.json", 300, None, "pairs"),
        ("llamafactory/kto_en_demo.json", 100, None, "unpaired"),
        ("openai_tools.jsonl", 103, "qwen2_5", "sequences"),
        ("llamafactory/glaive_toolcall_en_demo.json", 300, "qwen2_5", "sequences"),
        ("llamafactory/v1_dpo_demo.jsonl", 10, "qwen3", "pairs"),
        ("llamafactory/reason_tool_use_demo_50.jsonl", 67, "qwen3", "sequences"),
    ],
)
def test_public_data_needs_no_options_and_gets_no_needless_warning(
    cli, tmp_path, shared, name, rows, template, kind
):
    options = ["--out", tmp_path / "out", "--tokenizer", SMOL, "--workers", 1, "--json"]
    if template:
        from tests.recipes.chat.stock import SOURCES

        options += ["--chat-template", SOURCES[template]]
    made = cli("tokenize", shared / "data" / name, *options).json
    assert (made["kind"], made["splits"]["train"]["rows"]) == (kind, rows)
    assert min(train_columns(tmp_path / "out")["trained_length"]) > 0
    assert made["warnings"] == []


def test_an_empty_column_of_questions_is_counted(cli, tmp_path):
    (tmp_path / "in.csv").write_text("question,answer\n,Plum.\nFruit?,Pear.\n,Fig.\n")
    made = cli("tokenize", tmp_path / "in.csv", "--out", tmp_path / "out", "--tokenizer", SMOL, "--json").json
    assert made["splits"]["train"]["counts"] == {"empty_prompt": 2}
    [warning] = made["warnings"]
    assert "2 rows" in warning and "line 2" in warning


def test_rows_with_no_answer_are_prompts_and_keep_their_other_columns(cli, tmp_path):
    row = {"prompt": [user("Fruit?")], "reward_model": {"ground_truth": "plum"}}
    command = ["tokenize", write_jsonl(tmp_path / "in.jsonl", [row]), "--tokenizer", SMOL, "--json"]
    assert cli(*command, "--out", tmp_path / "out").json["kind"] == "prompts"
    stored = train_columns(tmp_path / "out")
    assert {name: stored[name][0] for name in row} == row
    write_jsonl(tmp_path / "in.jsonl", [{"messages": row["prompt"]}])
    error = " ".join(cli(*command, "--out", tmp_path / "chat", "--recipe", "chat", status=1).err.split())
    assert "--recipe prompt" in error and "--max-length" not in error


def test_chat_tldr_and_text_mix_in_one_stream(cli, tmp_path, authority):
    sources = {
        "chat": {"messages": [user("Fruit?"), assistant("Plum.")]},
        "tldr": {
            "id": "a",
            "subreddit": "fruit",
            "title": "Jam",
            "post": "I made jam.",
            "summary": "Jam made.",
        },
        "text": {"text": "Plums are stone fruit."},
    }
    listed = [
        {"name": name, "path": str(write_jsonl(tmp_path / f"{name}.jsonl", [row]))}
        for name, row in sources.items()
    ]
    (tmp_path / "mix.json").write_text(json.dumps({"tokenizer": SMOL, "sources": listed}))
    cli("mix", tmp_path / "mix.json", "--out", tmp_path / "mix", "--workers", 1)
    mixed = train_columns(tmp_path / "mix")
    trained = [authority().decode([label for label in labels if label != -100]) for labels in mixed["labels"]]
    assert dict(zip(mixed["source"], trained, strict=True)) == {
        "chat": "Plum.<|im_end|>",
        "tldr": " Jam made.<|im_end|>",
        "text": "Plums are stone fruit.<|endoftext|>",
    }
