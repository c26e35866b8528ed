"""Which rows of each source may be trained on: `where`, then `dedup`, then `holdout`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import floor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.arrow_types import from_arrow
from mixprep.dataset.identity import Hashes, hash_columns, hash_values
from mixprep.dataset.split import Split
from mixprep.errors import DataError
from mixprep.hashing import scramble, stream
from mixprep.inputs.rows import lookup
from mixprep.mixing.config.keys import MixConfig, show
from mixprep.mixing.prepared import MixSource, SourceSplit, find_column, require_column
from mixprep.progress import log

Mask = NDArray[np.bool_]


@dataclass
class RowSelection:
    """A source's train rows. Each is usable, held out, or counted in `dropped`."""

    source: MixSource
    usable: Mask
    held: Mask
    dropped: dict[str, int] = field(default_factory=dict)

    @cached_property
    def contents(self) -> Hashes:
        return _contents(self.source.train)

    @cached_property
    def groups(self) -> Hashes:
        """Equal for rows that must stay on one side of the holdout."""
        if (name := self.source.config.holdout_by) is None:
            return self.contents
        texts = _texts(self.source.train.split, name, self.source.name, "holdout_by")
        hashes = np.concatenate([hash_values(column) for column in texts])
        if missing := np.count_nonzero(hashes == 0):
            problem = f"{missing:,} of the {len(hashes):,} rows of {self.source.name!r} have no {name}"
            if missing == len(hashes):
                raise DataError(f"{problem}. Check holdout_by.")
            log.warning(f"{problem}. Each is held out, or not, by its own content.")
        return np.where(hashes == 0, self.contents, hashes)

    def drop(self, rows: Mask, reason: str) -> None:
        self.dropped[reason] = int(np.count_nonzero(rows & self.usable))
        self.usable &= ~rows


def filter_rows(config: MixConfig, sources: Sequence[MixSource]) -> list[RowSelection]:
    pools = [
        RowSelection(s, np.ones(len(s.train.split), bool), np.zeros(len(s.train.split), bool))
        for s in sources
    ]
    for pool in pools:
        if pool.source.where:
            pool.drop(~matching(pool.source, pool.source.train), "where")
    carried = [_contents(part)[matching(s, part)] for s in sources for part in s.carried]
    evaluated = np.concatenate([np.empty(0, np.uint64), *carried])
    if config.dedup:
        # A source that gives nothing must not take rows from one that does.
        _dedup(sorted(pools, key=lambda pool: config.is_idle(pool.source.config)), evaluated)
    elif len(evaluated):
        _warn_of_overlap(pools, evaluated)
    if any(source.config.holdout for source in sources):
        _hold_out(pools)
    for pool in pools:
        # The hashes take 8 bytes a row, and are not needed again.
        vars(pool).pop("contents", None)
        vars(pool).pop("groups", None)
    return pools


def _contents(part: SourceSplit) -> Hashes:
    if part.split.kind != "raw":
        return part.split.column("row_hash")
    batches = part.view().batches()
    return np.concatenate([hash_columns(dict(zip(b.schema.names, b, strict=True)), len(b)) for b in batches])


def _as_text(value: Any) -> str | None:
    return (
        value if value is None or isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    )


def _texts(split: Split, name: str, source: str, key: str) -> Iterator[pa.Array]:
    """A column, or a field within one, as text: so it compares alike however each source stores it."""
    outer, inner = (name, "") if find_column(split.schema, name) else name.partition(".")[::2]
    stored = require_column(split.schema, outer, f"{key} of source {source!r}")
    for batch in split.batches([stored]):
        column = batch[stored]
        if not inner and column.type in (pa.string(), pa.large_string(), pa.int64(), pa.int32()):
            yield column.cast(pa.large_string())
            continue
        values = from_arrow(column)
        if inner:
            values = [lookup(value, inner) if isinstance(value, dict) else None for value in values]
        yield pa.array([_as_text(value) for value in values], pa.large_string())


def matching(source: MixSource, part: SourceSplit) -> Mask:
    """The rows of `part` that pass the `where` of a prepared source."""
    passed = np.ones(len(part.split), bool)
    for name, values in source.where.items():
        wanted = hash_values(pa.array([_as_text(value) for value in values], pa.large_string()))
        found = [hash_values(column) for column in _texts(part.split, name, source.name, "where")]
        passed &= _among(np.concatenate(found), wanted)
    return passed


def _among(hashes: Hashes, others: Hashes) -> Mask:
    """As `np.isin`, without sorting `hashes`: a table of their low bits rules out nearly all."""
    low = np.uint64((1 << min(len(others).bit_length() + 5, 28)) - 1)
    table = np.zeros(int(low) + 1, bool)
    table[(others & low).view(np.int64)] = True
    found: Mask = table[(hashes & low).view(np.int64)]
    found[found] = np.isin(hashes[found], others)
    return found


def _dedup(pools: Sequence[RowSelection], evaluated: Hashes) -> None:
    """Keeps the first of equal rows. The carried splits come first, and stay whole."""
    hashes = np.concatenate([evaluated, *(pool.contents[pool.usable] for pool in pools)])
    ordered = np.sort(hashes)
    suspects = np.flatnonzero(_among(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    repeated = np.zeros(len(hashes), bool)
    repeated[suspects] = True
    repeated[suspects[np.unique(hashes[suspects], return_index=True)[1]]] = False
    start = len(evaluated)
    for pool in pools:
        rows, stop = np.zeros(len(pool.usable), bool), start + int(np.count_nonzero(pool.usable))
        rows[pool.usable] = repeated[start:stop]
        pool.drop(rows, "duplicate")
        start = stop


def _warn_of_overlap(pools: Sequence[RowSelection], evaluated: Hashes) -> None:
    for pool in pools:
        if count := np.count_nonzero(_among(pool.contents, evaluated) & pool.usable):
            log.warning(
                f"{count:,} train rows of {pool.source.name!r} are also in a validation or test split. "
                "dedup: true drops them from train."
            )


def _hold_out(pools: Sequence[RowSelection]) -> None:
    """Each source holds out its share, by the lowest hashes. Rows that are equal to those then follow."""
    for pool in pools:
        share, rows = pool.source.config.holdout, np.count_nonzero(pool.usable)
        if share and rows > 1:
            keys, rank = (
                scramble(pool.groups ^ np.uint64(stream("holdout"))),
                max(floor(share * int(rows)), 1) - 1,
            )
            pool.held = pool.usable & (keys <= np.partition(keys[pool.usable], rank)[rank])
    count = -1
    while count < (count := sum(int(np.count_nonzero(pool.held)) for pool in pools)):
        contents = np.concatenate([pool.contents[pool.held] for pool in pools])
        groups = np.concatenate([pool.groups[pool.held] for pool in pools])
        for pool in pools:
            pool.held |= pool.usable & _among(pool.contents, contents)
            if pool.source.config.holdout_by:
                pool.held |= pool.usable & _among(pool.groups, groups)
    for pool in pools:
        pool.usable &= ~pool.held
        if pool.held.any() and not pool.usable.any():
            config = pool.source.config
            raise DataError(
                f"holdout {show(config.holdout)} leaves no row of {config.name!r} to train on: each shares "
                f"its {config.holdout_by or 'content'} with a row that is held out. Add distinct rows."
            )
