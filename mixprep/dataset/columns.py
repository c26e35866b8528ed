"""The token columns of each kind of row, and the lengths and hash that are stored beside them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.hashing import scramble
from mixprep.ragged import Ints, Mask, Ragged, to_arrow, to_numpy

IGNORE = -100
TOKEN_COLUMNS = ("input_ids", "labels", "chosen_ids", "rejected_ids")
SCALAR_COLUMNS = ("prompt_length", "length", "trained_length", "row_hash")
MIXTURE_COLUMNS = ("source", "source_row")

Columns = dict[str, pa.Array]


def id_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.min_scalar_type(vocabulary_size - 1)


def label_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.min_scalar_type(min(-vocabulary_size, IGNORE))


def hash_rows(rows: Ragged) -> NDArray[np.uint64]:
    """A hash of each row's bytes."""
    from xxhash import xxh3_64_intdigest

    data = np.ascontiguousarray(rows.values).view(np.uint8).data
    borders = (rows.offsets * rows.values.itemsize).tolist()
    views = map(data.__getitem__, map(slice, borders, borders[1:]))
    return np.fromiter(map(xxh3_64_intdigest, views), np.uint64, len(rows))


def _hash_ids(ids: Ragged, trained: Mask | None = None) -> NDArray[np.uint64]:
    # 32 bits whatever the stored type, so that an added token changes no hash; the top bit holds the mask.
    values = ids.values.astype(np.uint32, copy=False)
    if trained is not None:
        values = values | ((~trained).astype(np.uint32) << np.uint32(31))
    return hash_rows(Ragged(values, ids.offsets))


def sequence_columns(ids: Ragged, trained: Mask | None, vocabulary_size: int) -> Columns:
    """The columns of sequences. `trained` is a mask over `ids.values`, or None for plain text."""
    columns = {"input_ids": ids.to_arrow(id_dtype(vocabulary_size))}
    trained_length = ids.lengths
    if trained is not None:
        labels = ids.values.astype(label_dtype(vocabulary_size))
        labels[~trained] = IGNORE
        columns["labels"] = Ragged(labels, ids.offsets).to_arrow()
        trained_length = ids.count(trained)
    return columns | _scalars(ids.lengths, trained_length, _hash_ids(ids, trained))


def pair_columns(chosen: Ragged, rejected: Ragged, prompt_length: Ints, vocabulary_size: int) -> Columns:
    """The columns of pairs. Both sides start with the same `prompt_length` ids."""
    hashes = scramble(scramble(_hash_ids(chosen) + prompt_length.astype(np.uint64)) + _hash_ids(rejected))
    trained_length = chosen.lengths + rejected.lengths - 2 * prompt_length
    return {
        "chosen_ids": chosen.to_arrow(id_dtype(vocabulary_size)),
        "rejected_ids": rejected.to_arrow(id_dtype(vocabulary_size)),
        "prompt_length": to_arrow(prompt_length.astype(np.int32)),
    } | _scalars(np.maximum(chosen.lengths, rejected.lengths), trained_length, hashes)


def unpaired_columns(ids: Ragged, trained: Mask, label: Mask, vocabulary_size: int) -> Columns:
    """The columns of answers that are each marked good or bad. The prompt ends at the first trained id."""
    columns = sequence_columns(ids, trained, vocabulary_size)
    starts = ids.offsets[:-1]
    places = np.append(np.flatnonzero(trained), len(trained))
    prompt_length = np.minimum(places[np.searchsorted(places, starts)] - starts, ids.lengths)
    # One answer with opposite labels is two rows, not a duplicate.
    hashes = scramble(to_numpy(columns["row_hash"]) + label.astype(np.uint64))
    return {
        "input_ids": columns["input_ids"],
        "labels": columns["labels"],
        "prompt_length": to_arrow(prompt_length.astype(np.int32)),
        "label": to_arrow(label.astype(np.uint8)).cast(pa.bool_()),
    } | _scalars(ids.lengths, ids.count(trained), hashes)


def _scalars(length: Ints, trained_length: Ints, row_hash: NDArray[np.uint64]) -> Columns:
    return {
        "length": to_arrow(length.astype(np.int32)),
        "trained_length": to_arrow(trained_length.astype(np.int32)),
        "row_hash": to_arrow(row_hash),
    }
