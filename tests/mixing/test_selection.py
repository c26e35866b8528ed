"""holdout, carried splits, dedup, where and expect."""

import json
import random
from collections import Counter

import pytest

from mixprep import TokenizeOptions, inspect, table, tokenize
from mixprep.errors import DataError, OptionError
from mixprep.remote.opening import open_dataset
from tests.factories import GPT2, SMOL, stored_texts
from tests.mixing.conftest import of, read


def texts(result, split):
    return [row["text"] for row in read(result, split)]


def test_holdout_is_by_content_and_comes_before_repeating(bench):
    small = [{"text": f"small {n}"} for n in range(12)]
    bench.raw("small.jsonl", small)
    bench.raw("big.jsonl", [{"text": f"big {n}"} for n in range(88)] + small)
    result = bench.mix({"path": "small.jsonl", "epochs": 8}, "big.jsonl", holdout=0.1)
    held = texts(result, "validation")
    assert {row["source"] for row in read(result, "validation")} == {"small", "big"}
    assert 10 <= len(set(held)) <= 11 and not set(held) & set(texts(result, "train"))
    assert len(set(held) | set(texts(result, "train"))) == 100
    for weight in (3, 0):
        sources = {"path": "small.jsonl", "weight": weight}, {"path": "big.jsonl", "weight": 1}
        assert texts(bench.mix(*sources, holdout=0.1, seed=5), "validation") == held
    bench.raw("small.jsonl", small[::-1])
    assert sorted(texts(bench.mix("big.jsonl", "small.jsonl", holdout=0.1), "validation")) == sorted(held)


def test_holdout_takes_its_share_of_each_source(ab):
    held = ab.rows("a", {"path": "b", "holdout": "1%"}, holdout=0.29, split="validation")
    assert (len(of(held, "a")), len(of(held, "b"))) == (29, 3)


@pytest.mark.parametrize("tokenizer", [None, GPT2])
def test_no_post_is_on_both_sides(bench, shared, tokenizer):
    file = shared / "data" / "comparisons.jsonl"
    posts = [json.loads(line)["info"]["id"] for line in file.read_text().splitlines()]
    result = bench.mix({"path": file}, tokenizer=tokenizer, holdout=0.2, holdout_by="info.id")
    train, held = ([row["source_row"] for row in read(result, s)] for s in ("train", "validation"))
    assert sorted(train + held) == list(range(301)) and 60 <= len(held) < 75
    assert not {posts[row] for row in train} & {posts[row] for row in held}


@pytest.mark.parametrize("keys", [{"tokenizer": GPT2}, {"keep_columns": ["text"]}])
def test_holdout_by_a_column_that_is_not_kept(bench, keys):
    bench.raw("a.jsonl", [{"text": f"row {n}", "user": n // 10} for n in range(100)])
    held = of(
        bench.rows({"path": "a.jsonl"} | keys, holdout=0.15, holdout_by="user", split="validation"), "a"
    )
    assert len(held) == 20 and len({row // 10 for row in held}) == 2


def test_own_splits_carry_over_whole_and_lead_back_to_their_source(bench):
    bench.prepared("a", {"train": [3] * 50, "validation": [4] * 7, "test": [5] * 3, "extra": [6]})
    result = bench.mix({"path": "a", "fraction": 0.2, "holdout": 0.1})
    assert {name: split["rows"] for name, split in result["splits"].items()} == {
        "train": 9,
        "validation": 12,
        "test": 3,
    }
    parts = open_dataset(result["path"]).manifest.mixture.parts["validation"]
    links = [part.link for part in parts for _ in range(part.rows)]
    for link, row in zip(links, read(result, "validation"), strict=True):
        assert (
            read(f"{result['path']}/{link.path}", link.split)[row["source_row"]]["input_ids"]
            == row["input_ids"]
        )
    assert list(bench.mix({"path": "a", "carry": {"extra": "probe"}})["splits"]) == ["train", "probe"]
    assert list(bench.mix({"path": "a", "split": "test"})["splits"]) == ["train", "validation"]


def test_dedup_counts_what_it_drops(bench):
    bench.raw("a/train.jsonl", [{"text": text} for text in "xyxzv"])
    bench.raw("a/test.jsonl", [{"text": "v"}, {"text": "v"}])
    bench.raw("b.jsonl", [{"text": text} for text in "ywwy"])
    assert len(read(bench.mix("a", "b.jsonl"))) == 8
    result = bench.mix("a", "b.jsonl", dedup=True)
    assert sorted((r["source"], r["source_row"]) for r in read(result)) == [
        ("a", 0),
        ("a", 1),
        ("a", 3),
        ("b", 1),
    ]
    assert [s["tally"]["dropped"] for s in result["mixture"]["sources"]] == [
        {"duplicate": 2},
        {"duplicate": 3},
    ]
    assert texts(result, "test") == ["v", "v"]


def test_dedup_of_prepared_rows(bench):
    bench.prepared("a", [4] * 10, first=1)
    bench.prepared("b", [4] * 10, first=25)
    assert bench.taken("a", "b", dedup=True) == {"a": 10, "b": 6}


def test_where_on_a_prepared_source(bench):
    bench.prepared("a", {"train": [3, 4, 5, 4], "test": [4, 9]})
    result = bench.mix({"path": "a", "where": {"length": [4, 5]}}, select="first")
    assert [row["source_row"] for row in read(result)] == [1, 2, 3] and len(read(result, "test")) == 1
    assert result["mixture"]["sources"][0]["tally"]["dropped"] == {"where": 1}


@pytest.mark.parametrize(
    ("key", "passes", "fails", "message"),
    [
        ("min_rows", 6, 7, "'b' has 6 rows to train on"),
        ("max_dropped", "40%", 0.39, r"'b' lost 4 of 10 rows \(40.00%: duplicate 4\)"),
        ("min_trained_share", 0.25, 0.26, "'b' trains on 25.00% of its tokens"),
    ],
)
def test_expect(bench, key, passes, fails, message):
    bench.prepared("a", [4] * 10, first=1, prompt=3)
    bench.prepared("b", [4] * 10, first=25, prompt=3)
    with pytest.raises(DataError, match=message):
        bench.mix("a", "b", dedup=True, expect={key: fails}, out="out")
    assert not (bench.folder / "out").exists()
    bench.mix("a", "b", dedup=True, expect={key: passes}, out="out")
    # Also for one source, and when the mixture is up to date.
    with pytest.raises(DataError, match=message):
        bench.mix("a", {"path": "b", "expect": {key: fails}}, dedup=True, expect={key: passes}, out="out")


def lines_in(result, split="train"):
    return Counter(table(result["path"], split)["line"])


def test_the_pieces_of_a_document_stay_together(bench, caplog):
    bench.raw("a.jsonl", [{"id": n, "text": " ".join(f"w{n}x{k}" for k in range(9))} for n in range(20)])
    source = {"path": "a.jsonl", "max_length": 16, "tokenizer": GPT2, "holdout": 0.2}
    result = bench.mix(source | {"holdout_by": "id"})
    assert not {row["id"] for row in read(result)} & {row["id"] for row in read(result, "validation")}
    result = bench.mix(source)
    train, held = lines_in(result), lines_in(result, "validation")
    assert (len(train), len(held)) == (16, 4) and min(held.values()) > 1 and not train.keys() & held.keys()
    assert "in several rows" not in caplog.text
    nested = bench.mix({"path": result["path"], "name": "nested", "holdout": 0.2, "carry": {}})
    assert not lines_in(nested).keys() & lines_in(nested, "validation").keys()
    assert "in several rows" not in caplog.text
    bench.mix({"path": result["path"], "name": "nested", "carry": {}}, dedup=True)
    assert "'nested' has 20 documents in several rows" in caplog.text


def test_dedup_takes_whole_documents(bench, tiny):
    documents = [f"document {n:07} has the ending of the others" for n in range(10)]
    bench.raw("a.jsonl", [{"text": text} for text in [*documents, documents[3]]])
    result = bench.mix({"path": "a.jsonl", "max_length": 16}, tokenizer=str(tiny), dedup=True)
    assert lines_in(result) == dict.fromkeys(range(1, 11), 3)
    tally = result["mixture"]["sources"][0]["tally"]
    assert (tally["rows_read"], tally["dropped"]) == (11, {"duplicate": 1})
    assert tally["counts"]["extra_rows_from_splitting"] == 20
    [dropped] = inspect(result["path"], dropped=True)["rows"]
    assert (dropped["line"], dropped["detail"]) == (11, "the same as a: a.jsonl, line 4")


def test_holdout_rows(ab):
    held = ab.rows("a", {"path": "b", "holdout": "1%"}, holdout_rows=7, split="validation")
    assert (len(of(held, "a")), len(of(held, "b"))) == (7, 3)
    assert set(held) < set(ab.rows("a", "b", holdout_rows=8, split="validation"))
    with pytest.raises(DataError, match="holdout_rows 100 leaves no row to train on of the 100 that 'a' has"):
        ab.mix("a", "b", holdout_rows=100)


def test_a_holdout_that_grows_through_equal_rows_names_the_cause(bench, caplog):
    chance = random.Random(0)
    rows = [{"id": n // 10, "text": "Thanks!" if chance.random() < 0.05 else f"row {n}"} for n in range(5000)]
    bench.raw("a.jsonl", rows)
    keys = {"holdout": 0.02, "holdout_by": "id", "tokenizer": GPT2}
    assert bench.mix("a.jsonl", dedup=True, **keys)["splits"]["validation"]["rows"] < 110
    assert "holds out" not in caplog.text
    assert bench.mix("a.jsonl", **keys)["splits"]["validation"]["rows"] > 1500
    assert "equal rows occur under different values of id" in caplog.text and "dedup: true" in caplog.text


@pytest.mark.parametrize("tokenizer", [None, GPT2])
def test_no_post_of_the_public_comparisons_is_on_both_sides(bench, shared, tokenizer):
    file = shared / "data" / "comparisons.jsonl"
    posts = [json.loads(line)["info"]["id"] for line in file.read_text().splitlines()]
    result = bench.mix({"path": file}, tokenizer=tokenizer, holdout="10%")
    train, held = ({posts[line - 1] for line in lines_in(result, split)} for split in ("train", "validation"))
    assert held and not train & held


def test_holdout_by_the_prompt_is_the_same_for_raw_and_tokenized_chats(bench):
    def chat(n):
        said = {"system": f"Be number {n}.", "user": f"Question {n // 4}?", "assistant": f"Answer {n}."}
        return {"messages": [{"role": role, "content": text} for role, text in said.items()]}

    bench.raw("a.jsonl", [chat(n) for n in range(80)])
    held = [
        lines_in(bench.mix("a.jsonl", tokenizer=name, holdout_rows=10, holdout_by="prompt"), "validation")
        for name in (None, SMOL)
    ]
    assert held[0] == held[1] and len(held[0]) == 12 and len({(line - 1) // 4 for line in held[0]}) == 3


@pytest.mark.parametrize("prepared", [False, True])
def test_where_on_a_source_with_other_splits(bench, tiny, prepared):
    bench.raw("a/train.jsonl", [{"text": text, "score": 5} for text in "wxyz"])
    bench.raw("a/test.jsonl", [{"text": "x", "score": 5}, {"text": "y", "score": 1}])
    bench.raw("a/validation.jsonl", [{"text": "v"}])
    if prepared:
        tokenize("a", "p", TokenizeOptions(tokenizer=str(tiny), keep_columns=("score",)))
    source = {"name": "a", "path": "p" if prepared else "a", "where": "score >= 4"}
    result = bench.mix(source, tokenizer=str(tiny), dedup=True)
    kept = {split: sorted(stored_texts(result["path"], split)) for split in result["splits"]}
    assert kept == {"train": ["w", "z"], "validation": ["v"], "test": ["x"]}
    assert result["splits"]["test"]["dropped"] == {"where": 1}
    dropped = inspect(result["path"], dropped=True)
    assert sorted((row["split"], row["line"], row["reason"]) for row in dropped["rows"]) == [
        ("test", 2, "where"),
        ("train", 2, "duplicate"),
        ("train", 3, "duplicate"),
    ]


def test_where_counts_split_documents_alike_on_raw_and_prepared_sources(bench, tiny):
    scores = [5, 1, None, 4, 2, 5]
    bench.raw("a.jsonl", [{"text": f"{n}" * (9 + 5 * n), "score": score} for n, score in enumerate(scores)])
    tokenize("a.jsonl", "p", TokenizeOptions(tokenizer=str(tiny), keep_columns=("score",), max_length=8))
    keys = {"name": "a", "where": "score >= 4 and length > 2", "min_length": 4}
    raw = bench.mix(keys | {"path": "a.jsonl", "max_length": 8}, tokenizer=str(tiny))
    prepared = bench.mix(keys | {"path": "p"})
    assert lines_in(raw) == lines_in(prepared) == {1: 1, 4: 3, 6: 4}
    ledgers = [inspect(result["path"], dropped=True)["rows"] for result in (raw, prepared)]
    assert Counter((r["line"], r["reason"]) for r in ledgers[0]) == Counter(
        (r["line"], r["reason"]) for r in ledgers[1]
    )


def test_a_where_that_no_prepared_row_passes_says_what_there_is(ab):
    with pytest.raises(DataError, match=r'have for length: 10\. .* write SQL: where: "length >= 4"'):
        ab.mix({"path": "a", "where": {"length": ">= 4"}})
    with pytest.raises(OptionError, match=r"(?s)source 'a'.*no column 'lenght'. Did you mean 'length'"):
        ab.mix({"path": "a", "where": "lenght > 4"})


def test_a_ledger_of_several_batches_keeps_each_detail_with_its_row(bench, monkeypatch):
    monkeypatch.setattr("mixprep.mixing.writing._LEDGER_BATCH", 3)
    bench.raw("a.jsonl", [{"text": f"Row {number % 10}."} for number in range(20)])
    dropped = inspect(bench.mix("a.jsonl", dedup=True)["path"], dropped=True)["rows"]
    assert [(row["line"], row["detail"]) for row in dropped] == [
        (line + 10, f"the same as a: a.jsonl, line {line}") for line in range(1, 11)
    ]


@pytest.mark.parametrize("path", ["a.jsonl", "prepared"])
def test_a_where_that_is_often_null_gets_a_warning(bench, tiny, path):
    bench.raw("a.jsonl", [{"text": f"Row {n}.", "score": n if n % 4 else None} for n in range(20)])
    tokenize("a.jsonl", "prepared", TokenizeOptions(tokenizer=str(tiny), keep_columns=("score",)))
    (warning,) = bench.mix({"path": path, "where": "score >= 4"}, tokenizer=str(tiny))["warnings"]
    assert "25.0% of the rows" in warning and "coalesce" in warning
