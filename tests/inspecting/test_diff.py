from collections import Counter

import numpy as np
import pytest

from mixprep import diff, mix
from tests.factories import GPT2, make_dataset, stored_rows, write_jsonl


def changes(entry):
    return entry["kept"], entry["added"], entry["removed"]


@pytest.fixture
def build(tmp_path):
    for number, name in enumerate(("web", "code", "math")):
        make_dataset(tmp_path / name, [5 + 10 * number] * 40, first=1 + 10_000 * number)

    def call(out, *sources, **keys):
        sources = [source | {"path": tmp_path / source["name"]} for source in sources]
        return mix({"sources": sources, **keys}, tmp_path / out)["path"]

    return call


def test_sources_shares_lengths_and_options(build, cli):
    a = build("a", {"name": "web", "rows": 30}, {"name": "code", "rows": 10})
    b = build("b", {"name": "math", "rows": 20}, {"name": "web", "rows": 20}, materialize=False)
    result = cli("diff", a, b, "--json").json
    train = result["splits"]["train"]
    assert changes(result) == changes(train) == (20, 20, 20)
    assert {name: changes(entry) for name, entry in train["sources"].items()} == {
        "web": (20, 0, 10),
        "code": (0, 0, 10),
        "math": (0, 20, 0),
    }
    assert [train["sources"]["web"][side]["share"] for side in "ab"] == [0.75, 0.5]
    assert [train[side]["length"]["max"] for side in "ab"] == [15, 25]
    assert any("web" in phrase and "30" in phrase and "20" in phrase for phrase in result["options"])
    assert "75.0% → 50.0%" in cli("diff", a, b).out


def test_the_same_rows_in_the_same_or_another_order(build, cli):
    a, b, c = (build(out, {"name": "web"}, seed=seed) for out, seed in zip("abc", (1, 1, 2), strict=True))
    assert "same rows, in the same order" in cli("diff", a, b).out
    assert "Their order" in cli("diff", a, c).out


@pytest.mark.parametrize("seed", range(4))
def test_repeats_count_in_every_split(build, seed):
    chance, paths = np.random.default_rng(seed), []
    for out in "ab":
        sources = [{"name": name, "epochs": int(chance.integers(2, 30)) / 10} for name in ("web", "code")]
        paths.append(
            build(out, *sources, seed=int(chance.integers(9)), holdout=int(chance.integers(1, 4)) / 10)
        )
    for name, split in diff(*paths)["splits"].items():
        a, b = (Counter(tuple(row["input_ids"]) for row in stored_rows(path, name)) for path in paths)
        assert changes(split) == ((a & b).total(), (b - a).total(), (a - b).total())


def test_an_edited_file_raw_and_tokenized(tokenize, tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}/notes.jsonl", [{"text": text} for text in texts])
        for name, texts in {"old": "abc", "new": "xycb"}.items()
    ]
    raw = [mix({"sources": [{"path": file}]}, file.parent / "raw")["path"] for file in files]
    tokenized = [tokenize(file, out=file.parent / "ids").path for file in files]
    assert changes(diff(*raw)) == changes(diff(*tokenized)) == (2, 2, 1)
    other = tokenize(files[0], tokenizer=GPT2).path
    assert "vocabulary" in diff(tokenized[0], other)["tokenizer"][0]
    assert diff(raw[0], other)["tokenizer"] == ["only B is tokenized"]


def test_a_source_whose_paths_are_given_by_split_has_its_own_name(tmp_path):
    rows = write_jsonl(tmp_path / "web.jsonl", [{"text": "a"}, {"text": "b"}])
    held = write_jsonl(tmp_path / "held.jsonl", [{"text": "c"}])
    for count in (1, 2):
        mix({"sources": [{"path": {"train": rows, "test": held}, "rows": count}]}, tmp_path / str(count))
    assert diff(tmp_path / "1", tmp_path / "2")["options"] == ["sources.web.rows was 1 and is now 2"]
