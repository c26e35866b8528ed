"""Rows as the bytes of each format."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq


def table(rows, delimiter=",", ending="\r\n"):
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(rows[0]), delimiter=delimiter, lineterminator=ending, quoting=csv.QUOTE_ALL
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=7)
    return sink.getvalue()


def arrow(rows, new):
    sink, data = io.BytesIO(), pa.Table.from_pylist(rows)
    with new(sink, data.schema) as writer:
        writer.write_table(data, max_chunksize=7)
    return sink.getvalue()


FORMATS = {
    "jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(),
    "json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "csv": table,
    "tsv": lambda rows: table(rows, "\t", "\n"),
    "parquet": parquet,
    "arrow": lambda rows: arrow(rows, pa.ipc.new_stream),
    "feather": lambda rows: arrow(rows, pa.ipc.new_file),
}
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
