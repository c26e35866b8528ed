"""Raw rows, raw files with a tokenizer, and sources that don't go together."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep.errors import DataError, OptionError
from mixprep.mixing.options import MixOptions
from mixprep.mixing.run import mix
from tests.factories import GPT2, PYTHIA
from tests.mixing.conftest import read

AS_GIVEN = {"select": "first", "shuffle": False}


def test_raw_rows_are_chosen_kept_and_renamed(bench):
    bench.raw(
        "a.jsonl", [{"text": "020", "lang": "en", "source": "x"}, {"text": "b", "lang": "de", "source": "y"}]
    )
    bench.raw("b/train.jsonl", [{"body": "not this"}])
    bench.raw("b/test.jsonl", [{"body": "NA", "source": "z", "id": 1}])
    a = {"path": "a.jsonl", "where": {"lang": "en"}, "keep_columns": ["text", "source"]}
    b = {"path": "b", "split": "test", "rename": {"body": "text"}, "keep_columns": ["text", "source"]}
    assert read(bench.mix(a, b, **AS_GIVEN)) == [
        {"text": "020", "original_source": "x", "source": "a", "source_row": 0},
        {"text": "NA", "original_source": "z", "source": "b", "source_row": 0},
    ]


def test_schemas_that_disagree_name_the_column_and_both_sources(bench):
    bench.raw("a.jsonl", [{"text": "x", "id": 1}])
    bench.raw("b.jsonl", [{"text": "y", "id": "one"}])
    bench.raw("c.jsonl", [{"text": "z"}])
    with pytest.raises(DataError, match=r"column 'id' is int64 in 'a' and \w*string in 'b'"):
        bench.mix("a.jsonl", "b.jsonl")
    with pytest.raises(DataError, match="column 'id' is in 'a' but not in 'c'"):
        bench.mix("a.jsonl", "c.jsonl")
    assert "id" not in read(bench.mix("a.jsonl", "c.jsonl", unshared_columns="drop"))[0]
    assert [r["id"] for r in read(bench.mix("a.jsonl", "c.jsonl", unshared_columns="fill", **AS_GIVEN))] == [
        1,
        None,
    ]


def test_each_row_keeps_its_own_keys_and_datasets_reads_them(bench):
    import datasets

    plain, named = [{"role": "user", "content": "hi"}], [{"content": "yo", "role": "user", "name": "Al"}]
    pq.write_table(pa.table({"messages": [plain]}), "a.parquet")
    bench.raw("b.jsonl", [{"messages": named}])
    result = bench.mix("a.parquet", "b.jsonl", **AS_GIVEN)
    assert list(datasets.load_from_disk(result["path"])["train"]["messages"]) == [plain, named]


def test_changing_a_weight_tokenizes_nothing_again(bench):
    for name in "ab":
        bench.raw(f"{name}.jsonl", [{"body": f"{name} {n}"} for n in range(20)])

    def mixed(weight):
        a = {"path": "a.jsonl", "weight": weight, "columns": {"text": "body"}}
        b = {"path": "b.jsonl", "weight": 1, "rename": {"body": "text"}}
        result = bench.mix(a, b, tokenizer=GPT2, options=MixOptions(cache_dir="cache"))
        return result["splits"]["train"]["rows"], {
            f: f.stat().st_mtime_ns for f in bench.folder.glob("cache/*/train/*")
        }

    (rows, cached), (fewer, again) = mixed(1), mixed(4)
    assert (rows, fewer) == (40, 25) and cached == again and cached
    next(file for file in cached if file.suffix == ".arrow").unlink()
    assert mixed(2)[0] == 30


def test_text_beside_masked_rows_gets_labels(bench):
    bench.prepared("text", [3], first=1)
    bench.prepared("chat", [3], first=4, prompt=2)
    assert [row["labels"] for row in read(bench.mix("text", "chat", shuffle=False))] == [
        [1, 2, 3],
        [-100, -100, 6],
    ]


def test_sources_that_cannot_share_a_dataset(bench):
    bench.prepared("a", [3])
    bench.prepared("other", [3], size=999)
    bench.prepared("pairs", [3], pairs=True)
    bench.raw("raw.jsonl", [{"text": "x"}])
    with pytest.raises(DataError, match="'a' and 'other' have different vocabularies"):
        bench.mix("a", "other")
    with pytest.raises(DataError, match="'a' holds sequences and 'pairs' holds pairs"):
        bench.mix("a", "pairs")
    with pytest.raises(DataError, match="'a' holds sequences and 'raw' holds raw rows"):
        bench.mix("a", "raw.jsonl")
    with pytest.raises(DataError, match=r"source 'a': .* vocabulary differs"):
        bench.mix("a", tokenizer=GPT2)
    with pytest.raises(DataError, match="'raw' and 'twin' have different vocabularies"):
        bench.mix("raw.jsonl", {"name": "twin", "path": "raw.jsonl", "tokenizer": PYTHIA}, tokenizer=GPT2)


def test_an_added_pad_token_is_no_other_vocabulary(bench):
    bench.raw("web.jsonl", [{"text": "Some text."}])
    bench.raw("posts.jsonl", [{"subreddit": "pets", "title": "Cat", "post": "It sleeps.", "summary": "Zzz."}])
    result = bench.mix("web.jsonl", "posts.jsonl", tokenizer=GPT2)
    assert (
        json.loads((bench.folder / result["path"] / "mixprep.json").read_text())["tokenizer"]["size"] == 50258
    )


def test_options_are_never_ignored_without_a_word(bench):
    bench.prepared("a", [3])
    bench.raw("raw.jsonl", [{"text": "x"}])
    with pytest.raises(OptionError, match="already prepared, and not with max_length"):
        bench.mix({"path": "a", "max_length": 2}, tokenizer=GPT2)
    with pytest.raises(OptionError, match="unit: tokens needs tokenized sources"):
        bench.mix("raw.jsonl", unit="tokens")
    with pytest.raises(OptionError, match=r"source 'raw': it has no split 'trian'\. Did you mean 'train'"):
        bench.mix({"path": "raw.jsonl", "split": "trian"})


def test_paths_start_beside_the_config(bench):
    bench.raw("a.jsonl", [{"text": "wrong"}])
    bench.raw("sub/a.jsonl", [{"text": "right"}])
    bench.raw("sub/v.jsonl", [{"text": "held"}])
    (bench.folder / "sub/c.yaml").write_text("sources: [{path: [a.jsonl, validation=v.jsonl]}]")
    result = mix("sub/c.yaml", "out")
    assert [read(result, split)[0]["text"] for split in ("train", "validation")] == ["right", "held"]


def test_where_matches_a_number_however_it_is_spelled(bench):
    bench.raw("a.jsonl", [{"score": score} for score in (0.5, 1.0, 0.25)])
    (bench.folder / "c.yaml").write_text("sources: [{path: a.jsonl, where: {score: [0.50, 1]}}]")
    assert sorted(row["score"] for row in read(mix("c.yaml", "out"))) == [0.5, 1.0]
