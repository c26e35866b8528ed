import re
from pathlib import Path

from tests.factories import make_dataset
from tests.hub.client import Machine, declared, load
from tests.hub.conftest import rows_of
from tests.hub.stand_in import READER, USER

SMALL = ["--shard-bytes", 1000]


def parquet_files(repository):
    return sorted(name for name in repository.files() if name.endswith(".parquet"))


def test_a_fresh_machine_loads_the_pushed_rows(hub, machine, data, repo, tmp_path):
    result = machine.push(data, repo, *SMALL)
    assert (result["changed"], result["private"], hub.repos[repo].private) == (True, True, True)
    assert result["commit"] == hub.repos[repo].refs["main"]
    assert {file["path"] for file in result["files"]} == set(hub.repos[repo].files()) - {".gitattributes"}
    assert len(hub.asked("commit")) == 1
    with Machine(hub, tmp_path / "fresh") as fresh:
        assert fresh.call(load, repo, streaming=True) == rows_of(data)
        assert fresh.call(load, repo) == rows_of(data)
        assert fresh.call(declared, repo) == ({"train": 60, "validation": 3}, list(rows_of(data)["train"][0]))
    assert not list(machine.home.rglob(Path(parquet_files(hub.repos[repo])[0]).name))


def test_a_second_push_replaces_only_what_mixprep_pushed(hub, machine, data, repo, tmp_path):
    first = make_dataset(tmp_path / "first", {"train": [30] * 99, "validation": [4], "test": [5]})
    machine.push(first, repo, *SMALL)
    repository = hub.repos[repo]
    before, card = parquet_files(repository), repository.files()["README.md"].decode()
    card = card.replace("---\n", "---\nlanguage: [en]\n", 1).replace(
        "<!-- mixprep:begin", "Above.\n<!-- mixprep:begin"
    )
    theirs = {"data/train-notes.parquet": b"not ours", "notes.txt": b"hello"}
    repository.commit(theirs | {"README.md": f"{card}\nBelow, with \\1.\n".encode()})

    result = machine.push(data, repo)
    assert machine.call(load, repo) == rows_of(data)
    assert "labels" in rows_of(data)["train"][0] and "labels" not in rows_of(first)["train"][0]
    assert result["deleted"] == before
    assert len(parquet_files(repository)) == 3 and theirs.items() <= repository.files().items()
    card = repository.files()["README.md"].decode()
    assert "language:\n- en\n" in card and "Above.\n" in card and card.endswith("\nBelow, with \\1.\n")
    assert card.count("mixprep:begin") == 1 and "`test`" not in card


def test_unchanged_content_makes_no_commit_and_no_parquet(hub, machine, data, repo, cli):
    first = machine.push(data, repo)
    never = {"mixprep.publishing.bundle.Bundle.write_rows": None}
    again = machine.push(data, repo, patches=never)
    assert (again["changed"], again["commit"], again["files"]) == (False, first["commit"], [])
    cli("index", data, "--batch-size", 2, "--name", "other")
    sent = [file["path"] for file in machine.push(data, repo, patches=never)["files"]]
    assert "index/other/index.json" in sent and not any(name.startswith("data/") for name in sent)
    assert len(hub.asked("commit")) == 2


def test_a_public_repository_needs_the_flag(hub, machine, data, repo):
    hub.add(repo, private=False)
    assert "Add --public" in machine.push(data, repo, status=1)["error"]
    assert not hub.asked("preupload")
    assert not machine.push(data, repo, "--public")["private"]
    machine.push(data, f"{repo}-new", "--public")
    assert not hub.repos[f"{repo}-new"].private
    hub.add(f"{repo}-old")
    assert "stays so" in machine.push(data, f"{repo}-old", "--public")["warnings"][0]


def test_a_repository_made_public_in_the_meantime_gets_nothing(hub, machine, data, repo):
    hub.faults["create"] = [lambda usual: hub.add(repo, private=False) and usual()]
    assert "Add --public" in machine.push(data, repo, status=1)["error"]
    assert not hub.asked("preupload")


def test_no_login_and_no_permission_name_the_fix(hub, machine, data, repo):
    for token in ("", "hf_expired"):
        assert "hf auth login" in machine.push(data, repo, token=token, status=1)["error"]
    assert "write access" in machine.push(data, repo, token=READER, status=1)["error"]
    hub.add(repo)
    assert "write access" in machine.push(data, repo, token=READER, status=1)["error"]
    assert not hub.asked("preupload")


def test_a_bare_name_with_a_timestamp(hub, machine, data):
    name = machine.push(data, "plain", "--timestamp")["repo"]
    assert re.fullmatch(rf"{USER}/plain-\d{{8}}-\d{{6}}", name) and list(hub.repos) == [name]


def test_a_branch_or_a_pull_request_leaves_main_alone(hub, machine, data, repo):
    main = hub.add(repo).refs["main"]
    machine.push(data, repo, "--revision", "next/try")
    for changed in (True, False):
        result = machine.push(data, repo, "--create-pr", token=READER)
        assert (result["revision"], result["changed"]) == ("refs/pr/1", changed)
    assert hub.repos[repo].refs["main"] == main
    assert machine.call(load, repo, revision="next/try") == rows_of(data)
    assert machine.call(load, repo, revision="refs/pr/1") == rows_of(data)


def test_configs_lie_side_by_side(hub, machine, data, repo, tmp_path):
    pairs = make_dataset(tmp_path / "pairs", [6, 7], prompt=2, pairs=True)
    machine.push(data, repo, "--config-name", "pairs")
    machine.push(data, repo)
    machine.push(pairs, repo, "--config-name", "pairs")
    assert machine.call(load, repo) == rows_of(data)
    assert machine.call(load, repo, "pairs") == rows_of(pairs)
    assert not machine.push(data, repo)["changed"]
    machine.pull(f"{repo}:pairs", tmp_path / "pulled")
    assert rows_of(tmp_path / "pulled") == rows_of(pairs)
    for name in ("../up", "data"):
        assert "can't name a config" in machine.push(data, repo, "--config-name", name, status=2)["error"]


def test_somebody_elses_file_is_never_replaced(hub, machine, data, repo):
    hub.add(repo, {"rebuild.sh": b"mine"})
    assert "rebuild.sh that mixprep didn't push" in machine.push(data, repo, status=1)["error"]
    assert not hub.asked("commit")


def test_a_damaged_shard_is_not_published(hub, machine, data, repo):
    ids = b"".join(id.to_bytes(2, "little") for id in rows_of(data)["train"][0]["input_ids"])
    shard = next(path for path in data.glob("train/*.arrow") if ids in (content := path.read_bytes()))
    shard.write_bytes(content.replace(ids, ids[::-1], 1))
    assert f"{shard.name} is damaged" in machine.push(data, repo, status=1)["error"]
    assert not hub.asked("commit")


def test_a_dry_run_needs_no_login_and_lists_what_a_push_uploads(hub, machine, data, repo):
    dry = machine.push(data, repo, "--dry-run", *SMALL, token="")
    assert not hub.requests and not dry["changed"]
    real = machine.push(data, repo, *SMALL)
    assert {file["path"] for file in dry["files"]} == {file["path"] for file in real["files"]}
    assert Path(dry["card"]).read_bytes() == hub.repos[repo].files()["README.md"]
