"""Random access to the rows of one split."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from mixprep.dataset.manifest import Kind, SplitInfo
from mixprep.dataset.shards import read_arrow, read_origins
from mixprep.ragged import Array, Ints, Ragged, offsets_of, to_arrow, to_numpy

# Linux allows a process 65,530 mappings.
_MOST_MAPPED = 16_384
# With fewer rows from each shard, slicing them one by one is quicker. It keeps a large mix's time linear.
_ROWS_WORTH_A_TAKE = 24


def groups(keys: Array) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    if len(keys):
        # NumPy sorts 16-bit keys by radix.
        order = np.argsort(keys.astype(np.uint16) if keys.max() < 1 << 16 else keys, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[positions[0]]), positions


def take_rows(batch: pa.RecordBatch, positions: Ints) -> pa.RecordBatch:
    """As `batch.take`, which would copy a list of ids one id at a time, through an index of each."""
    indices = to_arrow(positions)
    return pa.RecordBatch.from_arrays(
        [_take(column, indices) for column in batch.columns], schema=batch.schema
    )


def _take(column: pa.Array, indices: pa.Array) -> pa.Array:
    kind = column.type
    ids = pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)
    if not ids or column.null_count or column.values.null_count:
        return column.take(indices)
    if len(indices) * len(column.values) <= len(column) ** 2:
        # Fewer ids are wanted than there are offsets to convert.
        return column.take(indices)
    # Each row is copied whole, as bytes.
    values, width = to_numpy(column.values), kind.value_type.byte_width
    buffers = [None, pa.py_buffer(to_numpy(column.offsets) * width), pa.py_buffer(values)]
    _, borders, data = pa.Array.from_buffers(pa.large_binary(), len(column), buffers).take(indices).buffers()
    offsets = np.frombuffer(borders, np.int64, len(indices) + 1) // width
    taken = to_arrow(np.frombuffer(data, values.dtype, offsets[-1]))
    return pa.LargeListArray.from_arrays(to_arrow(offsets), taken, type=kind)


def restore_order(parts: Sequence[pa.RecordBatch], positions: Sequence[Ints]) -> pa.RecordBatch:
    """The rows of `parts`, each moved to its entry of `positions`."""
    if len(parts) == 1:
        return parts[0]
    joined = np.concatenate(positions)
    order = np.empty_like(joined)
    order[joined] = np.arange(len(joined))
    return take_rows(pa.concat_batches(parts), order)


class Split:
    """Shards are mapped on first use. Reading takes no lock and writes nothing."""

    def __init__(self, root: Path, name: str, info: SplitInfo, kind: Kind) -> None:
        self.root, self.name, self.info, self.kind = root, name, info, kind
        self.starts = offsets_of([shard.rows for shard in info.shards])
        self._mapped: dict[int, pa.RecordBatch] = {}
        self._lists: dict[tuple[int, str], tuple[Array, memoryview]] = {}

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": {}, "_lists": {}}

    @cached_property
    def schema(self) -> pa.Schema:
        return self.shard(0).schema

    def shard(self, number: int) -> pa.RecordBatch:
        """One shard as it is stored."""
        batch = self._mapped.get(number)
        if batch is None:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.clear()
                self._lists.clear()
            batch = self._mapped[number] = read_arrow(self.root / self.info.shards[number].file)
        return batch

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The shard of each row, and its position there."""
        shards = np.searchsorted(self.starts, rows, side="right") - 1
        return shards, rows - self.starts[shards]

    def column(self, name: str) -> Array:
        """A numeric column, whole. It touches no token."""
        return np.concatenate([to_numpy(self.shard(n)[name]) for n in range(len(self.info.shards))])

    def token_counts(self) -> Array:
        """The tokens of each row, on both sides of a pair."""
        if self.kind == "pairs":
            return np.asarray(self.column("trained_length") + 2 * self.column("prompt_length"))
        return self.column("length")

    def sources(self) -> tuple[list[str], Array]:
        """The sorted names of a mixture's sources, and each row's position among them."""
        codes: dict[str, int] = {}
        parts = []
        for number in range(len(self.info.shards)):
            encoded = self.shard(number)["source"].dictionary_encode()
            known = [codes.setdefault(name, len(codes)) for name in encoded.dictionary.to_pylist()]
            parts.append(np.array(known, np.min_scalar_type(len(codes)))[to_numpy(encoded.indices)])
        names = sorted(codes)
        ranks = np.argsort([codes[name] for name in names]).astype(np.min_scalar_type(len(codes)))
        return names, ranks[np.concatenate(parts)]

    def views(self, name: str, rows: Ints) -> list[Array]:
        """Each row's values in a column of integer lists, with no copy. Quick for a few rows."""
        # Memory views give plain ints, which index much faster than NumPy's.
        found, starts = [], self.starts.data
        for row in rows.tolist():
            shard = bisect_right(starts, row) - 1
            lists = self._lists.get((shard, name))
            if lists is None:
                ragged = Ragged.from_arrow(self.shard(shard)[name])
                lists = self._lists[shard, name] = ragged.values, ragged.offsets.data
            values, offsets = lists
            position = row - starts[shard]
            found.append(values[offsets[position] : offsets[position + 1]])
        return found

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """`rows`, in that order. Quick for many rows."""
        names = list(self.schema.names if columns is None else columns)
        shards, within = self.locate(rows)
        found = list(groups(shards)) or [(0, np.empty(0, np.int64))]
        if 0 < len(rows) < _ROWS_WORTH_A_TAKE * len(found):
            selected = {shard: self.shard(shard).select(names) for shard, _ in found}
            places = zip(shards.tolist(), within.tolist(), strict=True)
            return pa.concat_batches([selected[shard].slice(position, 1) for shard, position in places])
        parts = [take_rows(self.shard(shard).select(names), within[at]) for shard, at in found]
        return restore_order(parts, [at for _, at in found])

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """All rows in order, in batches of bounded size."""
        for shard in self.info.shards:
            batch = read_arrow(self.root / shard.file)
            yield batch if columns is None else batch.select(list(columns))

    def origin(self, row: int) -> tuple[int, int] | None:
        """The input that a tokenized row came from, and its line or row there, counted from 1."""
        number, position = (int(found[0]) for found in self.locate(np.array([row])))
        shard = self.info.shards[number]
        origins = read_origins(self.root / shard.file)
        return None if origins is None or shard.input is None else (shard.input, int(origins[position]))
