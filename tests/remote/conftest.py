import uuid

import fsspec
import pytest

from mixprep.storage.folder import Folder
from tests.factories import files_in
from tests.storage.conftest import no_file_locks as no_file_locks


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXPREP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def upload(folder):
    """The URL of a copy in fsspec's file system in memory."""
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.get_mapper(url).update(files_in(folder))
    return url


@pytest.fixture
def traffic(monkeypatch):
    """The name and the size of each file, or part of one, that is fetched."""
    fetched, copy_to, read_range = [], Folder.copy_to, Folder.read_range

    def copy(folder, name, target):
        copy_to(folder, name, target)
        fetched.append((name, target.stat().st_size))

    def read(folder, name, start, stop):
        fetched.append((name, stop - start))
        return read_range(folder, name, start, stop)

    monkeypatch.setattr(Folder, "copy_to", copy)
    monkeypatch.setattr(Folder, "read_range", read)
    return fetched
