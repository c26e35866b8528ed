"""The identity of rows, whatever their path and wherever the borders of their shards fall."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.dataset.columns import TOKEN_COLUMNS, hash_rows
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard, SplitInfo
from mixprep.errors import DataError
from mixprep.hashing import scramble, stream
from mixprep.ragged import Ragged, to_numpy
from mixprep.records import digest

Hashes = NDArray[np.uint64]

# Rows hash as a polynomial in this base, so that the hashes of shards join without reading them again.
_BASE = 0xD1342543DE82EF95
_MODULUS = 1 << 64


def hash_values(array: pa.Array) -> Hashes:
    """A hash of each value, of any type. It is the same for `string` and `large_string`, and so on."""
    if array.null_count:
        hashes = np.zeros(len(array), np.uint64)
        if array.null_count < len(array):
            hashes[to_numpy(array.is_valid().cast(pa.uint8())) == 1] = hash_values(array.drop_null())
        return hashes
    if pa.types.is_dictionary(array.type):
        return hash_values(array.dictionary).take(to_numpy(array.indices))
    return scramble(_bits(array) + np.uint64(1)) if len(array) else np.zeros(0, np.uint64)


def hash_columns(columns: Mapping[str, pa.Array], rows: int) -> Hashes:
    """A hash of each row, whatever the order of the columns."""
    hashes = np.zeros(rows, np.uint64)
    for name, column in columns.items():
        hashes += scramble(hash_values(column) ^ np.uint64(stream(name)))
    return hashes


def hash_raw_rows(batches: Iterable[pa.RecordBatch]) -> Hashes:
    """What stands in for `row_hash` where rows have no tokens: a hash of all their columns."""
    hashes = [
        hash_columns(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch))
        for batch in batches
    ]
    return np.concatenate(hashes)


def _bits(array: pa.Array) -> Hashes:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _bits(array.storage)
    if types.is_struct(kind):
        return hash_columns(dict(zip(kind.names, array.flatten(), strict=True)), len(array))
    if types.is_nested(kind):
        item = pa.struct([kind.key_field, kind.item_field]) if types.is_map(kind) else kind.value_type
        lists = array.cast(pa.large_list(item))
        items, offsets = lists.flatten(), to_numpy(lists.offsets)
        plain = types.is_integer(item) and not items.null_count
        return hash_rows(Ragged(to_numpy(items) if plain else hash_values(items), offsets - offsets[0]))
    if types.is_boolean(kind) or types.is_integer(kind):
        return to_numpy(array.cast(pa.uint8()) if types.is_boolean(kind) else array).astype(np.uint64)
    if types.is_primitive(kind) or types.is_decimal(kind):
        array = array.view(pa.binary(kind.byte_width))
    data = array.cast(pa.large_binary())
    _, offsets, values = data.buffers()
    borders = np.frombuffer(offsets, np.int64, len(data) + 1, data.offset * 8)
    return hash_rows(Ragged(np.frombuffer(values or b"", np.uint8), borders))


def hash_batch(batch: pa.RecordBatch, kind: RowKind) -> str:
    """`Shard.content`: a hash of all rows, in order."""
    # `row_hash` stands for the token columns.
    names = [name for name in batch.schema.names if not kind.has_tokens or name not in TOKEN_COLUMNS]
    columns = {name: batch[name] for name in names}
    if "source" in columns and pa.types.is_string(columns["source"].type):
        # A mixture has few names in many rows.
        columns["source"] = columns["source"].dictionary_encode()
    return hash_in_order(hash_columns(columns, len(batch)))


def hash_in_order(hashes: Hashes) -> str:
    """One hash of many, which joins with that of those before and after."""
    powers = np.cumprod(np.full(len(hashes), _BASE, np.uint64))
    return f"{int((hashes * powers).sum()):016x}"


def join_content(shards: Iterable[Shard], *, of_keys: bool = False) -> str:
    """What `hash_batch` would give for the rows of all `shards`, or `hash_in_order` for their keys."""
    total, power = 0, 1
    for shard in shards:
        try:
            content = int((of_keys and shard.keys) or shard.content, 16)
        except ValueError:
            raise DataError(f"the manifest is damaged: {shard.file} has no valid hash. Restore it.") from None
        total = (total + content * power) % _MODULUS
        power = power * pow(_BASE, shard.rows, _MODULUS) % _MODULUS
    return f"{total:016x}"


def identity_of(splits: Mapping[str, SplitInfo]) -> str:
    return digest({name: [s.rows, join_content(s.shards)] for name, s in splits.items() if s.rows})[:32]
