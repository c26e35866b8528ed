"""A mixture and its index are replaced together or not at all, and a dry run says what a run would do."""

import json
import logging
import os
import shutil

import pytest

from mixprep import Reader
from mixprep.errors import DataError, MixprepError
from mixprep.inspecting.verify import verify
from mixprep.mixing.options import MixOptions
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.folder import Folder
from tests.factories import GPT2

DRY, OVERWRITE = MixOptions(dry_run=True), RunOptions(overwrite=True, workers=1)


def contents(location):
    folder = Folder.at(location)
    return {name: folder.read(name) for name in folder.sizes()}


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"strategy": "pack", "pack_length": 16, "batch_size": 2}, "pack_length: 30 or more"),
        ({"batch_size": 1000}, "smaller batch_size, or tail: keep"),
    ],
)
def test_an_index_that_fails_leaves_the_old_output_whole(ab, store, index, message):
    ab.prepared("chat", [30] * 20, prompt=3)
    out = f"{store}{ab.folder}/out"
    ab.mix("a", out=out, index={"batch_size": 4})
    before = contents(out)
    for options in (DRY, None):
        with pytest.raises(DataError, match=f"^index: .*{message}"):
            ab.mix("a", "chat", out=out, index=index, options=options, run=OVERWRITE)
    assert contents(out) == before and len(Reader(out)) == 25


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kill_at_any_moment_leaves_the_old_mixture_or_the_new_with_its_index(ab, monkeypatch, in_place):
    """The working folder can't be swapped, so it is written in place, as an object store is."""
    old = ab.mix("a", out="old", index={"batch_size": 4})
    sources, index, out = [{"path": str(ab.folder / "b")}], {"batch_size": 6}, ab.folder / "out"
    new = ab.mix(*sources, index=index)
    steps, outcomes = {old["identity"]: 25, new["identity"]: 50}, []
    for moment in range(1000):
        os.chdir(ab.folder)
        shutil.rmtree(out, ignore_errors=True)
        shutil.rmtree(ab.folder / ".out.mixprep-partial", ignore_errors=True)
        shutil.copytree("old", out)
        os.chdir(out if in_place else ab.folder)
        if not (child := os.fork()):
            try:
                die_at(moment, monkeypatch)
                ab.mix(*sources, out=out, index=index, run=OVERWRITE)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes.append(open_dataset(out).identity)
        assert status in (0, 9) and len(list(Reader(out))) == steps[outcomes[-1]]
        if not status:
            break
    assert outcomes[0] == old["identity"] and outcomes[-2] == new["identity"]
    verify(out)


def die_at(moment, monkeypatch):
    """Ends the process, with no clean-up, just before its `moment`th renaming or removal of a file."""
    calls = iter(range(10**6))

    def dying(function):
        return lambda *args, **keywords: os._exit(9) if next(calls) == moment else function(*args, **keywords)

    for name in ("replace", "rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))


def test_a_dry_run_plans_the_index_and_says_what_differs(ab, cli):
    keys = {"out": "out", "holdout": 0.1, "index": {"strategy": "pack", "pack_length": 32, "batch_size": 4}}
    planned = ab.mix("a", options=DRY, **keys)
    assert planned["differences"] == ["it holds no mixture yet"] and not (ab.folder / "out").exists()
    built = ab.mix("a", **keys)
    assert planned["index"]["splits"] == {
        name: {"steps": s["steps"]} for name, s in built["index"]["splits"].items()
    }
    same = ab.mix("a", options=DRY, **keys)
    assert same["up_to_date"] and not same["changed"] and not same["differences"]

    config = {"sources": ["a", "b"], "seed": 1, "holdout": 0.1, "index": keys["index"] | {"batch_size": 2}}
    (ab.folder / "c.json").write_text(json.dumps(config))
    other = cli("mix", "c.json", "--out", "out", "--dry-run", "--json").json
    assert other["changed"] and not other["up_to_date"]
    assert other["differences"] == [
        "seed was 0 and is now 1",
        "the source b is new",
        "index: batch_size was 4 and is now 2",
    ]
    shown = cli("mix", "c.json", "--out", "out", "--dry-run").out
    assert "is not up to date:\n  seed was 0" in shown and "steps of the index default: train " in shown


def test_a_new_file_is_named(bench):
    bench.raw("web/a.jsonl", [{"text": "a"}])
    bench.mix("web", out="out")
    bench.raw("web/0.jsonl", [{"text": "b"}])
    with pytest.raises(MixprepError, match=r"the file web/0\.jsonl is new"):
        bench.mix("web", out="out")


def test_expect_lists_every_failure_and_replaces_nothing(ab, cli):
    identity = ab.mix("a", out="out")["identity"]
    before = contents("out")
    expect = {"identity": identity, "no_warnings": True}
    for options in (DRY, None):
        assert ab.mix("a", out="out", expect=expect, options=options)["identity"] == identity

    config = {"sources": ["a", {"path": "b", "replay": 5}], "expect": expect | {"min_rows": 101}}
    (ab.folder / "c.json").write_text(json.dumps(config))
    for flag in ("--dry-run", "--overwrite"):
        failures = cli("mix", "c.json", "--out", "out", flag, "--json", status=1).json["failures"]
        found = [(failure["key"], failure["source"]) for failure in failures]
        assert found == [("min_rows", "a"), ("identity", None), ("no_warnings", None)]
        assert "too small for its replay" in failures[2]["message"]
    assert contents("out") == before


def test_warnings_survive_the_cache_and_a_mixture_that_is_up_to_date(bench, cli, caplog):
    rows = [{"text": "word " * (40 if number % 3 else 2), "url": "x"} for number in range(30)]
    bench.raw("a.jsonl", rows)
    source = {"path": "a.jsonl", "max_length": 20, "overlong": "drop"}
    config = {"tokenizer": GPT2, "sources": [source, {"name": "old", "path": "a.jsonl", "replay": 9}]}
    (bench.folder / "c.json").write_text(json.dumps(config))
    runs = [cli("mix", "c.json", "--out", out, "--json").json for out in ("one", "two", "two")]
    assert runs[0]["warnings"] == runs[1]["warnings"] == runs[2]["warnings"]
    assert (
        "source 'a': 66.7% of the rows" in runs[0]["warnings"][0] and "its replay" in runs[0]["warnings"][1]
    )
    assert contents("one") == contents("two")
    record = runs[2]["mixture"]["sources"][0]
    assert record["unread_columns"] == ["url"] and "66.7%" in record["warnings"][0]
    assert "66.7%" in cli("inspect", "two").out
    assert "66.7%" in bench.mix("two")["mixture"]["sources"][0]["warnings"][0]

    caplog.set_level(logging.ERROR, "mixprep")
    with pytest.raises(DataError, match=r"no_warnings is set, and there is one: source 'a': 66\.7%"):
        bench.mix(*config["sources"], tokenizer=GPT2, out="two", expect={"no_warnings": True})
