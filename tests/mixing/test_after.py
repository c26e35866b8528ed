"""A run that goes on through `after` sees every row of a source once before any twice."""

import shutil
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest

from mixprep import Reader
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.running.options import RunOptions
from tests.factories import GPT2
from tests.mixing.conftest import read

INDEXES = {
    "rows": {"strategy": "random", "batch_size": 5, "seed": 1},
    "bins": {"strategy": "bins", "batch_size": 5},
    "packs": {"strategy": "pack", "batch_size": 2, "pack_length": 64},
}


def steps_of(result, count=None, key="source_row"):
    """For each of the first steps, the (source, `key`) of its rows."""
    rows = read(result)
    batches = islice(Reader(result["path"]), count)
    return [[(rows[row]["source"], rows[row][key]) for row in np.ravel(batch["rows"])] for batch in batches]


def flat(steps):
    return [row for step in steps for row in step]


def after(result, step):
    return {"path": result["path"], "step": step}


@pytest.mark.parametrize("shape", INDEXES)
@pytest.mark.parametrize("seed", range(4))
def test_every_row_comes_once_before_any_twice(bench, shape, seed):
    random, sizes = np.random.default_rng(seed), {"a": 60, "b": 35, "c": 20}
    for name, rows in sizes.items():
        bench.prepared(name, random.integers(4, 40, rows), prompt=2)
    steps, keys = [], {"index": INDEXES[shape], "select": ("random", "by_content")[seed % 2]}
    for run in range(3):
        weights = random.integers(1, 5, 3).tolist()
        sources = [{"path": name, "weight": weight} for name, weight in zip(sizes, weights, strict=True)]
        if run:
            result = bench.mix(*sources, unit="rows", total=200, max_epochs=30, **keys)
        else:
            result = bench.mix(*sources[:2], **keys)
        stop = int(random.integers(result["index"]["splits"]["train"]["steps"] // (run + 1) + 1))
        steps += steps_of(result, stop if run < 2 else None)
        keys["after"] = after(result, stop)

    seen, repeats = defaultdict(Counter), 0
    for step in steps:
        for source, row in step:
            seen[source][row] += 1
        for source, times in seen.items():
            if max(times.values()) > 1:
                repeats += 1
                assert len(times) == sizes[source]
    assert repeats


def test_the_same_config_goes_on_with_the_rest(ab):
    index = INDEXES["bins"]
    first = ab.mix("a", "b", index=index)
    second = ab.mix("a", "b", index=index, after=after(first, 30))
    rows = flat(steps_of(first, 30)) + flat(steps_of(second))
    assert len(rows) == len(set(rows)) == 400
    assert sum(source["seen_rows"] for source in second["mixture"]["sources"]) == 150


def test_max_epochs_counts_the_earlier_run_and_replay_does_not(ab):
    first = ab.mix("a", index={"batch_size": 10})
    keys = {"after": after(first, 6)}
    assert ab.taken({"path": "a", "fraction": 0.5}, **keys) == {"a": 20}
    with pytest.raises(
        OptionError, match=r"it has 40 left after the earlier run and needs 50.\n.*max_epochs: 2"
    ):
        ab.taken({"path": "a", "rows": 50}, **keys)
    assert ab.taken({"path": "a", "weight": 1, "max_epochs": 2}, **keys) == {"a": 140}
    replayed = [row for name, row in ab.rows("b", {"path": "a", "replay": "all"}, **keys) if name == "a"]
    assert set(replayed[40:]) == {row for _, row in flat(steps_of(first, 6))} and len(set(replayed)) == 100
    with pytest.raises(OptionError, match=r"the earlier run has used all of 'a'.* max_epochs: 2"):
        ab.taken("a", after=after(first, 10))


def test_a_chain_needs_only_its_last_mixture_and_remembers_a_source_that_paused(ab):
    index = {"batch_size": 10}
    first = ab.mix("a", "b", index=index)
    seen = flat(steps_of(first, 20))
    second = ab.mix("b", index=index, after=after(first, 20))
    seen += flat(steps_of(second, 5))
    shutil.rmtree(first["path"])
    rest = ab.rows("a", "b", after=after(second, 5))
    assert len(seen) + len(rest) == len({*seen, *rest}) == 400
    (ab.folder / second["path"] / "seen.arrow").write_bytes(b"")
    with pytest.raises(DataError, match=r"seen\.arrow.* is missing or damaged"):
        ab.rows("a", after=after(second, 5))


def test_a_changed_or_renamed_source_is_matched_by_content(bench, caplog):
    texts = [f"Row {number % 90}." for number in range(100)]
    source = {"name": "web", "path": "a.jsonl", "keep_columns": ["text"]}
    bench.raw("a.jsonl", [{"text": text} for text in texts])
    first = bench.mix(source, tokenizer=GPT2, index={"batch_size": 10})
    seen = Counter(text for _, text in flat(steps_of(first, 4, "text")))
    texts = ["New.", *texts[:5:-1]]
    bench.raw("a.jsonl", [{"text": text} for text in texts])
    for name in ("web", "renamed"):
        rest = read(bench.mix(source | {"name": name}, tokenizer=GPT2, after=after(first, 4)))
        assert Counter(row["text"] for row in rest) == Counter(texts) - seen
    cut = read(
        bench.mix(source | {"max_length": 2, "overlong": "truncate"}, tokenizer=GPT2, after=after(first, 4))
    )
    assert Counter(row["text"] for row in cut) == Counter(texts) - seen
    assert "will be trained on again" not in caplog.text
    bench.raw("a.jsonl", [{"text": text.upper()} for text in texts])
    bench.mix(source, tokenizer=GPT2, after=after(first, 4))
    assert "will be trained on again" in caplog.text


def test_another_step_is_another_mixture_and_mistakes_are_named(ab, caplog):
    first = ab.mix("a", index={"batch_size": 10}, out="first")
    assert ab.mix("a", after=after(first, 3), out="next")["changed"]
    assert not ab.mix("a", after=after(first, 3), out="next")["changed"]
    with pytest.raises(MixprepError, match=r"after\.step was 3 and is now 4"):
        ab.mix("a", after=after(first, 4), out="next")
    with pytest.raises(OptionError, match=r"after: .* has 10 steps"):
        ab.mix("a", after=after(first, 11))
    with pytest.raises(OptionError, match="would replace the input"):
        ab.mix("a", after=after(first, 3), out="first", run=RunOptions(overwrite=True))
    assert not ab.mix("a", after=after(first, 7), holdout=0.2)["warnings"]
    ab.mix("a", after=after(first, 9), holdout=0.2, max_epochs=2)
    assert "holds out were trained on by the earlier run" in caplog.text


@pytest.mark.parametrize("change", ["files", "where", "dedup"])
def test_a_row_stays_seen_in_another_source(bench, tiny, change):
    rows = [{"text": f"Row {number}.", "n": number} for number in range(100)]
    keys = {"tokenizer": str(tiny), "keep_columns": ["text"]}

    def divided_at(border):
        if change == "where":
            return [
                {"name": "low", "path": "all.jsonl", "where": f"n < {border}"},
                {"name": "high", "path": "all.jsonl", "where": f"n >= {border}"},
            ]
        bench.raw("parts/a.jsonl", rows[:border])
        bench.raw("parts/b.jsonl", rows[border:])
        return [{"path": "parts", "expand": "file"}]

    bench.raw("all.jsonl", rows)
    first = bench.mix(*divided_at(50), index={"batch_size": 10}, **keys)
    if change == "dedup":
        bench.raw("new.jsonl", rows[::2])
        second = bench.mix("new.jsonl", *divided_at(50), dedup=True, after=after(first, 4), **keys)
    else:
        second = bench.mix(*divided_at(75), after=after(first, 4), **keys)
    texts = [text for _, text in flat(steps_of(first, 4, "text"))] + [row["text"] for row in read(second)]
    assert sorted(texts) == sorted(row["text"] for row in rows)


def test_a_fraction_is_of_the_rows_that_are_left_with_alpha_too(bench):
    for name in "ab":
        bench.prepared(f"parts/{name}", [5] * 100)
    entry = {"path": "parts", "expand": "folder"}
    first = bench.mix(entry, index={"batch_size": 10})
    for keys in ({}, {"alpha": 0.5}):
        assert sum(bench.taken(entry | keys | {"fraction": 0.25}, after=after(first, 8)).values()) == 30


def test_a_test_split_that_would_hold_seen_rows_is_refused(ab):
    first = ab.mix("a", index={"batch_size": 10}, test_split_size=0.1)
    with pytest.raises(OptionError, match=r"test_split_size.* the earlier run has trained on"):
        ab.mix("a", after=after(first, 5), test_split_size=0.1)


def test_the_earlier_run_s_state_is_refused_with_the_way_to_branch(ab):
    first, other = (ab.mix(name, index=INDEXES["rows"]) for name in "ab")
    reader = Reader(ab.mix("a", index=INDEXES["rows"], after=after(first, 3))["path"])
    with pytest.raises(DataError, match=r"goes on from after step 3\. Load .* from its start\.$"):
        reader.load_state_dict(Reader(first["path"]).state_dict(after_step=3))
    with pytest.raises(DataError, match=r"use that of step 3, or mix again with after\.step=5"):
        reader.load_state_dict(Reader(first["path"]).state_dict(after_step=5))
    with pytest.raises(DataError, match="a dataset with other rows"):
        reader.load_state_dict(Reader(other["path"]).state_dict(after_step=3))


@pytest.mark.parametrize("key", ["after.step=3 after.path", "sources.a.path", "sources.a.decontaminate"])
def test_a_path_that_is_only_in_the_working_folder_is_explained(ab, cli, key):
    ab.mix("a", index=INDEXES["rows"], out="first.run")
    (ab.folder / "configs").mkdir()
    (ab.folder / "configs/run.yaml").write_text("sources: [{name: a, path: ../a}]")

    def error(path):
        value = f"[{path}]" if "decontaminate" in key else path
        return cli("mix", "configs/run.yaml", "--dry-run", "--set", *f"{key}={value}".split(), status=1).err

    assert "'./first.run' in the working folder, write '../first.run'" in error("./first.run")
    assert "working folder" not in error("./absent")


def test_a_history_that_is_worked_on_in_parts_and_on_the_disk_gives_the_same_rows(bench, tiny, monkeypatch):
    """Sources repeat rows, share rows, and change their order, their tokens and their names."""
    random, keys = (
        np.random.default_rng(0),
        {"tokenizer": str(tiny), "index": INDEXES["packs"], "holdout": 0.05},
    )
    for name in ("a", "b", "later"):
        bench.raw(
            f"{name}.jsonl", [{"text": f"Row {n}. " * (n % 12 + 1)} for n in random.integers(0, 200, 150)]
        )
    runs = [
        [{"path": "a.jsonl", "epochs": 2}, "b.jsonl"],
        [{"name": "a", "path": "later.jsonl"}, {"path": "b.jsonl", "max_length": 30, "overlong": "split"}],
        [{"name": "renamed", "path": "a.jsonl"}, "b.jsonl"],
    ]

    def chain():
        results = []
        for sources in runs:
            more = {"after": after(results[-1], 20), "max_epochs": 9} if results else {}
            results.append(bench.mix(*sources, **keys, **more))
        return [(each["identity"], each["mixture"], each["warnings"]) for each in results]

    whole = chain()
    assert all(source["seen_rows"] for _, mixture, _ in whole[1:] for source in mixture["sources"])
    monkeypatch.setattr("mixprep.filtering.duplicates._CHUNK", 16)
    monkeypatch.setattr("mixprep.mixing.streams.CHUNK_ROWS", 16)
    monkeypatch.setattr("mixprep.indexing.usage._CHUNK", 16)
    monkeypatch.setattr("mixprep.storage.scratch.MOST_IN_MEMORY", 0)
    assert chain() == whole
