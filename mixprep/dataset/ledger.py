"""The ledger: a line for each dropped row, with where it came from and why it was dropped.

It is one compressed Arrow stream beside the manifest, and a dataset that dropped nothing has none.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from mixprep.dataset.manifest import LEDGER
from mixprep.errors import DataError
from mixprep.ragged import Ints, to_arrow, to_binary

SCHEMA = pa.schema(
    {
        "source": pa.string(),  # Empty outside a mixture.
        "split": pa.string(),
        "file": pa.string(),  # As `Input.name` has it.
        "line": pa.int64(),  # From 1, in the input's `unit`. 0 where it isn't known.
        "reason": pa.string(),  # A key of `Tally.dropped`.
        "detail": pa.string(),  # What else there is to say about this row, if anything.
    }
)

Texts: TypeAlias = str | Sequence[str] | pa.Array


def _text_column(texts: Texts, rows: int) -> pa.Array:
    if isinstance(texts, pa.Array):
        return texts.cast(pa.string())
    if isinstance(texts, str):
        return _text_column([texts], 1).take(to_arrow(np.zeros(rows, np.int8)))
    return to_binary([text.encode("utf-8", "backslashreplace") for text in texts]).cast(pa.string())


def entries(
    *, source: Texts = "", split: Texts, file: Texts, line: Ints, reason: Texts, detail: Texts = ""
) -> pa.RecordBatch:
    """A batch of the ledger, with an entry for each of `line`. A single text stands for all of them.

    >>> entries(split="train", file="a.jsonl", line=np.array([3, 9]), reason="overlong").num_rows
    2
    """
    texts = {"source": source, "split": split, "file": file, "reason": reason, "detail": detail}
    columns = {name: _text_column(value, len(line)) for name, value in texts.items()}
    columns["line"] = to_arrow(line.astype(np.int64))
    return pa.record_batch([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def ledger_files(batches: Iterable[pa.RecordBatch]) -> dict[str, bytes]:
    """The file to publish with a dataset, by name, or no file if `batches` are empty.

    Each batch is compressed as it comes, so the ledger takes a few bytes of memory for each entry.
    """
    sink, rows = pa.BufferOutputStream(), 0
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, SCHEMA, options=options) as writer:
        for batch in filter(len, batches):
            writer.write_batch(batch)
            rows += len(batch)
    return {LEDGER: sink.getvalue().to_pybytes()} if rows else {}


def read_ledger(path: Path) -> Iterator[pa.RecordBatch]:
    """The entries of the ledger at `path`, a batch at a time."""
    try:
        with pa.OSFile(str(path)) as file:
            for batch in pa.ipc.open_stream(file):
                batch.validate(full=True)
                yield batch
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{path} is damaged: {error}. Restore it, or build again with --overwrite."
        ) from error
