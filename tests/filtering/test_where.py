"""`where` on batches. tests/tokenizing/test_choosing_rows.py has it on files."""

import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

from mixprep.arrow_types import infer, to_array
from mixprep.errors import DataError, OptionError
from mixprep.filtering.where import RowFilter, column_texts

ROWS = [
    {"n": 1, "score": 4.5, "lang": "en", "meta": {"stars": 10}, "messages": [{"role": "user"}]},
    {"n": "2", "score": 1, "lang": "de", "meta": {"stars": 3, "by": "é"}, "ok": True, "a": "10", "b": "9"},
    {"n": 3, "score": 2.5, "messages": [{"role": "user"}, {"role": "assistant", "weight": 0}], "ok": False},
    {"n": "x", "lang": "en", "meta": {}, "messages": [], "a": "b", "b": "c", "cell": '[{"k": 5}, {"k": 7}]'},
]


def columns_of(rows):
    return {name: [row.get(name) for row in rows] for name in sorted({key for row in rows for key in row})}


def stored(rows):
    return pa.record_batch(
        {name: to_array(values, infer(values)) for name, values in columns_of(rows).items()}
    )


@pytest.mark.parametrize(
    ("where", "passing"),
    [
        ("score >= 2.5", [0, 2]),
        ("SCORE between 1 and 3 AND lang = 'de'", [1]),
        ("n >= 2", [1, 2]),
        ("n IN (1, 2)", [0, 1]),
        ("n * 2 = 4 OR coalesce(score, 0) = 0", [1, 3]),
        ("a > b", [1]),
        ("a < b", [3]),
        ("ok", [1]),
        ("NOT ok", [2]),
        ("lang IS NULL", [2]),
        ("upper(lang) LIKE 'E%'", [0, 3]),
        ("meta.stars > 5", [0]),
        ("meta['by'] = 'é'", [1]),
        ("(meta->>'stars') = 3", [1]),
        ("meta.by IS NULL", [0, 2, 3]),
        ("messages[-1].role = 'assistant'", [2]),
        ("len(messages) > 0", [0, 2]),
        ("len(list_filter(messages, m -> m.weight = 0)) > 0", [2]),
        ("list_contains([m.role FOR m IN messages], 'user')", [0, 2]),
        ("n > 0 AND list_sum(list_transform(messages, lambda n, i: i + len(n.role))) = 16", [2]),
        ("cell[-1].k = 7", [3]),
        ({"score": [1, 2.5]}, [1, 2]),
        ({"n": ["1", 2]}, [0, 1]),
        ({"lang": ["en", None], "score": [4.5, 2.5]}, [0, 2]),
        ({"meta.stars": [3.0]}, [1]),
        ({"ok": [True]}, [1]),
    ],
    ids=str,
)
def test_the_same_rows_pass_raw_stored_and_one_at_a_time(where, passing):
    chosen = pickle.loads(pickle.dumps(RowFilter(where)))
    expected = [number in passing for number in range(len(ROWS))]
    assert chosen.judge(columns_of(ROWS), len(ROWS)).passed.tolist() == expected
    assert chosen(stored(ROWS)).passed.tolist() == expected
    assert [chosen(stored([row])).passed[0] for row in ROWS] == expected


def test_null_is_counted_apart():
    drops = RowFilter("score > 2")(stored(ROWS)).drops
    assert {reason: rows.nonzero()[0].tolist() for reason, rows in drops.items()} == {
        "where": [1],
        "where_null": [3],
    }


@pytest.mark.parametrize("symbol", [">=", "<=", "!=", ">", "<", "="])
def test_the_short_way_for_a_number_gives_what_duckdb_gives(symbol):
    columns = [
        [3, 4, 5, -(2**62)],
        [4.0, 0.3, 0.1 + 0.2, float("inf")],
        [float("nan"), 4.0],
        [None, 4],
        ["4", "x"],
    ]
    for batch in (pa.record_batch({"Score": values}) for values in columns):
        for number in (4, 0.3):
            short, long = (
                RowFilter(form.format(f"score {symbol} {number}"))(batch) for form in ("{}", "({})")
            )
            assert (short.passed.tolist(), short.null.tolist()) == (long.passed.tolist(), long.null.tolist())


def test_a_number_needs_no_duckdb_and_sql_no_pandas_or_thread():
    script = """
import os, sys
from mixprep.filtering.where import RowFilter
threads = len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
assert RowFilter("n > 1").judge({"n": [1, 2]}, 2).passed.sum() == 1 and "duckdb" not in sys.modules
assert RowFilter("n[1].a = 'x'").judge({"n": [[{"a": "x"}]]}, 1).passed.all() and "pandas" not in sys.modules
assert not threads or len(os.listdir("/proc/self/task")) == threads
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_typed_columns_keep_their_precision():
    batch = pa.record_batch({"p": pa.array([0.9, 0.8], pa.float32()), "id": [2**60 + 1, 2**60]})
    assert RowFilter(f"p >= 0.9 AND id = {2**60 + 1}")(batch).passed.tolist() == [True, False]


@pytest.mark.parametrize(
    "sql",
    [
        "random() < 0.5",
        "[uuid() FOR m IN messages] IS NULL",
        "now() > '2020-01-01'",
        "current_date > '2020-01-01'",
        "ago(INTERVAL 1 DAY) IS NULL",
        "current_setting('threads') = 1",
        "score > avg(score)",
        "row_number() OVER () < 3",
        "unnest(messages) IS NULL",
        "lang IN (SELECT content FROM read_text('notes.txt'))",
        "read_text('notes.txt') IS NULL",
        "true FROM 'notes.csv'",
        "true; LOAD httpfs",
        "true; SELECT 1",
        "true UNION SELECT false",
        "true, false",
        "true LIMIT 1",
        "COLUMNS(*) IS NULL",
        "score > $1",
        "",
    ],
)
def test_only_an_expression_about_one_row_is_taken(sql):
    with pytest.raises(OptionError):
        RowFilter(sql)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("lang = 'é' AND AND", "character 16: syntax error"),
        ("lang = 'é' AND lenght(lang)", "character 16: there is no function 'lenght'. Did you mean 'length'"),
        ("lang = 'é' AND scor > 1", "character 16: there is no column 'scor'. Did you mean 'score'. The col"),
        (" scor > 1", "character 2: there is no column 'scor'"),
        ('lang = "en"', "Text goes in single quotes"),
        ("lang = 'é' AND lower(messages) = ''", "character 16: No function matches"),
        ("messages", "must be true or false"),
        ("'score > 4'", "Leave out the outer quotes"),
    ],
)
def test_a_mistake_gets_its_position(sql, message):
    with pytest.raises(OptionError, match=message):
        chosen = RowFilter(sql)
        chosen.columns_in(stored(ROWS).schema.names)
        chosen(stored(ROWS))


def test_a_value_that_fails_a_cast_is_named():
    with pytest.raises(DataError, match="'en'"):
        RowFilter("lang::INT > 0")(stored(ROWS))


def test_column_texts_reach_into_objects():
    assert column_texts(stored(ROWS), "meta.stars").to_pylist() == ["10", "3", None, None]
