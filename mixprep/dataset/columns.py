"""The token columns of each kind of row, and the lengths and hash that are stored beside them."""

from bisect import bisect_left
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

from mixprep.hashing import scramble
from mixprep.ragged import Array, Ints, Mask, Ragged, to_arrow, to_numpy

IGNORE = -100
TOKEN_COLUMNS = ("input_ids", "labels", "chosen_ids", "rejected_ids")
SCALAR_COLUMNS = ("prompt_length", "length", "trained_length", "row_hash")
MIXTURE_COLUMNS = ("source", "source_row")

Columns = dict[str, pa.Array]
Hashes = NDArray[np.uint64]

_TOP_BIT = np.uint32(31)
# Widened, this many ids are still in the processor's cache when they are hashed.
_BLOCK_IDS = 1 << 16


def id_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.min_scalar_type(vocabulary_size - 1)


def label_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.min_scalar_type(min(-vocabulary_size, IGNORE))


def hash_rows(rows: Ragged) -> Hashes:
    """A hash of each row's bytes."""
    return np.fromiter(_hash_each(rows.values, rows.offsets.tolist()), np.uint64, len(rows))


def _hash_each(values: Array, offsets: list[int]) -> list[int]:
    data = np.ascontiguousarray(values).data
    return list(map(xxh3_64_intdigest, map(data.__getitem__, map(slice, offsets, offsets[1:]))))


def hash_ids(ids: Array, offsets: list[int], untrained: Mask | None = None) -> list[int]:
    """The `row_hash` of sequences whose ids lie end to end. Lists are quicker for one batch's rows."""
    hashes: list[int] = []
    while (first := len(hashes)) < len(offsets) - 1:
        start = offsets[first]
        last = bisect_left(offsets, start + _BLOCK_IDS, first + 1, len(offsets) - 1)
        block, borders = slice(start, offsets[last]), offsets[first : last + 1]
        # 32 bits whatever the stored type, so that an added token changes no hash. The top bit is the mask.
        values = ids[block].astype(np.uint32, copy=False)
        if untrained is not None:
            marked = untrained[block].astype(np.uint32)
            marked <<= _TOP_BIT
            values = np.bitwise_or(marked, values, out=marked)
        hashes += _hash_each(values, [border - start for border in borders] if start else borders)
    return hashes


def hash_pairs(chosen: ArrayLike, rejected: ArrayLike, prompt_length: ArrayLike) -> Hashes:
    """The `row_hash` of pairs, from what `hash_ids` gives for each side."""
    return scramble(scramble(_as_hashes(chosen) + _as_hashes(prompt_length)) + _as_hashes(rejected))


def hash_unpaired(sequences: ArrayLike, label: ArrayLike) -> Hashes:
    """The `row_hash` of marked answers. One answer with opposite labels is two rows, not a duplicate."""
    return scramble(_as_hashes(sequences) + _as_hashes(label))


def _as_hashes(values: ArrayLike) -> Hashes:
    return np.asarray(values, np.uint64)


def sequence_columns(ids: Ragged, trained: Mask | None, vocabulary_size: int) -> Columns:
    """The columns of sequences. `trained` is a mask over `ids.values`, or None for plain text."""
    columns = {"input_ids": ids.to_arrow(id_dtype(vocabulary_size))}
    trained_length = ids.lengths
    if trained is not None:
        labels = ids.values.astype(label_dtype(vocabulary_size))
        labels[~trained] = IGNORE
        columns["labels"] = Ragged(labels, ids.offsets).to_arrow()
        trained_length = ids.count(trained)
    hashes = hash_ids(ids.values, ids.offsets.tolist(), None if trained is None else ~trained)
    return columns | _scalars(ids.lengths, trained_length, _as_hashes(hashes))


def pair_columns(chosen: Ragged, rejected: Ragged, prompt_length: Ints, vocabulary_size: int) -> Columns:
    """The columns of pairs. Both sides start with the same `prompt_length` ids."""
    of_chosen, of_rejected = (hash_ids(side.values, side.offsets.tolist()) for side in (chosen, rejected))
    hashes = hash_pairs(of_chosen, of_rejected, prompt_length)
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
    hashes = hash_unpaired(to_numpy(columns["row_hash"]), label)
    return {
        "input_ids": columns["input_ids"],
        "labels": columns["labels"],
        "prompt_length": to_arrow(prompt_length.astype(np.int32)),
        "label": to_arrow(label.astype(np.uint8)).cast(pa.bool_()),
    } | _scalars(ids.lengths, ids.count(trained), hashes)


def _scalars(length: Ints, trained_length: Ints, row_hash: Hashes) -> Columns:
    return {
        "length": to_arrow(length.astype(np.int32)),
        "trained_length": to_arrow(trained_length.astype(np.int32)),
        "row_hash": to_arrow(row_hash),
    }
