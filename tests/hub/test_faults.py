"""Pushes to a Hub that fails, stalls and takes other commits."""

import io
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.factories import make_dataset
from tests.hub.client import Machine, load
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
        assert "Trying again in 7 s" in shown.err
        assert machine.call(load, repo) == rows_of(data)


@pytest.mark.parametrize("fault", [lands_and_fails, lands_and_stalls])
@pytest.mark.parametrize("flags", [[], ["--create-pr"]])
def test_a_commit_that_lands_unanswered_is_not_made_twice(hub, machine, data, repo, fault, flags):
    hub.faults["commit"] = [fault]
    command = ["push", data, repo, "--no-plots", "--workers", 1, "--json", *flags]
    shown = machine.cli(*command, patches={"mixprep.storage.hub.TIMEOUT": 1.5})
    assert "Trying again" in shown.err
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
    assert not hub.asked("upload") and repo not in hub.repos


def rows_file(suffix):
    if suffix == "jsonl":
        return b'{"text": "theirs"}\n'
    pq.write_table(pa.table({"text": ["theirs"]}), buffer := io.BytesIO())
    return buffer.getvalue()


def card_for(config, file):
    return {"README.md": f"---\nconfigs:\n- config_name: {config}\n  data_files: {file}\n---\n".encode()}


@pytest.mark.parametrize(
    ("suffix", "config", "reason"),
    [
        ("jsonl", None, "lists no configs"),
        ("parquet", None, "lists no configs"),
        ("jsonl", "default", "one format"),
    ],
)
def test_a_config_that_would_break_raw_data_is_refused(hub, machine, data, repo, suffix, config, reason):
    file = f"train.{suffix}"
    hub.add(repo, {file: rows_file(suffix)} | (card_for(config, file) if config else {}))
    assert reason in machine.push(data, repo, "--config-name", "tokens", status=1)["error"]
    assert not hub.asked("upload") and not hub.asked("commit")


@pytest.mark.parametrize("config", ["default", "en"])
def test_a_config_beside_listed_parquet_leaves_it_loading_as_before(hub, machine, data, repo, config):
    hub.add(repo, {"raw.parquet": rows_file("parquet")} | card_for(config, "raw.parquet"))
    machine.push(data, repo, "--config-name", "tokens")
    assert machine.call(load, repo) == {"train": [{"text": "theirs"}]}
    assert machine.call(load, repo, "tokens") == rows_of(data)


@pytest.mark.parametrize("config", ["default", "tokens"])
def test_a_repository_with_only_a_card_holds_no_other_data(hub, machine, data, repo, config):
    hub.add(repo, {"README.md": b"---\nlicense: mit\n---\n"})
    result = machine.push(data, repo, "--config-name", config, "--no-plots")
    assert not any("other data" in warning for warning in result["warnings"])
    assert machine.call(load, repo) == rows_of(data)


def test_taking_over_unlisted_data_gets_a_warning(hub, machine, data, repo):
    hub.add(repo, {"train.jsonl": rows_file("jsonl")})
    assert any("had other data" in warning for warning in machine.push(data, repo)["warnings"])


def test_many_files_go_into_subfolders_in_groups(hub, machine, data, repo, tmp_path):
    patches = {"mixprep.publishing.bundle.FOLDER_FILES": 5, "mixprep.publishing.commits.UPLOAD_BYTES": 20_000}
    machine.push(data, repo, *MANY, patches=patches)
    folders = Counter(
        name.rpartition("/")[0] for name in hub.repos[repo].files() if name.endswith(".parquet")
    )
    assert len(folders) > 1 and max(folders.values()) == 5
    assert len(hub.asked("batch")) > 1
    assert machine.call(load, repo) == rows_of(data) == rows_of(machine.pull(repo, tmp_path / "back")["path"])


def test_a_full_quota_is_not_blamed_on_the_token(hub, machine, data, repo):
    hub.faults["batch"] = [lambda usual: Reply(403, {"error": "Private repository storage limit reached"})]
    error = machine.push(data, repo, status=1)["error"]
    assert "storage limit reached" in error and "token" not in error


def test_a_lasting_error_of_xet_is_given_with_its_meaning(hub, data, repo, tmp_path):
    settings = {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    settings |= {"HF_XET_TELEMETRY_ENABLED": "0"}
    with_xet = {"huggingface_hub.constants.HF_HUB_DISABLE_XET": False}
    with Machine(hub, tmp_path, **settings) as machine:
        for status, meaning in {503: "failing", 429: "rate limit", 403: "quota"}.items():
            hub.faults["xet_block"] = [lambda usual, status=status: Reply(status)] * 99
            error = machine.push(data, repo, patches=with_xet, status=1)["error"]
            assert f"answered {status}" in error and meaning in error
    assert not hub.asked("commit")
