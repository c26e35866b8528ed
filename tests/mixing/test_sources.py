"""Raw rows, raw files with a tokenizer, and sources that don't go together."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep.arrow_types import from_arrow
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.mixing.options import MixOptions
from mixprep.mixing.run import mix
from mixprep.recipes.registry import RECIPES
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from tests.factories import GPT2, PYTHIA, SMOL, files_in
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


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_damaged_prepared_source_is_named(bench):
    shard = next(bench.prepared("a", [50] * 100).glob("train/*.arrow"))
    flip_a_bit(shard)
    with pytest.raises(DataError, match=f"source 'a': .*{shard.name} is damaged"):
        bench.mix("a")


@pytest.mark.parametrize("tokenizer", [None, GPT2])
def test_a_damaged_cache_entry_is_built_again(bench, tokenizer):
    bench.raw("a.jsonl", [{"text": f"Row {number}."} for number in range(200)])
    keys = {"tokenizer": tokenizer, "options": MixOptions(cache_dir="cache")}
    clean = read(bench.mix("a.jsonl", **keys))
    cached = files_in(bench.folder / "cache")
    for name in ("train/*.arrow", "mixprep.json"):
        flip_a_bit(next(bench.folder.glob(f"cache/*/{name}")))
        assert read(bench.mix("a.jsonl", **keys)) == clean and files_in(bench.folder / "cache") == cached
    assert not any("tokenizer/" in name for name in cached)


def test_a_corrected_recipe_is_not_served_from_the_cache(bench, monkeypatch):
    bench.raw("a.jsonl", [{"text": "Some text."}])
    keys = {"tokenizer": GPT2, "options": MixOptions(cache_dir="cache"), "out": "out"}
    bench.mix("a.jsonl", **keys)
    monkeypatch.setattr(RECIPES["text"], "revision", RECIPES["text"].revision + 1)
    with pytest.raises(MixprepError, match="was built differently"):
        bench.mix("a.jsonl", **keys)
    bench.mix("a.jsonl", run=RunOptions(overwrite=True), **keys)
    assert len(list(bench.folder.glob("cache/*/mixprep.json"))) == 2


def test_long_text_in_a_nested_mixture_is_packed_beside_chat(bench):
    bench.prepared("text", [100] * 8)
    bench.prepared("chat", [20] * 8, prompt=3)
    index = {"strategy": "pack", "pack_length": 32, "batch_size": 2}
    only_text, both = bench.mix("text")["path"], bench.mix("text", "chat")["path"]
    for sources in ([only_text, "chat"], [both], [bench.mix(both)["path"]]):
        assert bench.mix(*sources, index=index)["index"]["splits"]["train"]["split_rows"] == 8
    bench.prepared("all_trained", [40] * 8, prompt=0)
    with pytest.raises(DataError, match="only plain text"):
        bench.mix(bench.mix("text", "all_trained")["path"], index=index)


def chats(count, **more):
    turns = [[("user", f"Question {n}?"), ("assistant", f"Answer {n}.")] for n in range(count)]
    return [{"messages": [{"role": role, "content": text} for role, text in own]} | more for own in turns]


def test_options_at_the_top_go_to_the_recipes_that_take_them(bench, caplog):
    bench.raw("web.jsonl", [{"body": "word " * 100}])
    bench.raw("chat.jsonl", chats(3))
    top = {"tokenizer": SMOL, "max_length": 60, "train_on": "all", "columns": {"text": "body"}}
    own = {"name": "short", "path": "web.jsonl", "max_length": 30}
    rows = read(bench.mix("web.jsonl", "chat.jsonl", own, **top))
    longest = {name: max(row["length"] for row in rows if row["source"] == name) for name in ("web", "short")}
    assert longest == {"web": 60, "short": 30} and all(-100 not in row["labels"] for row in rows)
    assert "no effect" not in caplog.text
    prepared = {"name": "ready", "path": bench.mix("web.jsonl", **top)["path"]}
    assert "train_on at the top has no effect" in caplog.text
    bench.mix(prepared, tokenizer=SMOL, max_length=10)
    assert "is already prepared, and not with max_length: 10" in caplog.text


def test_the_saved_tokenizer_has_the_template_that_the_rows_used(bench, caplog):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    (bench.folder / "own.jinja").write_text(template)
    bench.raw("web.jsonl", [{"text": "Some text."}])
    bench.raw("chat.jsonl", chats(2))
    own = {"name": "own", "path": "chat.jsonl", "chat_template": "own.jinja"}
    result = bench.mix("web.jsonl", own, tokenizer=SMOL)
    nested = bench.mix("web.jsonl", result["path"], tokenizer=SMOL)
    for each in (result, nested):
        assert (
            open_dataset(each["path"]).tokenizer_files()["tokenizer/chat_template.jinja"] == template.encode()
        )
    assert "different chat templates" not in caplog.text
    bench.mix(own, "chat.jsonl", tokenizer=SMOL)
    assert "'own' and 'chat' were tokenized with different chat templates" in caplog.text


def test_unpaired_rows_and_prompts_mix_with_their_text(bench):
    for name, label in {"good": True, "bad": False}.items():
        bench.raw(
            f"{name}.jsonl",
            [{"prompt": f"{name} {n}?", "completion": "Yes.", "label": label} for n in range(4)],
        )
        bench.raw(f"{name}_rl.jsonl", [{"prompt": f"{name} {n}?", name: n} for n in range(4)])
    keys = {"tokenizer": SMOL, "index": {"batch_size": 2}}
    result = bench.mix("good.jsonl", "bad.jsonl", keep_text=True, **keys)
    assert result["kind"] == "unpaired" and len(rows := read(result)) == 8
    assert all(
        row["label"] == (row["source"] == "good") and row["source"] in str(row["prompt"]) for row in rows
    )
    result = bench.mix("good_rl.jsonl", "bad_rl.jsonl", unit="tokens", recipe="prompt", **keys)
    assert result["kind"] == "prompts" and "prompt" in (rows := read(result))[0]
    assert {(row["source"], row["good"] is None, row["bad"] is None) for row in rows} == {
        ("good_rl", False, True),
        ("bad_rl", True, False),
    }
    with pytest.raises(OptionError, match="has no trained tokens"):
        bench.mix("good_rl.jsonl", unit="trained_tokens", recipe="prompt", **keys)


@pytest.mark.parametrize("materialize", [True, False])
def test_kept_text_is_whole_when_only_some_sources_have_tools(bench, materialize):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    template = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.name }}{{ m.content }}<|im_end|>"
    template += "{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
    given = {"plain": chats(1), "agent": chats(1, tools=tools)}
    given["agent"][0]["messages"][0]["name"] = "Al"
    sources = [bench.raw(f"{name}.jsonl", rows) for name, rows in given.items()]
    result = bench.mix(
        *sources, tokenizer=SMOL, keep_text=True, chat_template=template, materialize=materialize
    )
    train = open_dataset(result["path"]).split("train")
    for row in range(2):
        source, messages, own_tools = (
            from_arrow(train.take(np.array([row]), [name])[name])[0]
            for name in ("source", "messages", "tools")
        )
        assert (messages, own_tools) == (given[source][0]["messages"], given[source][0].get("tools"))


def test_map_runs_only_with_run_code_and_its_file_is_in_the_cache_key(bench, cli):
    bench.raw("sub/a.jsonl", [{"text": "x"}])
    (bench.folder / "sub/c.yaml").write_text("sources: [{path: a.jsonl, map: f.py:f}]")
    for word in ("one", "two"):
        code = f"open('ran', 'w').close()\ndef f(row):\n    return {{'text': {word!r}}}\n"
        (bench.folder / "sub/f.py").write_text(code)
        assert "add --run-code" in cli("mix", "sub/c.yaml", "--out", word, status=2).err
        assert (bench.folder / "ran").exists() == (word == "two")
        cli("mix", "sub/c.yaml", "--out", word, "--run-code")
        assert read(word)[0]["text"] == word


def test_errors_name_keys_and_their_hints_work(bench):
    bench.raw("a.jsonl", [{"text": "Fine."}] * 20 + [{"text": 5}])
    with pytest.raises(DataError, match="add on_error: skip") as caught:
        bench.mix("a.jsonl", tokenizer=GPT2)
    assert "--" not in str(caught.value)
    assert bench.taken({"path": "a.jsonl", "on_error": "skip"}, tokenizer=GPT2) == {"a": 20}


def test_mixing_prepared_sources_imports_no_recipe(ab):
    script = (
        "import sys, mixprep; mixprep.mix({'sources': ['a', 'b'], 'index': {'batch_size': 4}}, 'out'); "
        "print(sorted(name for name in sys.modules if name.startswith('mixprep.recipes.')))"
    )
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == "['mixprep.recipes.forms', 'mixprep.recipes.options']"


def test_a_note_that_many_sources_give_is_shown_for_a_few(bench, cli):
    names = [bench.raw(f"data/{number}.jsonl", [{"text": f"Row {number}."}]).name for number in range(8)]
    (bench.folder / "sub").mkdir()
    (bench.folder / "sub/c.json").write_text(json.dumps({"sources": [f"../data/{name}" for name in names]}))
    shown = cli("mix", "sub/c.json", "--dry-run", "--json", "--cache-dir", "cache")
    assert shown.err.count(": reading") == 5 and "3 notes like those above" in shown.err
    assert shown.json["mixture"]["sources"][0]["inputs"][0]["name"] == "data/0.jsonl"
