"""Which files are read, and into which split."""

import gzip
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import mixprep
from mixprep.errors import OptionError
from mixprep.findings import collected
from mixprep.inputs.finding import find_inputs
from mixprep.inspecting.preview import preview
from mixprep.recipes.text import TextRecipe
from tests.factories import write_jsonl


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Writes files below a folder whose own name is that of a split."""
    (home := tmp_path / "dev").mkdir()
    monkeypatch.chdir(home)
    return lambda *names: [write_jsonl(home / name, [{"text": name}]) for name in names]


def splits(*inputs, **keywords):
    files = find_inputs(inputs, **keywords)
    found = {file.name.rpartition("data/")[2]: file.split for file in files}
    assert len(found) == len(files)
    return found


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "validation.jsonl": "validation", "my_test.jsonl": "test"},
        {"val/train/a.jsonl": "train", "dev_Latn/train/a.jsonl": "train", "val/test/a.jsonl": "test"},
        {"train/a.jsonl": "train", "train/a_val.jsonl": "validation", "test/de/a.jsonl": "test"},
        {"train.jsonl": "train", "test_runs/a.jsonl": "train", "eval/a.jsonl": "validation"},
        {"guide/a.md": "train", "dev/a.md": "train", "testing/a.md": "train"},
    ],
)
def test_a_folder_a_glob_and_a_list_follow_one_rule(make, expected):
    paths = make(*(f"data/{name}" for name in expected))
    entries = list(map(str, Path("data").iterdir()))
    for inputs in (["data"], ["data/**/*.*"], list(map(str, paths)), entries):
        assert splits(*inputs) == expected


def test_files_that_are_picked_out_of_one_split_are_trained_on(make):
    make("data/a_test.jsonl", "data/b_test.jsonl", "data/train.jsonl")
    assert set(splits("data/a_test.jsonl").values()) == set(splits("data/*_test.jsonl").values()) == {"train"}
    assert set(splits("train=data/*.jsonl").values()) == {"train"}
    assert splits("train=data/train.jsonl", "data/a_test.jsonl")["a_test.jsonl"] == "test"


def test_a_file_is_read_once(make):
    a, b = make("data/a.jsonl", "data/sub/b.jsonl")
    Path("data/a.jsonl.gz").write_bytes(gzip.compress(a.read_bytes()))
    Path("data/0_latest.jsonl").symlink_to(b)
    make("data/_temporary/0/part.jsonl", "data/.staging/part.jsonl")
    with collected() as findings:
        for inputs in (
            ["data"],
            ["data/**/*.jsonl*"],
            ["data", "./data/sub", str(a), "data/../data/*.jsonl"],
        ):
            assert splits(*inputs) == {"a.jsonl": "train", "sub/b.jsonl": "train"}
    assert {each.code for each in findings} == {"repeated_file", "scratch_files"}
    assert splits("data", "test=data/sub/b.jsonl") == {"a.jsonl": "train", "sub/b.jsonl": "test"}
    assert list(splits("data/_temporary")) == list(splits("data/_temp*/*/*")) == ["_temporary/0/part.jsonl"]


def test_a_compressed_file_with_other_rows_is_no_twin(make, caplog):
    make("data/a.jsonl")
    Path("data/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "other"}'))
    assert list(splits("data")) == ["a.jsonl", "a.jsonl.gz"] and "start differently" in caplog.text


@pytest.mark.parametrize("path", ["data", "data/**/*.jsonl", "all.zip"])
@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*_raw.jsonl", {"a", "old/b", "new/old"}),
        ("old", {"a", "a_raw", "new/old"}),
        ("*old*", {"a", "a_raw"}),
        ("./data/old/*", {"a", "a_raw", "new/old"}),
        ("**/new/**", {"a", "a_raw", "old/b"}),
    ],
)
def test_exclude(make, path, glob, left):
    names = [f"data/{name}.jsonl" for name in ("a", "a_raw", "old/b", "new/old")]
    make(*names)
    with zipfile.ZipFile("all.zip", "w") as archive:
        for name in names:
            archive.write(name)
    assert set(splits(path, exclude=[glob])) == {f"{name}.jsonl" for name in left}


def test_exclude_sees_no_folder_above_and_says_when_it_matches_nothing_or_all(make, caplog):
    make("data/a.jsonl")
    assert list(splits(str(Path("data").absolute()), exclude=["dev"])) == ["a.jsonl"]
    assert "--exclude dev matches no file" in caplog.text
    with pytest.raises(OptionError, match="--exclude leaves no file of data"):
        splits("data", exclude=["*.jsonl"])
    with pytest.raises(OptionError, match="must be a list"):
        mixprep.TokenizeOptions(tokenizer="", exclude="*.jsonl")


def test_the_paths_of_a_source_are_one_list(make):
    make("data/train.jsonl", "data/test.jsonl", "data/train_raw.jsonl")
    source = {"name": "a", "path": ["data/train*", "data/test.jsonl", "data"]}
    result = mixprep.mix({"exclude": ["*_raw*", "none"], "sources": [source]}, "out")
    assert {name: split["rows"] for name, split in result["splits"].items()} == {"train": 1, "test": 1}
    assert not result["warnings"]


def test_exclude_works_in_tokenize_and_its_preview_and_tokenizes_no_file_again(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_jsonl(Path("data", f"{name}.jsonl"), [{"text": f"Row of {name}."}])
    everything = mixprep.TokenizeOptions(tokenizer=str(tiny))
    fewer = replace(everything, exclude=("b.*",))
    assert len(preview(["data"], fewer, 5)["rows"]) == 2
    mixprep.tokenize("data", "all", everything)
    monkeypatch.setattr(TextRecipe, "prepare", None)
    mixprep.tokenize("data", "some", fewer, mixprep.RunOptions(workers=1))
    assert mixprep.table("some")["file"].tolist() == ["data/a.jsonl", "data/c.jsonl"]


def test_a_sample_of_files_goes_by_their_names_and_grows_with_its_share(make):
    make(
        *(
            f"{home}/data/{name}"
            for home in "ab"
            for name in ["test.jsonl", *(f"{n}.jsonl" for n in range(30))]
        )
    )
    tenth, half = (splits("a/data", sample=share) for share in (0.1, 0.5))
    assert sorted(tenth.values()) == ["test", "train", "train", "train"]
    assert tenth.items() < half.items() and len(half) == 16
    assert splits("b/data/*", sample=0.1) == tenth


def test_the_files_outside_a_sample_are_never_opened(make, tokenize, tiny):
    make(*(f"data/{n}.jsonl" for n in range(10)))
    chosen = splits("data", sample=0.2)
    for path in Path("data").iterdir():
        if path.name not in chosen:
            path.write_bytes(b"\x1f\x8b cut short")
    assert tokenize("data", "--sample-files", "20%").json["splits"]["train"]["rows"] == 2
    mixprep.mix({"sources": ["data"], "sample_files": "20%", "tokenizer": str(tiny)}, "mixed")
    assert {Path(file).name for file in mixprep.table("mixed")["file"]} == set(chosen)
