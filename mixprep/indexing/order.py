"""The order in which an epoch meets the rows, before a strategy groups them into steps."""

from collections.abc import Iterator

import numpy as np

from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.split import groups
from mixprep.hashing import permutation, stream
from mixprep.indexing.row_table import RowTable
from mixprep.ragged import Array, Ints, offsets_of, ranges

# Whole columns are worked through in chunks of this many rows, so that no temporary is as long as they are.
CHUNK_ROWS = 1 << 20


def stage_order(table: RowTable, options: IndexOptions, epoch: int, stage: int) -> Array:
    """The rows of one stage, each once. Epochs and stages count from 1."""
    start, stop = table.borders[stage - 1], table.borders[stage]
    dtype = np.int32 if len(table) < 1 << 31 else np.int64
    name = (options.seed, "index", epoch, stage)
    if table.sources is None:
        if options.shard_window:
            return _shuffle_shards(table.shard_starts, options.shard_window, stream(*name), dtype)
        order: Array = permutation(stream(*name), stop - start).astype(dtype)
        order += start
        return order
    # A mixture is shuffled already, and its ratios are most exact in its own order, so seed 0 starts with it.
    if (options.seed, epoch) == (0, 1):
        order = np.arange(start, stop, dtype=dtype)
    else:
        order = _shuffle_within_sources(table, stage, options.shard_window, name, dtype)
    if options.even_sources:
        spread_sources(order, table)
    return order


def _shuffle_shards(shard_starts: Ints, window: int, key: int, dtype: type) -> Array:
    """The shards in a random order, with the rows of each `window` of them shuffled together."""
    shards, sizes = permutation(stream(key, "shards"), len(shard_starts) - 1), np.diff(shard_starts)
    parts: list[Array] = []
    for first in range(0, len(shards), window):
        some = shards[first : first + window]
        rows = ranges(shard_starts[some], sizes[some])
        parts.append(rows[permutation(stream(key, first), len(rows))].astype(dtype))
    return np.concatenate(parts)


def _shuffle_within_sources(
    table: RowTable, stage: int, shard_window: int | None, name: tuple[int | str, ...], dtype: type
) -> Array:
    """Each row swaps places only with rows of its own source, which keeps the pattern of sources.

    Each pass over a source is shuffled alone, so that no row comes twice before all have come once.
    """
    assert table.sources is not None
    start, stop = table.borders[stage - 1], table.borders[stage]
    earlier = _count_keys(table.sources[:start], len(table.source_names))
    by_source = _grouped(
        table.sources[start:stop], np.arange(start, stop, dtype=dtype), len(table.source_names)
    )
    for source, rows in enumerate(by_source):
        if table.passes[source].ordered:
            continue
        cuts = table.passes[source].ends(earlier[source], earlier[source] + len(rows)) - earlier[source]
        if shard_window:
            window_starts = table.shard_starts[:-1:shard_window].astype(rows.dtype)
            cuts = np.union1d(cuts, rows.searchsorted(window_starts))
        for number, part in enumerate(np.split(rows, cuts)):
            _shuffle(part, stream(*name, table.source_names[source], number))
    # Only now, when the permutations have given their memory back.
    order: Array = np.empty(stop - start, dtype)
    for places, sources in zip(_chunks(order), _chunks(table.sources[start:stop]), strict=True):
        for source, at in groups(sources):
            places[at], by_source[source] = np.split(by_source[source], [len(at)])
    return order


def _shuffle(rows: Array, key: int) -> None:
    """As `rows[:] = rows[permutation]`, with no third array."""
    shuffled = permutation(key, len(rows))
    for some in _chunks(shuffled):
        some[:] = rows[some]
    rows[:] = shuffled


def _chunks(column: Array) -> list[Array]:
    return [column[start : start + CHUNK_ROWS] for start in range(0, len(column), CHUNK_ROWS)]


def _count_keys(keys: Array, count: int) -> Ints:
    return sum((np.bincount(some, minlength=count) for some in _chunks(keys)), np.zeros(count, np.int64))


def _grouped(keys: Array, rows: Array, count: int) -> list[Array]:
    """For each of `count` keys, those of `rows` that have it, in their order."""
    offsets = offsets_of(_count_keys(keys, count))
    grouped, filled = np.empty_like(rows), offsets[:-1].copy()
    for some_keys, some_rows in zip(_chunks(keys), _chunks(rows), strict=True):
        for key, at in groups(some_keys):
            grouped[filled[key] : filled[key] + len(at)] = some_rows[at]
            filled[key] += len(at)
    return np.split(grouped, offsets[1:-1])


def spread_sources(rows: Array, table: RowTable) -> None:
    """Reorders `rows` so that any stretch of them holds the ratios of all, to within a row of each source.

    Each source keeps its own order. A row that lies 30% through its source goes 30% through the result.
    """
    sources, count, parts = table.sources, len(table.source_names), _chunks(rows)
    assert sources is not None
    totals = np.zeros(count)
    for some in parts:
        totals += np.bincount(sources[some], np.maximum(table.amounts[some], 1), count)

    def progress(runs: list[Array]) -> Iterator[Array]:
        """How far through its source each row lies, for runs that follow each other."""
        done = np.zeros(count, np.int64)
        for run in runs:
            found, sizes = np.empty(len(run)), np.maximum(table.amounts[run], 1)
            for source, at in groups(sources[run]):
                ends = done[source] + np.cumsum(sizes[at], dtype=np.int64)
                found[at], done[source] = (ends - sizes[at] / 2) / totals[source], ends[-1]
            yield found

    if len(parts) > 1:
        # Rows go first to their part of the result, so that only one part is sorted at a time.
        small = np.min_scalar_type(len(parts))
        places = np.concatenate([(found * len(parts)).astype(small) for found in progress(parts)])
        parts = _grouped(places, rows, len(parts))
    start = 0
    for part, found in zip(parts, progress(parts), strict=True):
        rows[start : start + len(part)] = part[np.argsort(found, kind="stable")]
        start += len(part)


def first_pass_ends(table: RowTable, order: Array, stage: int) -> list[int]:
    """The places in `order` across which rows must not be regrouped.

    A mixture that goes on `after` a run starts each source with the rows which that run hasn't seen. These
    must all be trained on before the first row that it has seen.
    """
    if table.sources is None or not any(passes.first for passes in table.passes):
        return []
    used = _count_keys(table.sources[: table.borders[stage - 1]], len(table.source_names))
    earlier, found = used.copy(), set[int]()
    for number, some in enumerate(_chunks(order)):
        for source, at in groups(table.sources[some]):
            ends = np.cumsum(table.passes[source].first, dtype=np.int64)
            ends = ends[(ends > earlier[source]) & (ends >= used[source])] - used[source]
            found.update((number * CHUNK_ROWS + at[ends[ends < len(at)]]).tolist())
            used[source] += len(at)
    return sorted(found)
