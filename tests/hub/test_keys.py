"""Document keys on the Hub, and what a release that had none pushed there. Never write format_1 again."""

from pathlib import Path

import pytest

import mixprep
from mixprep.remote.opening import open_dataset
from tests.conftest import ROOT
from tests.factories import files_in, write_jsonl
from tests.hub.client import batches, load
from tests.hub.conftest import rows_of
from tests.hub.test_configs import mix
from tests.tokenizers_made import byte_backend, save

OLD_MIXTURE = ROOT / "tests/dataset/format_1/mixture"


def keys_of(path):
    return {name: split.keys().tolist() for name, split in open_dataset(path).splits.items()}


@pytest.fixture
def texts(tokenize, tmp_path):
    train, test = (
        write_jsonl(
            tmp_path / f"{split}.jsonl", [{"text": f"{tmp_path.name} {split} {n}"} for n in range(rows)]
        )
        for split, rows in (("train", 90), ("test", 7))
    )
    return tokenize(f"train={train}", f"test={test}", "--shard-bytes", 1500).path


def test_a_pushed_source_gives_the_holdout_of_the_local_one(hub, machine, repo, texts, tmp_path):
    machine.push(texts, repo, "--shard-bytes", 4000)
    assert sum("data/train-" in name for name in hub.repos[repo].files()) > 1
    url, pulled = f"hf://datasets/{repo}", machine.pull(repo, tmp_path / "pulled")["path"]
    assert machine.call(keys_of, url) == keys_of(pulled) == keys_of(texts)
    assert keys_of(texts)["test"] != [row["row_hash"] for row in rows_of(texts)["test"]]
    mixed = [
        mix(machine, tmp_path, f"mixed-{number}", {"name": "a", "path": str(path)}, holdout=0.2)["path"]
        for number, path in enumerate([texts, url, pulled])
    ]
    assert rows_of(mixed[0])["validation"] and list(map(rows_of, mixed)) == [rows_of(mixed[0])] * 3
    assert machine.call(load, repo) == rows_of(texts)


def test_an_order_of_sources_with_and_without_keys_keeps_them(machine, repo, texts, tmp_path):
    sources = [{"name": "new", "path": texts}, {"name": "old", "path": OLD_MIXTURE.with_name("text")}]
    order = mixprep.mix({"sources": sources, "materialize": False}, tmp_path / "order")["path"]
    machine.push(order, repo)
    assert machine.call(keys_of, f"hf://datasets/{repo}") == keys_of(order)


def test_new_keys_for_the_same_tokens_are_pushed_and_pulled(machine, repo, tokenize, tmp_path):
    from tokenizers.normalizers import Lowercase

    backend = byte_backend()
    backend.normalizer = Lowercase()
    lower = save(backend, tmp_path / "lower", eos_token="<eos>")
    first, second = (
        tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": text}]), tokenizer=lower, out=text)
        for text in ("one", "ONE")
    )
    assert first.json["identity"] == second.json["identity"] and keys_of(first.path) != keys_of(second.path)
    machine.push(first.path, repo)
    machine.pull(repo, tmp_path / "pulled")
    assert machine.call(keys_of, f"hf://datasets/{repo}") == keys_of(first.path)
    sent = {file["path"] for file in machine.push(second.path, repo)["files"]}
    assert "keys.bin" in sent and not any(name.startswith("data/") for name in sent)
    assert "has changed" in machine.pull(repo, tmp_path / "pulled", status=1)["error"]
    machine.pull(repo, tmp_path / "pulled", "--overwrite")
    assert (
        machine.call(keys_of, f"hf://datasets/{repo}") == keys_of(tmp_path / "pulled") == keys_of(second.path)
    )


def test_damaged_keys_are_refused(hub, machine, repo, texts, tmp_path):
    machine.push(texts, repo)
    hub.repos[repo].commit({"keys.bin": hub.repos[repo].files()["keys.bin"][::-1]})
    assert "keys.bin is damaged" in machine.pull(repo, tmp_path / "pulled", status=1)["error"]
    assert "keys.bin is damaged" in machine.cli("verify", f"hf://datasets/{repo}", status=1).err


def test_a_push_of_format_1_streams_pulls_and_is_replaced(hub, machine, cli, repo, texts, tmp_path):
    old, url = files_in(Path(__file__).with_name("format_1")), f"hf://datasets/{repo}"
    hub.add(repo, old)
    machine.cli("verify", url)
    assert machine.call(batches, url) == batches(OLD_MIXTURE)
    assert machine.call(keys_of, url) == keys_of(OLD_MIXTURE)
    pulled = machine.pull(repo, tmp_path / "pulled")["path"]
    cli("verify", pulled)
    assert (rows_of(pulled), batches(pulled)) == (rows_of(OLD_MIXTURE), batches(OLD_MIXTURE))
    assert not any(file["path"].startswith("data/") for file in machine.push(pulled, repo)["files"])
    machine.push(texts, repo)
    assert machine.call(load, repo) == rows_of(texts)
    assert not [
        name for name in old if name.startswith(("data/", "index/")) and name in hub.repos[repo].files()
    ]
