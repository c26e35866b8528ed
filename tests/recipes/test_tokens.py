"""Rows that are tokenized already."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.factories import GPT2, SMOL, stored_rows, write_jsonl

CASES = Path(__file__).with_name("cases")


@pytest.mark.parametrize("case", ["labels_beside_text", "only_ids_and_labels"])
def test_ids_and_labels_need_no_option(tokenize, cli, case):
    made = tokenize(CASES / f"{case}.jsonl", tokenizer=SMOL)
    [row] = stored_rows(made.path)
    assert (row["input_ids"], row["labels"]) == ([5820, 253, 4718, 30, 42436, 30], [-100] * 4 + [42436, 30])
    assert made.json["warnings"] == []
    cli("verify", made.path)


def test_ids_that_do_not_spell_the_text_beside_them_get_a_warning(tokenize):
    [warning] = tokenize(CASES / "labels_beside_text.jsonl", tokenizer=GPT2).json["warnings"]
    assert "--tokenizer that made them" in warning


@pytest.mark.parametrize("mask", ["loss_mask", "assistant_masks", "completion_mask"])
def test_a_mask_chooses_the_labels_and_padding_is_left_out(tokenize, tmp_path, mask):
    rows = [
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], mask: flags}
        for flags in ([0, 0, 1, 1], [1, 0, 0, 0])
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    for path in (tmp_path / "in.parquet", write_jsonl(tmp_path / "in.jsonl", rows)):
        made = tokenize(path, out=path.suffix[1:])
        assert [(row["input_ids"], row["labels"]) for row in stored_rows(made.path)] == [
            ([5, 6, 7], [-100, 6, 7])
        ]
        assert made.json["splits"]["train"]["dropped"] == {"nothing_to_train": 1}


def test_ids_alone_are_plain_text_and_are_split(tokenize, tmp_path):
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [5, 6, 7]}]), "--max-length", 2)
    rows = stored_rows(made.path)
    assert [row["input_ids"] for row in rows] == [[5, 6], [7]] and "labels" not in rows[0]


@pytest.mark.parametrize(
    ("overlong", "labels", "dropped"),
    [
        ([], [[5]], {"overlong": 1}),
        (["--overlong", "truncate"], [[5]], {"nothing_to_train": 1}),
        (["--overlong", "split"], [[5], [7]], {"nothing_to_train": 1}),
    ],
)
def test_masked_rows_past_the_limit(tokenize, tmp_path, overlong, labels, dropped):
    rows = [{"input_ids": [5], "labels": [5]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), "--max-length", 2, *overlong)
    assert ([row["labels"] for row in stored_rows(made.path)], made.json["splits"]["train"]["dropped"]) == (
        labels,
        dropped,
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 10**6], "labels": [5, -100]}, "it has the id 1000000"),
        ({"input_ids": [5, 10**30], "labels": [5, -100]}, "a list of whole numbers"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "must not be shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "it has 1 entries, and input_ids has 2"),
        ({"input_ids": [5, 6.5], "labels": [5, 6]}, "a list of whole numbers"),
        ({"input_ids": [[5], [6]], "labels": [5, 6]}, "a list of whole numbers"),
        ({"input_ids": [5, 6], "loss_mask": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [5, 6]}, "no labels and no mask"),
    ],
)
def test_a_bad_row_is_named(tokenize, tmp_path, row, cause):
    path = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [5], "labels": [5]}, row])
    error = " ".join(tokenize(path, status=1).err.split())
    assert "line 2" in error and cause in error


def test_a_mask_that_only_a_late_row_has_is_not_ignored(tokenize, tmp_path):
    path = write_jsonl(
        tmp_path / "in.jsonl", [{"input_ids": [5] * 500}] * 99 + [{"input_ids": [5], "labels": [5]}]
    )
    assert "line 100" in tokenize(path, status=1).err
