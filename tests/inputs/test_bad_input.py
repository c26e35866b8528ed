import csv
import gzip
import json
import resource

import pytest

from mixprep import inspect, mix
from tests.factories import SMOL, stored_texts, write_jsonl
from tests.inputs.writers import COMPRESSIONS, FORMATS
from tests.recipes.chat.stock import SOURCES

GOOD = b'{"text": "good"}\n'
BAD_LINES = {
    b'{"text": "half \\ud83c"}': "field 'text': it holds half of a surrogate pair",
    b'{"text": null}': "field 'text': it is missing or null",
    b'{"text": 7}': "field 'text': it is a number",
    b'{"body": "a"}': "The row has body",
    b'{"text": "a",}': "not valid JSON",
    b'["a"]': "not a JSON object",
    b'{"text": "\xff"}': "not UTF-8",
    b'{"text": "a", "x": ' + b"[" * 5000 + b"]" * 5000 + b"}": "--max-depth",
    b'{"text": "' + b"a" * 30_000 + b'"}': "--max-row-bytes",
}


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(("line", "cause"), BAD_LINES.items(), ids=list(BAD_LINES.values()))
def test_a_bad_row_stops_the_run_or_goes_alone(tokenize, tmp_path, line, cause, compression):
    path = tmp_path / f"in.jsonl{compression}"
    path.write_bytes(COMPRESSIONS[compression](GOOD * 20 + line + b"\n" + GOOD))
    options = ["--max-row-bytes", 20_000, "--shard-bytes", 100]
    failed = tokenize(path, *options, status=1)
    assert f"{path}, line 21" in failed.err and cause in failed.err
    assert list(tmp_path.iterdir()) == [path]
    made = tokenize(path, *options, "--on-error", "skip")
    [reject] = map(json.loads, (made.path / "rejects.jsonl").read_text().splitlines())
    assert (reject["file"], reject["line"]) == (str(path), 21)
    assert stored_texts(made.path) == ["good"] * 21
    assert (made.json["splits"]["train"]["rows_read"], made.json["splits"]["train"]["dropped"]) == (
        22,
        {"bad_row": 1},
    )


def test_brackets_in_text_are_no_nesting(tokenize, tmp_path):
    text = '\\"[{' * 500
    assert stored_texts(tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": text}])).path) == [text]


def test_too_many_bad_rows_still_fail(tokenize, tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(b"oops\n" * 3 + GOOD * 7)
    assert "3 of 10 rows are bad" in tokenize(path, "--on-error", "skip", status=1).err
    tokenize(path, "--on-error", "skip", "--max-errors", 0.3)


@pytest.mark.parametrize(
    "name", ["jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "jsonl", "json", "csv", "parquet", "arrow"]
)
def test_a_file_cut_short_fails_even_when_skipping(tokenize, tmp_path, name):
    format, dot, compression = name.partition(".")
    data = COMPRESSIONS[dot + compression](
        FORMATS[format]([{"id": "1", "text": f"row number {n}"} for n in range(500)])
    )
    (path := tmp_path / f"in.{name}").write_bytes(data[: -30 if format == "arrow" else -6])
    made = tokenize(path, "--on-error", "skip", status=1)
    assert str(path) in made.err and "cut short" in made.err
    assert not made.path.exists()


def test_a_last_line_cut_anywhere_is_never_skipped(tokenize, tmp_path):
    last = '{"text": "番}"}'.encode()
    for size in range(1, len(last)):
        (path := tmp_path / "in.jsonl").write_bytes(GOOD + last[:size])
        assert "cut short" in tokenize(path, "--on-error", "skip", status=1).err


def test_bad_csv_rows(tokenize, tmp_path):
    (path := tmp_path / "in.csv").write_text('id,text\n1,"a\nb"\n2,c,d\n3\nid,text\n4,"e"f\n5,g\n')
    assert "line 4: it has 3 cell(s) and the header has 2" in tokenize(path, status=1).err
    made = tokenize(path, "--on-error", "skip", "--max-errors", 1)
    assert stored_texts(made.path) == ["a\nb", "g"]
    assert [json.loads(line)["line"] for line in (made.path / "rejects.jsonl").read_text().splitlines()] == [
        4,
        5,
        6,
        7,
    ]


def test_a_bad_row_of_an_array_or_of_parquet_has_its_place(tokenize, tmp_path):
    rows = [{"text": "a"}] * 9 + [{"text": None}]
    for format, place in (("indented.json", "line 29"), ("parquet", "row 10")):
        (path := tmp_path / f"in.{format}").write_bytes(FORMATS[format](rows))
        assert f"{path}, {place}, field 'text'" in tokenize(path, "--shard-bytes", 50, status=1).err


@pytest.mark.parametrize(
    ("name", "start"), [("jsonl", b'{"text": "'), ("json", b'[{"text": "'), ("csv", b'text\n"'), ("txt", b"")]
)
def test_a_compressed_row_of_10_gb_is_refused_under_a_cap(process, tiny, tmp_path, name, start):
    (path := tmp_path / f"in.{name}.gz").write_bytes(
        gzip.compress(start) + gzip.compress(b"a" * 10**7) * 1000
    )

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    made = process("tokenize", path, "--out", tmp_path / "out", "--tokenizer", tiny, status=1, preexec_fn=cap)
    assert "--max-row-bytes" in made.err


@pytest.mark.parametrize("split", ["../up", "a/b", "all", "tokenizer", "index"])
def test_a_split_name_stays_in_the_folder(tokenize, tmp_path, split):
    made = tokenize(f"{split}={write_jsonl(tmp_path / 'in.jsonl', [{'text': 'a'}])}", status=2)
    assert "can't name a split" in made.err


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "has no rows"), (b'{"a": 1}', "no recipe fits"), (b"PK\x03\x04", "ZIP archive")],
)
def test_files_with_nothing_to_tokenize(tokenize, tmp_path, data, message):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    assert message in tokenize(path, status=1).err
    assert "Did you mean 'in.jsonl'?" in tokenize(tmp_path / "inn.jsonl", status=1).err


def _chat(answer, **keys):
    return [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": answer, **keys}]


def _calling(text):
    return _chat("", tool_calls=[{"function": {"name": "say", "arguments": json.dumps({"it": text})}}])


# For each place in a cell of JSON: the cell's column, its value for a text, and the keys that read it.
IN_A_CELL = {
    "text": ("meta", lambda text: {"body": text}, {"columns": ["text=meta.body"]}),
    "prompt": (
        "meta",
        lambda text: {"q": text, "a": "b"},
        {"columns": ["prompt=meta.q", "completion=meta.a"]},
    ),
    "messages": ("messages", _chat, {}),
    "nested messages": ("meta", lambda text: {"chat": _chat(text)}, {"columns": ["messages=meta.chat"]}),
    "arguments": ("messages", _calling, {}),
    "tools": (
        "meta",
        lambda text: {"chat": _chat("Hi."), "tools": [{"name": "say", "description": text}]},
        {"columns": ["messages=meta.chat", "tools=meta.tools"]},
    ),
}


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize("place", IN_A_CELL)
def test_half_a_surrogate_pair_within_a_cell_of_json_is_a_bad_row(tmp_path, place, form):
    column, value, keys = IN_A_CELL[place]
    cells = [json.dumps(value(text)) for text in ("whole", "half \ud83d", "and another")]
    with (path := tmp_path / f"in.{form}").open("w", newline="") as file:
        if form == "csv":
            csv.writer(file).writerows([[column, "id"], *([cell, 1] for cell in cells)])
        else:
            file.writelines(json.dumps({column: cell}) + "\n" for cell in cells)
    template = {} if place == "text" else {"chat_template": SOURCES["qwen3"]}
    source = {"path": path, "tokenizer": SMOL, "on_error": "skip"} | template | keys
    assert mix({"sources": [source]}, tmp_path / "out")["splits"]["train"]["rows"] == 2
    [bad] = inspect(tmp_path / "out", dropped=True)["rows"]
    assert bad["line"] == 2 + (form == "csv") and "half of a surrogate pair" in bad["detail"]
    # With no tokenizer, the cell is stored as it is, and the filters can read it.
    assert mix({"sources": [path], "dedup": "near"}, tmp_path / "raw")["splits"]["train"]["rows"] == 3


def test_half_a_surrogate_pair_within_a_cell_of_json_can_group_rows(tmp_path):
    rows = [{"text": f"row {n}", "meta": json.dumps({"by": "\ud83d" * (n % 2) + "x"})} for n in range(4)]
    source = {"name": "a", "path": write_jsonl(tmp_path / "in.jsonl", rows), "expand_by": "meta.by"}
    sources = mix({"sources": [source]}, tmp_path / "out")["mixture"]["sources"]
    assert {each["name"]: each["taken"]["rows"] for each in sources} == {"a.x": 2, "a.\\ud83dx": 2}
