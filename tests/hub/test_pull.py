import json
import os
from contextlib import ExitStack

import pytest

from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.hub.client import Machine, batches
from tests.hub.conftest import rows_of
from tests.hub.repository import sha256

SMALL = ["--shard-bytes", 1000]


def downloads(hub):
    return [line for line in hub.asked("resolve") if line.startswith("GET") and line.endswith(".parquet")]


def edit_manifest(repository, edit, files=None):
    manifest = json.loads(repository.files()["mixprep.json"])
    edit(manifest)
    repository.commit({"mixprep.json": json.dumps(manifest).encode()} | (files or {}))


def test_a_pulled_folder_is_the_pushed_dataset(hub, machine, data, repo, cli, tmp_path):
    import datasets

    cli("index", data, "--strategy", "pack", "--pack-length", 32, "--batch-size", 2, "--name", "packs")
    commit, out = machine.push(data, repo, *SMALL)["commit"], tmp_path / "pulled"
    result = machine.pull(repo, out)
    assert (result["commit"], result["identity"]) == (commit, open_dataset(data).identity)
    assert "of disk" in result["warnings"][0]
    assert rows_of(out) == rows_of(data)
    assert open_dataset(out).split("train").schema == open_dataset(data).split("train").schema
    assert list(datasets.load_from_disk(out)["validation"]) == rows_of(data)["validation"]
    for index in ("default", "packs"):
        assert batches(out, index=index, rank=1, world_size=2) == batches(
            data, index=index, rank=1, world_size=2
        )
    cli("index", out, "--batch-size", 3, "--overwrite")
    cli("verify", out)


def test_pulling_again(hub, machine, data, repo, tmp_path):
    first, out = machine.push(data, repo)["commit"], tmp_path / "pulled"
    assert [machine.pull(repo, out)["changed"] for _ in range(2)] == [True, False]
    assert not machine.push(out, repo)["changed"]
    newer = make_dataset(tmp_path / "newer", [7, 8])
    machine.push(newer, repo)
    assert "--overwrite" in machine.pull(repo, out, status=1)["error"]
    assert not machine.pull(repo, out, "--revision", first)["changed"]
    machine.pull(repo, out, "--overwrite")
    assert rows_of(out) == rows_of(newer) and not (out / "index").exists()


def test_a_folder_of_the_same_name_is_not_taken_for_the_repository(hub, machine, data, repo, tmp_path):
    commit = machine.push(data, repo)["commit"]
    make_dataset(tmp_path / repo, [5])
    before = machine.call(os.getcwd)
    machine.call(os.chdir, tmp_path)
    try:
        assert machine.pull(repo, "out")["commit"] == commit
    finally:
        machine.call(os.chdir, before)


def test_ranks_that_start_at_once_download_once_and_a_pin_holds(hub, machine, data, repo, tmp_path):
    commit = machine.push(data, repo, *SMALL)["commit"]
    machine.push(make_dataset(tmp_path / "newer", [7, 8]), repo)
    url = f"hf://datasets/{repo}@{commit}"
    with ExitStack() as stack:
        ranks = [stack.enter_context(Machine(hub, tmp_path / "node")) for _ in range(3)]
        started = [rank.start(batches, url, rank=at, world_size=3) for at, rank in enumerate(ranks)]
        assert [each.result(300) for each in started] == [
            batches(data, rank=at, world_size=3) for at in range(3)
        ]
        assert len(downloads(hub)) == len(set(downloads(hub))) > 2
        hub.reset()
        assert ranks[0].call(batches, url) == batches(data)
        assert not hub.requests


def test_a_damaged_file_is_named_and_the_pull_goes_on_later(hub, machine, data, repo, tmp_path):
    machine.push(data, repo, *SMALL)
    files, out = hub.repos[repo].files(), tmp_path / "pulled"
    name = next(name for name in files if name.startswith("data/validation-00001"))
    hub.repos[repo].commit({name: files[name][::-1]})
    assert f"{name} is damaged" in machine.pull(repo, out, status=1)["error"]
    assert not out.exists()
    hub.repos[repo].commit({name: files[name]})
    hub.requests.clear()
    machine.pull(repo, out)
    assert len(downloads(hub)) == 1 and rows_of(out) == rows_of(data)


def test_other_rows_under_a_matching_hash_are_refused(hub, machine, data, repo, tmp_path):
    machine.push(data, repo, *SMALL)
    repository = hub.repos[repo]
    first, second = sorted(name for name in repository.files() if name.startswith("data/train"))[:2]
    other = repository.files()[second]
    edit_manifest(
        repository, lambda m: m["splits"]["train"]["shards"][0].update(checksum=sha256(other)), {first: other}
    )
    assert "rows differ" in machine.pull(repo, tmp_path / "out", status=1)["error"]


LINK = {"source": "a", "path": "../data", "identity": "x", "split": "train"}
EDITS = {
    "outside its folder": lambda m: m["files"].update({"tokenizer/../../escaped": "0"}),
    "points outside": lambda m: m["splits"]["train"]["shards"][0].update(file="/tmp/escaped"),
    "can't name a shard": lambda m: m["splits"]["train"]["shards"][0].update(file="notes.txt"),
    "can't name a split": lambda m: m["splits"].update({"../escaped": m["splits"]["train"]}),
    "lie outside it": lambda m: m.update(links=[LINK]),
    "don't add up": lambda m: m["splits"].pop("validation"),
    "format version 99": lambda m: m.update(format_version=99),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_bad_manifest_is_refused_before_any_download(hub, machine, data, repo, tmp_path, message):
    machine.push(data, repo)
    edit_manifest(hub.repos[repo], EDITS[message])
    assert message in machine.pull(repo, tmp_path / "out", status=1)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["data"] and not downloads(hub)


def test_files_of_other_kinds_are_not_fetched(hub, machine, data, repo, tmp_path):
    machine.push(data, repo)
    edit_manifest(
        hub.repos[repo], lambda m: m["files"].update({".profile": sha256(b"x")}), {".profile": b"x"}
    )
    machine.pull(repo, tmp_path / "out")
    assert not (tmp_path / "out" / ".profile").exists()


def test_what_cannot_be_pulled_is_explained(hub, machine, data, repo, tmp_path):
    out = tmp_path / "out"
    assert "Check the name" in machine.pull(repo, out, status=1)["error"]
    hub.add(repo, {"train.jsonl": b"{}"})
    assert "mixprep tokenize" in machine.pull(repo, out, status=1)["error"]
    assert "hf auth login" in machine.pull(repo, out, token="", status=1)["error"]
    assert "no revision 'old'" in machine.pull(f"{repo}@old", out, status=1)["error"]
    hub.repos[repo].commit({"train.jsonl": None})
    machine.push(data, repo, "--config-name", "short")
    assert "REPO:CONFIG: short" in machine.pull(repo, out, status=2)["error"]
    assert not out.exists()
