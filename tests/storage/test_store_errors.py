"""What the clients of Google's and Azure's stores answer, in the shapes that gcsfs and adlfs give it."""

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from mixprep.inputs.files import stamp
from mixprep.storage import retries


def error(name, **attributes):
    return type(name, (Exception,), attributes)("The request failed")


@pytest.mark.parametrize(
    ("raised", "is_about_rights"),
    [
        (OSError("Forbidden: b/box/o\nann@example.org does not have storage.objects.get access."), True),
        (error("HttpError", code=401), True),
        (error("HttpResponseError", status_code=403), True),
        (error("ClientAuthenticationError"), True),
        (error("HttpError", code=503), False),
        (error("HttpResponseError", status_code=500), False),
    ],
)
def test_only_what_may_pass_is_tried_again(cli, monkeypatch, raised, is_about_rights):
    tries = []

    def fail(*arguments, **keywords):
        tries.append(arguments)
        raise raised

    monkeypatch.setattr(retries, "WAITS", (0, 0))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    said = cli("verify", "memory://box/web", status=1).err
    assert len(tries) == (1 if is_about_rights else 3)
    assert ("their rights" if is_about_rights else "can be reached") in said.splitlines()[-1]


@pytest.mark.parametrize("key", ["ETag", "etag"])
def test_a_store_s_tag_shows_a_change_that_keeps_the_size(monkeypatch, key):
    """s3fs spells it in the first way, and gcsfs and adlfs in the second."""
    tags = iter(["0x1", "0x1", "0x2"])
    monkeypatch.setattr(MemoryFileSystem, "info", lambda system, path: {"size": 5, key: next(tags)})
    first, same, changed = (stamp("memory://box/in.jsonl") for _ in range(3))
    assert first == same != changed
