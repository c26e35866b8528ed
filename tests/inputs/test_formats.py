import codecs
import json
import random
import zipfile

import pytest
from datasets import Dataset, DatasetDict, load_from_disk

from tests.factories import stored_lines, stored_rows, stored_texts, write_jsonl
from tests.inputs.writers import COMPRESSIONS, FORMATS

PARTS = [*'"\\,;\t\n[]{} ', "\r\n", '\\"', "é", "番", "\u2028", "NA", "020", "2024-01-02", "word"]
TEXTS = ["NA", "None", "020", "2024-01-02", ' Café, "x";\nnext line ']
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("format", FORMATS)
def test_any_text_comes_through_wherever_the_shards_are_cut(tokenize, tmp_path, format, compression):
    rng = random.Random(format + compression)
    texts = ["".join(rng.choices(PARTS, k=rng.randint(1, 30))) for _ in range(40)]
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    path = tmp_path / f"in.{format}{compression}"
    path.write_bytes(COMPRESSIONS[compression](FORMATS[format](rows)))
    clean = tokenize(write_jsonl(tmp_path / "clean.jsonl", rows), "--keep-columns", "id", out="clean")
    made = tokenize(path, "--shard-bytes", rng.randint(20, 400), "--keep-columns", "id")
    assert stored_texts(made.path) == texts
    assert made.json["identity"] == clean.json["identity"]


@pytest.mark.parametrize("shard_bytes", [1, 13, 14, 15, 29])
def test_rows_know_their_lines(tokenize, tmp_path, shard_bytes):
    (path := tmp_path / "in.jsonl").write_text(
        '{"text": "a"}\n{"text": "b"}\n\n  \n{"text": "ccccccccc"}\n{"text": "d"}'
    )
    assert stored_lines(tokenize(path, "--shard-bytes", shard_bytes).path) == [1, 2, 5, 6]


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in.txt", "in", "in.csv.gz", "ü [1] a=b.parquet"])
@pytest.mark.parametrize("format", FORMATS)
def test_content_decides_the_format(tokenize, tmp_path, format, name):
    (tmp_path / name).write_bytes(FORMATS[format](ROWS))
    assert stored_texts(tokenize(tmp_path / name).path) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("format", ["jsonl", "indented.json", "csv"])
def test_forms_of_unicode(tokenize, tmp_path, format, encoding):
    (path := tmp_path / f"in.{format}").write_bytes(FORMATS[format](ROWS).decode().encode(encoding))
    assert stored_texts(tokenize(path).path) == TEXTS


@pytest.mark.parametrize("format", ["jsonl", "indented.json", "csv"])
def test_a_legacy_encoding_needs_its_flag(tokenize, tmp_path, format):
    (path := tmp_path / f"in.{format}").write_bytes(FORMATS[format](ROWS).decode().encode("cp1252"))
    assert "--encoding" in tokenize(path, status=1).err
    assert stored_texts(tokenize(path, "--encoding", "cp1252").path) == TEXTS


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.jsonl", b'\r\n{"text": "a, b"}\r\n\r\n{" Text ": "c"}'),
        ("in.jsonl", b'{"text": "a, b"}\r{"text": "c"}\r'),
        (
            "in.jsonl",
            b'{"text": "a, b", "score": NaN, "x": "\\ud800"}\n' + codecs.BOM_UTF8 + b'{"text": "c"}\n',
        ),
        ("in.json", b'[{"text": "a, b"},\n]\n[{"text": "c"}]'),
        ("in.csv", b"id;TEXT \n1;a, b\n\n;\n2;c\n"),
        ("in.csv", b'Export of May,,\n,,\nid,text,\n1,"a, b",\n2,c\n'),
        ("in.csv", b"sep=;\rid;text\r1;a, b\r2;c"),
        ("in.csv", b',text\n0,"a, b"\n1,c\n'),
        ("in.csv", b'id, text\n0, "a, b"\n1, c\n'),
        ("in.csv", b'text\n"a, b"\nc\n'),
        ("in.txt", codecs.BOM_UTF8 + b"a, b\r\n\r\nc"),
    ],
)
def test_ordinary_files(tokenize, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert stored_texts(tokenize(tmp_path / name).path) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("unit", "texts"),
    [("line", ["[1] a", " b", "c"]), ("paragraph", ["[1] a\n b", "c"]), ("file", ["[1] a\n b\n \n\nc\n"])],
)
def test_plain_text(tokenize, tmp_path, unit, texts):
    (path := tmp_path / "in.txt").write_bytes(b"[1] a\r\n b\r\n \r\n\r\nc\r\n")
    assert stored_texts(tokenize(path, "--text-rows", unit).path) == texts


def test_folders_globs_and_splits(tokenize, tmp_path):
    for name in ("train-1", "train-2", "val/part", "my_test", ".hidden"):
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", [{"text": name}])
    (tmp_path / "data/README.md").write_text("About")
    (tmp_path / "data/notes.txt").write_text("To do")
    made = tokenize(tmp_path / "data", out="data/prepared")
    assert "left out 1 file(s)" in made.err
    found = {split: stored_texts(made.path, split) for split in load_from_disk(made.path)}
    assert found == {"train": ["train-1", "train-2"], "validation": ["val/part"], "test": ["my_test"]}
    assert not tokenize(tmp_path / "data", out="data/prepared").json["changed"]
    made = tokenize(f"extra={tmp_path}/data/train-*.jsonl", tmp_path / "data/my_test.jsonl")
    assert {name: split["rows"] for name, split in made.json["splits"].items()} == {"extra": 2, "train": 1}


def test_save_to_disk_folders(tokenize, tmp_path):
    DatasetDict(train=Dataset.from_list(ROWS), dev=Dataset.from_list(ROWS[:1])).save_to_disk(
        tmp_path / "saved"
    )
    made = tokenize(tmp_path / "saved")
    assert (stored_texts(made.path), stored_texts(made.path, "dev")) == (TEXTS, TEXTS[:1])
    assert stored_texts(tokenize(tmp_path / "saved/dev", out="one").path) == TEXTS[:1]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_standard_input(process, tiny, tmp_path, format):
    data = COMPRESSIONS[".gz"](FORMATS[format](ROWS))
    process("tokenize", "-", "--out", tmp_path / "out", "--tokenizer", tiny, input=data)
    assert stored_texts(tmp_path / "out") == TEXTS


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shard_bytes", [10, 10_000])
def test_fields_that_change_type_keep_their_values(tokenize, tmp_path, order, shard_bytes):
    calls = [
        {"name": "brew", "arguments": {"cups": 2}},
        {"name": "dim", "arguments": {"room": "hall", "level": None}},
    ]
    metas = [None, 3, "3", {"a": 1}, 2**70]
    rows = [
        {"text": "a", "meta": meta, "calls": calls[n % 2 :], "late": n or None}
        for n, meta in enumerate(metas)
    ]
    path = write_jsonl(tmp_path / "in.jsonl", rows[::order])
    assert len(stored_rows(tokenize(path, "--shard-bytes", shard_bytes, out="unused").path)) == 5
    made = tokenize(path, "--shard-bytes", shard_bytes, "--keep-columns", "meta", "calls", "late")
    stored = stored_rows(made.path)[::order]
    assert [row["meta"] and json.loads(row["meta"]) for row in stored] == metas
    assert [row["late"] for row in stored] == [None, 1, 2, 3, 4]
    loaded = load_from_disk(made.path)["train"].select_columns("calls")
    assert [row["calls"] for row in loaded][::order] == [row["calls"] for row in rows]


def test_columns_are_mapped_to_roles(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"doc": {"body": "a"}, "question": "q", "answer": "r"}])
    assert stored_texts(tokenize(path, "--columns", "text=doc.body").path) == ["a"]
    assert "Did you mean 'text'?" in tokenize(path, "--recipe", "text", "--columns", "txt=doc", status=2).err


def test_a_space_that_only_some_cells_start_with_is_text(tokenize, tmp_path):
    (path := tmp_path / "in.csv").write_text("id, text\n1, a\n2,b\n")
    assert stored_texts(tokenize(path).path) == [" a", "b"]
    path.write_text("id, text\n1, a\n")
    assert stored_texts(tokenize(path, "--delimiter", ",", "--overwrite").path) == [" a"]


def test_a_zip_archive_is_read_as_a_folder(tokenize, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/train.csv", "text\none\n")
        archive.writestr("../test.jsonl", '{"text": "hidden"}\n')
        archive.writestr("data/test.jsonl", '{"text": "two"}\n')
        archive.writestr("README.md", "Notes.")
    made = tokenize(path)
    assert (stored_texts(made.path), stored_texts(made.path, "test")) == (["one"], ["two"])
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.zip", "out"]
