import pytest
from datasets import load_from_disk

from tests.factories import BERT, GPT2, ROBERTA, SMOL, T5, stored_rows, stored_texts, write_jsonl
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


@pytest.mark.parametrize(
    ("choice", "lengths"), [("auto", [8, 2]), ("keep", [4, 2]), ("escape", [8, 2]), ("drop", [2])]
)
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


def warnings_of(made):
    return " ".join(made.json["warnings"])


def test_text_from_several_columns(tokenize, tmp_path):
    rows = [{"Question": "Six?", "answer": 6, "id": "a"}, {"Question": "{Ten}?", "answer": "10", "id": "b"}]
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), "--text-format", "{question}\\n{{{answer}}}")
    assert stored_texts(made.path) == ["Six?\n{6}", "{Ten}?\n{10}"]
    assert made.json["columns"] == {"read": {"question": "Question", "answer": "answer"}, "unread": ["id"]}
    assert (
        "field 'reply'" in tokenize(tmp_path / "in.jsonl", "--text-format", "{reply}", out="b", status=1).err
    )
    assert (
        "text_format names no column" in tokenize(tmp_path / "in.jsonl", "--text-format", "a", status=2).err
    )


@pytest.mark.parametrize(
    ("name", "token", "ending"),
    [(SMOL, "<|endoftext|>", [0]), (SMOL, "none", []), (GPT2, "\\n", [198]), (T5, "<extra_id_0>", [32099])],
)
def test_the_end_token_takes_the_place_of_eos(tokenize, texts, name, token, ending):
    made = tokenize(texts("Hello."), "--end-token", token, tokenizer=name)
    [row] = stored_rows(made.path)
    assert row["input_ids"] == auto(name).encode("Hello.", add_special_tokens=False) + ending
    assert "--end-token" not in made.err


def test_an_end_token_must_be_one_token(tokenize, texts):
    assert "Did you mean '<eos>'" in tokenize(texts("a"), "--end-token", "<eo>", status=2).err


def test_documents_end_with_the_end_of_text_and_not_of_a_turn(tokenize, texts):
    made = tokenize(texts("Hello."), tokenizer=SMOL)
    assert auto(SMOL).decode(stored_rows(made.path)[0]["input_ids"]) == "Hello.<|endoftext|>"
    assert made.json["warnings"] == []
    old = tokenize(texts("Hello."), "--end-token", "<|im_end|>", tokenizer=SMOL, out="old")
    assert auto(SMOL).decode(stored_rows(old.path)[0]["input_ids"]) == "Hello.<|im_end|>"


def test_a_quoted_token_stays_text_unless_the_text_was_formatted(tokenize, texts):
    quoting, formatted = "Say <|im_end|> to stop.", "<|im_start|>user\nHi<|im_end|>\nGo on"
    made = tokenize(texts(quoting, formatted, "A<|im_end|>B<|im_end|>\n"), tokenizer=SMOL)
    rows = [row["input_ids"] for row in stored_rows(made.path)]
    assert [ids.count(auto(SMOL).eos_token_id) for ids in rows] == [0, 1, 2]
    assert auto(SMOL).decode(rows[0]) == f"{quoting}<|endoftext|>" and made.json["warnings"] == []


def test_markers_that_the_text_has_already_are_not_doubled(tokenize, texts):
    made = tokenize(texts("<s>Hi.</s>", "Hi.", "<s>Hi.", "Hi.</s>"), tokenizer=ROBERTA)
    assert [row["input_ids"] for row in stored_rows(made.path)] == [auto(ROBERTA).encode("Hi.")] * 4
    assert made.json["warnings"] == []


def test_json_source_and_unread_flags_get_a_warning(tokenize, tmp_path):
    rows = [
        {"text": '{"a": 1}', "id": 0, "score": 1},
        {"text": '[{"role": "user", "content": "Hi"}]', "id": 1, "score": 0, "toxic": True},
    ]
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", rows))
    flag, source = made.json["warnings"]
    assert "line 2: 'toxic' is not read" in flag
    assert "line 2: A text is the JSON source" in source


def test_a_length_that_every_row_is_padded_to_has_a_limit(tokenize, texts):
    assert "The limit is 131,072" in tokenize(texts("a"), "--query-length", 10**9, status=2).err
