"""`where` on batches. tests/tokenizing/test_choosing_rows.py has it on files."""

import pickle

import pyarrow as pa
import pytest

from mixprep.arrow_types import infer, to_array
from mixprep.errors import OptionError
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


def outcomes(where, rows):
    """T, F or N for each row. They must be the same raw, stored, and for each row alone."""

    def letters(verdict):
        return "".join(
            "N" if null else "FT"[int(ok)] for ok, null in zip(verdict.passed, verdict.null, strict=True)
        )

    chosen = RowFilter(where)
    together = letters(chosen.judge(columns_of(rows), len(rows)))
    assert together == "".join(letters(chosen.judge(columns_of([row]), 1)) for row in rows)
    assert together == letters(chosen(stored(rows)))
    return together


@pytest.mark.parametrize(
    ("where", "values", "expected"),
    [
        ("x >= 4", [5, 3, "n/a", [5], {"a": 5}, True, "4", 4.5, None], "TFNNNNTTN"),
        ("x // 2 = 2", [5, "n/a", 6], "TNF"),
        ("x::INT > 3", ["5", "n/a", "2"], "TNF"),
        ("x = 'en'", ["en", "de", 7, ["en"], {"a": 1}], "TFNNN"),
        ("x LIKE 'e%' OR x IS NULL", ["en", "de", 7, None], "TFNT"),
        ("len(x) > 1", [["a"], ["a", "b"], 7], "FTN"),
        ("list_contains(x, 'a')", [["a"], ["b"], "a", 7], "TFNN"),
        ("x.n > 9", [{"n": 10}, {"n": 9}, {"n": [1]}, {"m": 1}, {"n": None}, {}, 7], "TFNNNNN"),
        ("x[1].role = 'user'", [[{"role": "user"}], [{"role": "tool"}], "hello", [3], []], "TFNNN"),
        ("x", [True, False, [1]], "TFN"),
    ],
)
def test_a_stray_value_is_null_and_changes_nothing_for_its_neighbours(where, values, expected):
    assert outcomes(where, [{"x": value} for value in values]) == expected


@pytest.mark.parametrize("first", [1234567890123456789, 9876543210987654321])
@pytest.mark.parametrize("form", [int, str])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("id = {}", "FTFF"),
        ("id IN ({}, 7)", "FTFF"),
        ("id > {} OR id < 0.75", "FFTT"),
        ("coalesce(id, 0) != {}", "TFTT"),
        ("id % 2 = 0", "FTFF"),
        ("id - 1 = {}", "FFTF"),
    ],
)
def test_whole_numbers_keep_every_digit(first, form, where, expected):
    rows = [{"id": form(first + step)} for step in range(3)] + [{"id": "0.5" if form is str else 0.5}]
    assert outcomes(where.format(first + 1), rows) == expected


@pytest.mark.parametrize("values", [[float("nan"), 5.0, 1.0], ["NaN", "5", "1"]])
@pytest.mark.parametrize(
    ("where", "expected"),
    [("x >= 4", "NTF"), ("x != 5", "NFT"), ("m.x * 2 > 4", "NTF"), ("coalesce(x, 0) < 4", "TFT")],
)
def test_nan_is_null(values, where, expected):
    assert outcomes(where, [{"x": value, "m": {"x": value}} for value in values]) == expected


@pytest.mark.parametrize("name", ["end", "order", "from", "limit", "left", "group", "desc", "all", "default"])
@pytest.mark.parametrize(
    "form", ["{} > 3", "{} > -3 AND {} > 3", "é < {}", "CASE WHEN {} > 3 THEN 1 END IS NOT NULL"]
)
def test_a_column_may_be_named_as_a_keyword(name, form):
    assert outcomes(form.replace("{}", name), [{name: 5, "é": 3}, {name: 1, "é": 3}]) == "TF"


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
        chosen.no_match_hint(stored(ROWS[:1]))


def test_column_texts_reach_into_objects():
    assert column_texts(stored(ROWS), "meta.stars").to_pylist() == ["10", "3", None, None]
