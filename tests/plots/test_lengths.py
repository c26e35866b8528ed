import numpy as np
import pytest

from mixprep import visualize
from tests.factories import GPT2, SMOL, make_dataset, write_jsonl


def test_the_limits_that_keep_most_rows_and_the_share_over_one(cli, drawn, tmp_path):
    path = make_dataset(tmp_path / "data", list(range(1, 201)))
    shown = cli("visualize", path, "--max-length", 150).out
    assert {
        "max 200",
        "Limit to keep 95 / 99 / 100%: 190 / 198 / 200.",
        "Over the limit of 150: 50 rows, 25.0%.",
    } <= set(drawn["token_len.png"])
    assert f"181-200 {'█' * 40} 20\n" in shown
    assert "min 1, p50 100, p90 180, p95 190, p99 198, max 200" in shown
    assert "over the limit of 150: 50 rows, 25.0%" in shown


@pytest.mark.parametrize(
    ("overlong", "fate"), [("drop", "dropped"), ("truncate", "truncated"), ("split", "split")]
)
def test_rows_that_the_limit_cut_count_as_over_it(tokenize, drawn, tmp_path, overlong, fate):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": " a" * words} for words in (3, 5, 9, 50)])
    tokenize(rows, "--max-length", 10, "--overlong", overlong, tokenizer=GPT2)
    assert visualize(tmp_path / "out")["lengths"]["train"]["length"]["over_limit"] == 1
    assert f"Over the limit of 10: 25.0% of the rows read (1 {fate})." in drawn["token_len.png"]


def test_a_new_limit_does_not_hide_what_the_old_one_dropped(tokenize, drawn, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": " a" * words} for words in (3, 5, 9, 50)])
    tokenize(rows, "--max-length", 10, "--overlong", "drop", tokenizer=GPT2)
    visualize(tmp_path / "out", max_length=20)
    assert {
        "Limit to keep 95 / 99 / 100% of the kept rows: 10 / 10 / 10.",
        "Too long when tokenized: 1 dropped, of 4 rows read.",
    } <= set(drawn["token_len.png"])


def test_a_chat_with_a_row_for_each_turn_is_not_over_the_limit(tokenize, tmp_path):
    turns = [{"role": role, "content": "Hi."} for role in ("user", "assistant") * 2]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns}])
    tokenize(rows, "--max-length", 500, "--train-on", "each", tokenizer=SMOL)
    found = visualize(tmp_path / "out")["lengths"]["train"]["length"]
    assert (sum(entry["rows"] for entry in found["histogram"]), found["over_limit"]) == (2, 0)


def test_only_length_suggests_a_limit(drawn, tmp_path):
    visualize(make_dataset(tmp_path / "data", list(range(11, 111)), prompt=10))
    assert [line for line in drawn["token_len.png"] if line.startswith(("Limit", "95% "))] == [
        "Limit to keep 95 / 99 / 100%: 105 / 109 / 110.",
        "95% have at most 95, and 99% at most 99.",
    ]


def test_a_prompt_past_the_limit_is_not_passed_over(cli, tokenize, drawn, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": " a" * n, "completion": " b"} for n in (3, 50)])
    tokenize(rows, "--max-length", 10, "--overlong", "truncate", tokenizer=GPT2)
    assert "nothing to train within the limit: 1 row" in cli("visualize", tmp_path / "out").out
    assert "Dropped with nothing to train within 10 tokens: 1 row." in drawn["token_len.png"]
    assert "No row is over the limit of 10." not in drawn["token_len.png"]


def test_summaries_are_measured_before_cutting(cli, drawn, tmp_path):
    post = {"subreddit": "tea", "title": "Kettle", "post": "It leaks."}
    rows = write_jsonl(tmp_path / "posts.jsonl", [post | {"summary": "a" + " a" * n} for n in (4, 9, 10, 99)])
    cli("tokenize", rows, "--out", tmp_path / "out", "--tokenizer", GPT2, "--max-response-length", 11)
    found = visualize(tmp_path / "out")["lengths"]["train"]
    assert [found["reference_response_token_len"][key] for key in ("max", "limit", "over_limit")] == [
        101,
        11,
        2,
    ]
    assert found["query_reference_response_token_len"]["limit"] == 560
    assert "Over the limit of 11: 2 rows, 50.0%." in drawn["token_len.png"]


def test_ten_splits(drawn, tmp_path):
    chance = np.random.default_rng(0)
    names = ["train", "данные", "中文", "W" * 100 + "a", "W" * 100 + "b", *"abcde"]
    lengths = {
        name: (chance.lognormal(2 + n / 2, 1, 1 + n * 40) + 1).astype(int) for n, name in enumerate(names)
    }
    visualize(make_dataset(tmp_path / "data", lengths), max_length=512)
    assert {f"max {values.max():,}" for values in lengths.values()} <= set(drawn["token_len.png"])


@pytest.mark.parametrize("lengths", [[2], [100_000] * 3, [2] * 500 + [900_000]])
def test_one_length_or_one_outlier(drawn, tmp_path, lengths):
    found = visualize(make_dataset(tmp_path / "data", lengths, prompt=1, pairs=True), max_length=2)
    assert list(found["lengths"]["train"]) == ["length", "prompt_length", "trained_length"]
    assert sum(entry["rows"] for entry in found["lengths"]["train"]["length"]["histogram"]) == len(lengths)
    assert f"max {max(lengths):,}" in drawn["token_len.png"]
