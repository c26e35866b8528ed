"""The ledger: a line for each dropped row, with where it came from and why it was dropped.

It is one compressed Arrow stream beside the manifest, and a dataset that dropped nothing has none.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from mixprep.dataset.arrow_streams import encode_stream, refusing_damage
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import LEDGER
from mixprep.ragged import Ints, take_texts, to_arrow, to_strings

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
    return take_texts([texts], np.zeros(rows, np.int8)) if isinstance(texts, str) else to_strings(texts)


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
    filled = filter(len, batches)
    if (first := next(filled, None)) is None:
        return {}
    return {LEDGER: b"".join(encode_stream(SCHEMA, chain([first], filled), compression="zstd"))}


def read_ledger(dataset: Dataset) -> Iterator[pa.RecordBatch]:
    """Its entries, a batch at a time."""
    if LEDGER not in dataset.manifest.files:
        return
    path = dataset.file(LEDGER)
    with refusing_damage(path), pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            batch.validate(full=True)
            yield batch
