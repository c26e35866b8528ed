import pytest
from datasets import load_from_disk

from tests.factories import BERT, GPT2, ROBERTA, T5, stored_rows, stored_texts, write_jsonl
from tests.tokenizers_made import auto


@pytest.fixture
def texts(tmp_path):
    return lambda *values: write_jsonl(tmp_path / "in.jsonl", [{"text": value} for value in values])


@pytest.mark.parametrize(("name", "added"), [(GPT2, [50256]), (T5, []), (ROBERTA, []), (BERT, [])])
def test_usual_special_tokens_then_one_eos(tokenize, texts, name, added):
    made = tokenize(texts("Hello there.", ""), tokenizer=name)
    [row] = load_from_disk(made.path)["train"]
    assert row["input_ids"] == auto(name).encode("Hello there.") + added
    assert list(row) == ["input_ids", "length", "trained_length", "row_hash"]
    assert made.json["splits"]["train"]["dropped"] == {"empty": 1}


def test_a_text_that_ends_with_eos_gets_no_second(tokenize, texts):
    assert [row["length"] for row in stored_rows(tokenize(texts("ab<eos>", "ab")).path)] == [3, 3]


@pytest.mark.parametrize(
    ("overlong", "expected", "dropped", "counts"),
    [
        ("split", ["abc", "defg", "hijk", "l"], {}, {"split_documents": 1, "extra_rows_from_splitting": 2}),
        ("truncate", ["abc", "defg"], {}, {"truncated": 1, "lost_end_marker": 1}),
        ("drop", ["abc"], {"overlong": 1}, {}),
    ],
)
def test_overlong(tokenize, cli, texts, overlong, expected, dropped, counts):
    made = tokenize(
        texts("abc", "defghijkl"), "--max-length", 4, "--overlong", overlong, "--keep-columns", "text"
    )
    train = made.json["splits"]["train"]
    assert (stored_texts(made.path), train["dropped"], train["counts"]) == (expected, dropped, counts)
    assert [row["text"] for row in stored_rows(made.path)] == ["abc"] + ["defghijkl"] * (len(expected) - 1)
    cli("verify", made.path)


@pytest.mark.parametrize(("choice", "lengths"), [("keep", [4, 2]), ("escape", [8, 2]), ("drop", [2])])
def test_quoted_control_tokens(tokenize, texts, choice, lengths):
    made = tokenize(texts("a<eos>b", "c"), "--special-text", choice)
    train = made.json["splits"]["train"]
    assert [row["length"] for row in stored_rows(made.path)] == lengths
    assert train["dropped"] | train["counts"] == {
        "special_text" if choice == "drop" else "quoted_control_tokens": 1
    }


def test_no_row_kept_is_a_failure(tokenize, texts):
    made = tokenize(texts("abcdef"), "--max-length", 2, "--overlong", "drop", status=1)
    assert "no row was kept" in made.err
    assert not made.path.exists()


def test_an_option_of_another_recipe_is_refused(tokenize, texts):
    assert (
        "query_length is for comparisons and tldr" in tokenize(texts("a"), "--query-length", 9, status=2).err
    )
