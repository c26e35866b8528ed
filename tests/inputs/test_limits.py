"""Inputs that are much larger than they look, or nearly all bad. Work is counted, never timed."""

import gzip
import random
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

from mixprep.errors import DataError
from mixprep.inputs.formats import columnar, json_rows
from mixprep.inputs.formats.columnar import cut_arrow, cut_parquet
from mixprep.inputs.options import ReadOptions
from mixprep.inputs.rows import ReadSettings
from tests.factories import stored_origins, stored_texts
from tests.inputs.writers import FORMATS

GOOD = b'{"text": "good"}\n'


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("repeated", [False, True], ids=["distinct", "in a dictionary"])
def test_one_large_row_group_makes_small_chunks(tmp_path, format, repeated):
    table = pa.table({"text": [f"{0 if repeated else n:3}" + "a" * 20_000 for n in range(256)]})
    path, reading = tmp_path / "in", ReadSettings(ReadOptions(shard_bytes=80_000))
    if format == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    with path.open("rb") as file:
        cut = (
            cut_parquet(file, "in", reading, None, 0)
            if format == "parquet"
            else cut_arrow(file, "in", reading)
        )
        batches = [chunk.parse(reading) for chunk in cut]
    assert max(map(len, batches)) <= 8
    assert [line for batch in batches for line in batch.lines] == list(range(1, 257))


def chunks_of_one_page(tmp_path, texts, groups, **layout):
    pq.write_table(pa.table({"text": texts}), tmp_path / "in", **layout)
    with (tmp_path / "in").open("rb") as file:
        yield from cut_parquet(file, "in", ReadSettings(ReadOptions(shard_bytes=80_000)), groups, 0)


@pytest.fixture
def spool(monkeypatch):
    """The chunks that are put on disk, where a page of 1 MB counts as huge."""
    monkeypatch.setattr(columnar, "_MOST_PAGE_BYTES_HELD", 1_000_000)
    return calls_of(monkeypatch, columnar.pickle, "dump")


@pytest.mark.parametrize("dictionary", [False, True])
def test_a_huge_page_is_freed_before_its_rows_are_used(tmp_path, spool, dictionary):
    texts = [f"{n:3}" + "a" * 40_000 for n in range(256)]
    before = pa.total_allocated_bytes()
    chunks = chunks_of_one_page(tmp_path, texts, range(1), use_dictionary=dictionary)
    first = next(chunks)
    assert pa.total_allocated_bytes() - before < 1_000_000
    assert [first, *chunks] == list(chunks_of_one_page(tmp_path, texts, None, use_dictionary=dictionary))


def test_a_look_at_the_first_rows_reads_no_further(tmp_path, spool):
    next(chunks_of_one_page(tmp_path, [f"{n:3}" + "a" * 40_000 for n in range(256)], None))
    assert not spool


def test_a_page_whose_values_repeat_does_not_fill_the_disk(tmp_path, spool):
    texts = ["a" * 1_000_000, "b" * 1_000_000] * 25
    chunks = list(chunks_of_one_page(tmp_path, texts, range(1)))
    assert 0 < len(spool) < 15
    assert [text for chunk in chunks for text in chunk.table["text"].to_pylist()] == texts


@pytest.mark.parametrize(("skip", "row"), [(False, 301), (True, 305)])
def test_a_huge_value_that_parquet_repeats_meets_the_row_limit(tmp_path, skip, row):
    indices = pa.array([0] * 300 + [1] * 5000, pa.int32())
    column = pa.DictionaryArray.from_arrays(indices, ["a", "b" * 130_000_000])
    pq.write_table(pa.table({"text": column}), tmp_path / "in", compression="zstd", store_schema=False)
    with (
        (tmp_path / "in").open("rb") as file,
        pytest.raises(DataError, match=f"row {row}: .*--max-row-bytes"),
    ):
        list(cut_parquet(file, "in", ReadSettings(ReadOptions(), skip), None, 0))


@pytest.mark.parametrize("blank", [b"\n", b" \r\n"])
def test_blank_lines_are_not_parsed_one_by_one(tokenize, tmp_path, monkeypatch, blank):
    (path := tmp_path / "in.jsonl.gz").write_bytes(
        gzip.compress(GOOD + blank * 300_000 + b'{"text": "b", "n": []}\n')
    )
    decoded = calls_of(monkeypatch, json_rows, "_decode")
    made = tokenize(path, "--shard-bytes", 100_000)
    assert stored_texts(made.path) == ["good", "b"] and len(decoded) < 9
    assert stored_origins(made.path) == [(0, 1), (0, 300_002)]


def test_paragraphs_keep_their_lines_across_many_blank_ones(tokenize, tmp_path):
    (path := tmp_path / "in.txt").write_bytes(b"a\n" + b" \n" * 100_000 + b"  b\nc\n")
    made = tokenize(path, "--text-rows", "paragraph")
    assert stored_texts(made.path) == ["a", "  b\nc"]
    assert stored_origins(made.path) == [(0, 1), (0, 100_002)]


@pytest.mark.parametrize("start", [b"", GOOD], ids=["all", "all but one"])
@pytest.mark.parametrize("line", [b"{oops\n", b'{"text": 1}\n'])
@pytest.mark.parametrize("shard_bytes", [300, 8_000_000])
def test_skipping_gives_up_early_when_nearly_all_rows_are_bad(
    tokenize, tmp_path, monkeypatch, start, line, shard_bytes
):
    monkeypatch.setattr("mixprep.inputs.rows._HOPELESS_ROWS", 200)
    (path := tmp_path / "in.jsonl").write_bytes(start + line * 3000)
    made = tokenize(path, "--on-error", "skip", "--shard-bytes", shard_bytes, "--format", "jsonl", status=1)
    assert "--max-errors 1 to go on" in made.err and "The first bad row" in made.err


def test_max_errors_of_1_goes_on_regardless(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("mixprep.inputs.rows._HOPELESS_ROWS", 200)
    (path := tmp_path / "in.jsonl").write_bytes(b"{oops\n" * 1500 + GOOD)
    assert stored_texts(tokenize(path, "--on-error", "skip", "--max-errors", 1).path) == ["good"]


def test_a_compressed_file_at_a_url_takes_few_requests(tokenize, tmp_path, monkeypatch):
    rows = [{"text": str(n), "noise": random.Random(n).randbytes(940_000).hex()} for n in range(10)]
    url = f"memory://{tmp_path.name}/in.jsonl.gz"
    with fsspec.open(url, "wb") as file:
        file.write(gzip.compress(FORMATS["jsonl"](rows), 1))
    monkeypatch.setattr(MemoryFile, "read", MemoryFile.read, raising=False)
    requests = calls_of(monkeypatch, MemoryFile, "read")
    assert stored_texts(tokenize(url, "--workers", 1).path) == [row["text"] for row in rows]
    assert 0 < len(requests) <= 14


def test_a_zip_archive_that_unpacks_too_far_is_refused(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("mixprep.inputs.files._SMALL_ZIP_BYTES", 1000)
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in.jsonl", b"\n" * 1_000_000)
    assert "100 times its size" in tokenize(path, status=1).err
    path.write_bytes(path.read_bytes()[:-30])
    assert "cut short" in tokenize(path, status=1).err


def test_endless_blank_lines_in_a_table_are_refused(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("mixprep.inputs.formats.delimited._MOST_BLANK_LINES", 50)
    (path := tmp_path / "in.csv").write_text("id,text\n" + ("1,a\n" + "\n" * 50) * 2 + "\n")
    assert "over 50 blank lines follow line 53" in tokenize(path, status=1).err
