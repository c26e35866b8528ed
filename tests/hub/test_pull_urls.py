"""Pulling from an fsspec URL, here its file system in memory."""

import shutil
import uuid

import fsspec
import pytest

from tests.hub.client import batches


@pytest.fixture
def url(data):
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(data), url, recursive=True)
    return url


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "mixprep.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_the_copy_is_whole_and_its_size_is_said_first(cli, data, url, tmp_path):
    command = ["pull", url, "--out", tmp_path / "out", "--workers", 1]
    assert "of disk" in cli(*command).err
    assert contents(tmp_path / "out") == contents(data)
    assert batches(tmp_path / "out") == batches(data)
    assert "Up to date" in cli(*command).out


def test_too_little_disk_stops_it_at_once(cli, url, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    assert "larger disk" in cli("pull", url, "--out", tmp_path / "out", status=1).err
    assert not (tmp_path / "out").exists()


def test_a_damaged_index_shard_is_named(cli, data, url, tmp_path):
    name = next(data.glob("index/default/train/*.arrow")).relative_to(data)
    fsspec.filesystem("memory").pipe_file(f"{url}/{name}", b"cut")
    assert f"{name} is damaged" in cli("pull", url, "--out", tmp_path / "out", "--workers", 1, status=1).err
    assert not (tmp_path / "out").exists()


def test_a_downloaded_repository_becomes_a_dataset(hub, machine, cli, data, repo, tmp_path):
    machine.push(data, repo)
    for name, content in hub.repos[repo].files().items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    cli("pull", tmp_path / "clone", "--out", tmp_path / "out", "--workers", 1)
    assert batches(tmp_path / "out") == batches(data)
