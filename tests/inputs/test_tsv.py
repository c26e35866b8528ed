"""Between tabs, some programs quote cells and others don't."""

import csv
import io
import random

import pytest

from tests.factories import stored_texts

QUOTATIONS = [
    '"Good day," she said.',
    '"It opens',
    'and it closes"',
    '"Whole"',
    'a 5" nail',
    '"',
    '""',
    "plain",
]


def table(texts, text_first):
    rows = [["id", "text"], *([str(number), text] for number, text in enumerate(texts))]
    return [row[::-1] if text_first else row for row in rows]


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize("plain_rows", [0, 9000])
def test_cells_that_nothing_has_quoted_are_as_written(tokenize, tmp_path, text_first, plain_rows):
    texts = ["no quote at all"] * plain_rows + QUOTATIONS + random.Random(0).choices(QUOTATIONS[:-3], k=60)
    (path := tmp_path / "in.tsv").write_text(
        "".join("\t".join(row) + "\n" for row in table(texts, text_first))
    )
    assert stored_texts(tokenize(path).path) == texts


def test_two_stray_quotes_join_no_rows(tokenize, tmp_path):
    (path := tmp_path / "in.tsv").write_text('id\ttext\n1\t"It opens\n2\tgoes on\n3\tand closes"\n')
    assert stored_texts(tokenize(path).path) == ['"It opens', "goes on", 'and closes"']


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize("plain_rows", [0, 9000])
def test_cells_that_pandas_has_quoted_lose_those_quotes(tokenize, tmp_path, text_first, plain_rows):
    texts = ["no quote at all"] * plain_rows + [*QUOTATIONS, "two\nlines", "a\ttab", "last"]
    csv.writer(text := io.StringIO(), delimiter="\t").writerows(table(texts, text_first))
    (path := tmp_path / "in.tsv").write_text(text.getvalue(), newline="")
    assert stored_texts(tokenize(path).path) == texts


def test_excel_quotes_a_comma(tokenize, tmp_path):
    (path := tmp_path / "in.tsv").write_text('id\ttext\n1\t"a, b"\n2\tc\n')
    assert stored_texts(tokenize(path).path) == ["a, b", "c"]


@pytest.mark.parametrize("name", ["in.tsv", "in.csv"])
def test_a_table_with_no_header_is_called_that(tokenize, tmp_path, name):
    rows = [("Name a metal.", "Tin is a metal."), ("Name a river.", "The Osk is a river.")]
    (path := tmp_path / name).write_text(
        "".join(("\t" if "tsv" in name else ",").join(row) + "\n" for row in rows)
    )
    error = tokenize(path, status=1).err
    assert f"{name} has no header" in error and "--header-line 1" in error
    assert stored_texts(tokenize(path, "--columns", "text=Name a metal.").path) == ["Name a river."]
