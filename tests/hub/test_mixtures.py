"""Real tokenizers and mixtures, pushed whole."""

import json
import shlex
import shutil

import pytest

from mixprep.encoding.loading import load_tokenizer
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from tests.conftest import ROOT
from tests.factories import GPT2, make_dataset, write_jsonl
from tests.hub.client import batches, load
from tests.hub.conftest import rows_of
from tests.hub.stand_in import WRITER


@pytest.fixture
def tokenizer(tmp_path):
    """A folder whose config, as many do, notes where it was saved."""
    files = dict(load_tokenizer(GPT2).files)
    config = json.loads(files["tokenizer/tokenizer_config.json"]) | {"saved_from": str(tmp_path / "old")}
    for name, data in (files | {"tokenizer/tokenizer_config.json": json.dumps(config).encode()}).items():
        Folder.at(tmp_path).write(name, [data])
    return tmp_path / "tokenizer"


def rebuilt(cli, files, folder, monkeypatch):
    """Runs the uploaded commands in `folder`."""
    monkeypatch.chdir(folder)
    if "mixture.yaml" in files:
        (folder / "mixture.yaml").write_bytes(files["mixture.yaml"])
    for line in files["rebuild.sh"].decode().splitlines():
        cli(*shlex.split(line)[1:])
    return folder / "prepared"


def assert_nothing_local(files, tmp_path):
    assert [
        name for name, data in files.items() if tmp_path.name.encode() in data or WRITER.encode() in data
    ] == []


def test_a_tokenized_dataset_is_pushed_with_no_local_path(
    hub, machine, cli, repo, tokenizer, tmp_path, monkeypatch
):
    posts = (ROOT / "examples/data/posts.jsonl").read_text().splitlines()[:30]
    (tmp_path / "posts.jsonl").write_text("\n".join([*posts, "{broken"]) + "\n")
    data, flags = tmp_path / "data", ["--query-length", 100, "--clean-up-spaces", "--on-error", "skip"]
    cli("tokenize", f"train={tmp_path}/posts.jsonl", "--out", data, "--tokenizer", tokenizer, *flags)
    cli("index", data, "--strategy", "bins", "--batch-size", 4, "--epochs", 2, "--name", "two")
    assert str(tmp_path) in (data / "tokenizer/tokenizer_config.json").read_text()
    machine.cli("push", data, repo, "--license", "MIT", "--workers", 1)
    files = hub.repos[repo].files()
    assert_nothing_local(files, tmp_path)
    card = files["README.md"].decode()
    assert "license: mit" in card and "`bad_row` 1" in card and "Token ids of `reference_response`" in card
    assert "(visuals/token_len.png)" in card and files["visuals/token_len.png"].startswith(b"\x89PNG")
    assert machine.call(load, repo) == rows_of(data)

    machine.pull(repo, tmp_path / "pulled")
    cli("verify", tmp_path / "pulled")
    assert load_tokenizer(str(tmp_path / "pulled")).info.identity == load_tokenizer(str(data)).info.identity
    assert not machine.cli("push", tmp_path / "pulled", repo, "--json").json["changed"]
    assert batches(rebuilt(cli, files, tmp_path, monkeypatch), index="two") == batches(data, index="two")


def test_a_token_in_the_tokenizer_stops_the_push(hub, machine, cli, repo, tokenizer, tmp_path):
    (tokenizer / "chat_template.jinja").write_text(f"{{# {WRITER} #}}")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello"}])
    cli("tokenize", rows, "--out", tmp_path / "data", "--tokenizer", tokenizer)
    assert "would hold your Hub token" in machine.push(tmp_path / "data", repo, status=1)["error"]
    assert not hub.repos


def test_an_unmaterialized_mixture_is_written_out(hub, machine, cli, repo, tmp_path, monkeypatch):
    make_dataset(tmp_path / "sources/web", [9, 4, 7] * 10, shard_rows=7)
    make_dataset(tmp_path / "sources/chat", [6, 5] * 10, first=1000, prompt=2)
    sources = [{"name": name, "path": f"{tmp_path}/sources/{name}", "weight": 1} for name in ("web", "chat")]
    config = {"sources": sources, "materialize": False, "holdout": 0.2, "index": {"batch_size": 4}}
    mixed = tmp_path / "mixed"
    cli("mix", write_jsonl(tmp_path / "mix.json", [config]), "--out", mixed)
    rows, steps = rows_of(mixed), batches(mixed)
    machine.push(mixed, repo, "--shard-bytes", 1000)
    files = hub.repos[repo].files()
    assert_nothing_local(files, tmp_path)
    assert "| `web` | main | `weight 1` | 50.0% | 50.0% |" in files["README.md"].decode()
    assert rows_of(rebuilt(cli, files, tmp_path / "sources", monkeypatch)) == rows

    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "sources")
    assert machine.call(load, repo) == rows
    assert machine.call(batches, f"hf://datasets/{repo}") == steps
    machine.pull(repo, tmp_path / "pulled")
    assert not open_dataset(tmp_path / "pulled").manifest.links
    cli("verify", tmp_path / "pulled")
    assert "from source" in cli("inspect", tmp_path / "pulled", "--row", 0).out
