"""A row is known by what was read, so the same lines are chosen for every tokenizer and file format."""

import json
import random
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep import DataError, MixOptions, Reader, diff, table
from tests.factories import GPT2, SMOL, TEMPLATE

WORDS = [f"{a}{b}" for a in ("ka", "lo", "mi", "né", "su", "ty") for b in ("ba", "do", "ri", "wen", "x")]


def sentence(rng, most=30):
    return " ".join(rng.choices(WORDS, k=rng.randint(5, most))) + "."


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]}


def made_up(kind, count=200, seed=0):
    rng = random.Random(seed)
    if kind == "text":
        return [{"text": sentence(rng, 90)} for _ in range(count)]
    if kind == "pairs":
        return [{key: sentence(rng) for key in ("prompt", "chosen", "rejected")} for _ in range(count)]
    rows = [chat(*(sentence(rng) for _ in range(rng.choice([2, 4])))) for _ in range(count)]
    # Parquet gives every other message this key too, as a null.
    rows[3]["messages"][1]["weight"] = 1
    return rows


def lines(result, split="train"):
    return list(table(result["path"], split=split)["line"])


@pytest.mark.parametrize("kind", ["text", "chat", "pairs"])
def test_llama_and_qwen_and_parquet_take_the_same_lines(bench, large_tokenizers, kind):
    rows = made_up(kind)
    bench.raw("a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=64)
    results = [
        bench.mix(
            {"name": "a", "path": path, "fraction": 0.5},
            tokenizer=str(large_tokenizers / name),
            holdout=0.1,
            select="by_content",
        )
        for name, path in (("llama3", "a.jsonl"), ("qwen3", "a.jsonl"), ("qwen3", "a.parquet"))
    ]
    assert results[0]["identity"] != results[1]["identity"]
    for split, count in (("train", 90), ("validation", 20)):
        first, *others = (lines(result, split) for result in results)
        assert len(first) == count and others == [first, first]


def test_a_csv_file_gives_the_keys_of_its_json(bench):
    rows = made_up("chat", 60)
    bench.raw("a.jsonl", rows)
    pd.DataFrame({"messages": [json.dumps(row["messages"]) for row in rows]}).to_csv("a.csv", index=False)
    keys = {"tokenizer": SMOL, "holdout": 0.2, "holdout_by": "document", "select": "by_content"}
    as_json, as_csv = (bench.mix({"name": "a", "path": path}, **keys) for path in ("a.jsonl", "a.csv"))
    assert as_json["identity"] == as_csv["identity"]


def test_texts_that_are_split_in_other_places_are_held_out_alike(bench, tiny):
    bench.raw("a.jsonl", made_up("text"))
    results = [bench.mix("a.jsonl", tokenizer=name, max_length=32, holdout=0.1) for name in (GPT2, str(tiny))]
    held = [set(lines(result, "validation")) for result in results]
    assert len(held[0]) == 20 and held[0] == held[1]
    for result in results:
        assert held[0].isdisjoint(lines(result))
        assert_no_row_on_both_sides(result)


def assert_no_row_on_both_sides(result):
    train, held = (set(table(result["path"], split=split)["row_hash"]) for split in ("train", "validation"))
    assert held and not train & held
    [source] = result["mixture"]["sources"]
    tally, kept = source["tally"], source["available"]["rows"] + source["held_out"]
    extra = sum(count for name, count in tally["counts"].items() if name.startswith("extra_rows"))
    assert tally["rows_read"] + extra == kept + sum(tally["dropped"].values())


@pytest.mark.parametrize("tokenizer", [GPT2, None])
def test_the_rows_that_map_makes_of_one_line_stay_on_one_side(bench, tokenizer):
    bench.raw("a.jsonl", made_up("text", 50))
    Path("f.py").write_text("def f(row):\n    return [{'text': f'{n} ' + row['text']} for n in range(3)]\n")
    result = bench.mix(
        {"path": "a.jsonl", "map": "f.py:f"},
        tokenizer=tokenizer,
        holdout=0.2,
        options=MixOptions(run_code=True),
    )
    assert len(lines(result, "validation")) == 30 and set(lines(result)).isdisjoint(
        lines(result, "validation")
    )


@pytest.mark.parametrize("openings", [1, 10])
def test_conversations_with_one_first_exchange_leave_no_row_on_both_sides(bench, openings):
    rng = random.Random(0)
    bench.raw(
        "a.jsonl", [chat(f"Hi {n % openings}", "Hello", sentence(rng), sentence(rng)) for n in range(60)]
    )
    result = bench.mix("a.jsonl", tokenizer=SMOL, train_on="each", holdout=0.1)
    assert set(lines(result)).isdisjoint(lines(result, "validation"))
    assert len(set(lines(result, "validation"))) == 6
    assert_no_row_on_both_sides(result)


def test_answers_to_one_prompt_are_held_out_together_unless_it_is_too_common(bench):
    rng = random.Random(0)
    prompts = [f"Question {n // 4}?" for n in range(200)] + ["Tell a story."] * 200
    bench.raw("a.jsonl", [chat(prompt, sentence(rng)) for prompt in prompts])

    def on_both_sides(**keys):
        result = bench.mix("a.jsonl", tokenizer=SMOL, holdout=0.1, **keys)
        assert not result["warnings"] and 40 <= len(lines(result, "validation")) < 44
        return {prompts[n - 1] for n in lines(result)} & {prompts[n - 1] for n in lines(result, "validation")}

    assert on_both_sides() == {"Tell a story."}
    assert len(on_both_sides(holdout_by="document")) > 5


def test_train_rows_that_a_test_split_has_are_dropped_as_leaked(bench):
    rows = made_up("chat", 20)
    bench.raw("a/train.jsonl", rows[:15])
    bench.raw("a/test.jsonl", rows[12:])
    # Another source has one of them too, with other tokens.
    other = {"path": bench.raw("b.jsonl", [rows[19], chat("New?", "Yes.")]), "train_on": "all"}
    result = bench.mix("a", other, tokenizer=SMOL)
    dropped = table(result["path"], dropped=True)
    assert sorted(zip(dropped["source"], dropped["line"], dropped["reason"], strict=True)) == [
        *(("a", line, "leaked") for line in (13, 14, 15)),
        ("b", 1, "leaked"),
    ]
    assert (len(lines(result)), len(lines(result, "test")), result["warnings"]) == (13, 8, [])
    assert len(lines(bench.mix("a", other, tokenizer=SMOL, keep_leaked=True))) == 17


def seen_lines(result, steps):
    reader, by_row = Reader(result["path"]), lines(result)
    return {by_row[row] for step in range(1, steps + 1) for row in reader.rows(step)}


@pytest.mark.parametrize("materialize", [True, False])
@pytest.mark.parametrize("max_length", [None, 40])
def test_after_goes_on_with_another_tokenizer(bench, max_length, materialize):
    bench.raw("a.jsonl", made_up("text", 100))
    keys = {"max_length": max_length, "holdout": 0.1}
    first = bench.mix("a.jsonl", tokenizer=GPT2, index={"batch_size": 10}, materialize=materialize, **keys)
    rest = bench.mix("a.jsonl", tokenizer=SMOL, after={"path": first["path"], "step": 3}, **keys)
    held = set(lines(first, "validation"))
    assert set(lines(rest, "validation")) == held
    assert set(lines(rest)) == set(range(1, 101)) - held - seen_lines(first, 3)


def test_after_refuses_another_tokenizer_for_rows_with_no_keys(bench):
    first = bench.mix(bench.prepared("old", [10] * 20), index={"batch_size": 10})
    with pytest.raises(DataError, match="no document keys"):
        bench.mix(
            bench.raw("a.jsonl", made_up("text", 5)), tokenizer=GPT2, after={"path": first["path"], "step": 1}
        )


def test_after_counts_rows_as_seen_in_a_new_source_that_filters_the_same_file(bench):
    bench.raw("a.jsonl", [row | {"score": n % 2} for n, row in enumerate(made_up("text", 60))])
    first = bench.mix("a.jsonl", tokenizer=GPT2, index={"batch_size": 10})
    best = {"name": "best", "path": "a.jsonl", "where": "score = 1"}
    rest = table(bench.mix("a.jsonl", best, tokenizer=GPT2, after={"path": first["path"], "step": 3})["path"])
    unseen = set(range(1, 61)) - seen_lines(first, 3)
    assert set(rest[rest["source"] == "a"]["line"]) == unseen
    assert set(rest[rest["source"] == "best"]["line"]) == {line for line in unseen if line % 2 == 0}


@pytest.mark.parametrize("holdout", [{"holdout_rows": 20}, {"holdout": 0.2}, {}])
def test_what_a_run_held_out_stays_held_out_once_the_file_has_grown(bench, holdout):
    rows, keys = made_up("text", 300), {"tokenizer": GPT2, "index": {"batch_size": 10}}
    bench.raw("a.jsonl", rows[:100])
    runs = [bench.mix("a.jsonl", holdout_rows=20, **keys)]
    for count in (200, 300):
        bench.raw("a.jsonl", rows[:count])
        runs.append(bench.mix("a.jsonl", after={"path": runs[-1]["path"], "step": 5}, **keys, **holdout))
        held = set(lines(runs[-1], "validation"))
        assert held >= set(lines(runs[-2], "validation")) and len(held) == (
            count // 5 if "holdout" in holdout else 20
        )
        assert all(held.isdisjoint(seen_lines(run, 5)) for run in runs) and not runs[-1]["warnings"]


def test_after_counts_the_tokens_of_split_texts_that_the_run_did_not_reach(bench):
    first = bench.mix(
        bench.prepared("a", [1000] * 10), index={"strategy": "concat", "pack_length": 64, "batch_size": 2}
    )
    rest = bench.mix("a", after={"path": first["path"], "step": 2})
    assert rest["splits"]["train"]["tokens"] + rest["mixture"]["after"]["unreached_tokens"] == 10_000 - 256
    assert [found["count"] for found in rest["findings"] if found["code"] == "partly_seen"] == [744]


def test_diff_compares_documents_across_tokenizers(bench):
    rows = made_up("chat", 50)
    a = bench.mix(bench.raw("a.jsonl", rows[:40]), tokenizer=SMOL)
    b = bench.mix(bench.raw("a.jsonl", rows[5:]), tokenizer=GPT2, chat_template=TEMPLATE)
    found = diff(a["path"], b["path"])
    assert (found["kept"], found["removed"], found["added"]) == (35, 5, 10)
