"""Writing a mixture: its rows, in shards that each commit alone, and the files that account for them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import cast

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.identity import hash_batch, identity_of
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.ledger import Texts, entries, ledger_files, read_ledger
from mixprep.dataset.manifest import Shard, SplitInfo
from mixprep.dataset.origins import ORIGINS, Tracer, encode_origins
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.dataset.split import StoredSplit, check_shards, groups
from mixprep.dataset.views import LINK, View, gather, gather_keys, shared_schema
from mixprep.filtering.texts import SplitAddress
from mixprep.mixing.bundles import IN_PLACE, Bundles, Pieces, Rows
from mixprep.mixing.order import RowOrder
from mixprep.mixing.prepared import OWN_COLUMNS, MixSource, SourceSplit
from mixprep.mixing.selection import RowSelection
from mixprep.progress import track
from mixprep.ragged import Array, Ints, take_texts, to_arrow, to_numpy
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, run_tasks
from mixprep.storage.output import StagingDir

SHARD_BYTES = 1 << 25
_SCALAR_BYTES = 32

# Starting a pool costs more than writing this many shards.
_FEW_SHARDS = 3
# Until it is compressed, an entry of the ledger takes a few hundred bytes, so this many are made at a time.
_LEDGER_BATCH = 1 << 14


@dataclass(frozen=True)
class ShardPlan:
    """One shard: for each `i`, row `rows[i]` of part `part_of[i]`."""

    split: str
    number: int
    part_of: Array
    rows: Array

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number:05}"


@dataclass(frozen=True)
class Contents:
    parts: list[tuple[MixSource, SourceSplit]]
    """First each source's train part, in config order; then the carried ones."""
    splits: dict[str, RowOrder]
    """The order of each split, whose part numbers are positions in `parts`."""

    @cached_property
    def distinct(self) -> tuple[list[tuple[MixSource, SourceSplit]], Array]:
        """The distinct splits among `parts`, and each part's position among them.

        The sources that one entry expands to are parts of their own, and share one split.
        """
        found: dict[int, tuple[MixSource, SourceSplit]] = {}
        for source, part in self.parts:
            found.setdefault(id(part), (source, part))
        positions = {key: position for position, key in enumerate(found)}
        position_of = [positions[id(part)] for _, part in self.parts]
        return list(found.values()), np.array(position_of, np.min_scalar_type(len(found)))

    @cached_property
    def schema(self) -> pa.Schema:
        """Of all splits, less `source` and `source_row`."""
        views = [part.view() for _, part in self.distinct[0]]
        sizes = [tokenizer.size for s, _ in self.parts if (tokenizer := s.dataset.manifest.tokenizer)]
        return shared_schema(views, max(sizes)) if sizes else views[0].schema

    def tasks(self, *, materialize: bool) -> Iterator[ShardPlan]:
        """Shards of about `SHARD_BYTES`. Their borders depend on the rows alone."""
        token_bytes = (
            _token_bytes(self.schema) if materialize and self.parts[0][1].split.kind.has_tokens else 0
        )
        row_bytes = [_SCALAR_BYTES + _other_bytes(part) for _, part in self.parts]
        for split, order in self.splits.items():
            number, row_type = 0, np.min_scalar_type(max(int(rows.max(initial=0)) for rows in order.rows))
            for window, members in order.windows(SHARD_BYTES // _SCALAR_BYTES):
                part_of = order.part_of[window]
                rows, sizes = np.empty(len(part_of), row_type), np.empty(len(part_of), np.int64)
                for part, at, own in members:
                    tokens = self.parts[part][1].tokens[own].astype(np.int64) if token_bytes else 0
                    rows[at], sizes[at] = own, row_bytes[part] + token_bytes * tokens
                for start, stop in pairwise(_borders(sizes)):
                    yield ShardPlan(split, number, part_of[start:stop], rows[start:stop])
                    number += 1


def _borders(sizes: Array) -> list[int]:
    """Where to cut rows of these sizes into shards of about equal size."""
    ends = np.cumsum(sizes)
    shards = -(-int(ends[-1]) // SHARD_BYTES)
    cuts = np.searchsorted(ends, np.arange(1, shards) * (int(ends[-1]) // shards), side="right")
    return sorted({0, *cuts.tolist(), len(sizes)})


def _token_bytes(schema: pa.Schema) -> int:
    """For one token. A pair's tokens count both sides already."""
    names = [name for name in TOKEN_COLUMNS if name in schema.names and name != "rejected_ids"]
    return sum(schema.field(name).type.value_type.byte_width for name in names)


def _other_bytes(part: SourceSplit) -> int:
    """About what a row holds in kept columns."""
    split, stored = part.split, sum(shard.bytes for shard in part.split.info.shards)
    if not split.kind.has_tokens:
        return stored // len(split)
    if set(part.columns) <= set(OWN_COLUMNS):
        return 0
    return max(stored - split.info.tokens * _token_bytes(split.schema), 0) // len(split)


@dataclass(frozen=True)
class Written:
    split: str
    shard: Shard
    content: str
    """The hash of the rows as a reader gets them, which for an unmaterialized shard is not what it stores."""


@dataclass(frozen=True)
class _Range:
    """Consecutive shards, which one task writes."""

    plans: list[ShardPlan]
    pieces: Pieces | None = None
    """Where the first pass has put their rows from stores."""


class _RowGatherer:
    """Builds the rows of planned shards. It can be sent to a worker, which opens the sources again."""

    def __init__(self, contents: Contents, *, with_tokens: bool) -> None:
        distinct, self._view_of = contents.distinct
        self.kind: RowKind = distinct[0][1].split.kind
        self._names = [source.name for source, _ in contents.parts]
        self._addresses = [
            (SplitAddress.of(source.name, source.dataset, part.split), part.columns, part.schema)
            for source, part in distinct
        ]
        left_out = () if with_tokens or not self.kind.has_tokens else TOKEN_COLUMNS
        self._schema = pa.schema([field for field in contents.schema if field.name not in left_out])
        self._views = {number: part.view() for number, (_, part) in enumerate(distinct)}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_views": {}}

    def _view(self, number: int) -> View:
        if number not in self._views:
            address, names, schema = self._addresses[number]
            self._views[number] = View(address.open(), names, schema)
        return self._views[number]

    def __call__(
        self, plan: ShardPlan, *, with_keys: bool, bundled: tuple[StoredSplit, Ints] | None = None
    ) -> ShardRows:
        """`bundled` has the rows that come from bundles, and for each row of the plan its number there."""
        source_rows, view_of = plan.rows.astype(np.int64), self._view_of[plan.part_of]
        held, rows = {}, source_rows
        if bundled:
            is_bundled, own = bundled[1] != IN_PLACE, len(self._addresses)
            held = {own: View(bundled[0], {name: name for name in self._schema.names})}
            view_of, rows = np.where(is_bundled, own, view_of), np.where(is_bundled, bundled[1], rows)
        is_used = np.bincount(view_of) > 0
        views = [held[n] if n in held else self._view(n) for n in np.flatnonzero(is_used).tolist()]
        view_of = (np.cumsum(is_used) - 1).astype(view_of.dtype).take(view_of)
        batch = gather(views, view_of, rows, self._schema)
        names = take_texts(self._names, plan.part_of)
        batch = batch.append_column("source", names).append_column("source_row", to_arrow(source_rows))
        splits = [cast(StoredSplit, view.split) for view in views]
        return ShardRows(batch, gather_keys(splits, view_of, rows) if with_keys else None)


@dataclass(frozen=True)
class _ShardWriter:
    rows_of: _RowGatherer
    staging: StagingDir
    materialize: bool

    def __call__(self, task: _Range) -> list[Written]:
        finished = [self.staging.finished(plan.name, Written) for plan in task.plans]
        fetched = task.pieces.fetch(self.rows_of.kind) if task.pieces and not all(finished) else None
        results, start = [], 0
        for plan, written in zip(task.plans, finished, strict=True):
            own = slice(start, start := start + len(plan.rows))
            results.append(written or self._write(plan, fetched and (fetched[0], fetched[1][own])))
        return results

    def _write(self, plan: ShardPlan, bundled: tuple[StoredSplit, Ints] | None) -> Written:
        # An unmaterialized mixture gets its keys, as it does its tokens, from its sources.
        rows = stored = self.rows_of(plan, with_keys=self.materialize, bundled=bundled)
        batch, kind = rows.batch, self.rows_of.kind
        if not self.materialize:
            own = [name for name in batch.schema.names if name in (*SCALAR_COLUMNS, *MIXTURE_COLUMNS)]
            stored = ShardRows(batch.select(own).append_column(LINK, to_arrow(plan.part_of)))
        shard = write_shard(self.staging.data, plan.split, f"{plan.number:05}", stored, kind)
        written = Written(plan.split, shard, shard.content if self.materialize else hash_batch(batch, kind))
        self.staging.commit(plan.name, written, {shard.file: shard.bytes})
        return written


@dataclass(frozen=True)
class _ShardHasher:
    rows_of: _RowGatherer

    def __call__(self, task: _Range) -> list[Written]:
        [plan] = task.plans
        content = hash_batch(self.rows_of(plan, with_keys=False).batch, self.rows_of.kind)
        return [Written(plan.split, Shard("", len(plan.rows), 0, "", content), content)]


def _run(
    job: Callable[[_Range], list[Written]], tasks: Iterator[_Range], contents: Contents, run: RunOptions
) -> list[Written]:
    first = list(islice(tasks, _FEW_SHARDS + 1))
    if sum(len(task.plans) for task in first) <= _FEW_SHARDS:
        run = for_small_job(run)
    results = []
    with track("mix", sum(len(order.part_of) for order in contents.splits.values())) as advance:
        for written in run_tasks(job, chain(first, tasks), run):
            results += written
            advance(sum(each.shard.rows for each in written))
    return results


def _shard_by_shard(contents: Contents, *, materialize: bool) -> Iterator[_Range]:
    return (_Range([plan]) for plan in contents.tasks(materialize=materialize))


def _after_first_pass(staging: StagingDir, contents: Contents, run: RunOptions) -> Iterator[_Range]:
    """The tasks that write a materialized mixture, once the rows from stores are where they can get them."""
    parts, view_of = [part for _, part in contents.distinct[0]], contents.distinct[1]
    taken = (pair for order in contents.splits.values() for pair in zip(view_of, order.rows, strict=False))
    bundles = Bundles(parts, taken)
    check_shards(part.split for part, bundled in zip(parts, bundles.is_bundled, strict=True) if not bundled)
    if not bundles:
        return _shard_by_shard(contents, materialize=True)

    def ranges() -> Iterator[tuple[list[ShardPlan], Rows]]:
        plans = contents.tasks(materialize=True)
        while own := list(islice(plans, max(bundles.task_bytes // SHARD_BYTES, 1))):
            part_of = np.concatenate([plan.part_of for plan in own])
            yield own, (view_of[part_of], np.concatenate([plan.rows for plan in own]))

    written = bundles.write(staging, (rows for _, rows in ranges()), contents.schema, run)
    return (_Range(plans, written(number, rows)) for number, (plans, rows) in enumerate(ranges()))


def write_shards(
    staging: StagingDir, contents: Contents, run: RunOptions, *, materialize: bool
) -> tuple[str, dict[str, list[Shard]]]:
    """Returns the mixture's identity and each split's shards. The work of an unfinished run is kept."""
    tasks = (
        _after_first_pass(staging, contents, run)
        if materialize
        else _shard_by_shard(contents, materialize=False)
    )
    writer = _ShardWriter(_RowGatherer(contents, with_tokens=materialize), staging, materialize)
    written = _run(writer, tasks, contents, run)
    return _identity(written), {
        name: [w.shard for w in written if w.split == name] for name in contents.splits
    }


def identity_of_contents(contents: Contents, run: RunOptions) -> str:
    """The identity that the mixture would have. It reads no tokens, and writes nothing."""
    hasher = _ShardHasher(_RowGatherer(contents, with_tokens=False))
    return _identity(_run(hasher, _shard_by_shard(contents, materialize=False), contents, run))


def _identity(written: Sequence[Written]) -> str:
    """An unmaterialized mixture has the identity of the rows that a reader gets from it."""
    splits: dict[str, SplitInfo] = {}
    for each in written:
        splits.setdefault(each.split, SplitInfo([], Tally())).shards.append(
            replace(each.shard, content=each.content)
        )
    return identity_of(splits)


def mixture_files(selections: Sequence[RowSelection], contents: Contents) -> dict[str, bytes]:
    """The ledger, if any row was dropped, and the rows' origins, by file name."""
    tracers = {id(part): Tracer(source.dataset) for source, part in contents.distinct[0]}
    splits = {
        (source.name, part.split.name): (tracers[id(part)], part.split) for source, part in contents.parts
    }
    ledger = chain.from_iterable(
        chain(_drops_while_tokenizing(selection.source), _drops_while_selecting(selection))
        for selection in selections
    )
    return ledger_files(ledger) | {ORIGINS: encode_origins(splits)}


def _drops_while_tokenizing(source: MixSource) -> Iterator[pa.RecordBatch]:
    """The source's own ledger, for the splits that the mixture uses and under its names."""
    dataset = source.dataset
    # What a mixture has dropped is its own affair, and is not counted again where it is a source.
    if dataset.is_mixture:
        return
    targets = {part.split.name: part.target for part in (source.train, *source.carried)}
    for batch in read_ledger(dataset):
        splits = batch["split"].dictionary_encode()
        for number, at in groups(to_numpy(splits.indices)):
            if target := targets.get(splits.dictionary[number].as_py()):
                own = batch.take(to_arrow(at))
                texts = {name: own[name] for name in ("file", "reason", "detail")}
                yield entries(source=source.name, split=target, line=to_numpy(own["line"]), **texts)


def _drops_while_selecting(selection: RowSelection) -> Iterator[pa.RecordBatch]:
    source = selection.source
    tracer = Tracer(source.dataset)
    for drop in selection.all_drops:
        for start in range(0, len(drop.rows), _LEDGER_BATCH):
            chunk = slice(start, start + _LEDGER_BATCH)
            rows = drop.rows[chunk].astype(np.int64)
            origins = tracer(drop.part.split, rows)
            names: Texts = source.name
            if source.members is not None and drop.part is source.train:
                names = take_texts(source.member_names, source.members[rows])
            yield entries(
                source=names,
                split=drop.part.target,
                file=origins.file_names(source.inputs),
                line=origins.lines,
                reason=drop.reason,
                detail=drop.describe(chunk) if drop.describe else "",
            )
