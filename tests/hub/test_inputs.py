"""Hub datasets as inputs of `tokenize` and `mix`."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep.encoding.loading import load_tokenizer
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from tests.conftest import ROOT
from tests.factories import GPT2
from tests.hub.conftest import rows_of

CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en/a*}, {split: extra, path: en/b*}]}
- {config_name: de, data_files: de/*}
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def counts(path):
    return {name: len(split) for name, split in open_dataset(path).splits.items()}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = Folder.at(tmp_path_factory.mktemp("gpt2"))
    for name, data in load_tokenizer(GPT2).files.items():
        folder.write(name, [data])
    return folder.path("tokenizer")


@pytest.fixture
def tokenize(machine, gpt2, tmp_path):
    def run(name, *flags, **keywords):
        flags = ["--out", tmp_path / "out", "--tokenizer", gpt2, "--workers", 1, *flags]
        return machine.cli("tokenize", name, *flags, **keywords)

    return run


@pytest.fixture
def languages(hub, repo):
    files = {"en/a1.jsonl": lines("one", "two"), "en/a2.jsonl": lines("three"), "en/b.jsonl": lines("four")}
    return hub.add(repo, files | {"de/c.jsonl": lines("eins"), "README.md": CARD})


def test_a_config_gives_its_splits_at_a_recorded_commit(languages, tokenize, machine, repo, tmp_path):
    first = languages.refs["v1"] = languages.refs["main"]
    second = languages.commit({"en/a2.jsonl": lines("three", "more")})
    for name, commit, rows in ((f"{repo}:en@v1", first, 3), (f"{repo}:en", second, 4)):
        tokenize(name, "--overwrite")
        assert counts(tmp_path / "out") == {"train": rows, "extra": 1}
        assert {each.revision for each in open_dataset(tmp_path / "out").manifest.inputs} == {commit}
    card = Path(machine.push(tmp_path / "out", "made", "--dry-run")["card"]).read_text()
    assert f"source_datasets:\n- {repo}\n" in card and f"tokenize {repo}:en@{second} " in card


def test_a_mixture_takes_config_split_and_revision(languages, machine, repo, tmp_path):
    commit = languages.refs["v1"] = languages.refs["main"]
    languages.commit({"en/b.jsonl": lines("changed")})
    source = {"name": "a", "path": repo, "config": "en", "split": "extra", "revision": "v1"}
    (tmp_path / "mix.json").write_text(json.dumps({"sources": [source]}))
    machine.cli("mix", tmp_path / "mix.json", "--out", tmp_path / "out", "--workers", 1)
    assert [row["text"] for row in rows_of(tmp_path / "out")["train"]] == ["four"]
    assert open_dataset(tmp_path / "out").manifest.options["sources"][0]["revision"] == commit


@pytest.mark.parametrize(
    ("split", "files"), [("extra", {"en/b.jsonl"}), ("train", {"en/a1.jsonl", "en/a2.jsonl"})]
)
@pytest.mark.parametrize("start", ["", "hf://datasets/"])
def test_a_source_with_a_split_downloads_no_other(
    languages, hub, machine, repo, tmp_path, start, split, files
):
    source = {"name": "a", "path": start + repo, "config": "en", "split": split}
    (tmp_path / "mix.json").write_text(json.dumps({"sources": [source]}))
    machine.cli("mix", tmp_path / "mix.json", "--out", tmp_path / "out", "--workers", 1)
    fetched = {line for line in hub.asked("resolve") if line.startswith("GET") and line.endswith(".jsonl")}
    assert {line.partition(f"{languages.refs['main']}/")[2] for line in fetched} == files


def card_with(setting, file):
    return f"---\nconfigs:\n- {{config_name: default, data_files: {file}, {setting}}}\n---\n".encode()


def test_the_separator_and_the_encoding_of_a_card_are_applied(hub, machine, repo, tmp_path):
    data = "id:text\n1:café, noir\n".encode("cp1252")
    hub.add(repo, {"a.csv": data, "README.md": card_with("sep: ':', encoding: cp1252", "a.csv")})
    (tmp_path / "mix.json").write_text(json.dumps({"sources": [{"name": "a", "path": repo}]}))
    machine.cli("mix", tmp_path / "mix.json", "--out", tmp_path / "out", "--workers", 1)
    assert [row["text"] for row in rows_of(tmp_path / "out")["train"]] == ["café, noir"]


def test_the_filters_of_a_card_are_refused_and_the_fix_works(hub, tokenize, repo, tmp_path):
    rows = parquet([{"text": "a", "score": 1}, {"text": "b", "score": 5}])
    hub.add(repo, {"a.parquet": rows, "README.md": card_with("filters: [[score, '>', 3]]", "a.parquet")})
    error = " ".join(tokenize(repo, status=1).err.split())
    assert "sets filters" in error and f"hf://datasets/{repo}/a.parquet" in error
    tokenize(f"hf://datasets/{repo}/a.parquet", "--where", "score > 3")
    assert counts(tmp_path / "out") == {"train": 1}


def test_wrong_names_are_explained(languages, tokenize, repo):
    for name in (repo, f"{repo}:fr"):
        assert "'en', 'de'" in tokenize(name, status=2).err
    assert "no revision 'v9'" in tokenize(f"{repo}:en@v9", status=1).err
    assert "Check the name" in tokenize(f"{repo}-gone", status=1).err
    assert "hf auth login" in tokenize(f"{repo}:en", token="", status=1).err


def test_a_script_is_not_run_and_its_parquet_copy_is_read(hub, tokenize, repo, tmp_path):
    repository = hub.add(repo, {f"{repo.split('/')[1]}.py": b"raise SystemExit"})
    assert "no Parquet copy" in tokenize(repo, status=1).err
    rows = parquet([{"text": "a"}, {"text": "b"}])
    names = ["small/train/0000", "small/train/0001", "small/test/0000", "large/partial-train/0000"]
    commit = repository.commit({f"{name}.parquet": rows for name in names}, "refs/convert/parquet")
    assert "needs a config" in tokenize(repo, status=2).err
    assert "only the start" in tokenize(f"{repo}:large", status=1).err
    for name in (f"{repo}:small", f"{repo}:small@{commit}"):
        tokenize(name, "--overwrite")
        assert counts(tmp_path / "out") == {"train": 4, "test": 2}
        assert open_dataset(tmp_path / "out").manifest.inputs[0].revision == commit


def test_the_example_configs_run_on_repositories_laid_out_as_the_real_ones(hub, machine, gpt2, tmp_path):
    posts = (ROOT / "examples/data/posts.jsonl").read_bytes().splitlines(keepends=True)
    files = {f"{name}.jsonl": b"".join(posts[n:210:3]) for n, name in enumerate(["train", "valid", "test"])}
    hub.add("vwxyzjn/summarize_from_feedback_tldr_3_filtered", files, private=False)
    rows = [json.loads(line) for line in (ROOT / "examples/data/comparisons.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["info"].get("post")]
    names = ["comparisons/train", "comparisons/validation", "axis/test"]
    repository = hub.add(
        "openai/summarize_from_feedback", {"summarize_from_feedback.py": b"."}, private=False
    )
    files = {f"{name}/0000.parquet": parquet(rows[n % 2 : 140 : 2]) for n, name in enumerate(names)}
    repository.commit(files, "refs/convert/parquet")
    for name, splits in (("tldr", ["train", "validation", "test"]), ("comparisons", ["train", "validation"])):
        config = ROOT / f"examples/configs/hub/{name}.yaml"
        machine.cli("mix", config, "--out", tmp_path / name, "--tokenizer", gpt2, "--workers", 1, token="")
        assert counts(tmp_path / name) == dict.fromkeys(splits, 70)


def test_a_first_look_reads_the_starts_of_a_few_files_and_downloads_none(hub, machine, repo, tiny, tmp_path):
    rows = lines(*(f"row {number} " * 20 for number in range(3000)))
    hub.add(repo, {f"data/train-{number:02}.jsonl": rows + lines(str(number)) for number in range(12)})
    look = machine.cli("inspect", repo, "--json").json
    assert (look["files"], len(look["sampled_files"])) == (12, 8)

    def downloaded():
        return [path for path in machine.home.rglob("train-??.jsonl") if repo.split("/")[1] in str(path)]

    assert not downloaded()
    assert look["command"] == f"mixprep tokenize {repo} --tokenizer TOKENIZER --recipe text --out prepared"
    machine.cli("tokenize", repo, "--tokenizer", tiny, "--out", tmp_path / "out", "--workers", 1)
    assert len(downloaded()) == 12
