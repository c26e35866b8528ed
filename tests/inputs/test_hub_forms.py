"""The ways to name data on the Hub, and what is downloaded for each."""

import io
import re
import zipfile

import pytest

from mixprep.remote.opening import open_dataset
from tests.hub.conftest import hub, machine, repo, stand_in  # noqa: F401
from tests.hub.stand_in import USER, Reply
from tests.hub.test_inputs import counts, languages, lines, parquet  # noqa: F401


@pytest.fixture
def read(machine, tiny, tmp_path):  # noqa: F811
    def run(name, **keywords):
        flags = ["--out", tmp_path / "out", "--tokenizer", tiny, "--workers", 1, "--overwrite"]
        return machine.cli("tokenize", name, *flags, **keywords)

    return run


def test_a_url_means_what_the_id_means_and_records_the_commit(languages, read, repo, tmp_path):  # noqa: F811
    assert "'en', 'de'" in read(f"hf://datasets/{repo}", status=2).err
    expected = {":en": {"train": 3, "extra": 1}, "/en/a2.jsonl": {"train": 1}, "@main/en/a*": {"train": 3}}
    for rest, rows in (expected | {"/en": {"train": 4}}).items():
        read(f"hf://datasets/{repo}{rest}")
        assert counts(tmp_path / "out") == rows
        inputs = open_dataset(tmp_path / "out").manifest.inputs
        assert {each.revision for each in inputs} == {languages.refs["main"]}


def test_zip_files_are_read(hub, read, repo, tmp_path):  # noqa: F811
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", lines("one"))
        archive.writestr("b.jsonl", lines("two", "three"))
    hub.add(repo, {"train.zip": data.getvalue(), "test.jsonl": lines("four")})
    read(repo)
    assert counts(tmp_path / "out") == {"train": 3, "test": 1}


def test_an_id_needs_no_owner(hub, read, repo, tmp_path, monkeypatch):  # noqa: F811
    hub.add(repo, {"train.jsonl": lines("one")})
    usual = hub.answer

    def with_old_names(method, request):
        if found := re.fullmatch(r"/api/datasets/([^/]+)", request.path):
            return Reply(307, b"", {"Location": f"/api/datasets/{USER}/{found[1]}"})
        return usual(method, request)

    monkeypatch.setattr(hub, "answer", with_old_names)
    read(repo.partition("/")[2])
    assert counts(tmp_path / "out") == {"train": 1}
    assert "matches no file, and the Hub has no dataset" in read("nowhere", status=1).err


@pytest.mark.parametrize(
    ("name", "data", "setting"),
    [
        ("a.csv", b"text\na\nb\n", "nrows: 1"),
        ("a.parquet", parquet([{"text": "a"}]), "filters: [[text, ==, a]]"),
    ],
    ids=["nrows", "filters"],
)
def test_settings_that_choose_rows_are_refused(hub, read, repo, name, data, setting):  # noqa: F811
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {setting}\n---\n"
    hub.add(repo, {name: data, "README.md": card.encode()})
    error = read(repo, status=1).err
    assert f"sets {setting.partition(':')[0]}: " in error and "which mixprep can't apply" in error
