"""The rows of every split of a mixture, and how they are cut into shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mixprep.mixing.arranging import Arrangement, Layout
from mixprep.mixing.columns import OWN_COLUMNS
from mixprep.mixing.filtering import Pool, matching
from mixprep.mixing.parts import Part, Source
from mixprep.ragged import Array
from mixprep.store.columns import TOKEN_COLUMNS
from mixprep.store.linked import shared_schema
from mixprep.store.taking import groups

SHARD_BYTES = 1 << 25
_SCALAR_BYTES = 32


@dataclass(frozen=True)
class Task:
    """One shard: for each `i`, row `rows[i]` of part `part_of[i]`."""

    split: str
    number: int
    part_of: Array
    rows: Array


@dataclass(frozen=True)
class Contents:
    parts: list[tuple[Source, Part]]
    """First each source's train part, in config order; then the carried ones."""
    splits: dict[str, Layout]
    """Each counts in `parts`."""

    @cached_property
    def schema(self) -> pa.Schema:
        """Of all splits, less `source` and `source_row`."""
        views = [part.view() for _, part in self.parts]
        sizes = [tokenizer.size for s, _ in self.parts if (tokenizer := s.dataset.manifest.tokenizer)]
        return shared_schema(views, max(sizes)) if sizes else views[0].schema

    def tasks(self, *, materialize: bool) -> Iterator[Task]:
        """Shards of about `SHARD_BYTES`. Their borders depend on the rows alone."""
        token_bytes = _token_bytes(self.schema) if materialize and self.parts[0][1].split.kind != "raw" else 0
        row_bytes = [_SCALAR_BYTES + _other_bytes(part) for _, part in self.parts]
        for split, layout in self.splits.items():
            number = 0
            for part_of, rows, members in _windows(layout, SHARD_BYTES // _SCALAR_BYTES):
                sizes = np.empty(len(rows), np.int64)
                for part, at in members:
                    tokens = self.parts[part][1].tokens[rows[at]].astype(np.int64) if token_bytes else 0
                    sizes[at] = row_bytes[part] + token_bytes * tokens
                for start, stop in pairwise(_borders(sizes)):
                    yield Task(split, number, part_of[start:stop], rows[start:stop])
                    number += 1


def gather_contents(pools: Sequence[Pool], arrangement: Arrangement) -> Contents:
    sources = [pool.source for pool in pools]
    parts = [(source, source.train) for source in sources]
    parts += [(source, part) for source in sources for part in source.carried]
    # The rows of each other split, by part.
    found = {
        "validation": {number: np.flatnonzero(pool.held) for number, pool in enumerate(pools)},
        "test": dict(enumerate(arrangement.test)),
    }
    for number in range(len(sources), len(parts)):
        source, part = parts[number]
        found.setdefault(part.target, {})[number] = np.flatnonzero(matching(source, part))
    splits, nothing = {"train": arrangement.train}, np.empty(0, np.uint8)
    for name, rows in found.items():
        if any(len(taken) for taken in rows.values()):
            splits[name] = Layout.end_to_end([rows.get(number, nothing) for number in range(len(parts))])
    return Contents(parts, splits)


def _windows(layout: Layout, size: int) -> Iterator[tuple[Array, Array, list[tuple[int, Array]]]]:
    """Runs of positions: their parts, their row numbers, and the positions of each part."""
    used = [0] * len(layout.rows)
    kind = np.min_scalar_type(max(int(rows.max(initial=0)) for rows in layout.rows))
    for start in range(0, len(layout.part_of), size):
        part_of = layout.part_of[start : start + size]
        rows, members = np.empty(len(part_of), kind), list(groups(part_of))
        for part, at in members:
            rows[at] = layout.rows[part][used[part] : used[part] + len(at)]
            used[part] += len(at)
        yield part_of, rows, members


def _borders(sizes: Array) -> list[int]:
    ends = np.cumsum(sizes)
    shards = -(-int(ends[-1]) // SHARD_BYTES)
    cuts = np.searchsorted(ends, np.arange(1, shards) * (int(ends[-1]) // shards), side="right")
    return sorted({0, *cuts.tolist(), len(sizes)})


def _token_bytes(schema: pa.Schema) -> int:
    """For one token. A pair's tokens count both sides already."""
    names = [name for name in TOKEN_COLUMNS if name in schema.names and name != "rejected_ids"]
    return sum(schema.field(name).type.value_type.byte_width for name in names)


def _other_bytes(part: Part) -> int:
    """About what a row holds in kept columns."""
    split, stored = part.split, sum(shard.bytes for shard in part.split.info.shards)
    if split.kind == "raw":
        return stored // len(split)
    if set(part.columns) <= set(OWN_COLUMNS):
        return 0
    return max(stored - split.info.tokens * _token_bytes(split.schema), 0) // len(split)
