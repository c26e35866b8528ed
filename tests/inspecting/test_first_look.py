"""`inspect` of raw input. Each command that it suggests is run here, with a real tokenizer."""

import gzip
import io
import json
import shlex
import zipfile
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixprep
from mixprep import ReadOptions
from mixprep.storage.output import claim
from tests.exporting.conftest import TEMPLATE, assistant, user
from tests.factories import write_jsonl
from tests.tokenizers_made import byte_backend, save

CHAT = [*user("A metal?"), *assistant("Tin.")]
ASKED = "user: A metal?<eos>assistant: "
TRAINED, PAIR = f"{ASKED}[Tin.<eos>]", f"{ASKED}[Tin.<eos>] / {ASKED}[Oak.<eos>]"
LONG = "Nine red boats and four green boats lie in the harbour."


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save(byte_backend(), tmp_path_factory.mktemp("chat"), eos_token="<eos>", chat_template=TEMPLATE)


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs a suggested command as a shell would, in tmp_path."""
    monkeypatch.chdir(tmp_path)

    def call(command, tokenizer):
        words = [tokenizer if word == "TOKENIZER" else word for word in shlex.split(command)[1:]]
        return cli(*words, "--overwrite", "--workers", 1, "--json").json

    return call


def first_row(path):
    """Its text, with what is trained in brackets."""
    sides = []
    for side in mixprep.inspect(path, row=0)["sides"].values():
        runs = groupby(zip(side["trained"], side["texts"], strict=True), itemgetter(0))
        texts = [(trained, "".join(text for _, text in run)) for trained, run in runs]
        sides.append("".join(f"[{text}]" if trained else text for trained, text in texts))
    return " / ".join(sides)


def turns(role, text):
    return [{role: "user", text: "A metal?"}, {role: "assistant", text: "Tin."}]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"messages": CHAT}, "--recipe chat", TRAINED),
        ({"id": 1, "traj": CHAT}, "--recipe chat --columns messages=traj", TRAINED),
        ({"it's a chat": json.dumps(CHAT)}, "--recipe chat --columns", TRAINED),
        ({"data": {"dialog": CHAT}}, "--columns messages=data.dialog", TRAINED),
        ({"log": turns("speaker", "said")}, "--message-keys role=speaker content=said", TRAINED),
        ({"conversation": turns("speaker", "said")}, "--message-keys role=speaker content=said", TRAINED),
        ({"a": "Tin.", "q": "A metal?"}, "--columns prompt=q completion=a", TRAINED),
        (
            {"userQuery": "A metal?", "model_reply": "Tin.", "reply_id": "r1"},
            "completion=model_reply",
            TRAINED,
        ),
        ({"text": "A metal?", "response": "Tin."}, "--columns prompt=text completion=response", TRAINED),
        ({"prompt": "A metal?", "bad_answer": "Oak.", "good_answer": "Tin."}, "chosen=good_answer", PAIR),
        ({"user_query": "A metal?"}, "--recipe prompt --columns prompt=user_query", ASKED),
        ({"user": "ann", "title": "A port", "body": LONG}, "--columns text=body", f"[{LONG}<eos>]"),
        ({"text": LONG, "search_query": "red boats", "seen": True}, "--recipe text --out", f"[{LONG}<eos>]"),
        ({"url": "http://a.b/c", "body": LONG}, "--recipe text --columns text=body", f"[{LONG}<eos>]"),
        (
            {"sys_msg": "Be brief.", "messages": CHAT},
            "--columns system=sys_msg",
            f"system: Be brief.<eos>{TRAINED}",
        ),
        (
            {"body": LONG, "question": "How many?", "answer": "13"},
            r"--prompt-format '{body}\n{question}'",
            f"user: {LONG}\nHow many?<eos>assistant: [13<eos>]",
        ),
        (
            {"question": "A metal?", "A": "Oak", "B": "Tin", "answer": "B"},
            "--prompt-format",
            "user: A metal?\nA. Oak\nB. Tin<eos>assistant: [B<eos>]",
        ),
        # As in UltraFeedback, in OpenR1-Math, and with a prompt that is messages.
        (
            {
                "instruction": "A metal?",
                "completions": [
                    {"response": "Oak.", "model": "a", "overall_score": 2.0},
                    {"response": "Tin.", "model": "b", "overall_score": 9.5},
                ],
            },
            "--recipe chat --candidates completions --score overall_score",
            TRAINED,
        ),
        (
            {"problem": "A metal?", "generations": ["Oak.", "Tin."], "correctness_verify": [False, True]},
            "--candidates generations --score correctness_verify",
            TRAINED,
        ),
        (
            {"prompt": user("A metal?"), "responses": ["Oak.", "Tin."], "ranks": [2, 1]},
            "--candidates responses --score 'ranks ASC'",
            TRAINED,
        ),
    ],
)
def test_the_last_line_is_a_command_that_gives_the_right_row(
    cli, run, tokenizer, tmp_path, row, flags, expected
):
    command = cli("inspect", write_jsonl(tmp_path / "my rows.jsonl", [row] * 3)).out.splitlines()[-1]
    assert flags in command
    assert first_row(run(command, tokenizer)["path"]) == expected


def test_scored_answers_are_offered_as_pairs_too(run, tokenizer, tmp_path):
    row = {"prompt": "A metal?", "responses": ["Oak.", "Tin."], "scores": [0.1, 0.9]}
    _, pairs = mixprep.inspect(write_jsonl(tmp_path / "in.jsonl", [row]))["suggestions"]
    assert first_row(run(pairs["command"], tokenizer)["path"]) == PAIR


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"x": 1.5, "y": 2}, "no recipe fits the columns x, y"),
        ({"url": "http://a.b/a-long-address-of-a-page"}, "no recipe fits"),
        ({"en": LONG, "fr": LONG}, "no recipe fits"),
        ({"prompt": "A metal?", "response_a": "Oak.", "response_b": "Tin.", "winner": 1}, "no recipe fits"),
        ({"prompt": "A metal?", "generations": ["Oak.", "Tin."]}, "no recipe fits"),
        ({"first": CHAT, "second": CHAT}, "no recipe fits"),
        ({"traj": [{"role": "agent", "content": "Tin."}]}, "--role-names ROLE=agent"),
        ({"question": "A metal?", "choices": ["Oak", "Tin"], "answer": 1}, "picks one of 'choices'"),
        ({"prompt": "<|im_start|>user\nHi", "completion": "Hi<|im_end|>"}, "--chat-template none"),
        ({"prompt": "A metal?", "chosen": "Tin.", "rejected": "Tin."}, "identical_pair: 3"),
    ],
)
def test_where_only_the_user_can_know_it_suggests_nothing_and_says_why(cli, tmp_path, row, reason):
    path = write_jsonl(tmp_path / "in.jsonl", [row] * 3)
    look = cli("inspect", path, "--json").json
    assert (look["command"], look["suggestions"]) == (None, []) and reason in look["reason"]
    assert reason in cli("inspect", path).out


def test_it_describes_the_columns_and_leaves_a_flag_to_the_user(cli, tmp_path):
    rows = [{"messages": CHAT, "correct": n > 0, "meta": {"tags": ["a"]} if n else None} for n in range(3)]
    look = cli("inspect", write_jsonl(tmp_path / "in.jsonl", rows), "--json").json
    assert look["columns"] == {
        "messages": {"type": "messages", "rows": 3},
        "correct": {"type": "true or false", "rows": 3},
        "meta": {"type": "{tags}", "rows": 2},
    }
    assert [json.loads(row["correct"]) for row in look["examples"]] == [False, True]
    [only] = look["suggestions"]
    assert (only["options"], only["columns"]["unread"]) == ({"recipe": "chat"}, ["correct", "meta"])
    assert "'correct' is not read" in look["warnings"][0]


def test_a_few_bad_rows_are_named_and_skipped(cli, run, tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "One"}] * 20)
    path.write_text(f"{{broken\n{path.read_text()}")
    look = cli("inspect", path, "--json").json
    assert "line 1" in look["warnings"][0] and look["suggestions"][0]["dropped"] == {"bad_row": 1}
    assert run(look["command"], tokenizer)["splits"]["train"]["rows"] == 20


def test_the_options_for_reading_go_into_the_command(cli, run, tokenizer, tmp_path):
    (path := tmp_path / "in.csv").write_bytes("q;a\nCafé?;Thé.\n".encode("cp1252"))
    command = cli("inspect", path, "--encoding", "cp1252", "--json").json["command"]
    assert command == mixprep.inspect(path, reading=ReadOptions(encoding="cp1252"))["command"]
    made = run(command, tokenizer)["path"]
    assert first_row(made) == "user: Café?<eos>assistant: [Thé.<eos>]"
    assert "is prepared already" in cli("inspect", made, "--encoding", "cp1252", status=2).err


def test_a_stopped_run_s_output_is_not_taken_for_raw_files(cli, tmp_path):
    url = f"memory://{tmp_path.name}/out"
    with claim(url) as output:
        output.begin("key").data.write("train/rows.jsonl", [b'{"text": "One"}'])
    assert "if such a run was stopped" in cli("inspect", url, status=1).err


def write_rows(path, count):
    rows = [{"text": f"{number * 7919**3} {LONG} {number**5}"} for number in range(count)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.parent.mkdir()
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5000)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("in.jsonl", lines)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix:
        path.write_bytes(gzip.compress(lines, 1) if path.suffix == ".gz" else lines)
    else:
        for start in range(0, count, 1000):
            write_jsonl(path / f"{start}.jsonl", rows[start : start + 1000])
    return path


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.jsonl.gz", "in.parquet", "in.zip", "folder"])
def test_it_reads_no_more_of_a_large_input_than_of_a_small_one(tmp_path, monkeypatch, name):
    class Counted(io.FileIO):
        def readinto(self, buffer):
            sizes[-1] += (size := super().readinto(buffer))
            return size

    monkeypatch.setattr("mixprep.inspecting.first_look._MOST_COPIED_BYTES", 500_000)
    paths, sizes = [write_rows(tmp_path / str(count) / name, count) for count in (30_000, 90_000)], []
    for module in ("files", "detection", "scanning"):
        monkeypatch.setattr(
            f"mixprep.inputs.{module}.open_raw", lambda path: io.BufferedReader(Counted(path))
        )
    for path in paths:
        sizes.append(0)
        assert mixprep.inspect(path)["suggestions"][0]["options"] == {"recipe": "text"}
    assert 0 < sizes[1] < 1.2 * sizes[0]


# What the public files and the made-up cases are, where that is not `--recipe chat` with every row kept.
NOTHING = ("answer_is_choice_index", "pair_in_nemo", "pair_prompt_already", "dataset_info", "test_", "train_")
RECIPES = {
    "preference": ("pair_", "openai_dpo", "rejected_text", "swift_rejected", "dpo_en", "v1_dpo"),
    "unpaired": ("kto_",),
    "prompt": ("prompt_ends",),
    "tokens": ("labels_beside", "only_ids"),
    "text": ("preformatted", "xquad", "prose", "c4_", "README", "LICENSE"),
    "tldr": ("tldr",),
    "comparisons": ("comparisons",),
}
IN_FIRST_ROW = {
    "mapped_column_typo.jsonl": "system\nBe brief.",
    "nemotron_v1_tools_in_metadata.jsonl": "Weather of a city",
    "question_with_body.jsonl": "harbour.\nHow many boats",
    "ranked_answers_with_model.jsonl": "[Tin.<|im_end|>]",
    "answer_before_response.jsonl": "[Six sevens make 42",
    "image_path_with_placeholder.jsonl": "[Tin.<|im_end|>]",
}


@pytest.mark.parametrize("folder", ["cases", "data"])
def test_each_known_file_gets_a_command_that_runs_or_a_reason(cli, run, shared, large_tokenizers, folder):
    paths = sorted(path for path in (shared / folder).rglob("*") if path.is_file())
    assert len(paths) > 20
    for path in paths:
        if path.name == "tsv_without_header.tsv":
            assert "has no header" in cli("inspect", path, status=1).err
            continue
        look = cli("inspect", path, "--json").json
        if path.name.startswith(NOTHING):
            assert look["reason"] and not look["command"], path.name
            continue
        best, made = look["suggestions"][0], run(look["command"], large_tokenizers / "qwen3")
        recipe = next((name for name, starts in RECIPES.items() if path.name.startswith(starts)), "chat")
        assert (made["recipe"], made["columns"]["read"]) == (recipe, best["columns"]["read"]), path.name
        train = made["splits"]["train"]
        if train["rows_read"] == look["rows_sampled"]:
            assert train["dropped"] == best["dropped"], path.name
        else:
            assert sum(train["dropped"].values()) < 0.03 * train["rows_read"], path.name
        if path.name in IN_FIRST_ROW:
            assert IN_FIRST_ROW[path.name] in first_row(made["path"]), path.name
