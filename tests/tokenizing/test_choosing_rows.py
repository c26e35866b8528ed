"""--where, --min-length and --map, and the ledger of what they drop."""

import json
import random
from collections import Counter

import pytest

from mixprep.dataset.ledger import read_ledger
from mixprep.dataset.shards import read_document_starts
from mixprep.errors import DataError
from mixprep.filtering.where import RowFilter
from mixprep.inputs.finding import find_inputs
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.output import claim
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.planning import make_plan
from mixprep.tokenizing.run import _build
from tests.factories import TEMPLATE, files_in, stored_lines, stored_rows, stored_texts, write_jsonl
from tests.inputs.writers import FORMATS

SCORED = [{"text": "x" * (n + 1), "score": score} for n, score in enumerate([4.5, 1, None, 10, 4, 2.5])]


@pytest.fixture
def scored(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", SCORED)


def build(plan, out):
    """As `tokenize`, which takes no mapping for `where`."""
    with claim(out) as output:
        _build(plan, output, RunOptions())


def ledger(path):
    return [entry for batch in read_ledger(open_dataset(path)) for entry in batch.to_pylist()]


def drops(path):
    return sorted((entry["line"], entry["reason"]) for entry in ledger(path))


def lengths(path, split="train"):
    return [len(text) for text in stored_texts(path, split)]


@pytest.mark.parametrize(("format", "header"), [("jsonl", 0), ("csv", 1), ("parquet", 0)])
def test_a_number_is_compared_in_any_format(tokenize, tmp_path, format, header):
    (path := tmp_path / f"in.{format}").write_bytes(FORMATS[format](SCORED))
    made = tokenize(path, "--where", "score >= 4", "--shard-bytes", 40)
    assert lengths(made.path) == [1, 4, 5]
    assert drops(made.path) == [(2 + header, "where"), (3 + header, "where_null"), (6 + header, "where")]
    assert made.json["splits"]["train"]["dropped"] == {"where": 2, "where_null": 1}
    assert made.json["columns"] == {"read": {"text": "text", "where": "score"}, "unread": []}


@pytest.mark.parametrize(
    "where",
    ["score > 2 AND length > 2", "score < 2 OR trained_length = 7", {"score": [1, 2.5]}, {"length": [3]}],
)
def test_raw_and_prepared_rows_are_chosen_alike(tokenize, tiny, scored, tmp_path, where):
    whole = open_dataset(tokenize(scored, "--keep-columns", "score").path).split("train")
    expected = [
        row["input_ids"]
        for batch in whole.batches()
        for row, passed in zip(batch.to_pylist(), RowFilter(where)(batch).passed, strict=True)
        if passed
    ]
    plan = make_plan(
        find_inputs([str(scored)]), TokenizeOptions(tokenizer=str(tiny)), RunOptions(), where=where
    )
    build(plan, tmp_path / "chosen")
    assert [row["input_ids"] for row in stored_rows(tmp_path / "chosen")] == expected
    assert 0 < len(expected) < len(SCORED)


def test_length_is_tokens_and_the_inputs_own_has_another_name(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "long", "length": 1}, {"text": "a", "length": 9}])
    made = tokenize(path, "--where", "length > 3")
    assert stored_texts(made.path) == ["long"] and "original_length" in made.err
    assert stored_texts(tokenize(path, "--where", "original_length > 3", out="own").path) == ["a"]


def test_a_row_that_where_drops_need_not_be_sound(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": None}, {"text": "a"}])
    assert stored_texts(tokenize(path, "--where", "text IS NOT NULL AND length < 9").path) == ["a"]


def test_a_column_that_no_row_has_is_refused_and_a_late_one_is_not(tokenize, scored, tmp_path):
    failed = tokenize(scored, "--where", "length > 0 AND scor IS NULL", status=2)
    assert (
        "character 16" in failed.err and "Did you mean 'score'" in failed.err and "text, score" in failed.err
    )
    late = write_jsonl(tmp_path / "late.jsonl", [{"text": "a" * 999}] * 99 + [{"text": "b", "ok": True}])
    assert stored_texts(tokenize(late, "--where", "ok", "--shard-bytes", 50_000).path) == ["b"]


@pytest.mark.parametrize(("value", "hint"), [(">= 4", 'where: "score >= 4"'), (7, "score: 4.5, 1, null, 10")])
def test_a_mapping_that_keeps_nothing_says_what_is_there(tiny, scored, tmp_path, value, hint):
    options = TokenizeOptions(tokenizer=str(tiny))
    plan = make_plan(find_inputs([str(scored)]), options, RunOptions(), where={"score": [value]})
    with pytest.raises(DataError, match=hint):
        build(plan, tmp_path / "out")


def test_a_split_without_the_column_is_kept_whole(tokenize, scored, tmp_path):
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"text": "a"}, {"text": "bb"}])
    made = tokenize(scored, f"test={plain}", f"validation={scored}", "--where", "score > 4")
    assert lengths(made.path, "test") == [1, 2] and "test lacks a column" in made.err
    assert lengths(made.path, "validation") == [1, 4]
    assert Counter(entry["split"] for entry in ledger(made.path)) == {"train": 4, "validation": 4}


def test_min_length_judges_each_piece_and_documents_stay_known(tokenize, tmp_path):
    (path := tmp_path / "in.json").write_text(
        json.dumps([{"text": t} for t in ("a" * 8, "b", "ccc", "d" * 6)])
    )
    made = tokenize(path, "--max-length", 4, "--min-length", 3)
    assert stored_texts(made.path) == ["aaaa", "aaaa", "ccc", "dddd", "dd"]
    assert drops(made.path) == [(1, "too_short")] * 2
    info = open_dataset(made.path).manifest.splits["train"]
    starts = read_document_starts(made.path / info.shards[0].file, info.tally)
    assert starts.tolist() == [True, False, True, True, False]


MAP = """
def clean(row):
    print("chatter")
    if row["n"] % 4 == 3:
        return 1 / 0 if row["n"] == 3 else "text"
    return [None, {"text": row["body"].upper()}, [{"text": "x"}, {"text": row["body"]}]][row["n"] % 4]
"""


@pytest.fixture
def mapped(tmp_path):
    (tmp_path / "clean.py").write_text(MAP)
    path = write_jsonl(tmp_path / "in.jsonl", [{"n": n, "body": "abcdefgh"[n]} for n in range(8)])
    return path, "--map", f"{tmp_path}/clean.py:clean"


def test_map_keeps_drops_and_multiplies_rows_at_their_lines(tokenize, mapped, tmp_path):
    failed = tokenize(*mapped, status=1)
    assert f"in.jsonl, line 4: clean() raised ZeroDivisionError at {tmp_path}/clean.py, line 5" in failed.err
    made = tokenize(*mapped, "--on-error", "skip", "--max-errors", 1)
    assert stored_texts(made.path) == ["B", "x", "c", "F", "x", "g"]
    assert stored_lines(made.path) == [2, 3, 3, 6, 7, 7]
    assert drops(made.path) == [(1, "map"), (4, "bad_row"), (5, "map"), (8, "bad_row")]
    assert "returned a str" in ledger(made.path)[-1]["detail"]
    assert made.json["splits"]["train"]["counts"] == {"extra_rows_from_map": 2}


def test_map_gives_the_same_in_the_pool_and_its_content_decides(tokenize, mapped, tmp_path):
    arguments = [*mapped, "--on-error", "skip", "--max-errors", 1, "--shard-bytes", 50]
    one, two = (tokenize(*arguments, "--workers", n, out=str(n)).path for n in (1, 2))
    assert files_in(one) == files_in(two)
    assert not tokenize(*arguments, out="1").json["changed"]
    (tmp_path / "clean.py").write_text(MAP.replace("upper", "lower"))
    assert "map" in tokenize(*arguments, out="1", status=1).json["error"]


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (MAP, "clean.py", "Write FILE.py:FUNCTION"),
        (MAP, "none.py:clean", "No such file"),
        (MAP, "clean.py:claen", "Did you mean 'clean'"),
        ("\nimport absent_module", "clean.py:clean", "clean.py, line 2"),
        ("def clean(:", "clean.py:clean", "SyntaxError"),
    ],
    ids=range(5),
)
def test_a_map_that_does_not_load(tokenize, scored, tmp_path, source, name, message):
    (tmp_path / "clean.py").write_text(source)
    assert message in tokenize(scored, "--map", tmp_path / name, status=2).err


@pytest.mark.parametrize("seed", range(6))
def test_each_line_is_stored_or_in_the_ledger(tokenize, tmp_path, seed):
    draw = random.Random(seed)
    texts = [draw.choice([None, "", "<eos>", *("w" * n for n in range(1, 30, 3))]) for _ in range(200)]
    path = write_jsonl(
        tmp_path / "in.jsonl", [{"text": text, "n": draw.choice([1, 2, None])} for text in texts]
    )
    options = {
        "--where": draw.choice(["n = 1", "n = 1 OR length > 9", "length % 2 = 0"]),
        "--min-length": draw.randint(1, 6),
        "--max-length": draw.randint(8, 20),
        "--overlong": ["split", "drop", "truncate"][seed % 3],
        "--special-text": draw.choice(["keep", "drop"]),
        "--shard-bytes": draw.randint(500, 5000),
    }
    made = tokenize(
        path, *(word for pair in options.items() for word in pair), "--on-error", "skip", "--max-errors", 1
    )
    summary, entries = made.json["splits"]["train"], ledger(made.path)
    assert Counter(entry["reason"] for entry in entries) == summary["dropped"]
    lines = stored_lines(made.path) + [entry["line"] for entry in entries]
    assert set(lines) == set(range(1, 201))
    assert len(lines) == 200 + summary["counts"].get("extra_rows_from_splitting", 0)


def test_the_share_of_dropped_rows_is_of_those_that_passed_where(tokenize, tmp_path):
    rows = [{"text": "a" * (9 if n < 5 else 1), "n": n} for n in range(500)]
    options = ["--where", "n < 10", "--max-length", 4, "--overlong", "drop"]
    [warning] = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), *options).json["warnings"]
    assert "50.0% of the rows" in warning


def test_the_turns_that_are_too_long_for_a_row_are_counted_and_in_the_ledger(tokenize, tmp_path):
    turn = [{"role": "user", "content": "Ask."}, {"role": "assistant", "content": "Say."}]
    path = write_jsonl(tmp_path / "in.jsonl", [{"messages": turn * 10}])
    options = ["--train-on", "each", "--chat-template", TEMPLATE]
    limit = stored_rows(tokenize(path, *options, out="all").path)[4]["length"]
    made = tokenize(path, *options, "--max-length", limit)
    train = made.json["splits"]["train"]
    assert (train["rows"], train["dropped"]) == (5, {"overlong": 5})
    assert drops(made.path) == [(1, "overlong")] * 5
