"""What a `map` file imports and opens."""

import pickle
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep.inputs.rows import RawRows
from mixprep.running import server
from mixprep.tokenizing.row_function import RowFunction
from tests.factories import stored_rows, stored_texts, write_jsonl

FILES = {
    "clean.py": """
import importlib, json, pathlib
import helpers
from tools.marks import END

chosen = importlib.import_module("chosen")
BLOCKED = (pathlib.Path(__file__).parent / "lists/blocked.txt").read_text().split()

def clean(row):
    from late import START
    if row["text"] not in BLOCKED:
        return {"text": START + helpers.change(row["text"]) + chosen.MID + END}
""",
    "helpers.py": "def change(text):\n    return text.upper()\n",
    "tools/marks.py": "from .inner import END\n",
    "tools/inner.py": "END = '>'\n",
    "chosen.py": "MID = '-'\n",
    "late.py": "START = '<'\n",
    "lists/blocked.txt": "b\n",
    "unused.py": "raise SystemExit\n",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder}/clean.py:clean"


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in "ab"])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("helpers.py", "def change(text):\n    return text.lower()\n", "<a->"),
        ("tools/inner.py", "END = ']'\n", "<A-]"),
        ("chosen.py", "MID = '+'\n", "<A+>"),
        ("late.py", "START = '['\n", "[A->"),
        ("lists/blocked.txt", "a\n", "<B->"),
    ],
)
def test_editing_what_it_imports_or_opens_outdates_the_output(tokenize, rows, tmp_path, name, text, expected):
    arguments = rows, "--map", write(tmp_path / "code", FILES)
    assert stored_texts(tokenize(*arguments).path) == ["<A->"]
    write(tmp_path / "code", {"unused.py": ""})
    assert not tokenize(*arguments).json["changed"]
    write(tmp_path / "code", {name: text})
    assert "map has changed" in tokenize(*arguments, status=1).err
    assert stored_texts(tokenize(*arguments, "--overwrite").path) == [expected]


def test_two_maps_have_their_own_helpers_and_leave_none_behind(tmp_path):
    first = RowFunction.load(write(tmp_path / "one", FILES))
    second = RowFunction.load(write(tmp_path / "two", FILES | {"late.py": "START = '['"}))
    batch = RawRows.of([{"text": "a"}])
    assert [each(batch).batch.rows[0]["text"] for each in (first, second, first)] == ["<A->", "[A->", "<A->"]
    assert not {"helpers", "late", "tools"} & set(sys.modules)
    assert RowFunction.load(write(tmp_path / "moved", FILES)).identity == first.identity != second.identity


def test_it_runs_where_its_files_are_not(tmp_path):
    sent = pickle.dumps(RowFunction.load(write(tmp_path / "code", FILES)))
    shutil.rmtree(tmp_path / "code")
    script = """
import pickle, sys
from mixprep.inputs.rows import RawRows
function = pickle.load(sys.stdin.buffer)
assert function(RawRows.of([{"text": "a"}, {"text": "b"}])).batch.rows == [{"text": "<A->"}]
"""
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)


def test_a_failure_in_a_helper_names_its_line(tokenize, rows, tmp_path):
    reference = write(tmp_path / "code", FILES | {"helpers.py": "def change(text):\n    return 1 / 0\n"})
    assert "code/helpers.py, line 2" in tokenize(rows, "--map", reference, status=1).err


def test_times_in_nanoseconds_on_workers_of_a_new_interpreter(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "can_fork", lambda: False)
    times = pa.array([1_700_000_000_123_456_789 + n for n in range(4)], pa.timestamp("ns"))
    pq.write_table(pa.table({"text": list("abcd"), "at": times}), tmp_path / "in.parquet", row_group_size=1)
    reference = write(
        tmp_path, {"clean.py": "def clean(row):\n    return row | {'text': str(row['at'].year)}\n"}
    )
    flags = "--workers", 2, "--shard-bytes", 1, "--keep-columns", "at"
    made = tokenize(tmp_path / "in.parquet", "--map", reference, *flags)
    assert stored_texts(made.path) == ["2023"] * 4 and "123456789" in stored_rows(made.path)[0]["at"]
