"""Megatron's indexed dataset: the ids end to end in .bin, and their borders in .idx."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.errors import DataError
from mixprep.ragged import Ragged, offsets_of, to_numpy

_TYPE_CODES = {"<u2": 8, "<i4": 4}


def check_fits(dataset: Dataset, splits: Iterable[str], *, drop_mask: bool) -> None:
    """Refuses what the format can't hold."""
    if dataset.manifest.kind != "sequences":
        held = "pairs" if dataset.manifest.kind == "pairs" else "rows that are not tokenized"
        raise DataError(
            f"{dataset.home} holds {held}, and Megatron's files hold sequences. Use --format parquet."
        )
    for split in map(dataset.split, splits):
        if (masked := split.info.tokens - split.info.trained_tokens) and not drop_mask:
            raise DataError(
                f"{masked:,} of the {split.info.tokens:,} tokens in split {split.name!r} are masked, and "
                "Megatron's files have no mask. Add --drop-mask to train on them, or use --format parquet."
            )


def id_type(dataset: Dataset) -> str:
    tokenizer = dataset.manifest.tokenizer
    return "<u2" if tokenizer and tokenizer.size <= 1 << 16 else "<i4"


def encode_bin(batches: Iterable[pa.RecordBatch], dtype: str) -> Iterator[Any]:
    for batch in batches:
        yield Ragged.from_arrow(batch["input_ids"]).values.astype(dtype, copy=False).data


def encode_idx(batches: Iterable[pa.RecordBatch], dtype: str) -> Iterator[Any]:
    """Each row is a document of one sequence."""
    lengths = np.concatenate([to_numpy(batch["length"]) for batch in batches])
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _TYPE_CODES[dtype], len(lengths), len(lengths) + 1)
    yield lengths.astype("<i4").data
    yield (offsets_of(lengths)[:-1] * np.dtype(dtype).itemsize).astype("<i8").data
    yield np.arange(len(lengths) + 1, dtype="<i8").data
