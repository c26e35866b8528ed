"""Pushes to a Hub that fails, stalls and takes other commits."""

import time

import pytest

from tests.factories import make_dataset
from tests.hub.client import load
from tests.hub.conftest import rows_of
from tests.hub.stand_in import Reply

STAGED = {"mixprep.publishing.commits.COMMIT_FILES": 8}
MANY = ["--shard-bytes", 400]


def lands_and_fails(usual):
    usual()
    return Reply(504, b"<html>Gateway Timeout</html>")


def lands_and_stalls(usual):
    reply = usual()
    time.sleep(2.5)
    return reply


def test_429_and_504_on_every_route_are_survived(hub, machine, data, repo):
    routes = ["whoami", "info", "create", "tree", "validate", "preupload", "batch", "upload"]
    for names in (routes, ["commit", "may_write", "resolve"]):
        hub.faults = {route: [429, 504] for route in names}
        shown = machine.cli(
            "push", data, repo, "--no-plots", "--shard-bytes", 1000 * len(names), "--workers", 1
        )
        assert not any(hub.faults.values())
        assert "trying again in 7 s" in shown.err
        assert machine.call(load, repo) == rows_of(data)


@pytest.mark.parametrize("fault", [lands_and_fails, lands_and_stalls])
@pytest.mark.parametrize("flags", [[], ["--create-pr"]])
def test_a_commit_that_lands_unanswered_is_not_made_twice(hub, machine, data, repo, fault, flags):
    hub.faults["commit"] = [fault]
    command = ["push", data, repo, "--no-plots", "--workers", 1, "--json", *flags]
    shown = machine.cli(*command, patches={"mixprep.storage.hub.TIMEOUT": 1.5})
    assert "trying again" in shown.err
    assert shown.json["changed"] and len(hub.asked("commit")) == 1
    assert shown.json["commit"] == hub.repos[repo].refs["refs/pr/1" if flags else "main"]
    assert machine.call(load, repo, revision=shown.json["commit"]) == rows_of(data)


def test_a_concurrent_commit_is_kept(hub, machine, data, repo):
    theirs = {"README.md": b"Written meanwhile.\n", "notes.txt": b"hello"}
    hub.faults["commit"] = [lambda usual: hub.repos[repo].commit(theirs) and usual(), 409]
    machine.push(data, repo)
    files = hub.repos[repo].files()
    assert b"Written meanwhile.\n" in files["README.md"] and files["notes.txt"] == b"hello"
    assert machine.call(load, repo) == rows_of(data)


def test_retries_end_and_the_next_push_goes_on(hub, machine, data, repo):
    hub.faults["commit"] = [None] + [503] * 99
    assert "failed 6 times" in machine.push(data, repo, *MANY, patches=STAGED, status=1)["error"]
    assert len(hub.asked("commit")) == 7
    hub.faults.clear()
    machine.push(data, repo, *MANY, patches=STAGED | {"mixprep.exporting.files.FileWriter._write": None})
    assert len(hub.asked("upload")) == len(set(hub.asked("upload")))
    assert machine.call(load, repo) == rows_of(data)


def test_no_commit_of_a_large_push_shows_a_blend(hub, machine, data, repo, tmp_path):
    versions = [make_dataset(tmp_path / "old", [200] * 12), data]
    for path in versions:
        machine.push(path, repo, *MANY, patches=STAGED)
    seen = []
    for commit in list(hub.repos[repo].commits)[1:]:
        try:
            rows = machine.call(load, repo, revision=commit, streaming=True)
            seen.append([rows_of(path) for path in versions].index(rows))
        except (FileNotFoundError, StopIteration):
            seen.append(-1)
    assert seen == sorted(seen) and seen.count(-1) >= 1 and seen.count(0) >= 2 and seen.count(1) >= 2
    keys = {name[-20:] for name in hub.repos[repo].files() if name.endswith(".parquet")}
    assert len(keys) == 1


def test_nothing_is_staged_where_a_foreign_card_would_load_it(hub, machine, data, repo):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: data/train-*\n---\n"
    hub.add(repo, {"README.md": card})
    result = machine.push(data, repo, *MANY, patches=STAGED)
    assert len(hub.asked("commit")) == 1
    assert any("had other data" in warning for warning in result["warnings"])


def test_files_that_the_hub_ignores_fail_the_push_and_change_nothing(hub, machine, data, repo):
    repository = hub.add(repo, {".gitignore": b"*.arrow\n"})
    before = repository.files()
    assert ".gitignore" in machine.push(data, repo, status=1)["error"]
    assert repository.files() == before


def test_an_unknown_licence_is_named(hub, machine, data, repo):
    assert "Check --license" in machine.push(data, repo, "--license", "mine", status=1)["error"]
    assert not hub.asked("commit")
