"""One entry becomes many sources, which share its amount."""

from collections import Counter

import pytest

from mixprep.errors import DataError, OptionError
from mixprep.mixing.options import MixOptions
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.run import tokenize
from tests.factories import GPT2
from tests.mixing.conftest import of, read

SIZES = {"de": 90, "en": 360, "sw": 10}


def rows_of(language, count=None):
    return [{"text": f"Text {language} {n}.", "lang": language} for n in range(count or SIZES[language])]


@pytest.fixture
def languages(bench):
    """The same rows in one file, in a file each, and in a folder each."""
    rows = [row for language in SIZES for row in rows_of(language)]
    bench.raw("all.jsonl", sorted(rows, key=lambda row: row["text"][::-1]))
    for language in SIZES:
        bench.raw(f"files/{language}.jsonl", rows_of(language))
        bench.raw(f"folders/{language}/a.jsonl", rows_of(language)[:5])
        bench.raw(f"folders/{language}/b.jsonl", rows_of(language)[5:])
    return bench


BY_COLUMN = {"name": "web", "path": "all.jsonl", "expand_by": "lang"}
FORMS = [
    BY_COLUMN,
    {"name": "web", "path": "files", "expand": "file"},
    {"name": "web", "path": "folders", "expand": "folder"},
    {"name": "web", "path": "folders/*", "expand": "folder"},
    {"name": "web", "path": "folders/*/*.jsonl", "expand": "folder"},
]


def counts(de, en, sw):
    return {"web.de": de, "web.en": en, "web.sw": sw}


@pytest.mark.parametrize("entry", FORMS, ids=lambda entry: entry["path"])
def test_each_row_is_in_the_source_of_its_value(languages, entry):
    rows = read(languages.mix(entry | {"alpha": 0.5}))
    assert Counter(row["source"] for row in rows) == counts(30, 60, 10)
    assert all(row["source"] == f"web.{row['lang']}" for row in rows)
    assert len({row["text"] for row in rows}) == 100


@pytest.mark.parametrize(
    ("keys", "top", "taken"),
    [
        ({}, {}, (90, 360, 10)),
        ({"fraction": 0.25}, {}, (23, 90, 2)),
        ({"epochs": 2}, {}, (180, 720, 20)),
        ({"rows": 46}, {}, (9, 36, 1)),
        ({"rows": 50, "alpha": 0.5}, {}, (15, 30, 5)),
        ({"rows": 200, "alpha": 0, "on_short": "redistribute"}, {}, (90, 100, 10)),
        ({"alpha": 0.5}, {"unit": "rows", "total": 200, "max_epochs": 2}, (60, 120, 20)),
        ({}, {"alpha": 0, "unit": "rows", "total": 30}, (10, 10, 10)),
    ],
)
def test_the_sources_share_the_amount(languages, keys, top, taken):
    assert languages.taken(BY_COLUMN | keys, **top) == counts(*taken)


def test_an_entry_keeps_its_weight_while_its_sources_make_up_for_each_other(languages):
    languages.raw("code.jsonl", rows_of("py", 500))
    web, code = BY_COLUMN | {"alpha": 0}, {"path": "code.jsonl"}
    keys = {"unit": "rows", "on_short": "redistribute"}
    taken = languages.taken(web | {"weight": 1}, code | {"weight": 1}, total=300, **keys)
    assert taken == counts(70, 70, 10) | {"code": 150}
    stages = [{"total": 60, "weights": {"web": 1, "code": 1}}, {"total": 20, "weights": {"web": 1}}]
    assert languages.taken(web, code, stages=stages, **keys) == counts(20, 20, 10) | {"code": 30}
    assert languages.taken(code, web | {"replay": 0.1}, **keys) == counts(20, 20, 10) | {"code": 500}
    # At the top, alpha weighs all four alike.
    assert languages.taken(BY_COLUMN, code, alpha=0, total=100, **keys) == counts(30, 30, 10) | {"code": 30}


def test_a_short_member_is_named_and_each_fix_works(languages):
    entry = BY_COLUMN | {"alpha": 0, "rows": 60}
    with pytest.raises(OptionError) as caught:
        languages.taken(entry)
    assert str(caught.value) == (
        "'web.sw' is too small for its share of 60 rows: it has 10 and needs 20.\nSet rows to 30 or less, "
        "give 'web' max_epochs: 2, or let the others make up for it with on_short: redistribute."
    )
    for fix in ({"rows": 30}, {"max_epochs": 2}, {"on_short": "redistribute"}):
        assert sum(languages.taken(entry | fix).values()) == fix.get("rows", 60)


def test_expand_by_tokenizes_once_and_equals_sources_written_by_hand(languages):
    keys = {"tokenizer": GPT2, "unit": "tokens", "alpha": 0.3, "holdout_rows": 2}
    result = languages.mix(BY_COLUMN, options=MixOptions(cache_dir="cache"), **keys)
    assert len(list(languages.folder.glob("cache/*/mixprep.json"))) == 1
    by_hand = languages.mix(
        *({"name": f"web.{name}", "path": "all.jsonl", "where": {"lang": [name]}} for name in SIZES), **keys
    )
    for split in ("train", "validation"):
        ours, theirs = (
            [(row["source"], row["input_ids"]) for row in read(r, split)] for r in (result, by_hand)
        )
        assert ours == theirs
    assert {name: own["rows"] for name, own in result["mixture"]["splits"]["validation"].items()} == counts(
        2, 2, 2
    )


def test_prepared_sources_expand_too(languages, cli):
    tokenize("all.jsonl", "whole", TokenizeOptions(tokenizer=GPT2, keep_columns=("lang",)))
    result = languages.mix(BY_COLUMN | {"path": "whole"}, materialize=False, index={"batch_size": 4})
    assert all(row["source"] == f"web.{row['lang']}" for row in read(result))
    cli("verify", result["path"])
    for name, rows in {"a": 5, "b": 7}.items():
        languages.prepared(f"ready/{name}", [3] * rows)
    assert languages.taken({"path": "ready", "expand": "folder"}) == {"ready.a": 5, "ready.b": 7}


@pytest.mark.parametrize("path", ["a", "prepared"])
def test_a_value_that_where_leaves_out_makes_no_source(bench, tiny, cli, path):
    bench.raw("a/train.jsonl", [*rows_of("de", 4), *rows_of("en", 10), {"text": "None."}, *rows_of("sw")])
    bench.raw("a/test.jsonl", [{"text": "Hallo.", "lang": "de"}, {"text": "Habari.", "lang": "sw"}])
    tokenize("a", "prepared", TokenizeOptions(tokenizer=str(tiny), keep_columns=("lang",)))
    entry = {"name": "web", "path": path, "expand_by": "lang", "holdout_rows": 2}
    entry["where"] = "lang IS NOT NULL AND lang != 'de'"
    result = bench.mix(entry, tokenizer=str(tiny), expect={"no_warnings": True, "min_rows": 8})
    assert [source["name"] for source in result["mixture"]["sources"]] == ["web.en", "web.sw"]
    for split, count in {"train": 16, "validation": 4, "test": 1}.items():
        assert [row["source"] == f"web.{row['lang']}" for row in read(result, split)] == [True] * count
    audit = cli("inspect", result["path"], "--split", "train", "--json").json["audit"]
    assert sum((Counter(each["dropped"]) for each in audit), Counter()) == {"where": 5}


@pytest.mark.parametrize("entry", [*FORMS[1:3], {"name": "web", "path": "ready", "expand": "folder"}])
def test_a_file_that_where_empties_is_left_out_and_counted(languages, tiny, entry):
    for name in SIZES:
        options = TokenizeOptions(tokenizer=str(tiny), keep_columns=("lang",))
        tokenize(f"files/{name}.jsonl", f"ready/{name}", options)
    result = languages.mix(entry | {"where": "lang != 'de'"}, tokenizer=str(tiny))
    assert Counter(row["source"] for row in read(result)) == {"web.en": 360, "web.sw": 10}
    [found] = [each for each in result["findings"] if each["code"] == "emptied_source"]
    assert (found["source"], found["count"], result["warnings"]) == ("web.de", 90, [])
    with pytest.raises(DataError, match="'web' has nothing to give: no row passes its where"):
        languages.mix(entry | {"where": "lang = 'fr'"}, tokenizer=str(tiny))


@pytest.mark.parametrize("entry", FORMS[1:], ids=lambda entry: entry["path"])
def test_exclude_leaves_out_files_and_whole_sources(languages, entry):
    result = languages.mix(entry | {"exclude": ["de*"]})
    assert Counter(row["source"] for row in read(result)) == {"web.en": 360, "web.sw": 10}
    assert not result["warnings"]


def test_no_row_is_lost_without_a_word(bench, caplog):
    bench.raw("a/train.jsonl", [*rows_of("de", 4), {"text": "No language."}, *rows_of("de", 1), "bad"])
    bench.raw("a/test.jsonl", [{"text": "Bonjour.", "lang": "fr"}, {"text": "Hallo.", "lang": "de"}])
    result = bench.mix({"path": "a", "expand_by": "lang", "on_error": "skip"}, dedup=True)
    assert "1 rows have no lang, and make the source 'a.null'" in caplog.text
    assert [row["source"] for row in read(result, "test")] == ["a.de", "a.fr"]
    (entry,), de = result["mixture"]["expanded"], result["mixture"]["sources"][0]
    assert entry["tally"]["rows_read"] == 7 and entry["tally"]["dropped"] == {"bad_row": 1, "duplicate": 1}
    assert de["tally"]["dropped"] == {"duplicate": 1} and de["taken"]["rows"] == 4


def test_files_of_other_splits_join_their_namesakes(bench, caplog):
    for name in ("train/de", "train/en", "test/de", "test/fr"):
        bench.raw(f"web/{name}.jsonl", [{"text": name}])
    rows = bench.rows({"path": "web", "expand": "file"}, split="test")
    assert of(rows, "web.de") == [0] and len(rows) == 1
    assert "left out 1 file(s)" in caplog.text and "fr.jsonl" in caplog.text


def test_mistakes_are_named(languages):
    with pytest.raises(OptionError, match=r"source 'web': expand_by names 'language'"):
        languages.taken(BY_COLUMN | {"expand_by": "language"})
    with pytest.raises(OptionError, match=r"two sources are named 'web.de'"):
        languages.taken(BY_COLUMN, {"name": "web.de", "path": "files/de.jsonl"})
    languages.raw("ids.jsonl", [{"id": number} for number in range(10_001)])
    with pytest.raises(OptionError, match="id has over 10,000 values"):
        languages.taken({"path": "ids.jsonl", "expand_by": "id"})


@pytest.mark.parametrize("tokenized", [False, True])
@pytest.mark.parametrize(
    ("expand_by", "expected"),
    [
        ("floor(score)::INT", {"a.1": 2, "a.3": 1, "a.null": 1}),
        ("floor(score)", {"a.1": 2, "a.3": 1, "a.null": 1}),
        ("CASE WHEN score >= 3 THEN 'good' ELSE 'poor' END", {"a.good": 1, "a.poor": 3}),
        ("data set", {"a.x": 4}),
    ],
)
def test_expand_by_takes_sql(bench, tiny, tokenized, expand_by, expected):
    scores = [1, 1.9, "3.5", "n/a"]
    bench.raw("a.jsonl", [{"text": f"Row {score}.", "score": score, "data set": "x"} for score in scores])
    keys = {"tokenizer": str(tiny)} if tokenized else {}
    assert bench.taken({"path": "a.jsonl", "expand_by": expand_by} | keys) == expected
