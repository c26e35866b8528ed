"""Origins, --where, --dropped and the table."""

import shutil
from dataclasses import replace

import pytest

from mixprep import IndexOptions, Reader, RunOptions, TokenizeOptions, index, inspect, mix, table, tokenize
from mixprep.dataset.manifest import LEDGER, MANIFEST, encode_manifest
from mixprep.dataset.origins import ORIGINS
from mixprep.remote.opening import open_dataset
from tests.factories import GPT2, stored_texts, write_jsonl
from tests.remote.conftest import traffic as traffic
from tests.remote.conftest import upload

FILES = ("a/1.jsonl", "a/2.jsonl", "b.jsonl")


@pytest.fixture
def config(tmp_path, monkeypatch, tiny):
    """Each row's text is its file and line. Every fifth line is empty, and is dropped."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / "cache"))
    for name in FILES:
        rows = [{"text": f"{name}:{line}" if line % 5 else "", "score": line % 3} for line in range(1, 21)]
        write_jsonl(tmp_path / name, rows)
    sources = [{"path": "a", "epochs": 2}, {"path": "b.jsonl"}]
    sources = [source | {"keep_columns": ["score"], "shard_bytes": 300} for source in sources]
    return {"tokenizer": str(tiny), "holdout_rows": 2, "sources": sources}


@pytest.fixture
def copied(config, tmp_path):
    """An indexed mixture that was moved, and whose inputs and cache are gone."""
    mix(config | {"index": {"strategy": "balanced", "batch_size": 8}}, "mixed")
    shutil.move("mixed", "copied")
    for folder in ("a", "cache"):
        shutil.rmtree(folder)
    return tmp_path / "copied"


def places(rows):
    return [f"{row['file']}:{row['line']}" for row in rows]


def forget(path, name):
    """Makes a dataset what it would be if the first release had built it."""
    manifest = open_dataset(path).manifest
    files = {file: sha256 for file, sha256 in manifest.files.items() if file != name}
    (path / MANIFEST).write_bytes(encode_manifest(replace(manifest, files=files)))
    (path / name).unlink()


def test_a_step_gives_each_rows_file_line_and_rank(cli, copied):
    texts, step = stored_texts(copied), cli("inspect", copied, "--step", 3, "--world-size", 3, "--json").json
    assert places(step["origins"]) == [texts[row] for row in step["rows"]] and step["warnings"] == []
    assert [origin["source"] for origin in step["origins"]] == [texts[row][0] for row in step["rows"]]
    for rank in range(3):
        batch = next(iter(Reader(copied, rank=rank, world_size=3, start_step=3)))
        assert sorted(batch["rows"].tolist()) == sorted(
            o["row"] for o in step["origins"] if o["rank"] == rank
        )
    header, first = (line.split() for line in cli("inspect", copied, "--step", 3).out.splitlines()[3:5])
    assert header[:4] == ["row", "source", "file", "line"] and f"{first[2]}:{first[3]}" in first[-1]
    found = inspect(copied, row=5)
    assert places([found]) == [texts[5]] and found["origin"].endswith(texts[5].replace(":", ", line "))


@pytest.mark.parametrize("materialize", [True, False])
def test_the_table_traces_every_row_through_a_mixture_of_mixtures(config, materialize):
    mix(config, "inner")
    sources = ["inner", config["sources"][1]]
    mix({"tokenizer": config["tokenizer"], "sources": sources, "materialize": materialize}, "outer")
    for split in ("train", "validation"):
        frame = table("outer", split)
        assert places(frame.to_dict("records")) == stored_texts("outer", split)
        assert (frame["score"] == frame["line"] % 3).all() and "input_ids" not in frame


def test_the_origins_hold_no_path_and_are_small(config, tmp_path):
    write_jsonl(tmp_path / "secret" / "many.jsonl", [{"text": str(n)} for n in range(20_000)])
    mix({"tokenizer": config["tokenizer"], "sources": [str(tmp_path / "secret" / "many.jsonl")]}, "mixed")
    stored = (tmp_path / "mixed" / ORIGINS).read_bytes()
    assert b"secret" not in stored and len(stored) < 2000


def test_where_finds_rows_by_text_and_origin_with_their_steps(cli, copied):
    where = "text LIKE '%2.jsonl:1_<eos>' AND score = 1 AND file = 'a/2.jsonl' AND length > 3"
    found = cli("inspect", copied, "--where", where, "--json").json
    held = set(stored_texts(copied, "validation"))
    expected = [f"a/2.jsonl:{line}" for line in (13, 13, 16, 16, 19, 19)]
    assert sorted(places(found["rows"])) == [place for place in expected if place not in held]
    steps = {
        int(row): int(batch["step"])
        for batch in Reader(copied, rank=0, world_size=1)
        for row in batch["rows"]
    }
    for row in found["rows"]:
        # The last rows fill no step.
        assert row["steps"] == ([steps[row["row"]]] if row["row"] in steps else [])
    assert table(copied)["step"].dropna().to_dict() == steps
    shown = cli("inspect", copied, "--where", "source = 'b'", "--limit", 2).out.splitlines()
    assert shown[0] == "14 rows of train" and shown[-1].startswith("and 12 more")


def test_a_long_folder_is_printed_once(cli, config, tmp_path):
    folder = tmp_path / "a"
    tokenize(folder, "rows", TokenizeOptions(tokenizer=config["tokenizer"]))
    shown = cli("inspect", "rows", "--where", "line = 1").out.splitlines()
    assert shown[1] == f"files in {folder}/" and shown[3].split() == ["0", "1.jsonl", "1"]


def test_a_row_is_in_a_step_of_each_epoch(config):
    tokenize("b.jsonl", "rows", TokenizeOptions(tokenizer=config["tokenizer"]))
    assert inspect("rows", where="line = 6")["rows"] == [
        {"row": 4, "source": None, "file": "b.jsonl", "line": 6}
    ]
    index("rows", IndexOptions(batch_size=4, epochs=3, name="three"))
    [row] = inspect("rows", where="line = 6", index="three")["rows"]
    assert [(step - 1) // 4 for step in row["steps"]] == [0, 1, 2]


def test_dropped_rows_are_listed_with_their_reason(cli, copied):
    found = cli("inspect", copied, "--dropped", "--json").json
    assert places(found["rows"]) == [f"{name}:{line}" for name in FILES for line in (5, 10, 15, 20)]
    assert (found["reasons"], found["unlisted"], found["warnings"]) == ({"empty": 12}, 0, [])
    shown = cli("inspect", copied, "--dropped", "--where", "source = 'b' and line < 9").out.splitlines()
    assert [line.split() for line in shown[1:]] == [
        ["source", "file", "line", "reason"],
        ["b", "b.jsonl", "5", "empty"],
    ]
    assert inspect(copied, dropped=True, split="validation")["rows"] == []
    assert places(table(copied, dropped=True).to_dict("records")) == places(found["rows"])


def test_an_older_mixture_says_what_it_lacks(cli, config, tmp_path):
    mix(config | {"index": {"batch_size": 8}}, "old")
    expected = inspect("old", step=1)["origins"]
    for name in (ORIGINS, LEDGER):
        forget(tmp_path / "old", name)
    assert inspect("old", step=1)["origins"] == expected
    shutil.rmtree("cache")
    found = cli("inspect", "old", "--step", 1, "--json").json
    assert found["origins"] == [origin | {"file": None, "line": None} for origin in expected]
    assert "not known for 8 rows: this mixture doesn't store them" in found["warnings"][0]
    assert "not known for 1 row" in cli("inspect", "old", "--row", 0).err
    found = cli("inspect", "old", "--dropped", "--json").json
    assert (found["rows"], found["unlisted"]) == ([], 12) and "12 dropped rows can't be listed" in found[
        "warnings"
    ][0]


def test_the_table_of_tldr_rows_has_no_tokens_and_keeps_clashing_columns(tmp_path):
    row = {"subreddit": "s", "title": "t", "post": "p", "summary": "x", "file": "mine"}
    rows = [row | {"meta": meta} for meta in ({"a": 1}, [2])]
    tokenize(write_jsonl(tmp_path / "posts.jsonl", rows), tmp_path / "out", TokenizeOptions(tokenizer=GPT2))
    frame = table(tmp_path / "out")
    assert frame[["line", "original_file", "meta"]].values.tolist() == [
        [1, "mine", {"a": 1}],
        [2, "mine", [2]],
    ]
    assert not [name for name in frame if name.endswith(("_token", "_ids", "labels"))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "scor > 1"], "Did you mean 'score'?"),
        (["--where", "random() < 0.5"], "random"),
        (["--where", "text = (select content from read_text('b.jsonl'))"], "subquer"),
        (["--dropped", "--where", "length > 1"], "The columns are: source, split, file"),
        (["--dropped", "--step", 1], "not both"),
        (["--world-size", 2], "Add --step"),
        (["--step", 1, "--world-size", 0], "Give 1 to"),
    ],
)
def test_bad_options(cli, copied, arguments, message):
    assert message in cli("inspect", copied, *arguments, status=2).err


def test_at_a_url_only_what_is_asked_for_is_fetched(cli, tmp_path, monkeypatch, tiny, traffic):
    monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("mixprep.remote.streaming.FETCHED_WHOLE", 0)
    rows = [{"text": f"{n:04} " * 1000 if n else ""} for n in range(1201)]
    path, options = tmp_path / "rows", TokenizeOptions(tokenizer=str(tiny), shard_bytes=200_000)
    tokenize(write_jsonl(tmp_path / "a.jsonl", rows), path, options, RunOptions(workers=1))
    index(path, IndexOptions(batch_size=2))
    url, size = upload(path), sum(shard.bytes for shard in open_dataset(path).manifest.shards)
    found = cli("inspect", url, "--json")
    assert found.json["audit"][0]["tokens"] == 1200 * 5001 and "tokens were not fetched" in found.err
    assert "doubled_bos" not in found.json["audit"][0]
    for asked in ({"step": 9}, {"row": 600}, {"dropped": True}, {"where": "line = 8 and text like '0007%'"}):
        assert inspect(url, **asked) | {"path": ""} == inspect(path, **asked) | {"path": ""}
    assert table(url).equals(table(path))
    assert 0 < sum(count for _, count in traffic) < size / 4
