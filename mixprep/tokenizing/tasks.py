"""Cutting a plan into tasks, and the job that turns each task into committed shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from mixprep.dataset.manifest import Shard
from mixprep.dataset.shards import write_shard
from mixprep.encoding.encoder import Encoder
from mixprep.inputs.pieces import Piece, pieces_of
from mixprep.inputs.rows import Chunk
from mixprep.progress import log, track
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks, worker_count
from mixprep.storage.output import StagingDir
from mixprep.tokenizing.convert import Converted, Converter
from mixprep.tokenizing.drop_checks import where_columns
from mixprep.tokenizing.outcome import Outcome, encode_rejects
from mixprep.tokenizing.passthrough import unify_schemas
from mixprep.tokenizing.planning import TokenizePlan, TokenizeSetup


@dataclass(frozen=True)
class ChunkTask:
    input: int
    number: int
    """The piece's position in its input."""
    piece: Piece
    size: int
    chunk: tuple[int, Chunk] | None = None
    """One chunk that the driver has cut, with its position. None leaves the whole piece to the worker."""


@dataclass(frozen=True)
class ChunkResult:
    """What one chunk gave to one split."""

    input: int
    outcome: Outcome
    filtered: bool
    """Whether `where` was applied."""
    shard: Shard | None = None
    kept_schema: bytes = b""
    rejects_file: str | None = None
    """Its part of rejects.jsonl, among the work records. Bad rows could fill the driver's memory."""

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.kept_schema))


@dataclass(frozen=True)
class TaskResult:
    chunks: list[ChunkResult]
    size: int
    reused: int
    """How many shards an earlier run had finished."""


@dataclass(frozen=True)
class TokenizeJob:
    """A chunk that has been written is written again only if it doesn't agree with the last two fields."""

    setup: TokenizeSetup
    staging: StagingDir
    fast: bool
    unfiltered: frozenset[str] | None = None
    """The inputs' splits that `where` doesn't apply to, once that is known."""
    schema: pa.Schema | None = None
    """The types of the kept columns, once they are settled."""

    @cached_property
    def _converter(self) -> Converter:
        return Converter(self.setup, self.fast)

    def load_encoder(self) -> None:
        if self.setup.spec:
            Encoder(self.setup.spec, self.fast).load()

    def __call__(self, task: ChunkTask) -> TaskResult:
        results, reused = [], 0
        filtered = task.piece.file.split not in (self.unfiltered or ())
        for number, chunk in self._chunks(task):
            label = f"{task.input:05}-{task.number:05}-{number:05}"
            found = self.staging.finished(label, list[ChunkResult])
            if found is not None and all(self._stands(result, filtered) for result in found):
                reused += sum(result.shard is not None for result in found)
            else:
                found = self._write(label, task, chunk, filtered)
            results += found
        return TaskResult(results, task.size, reused)

    def _stands(self, result: ChunkResult, filtered: bool) -> bool:
        if self.unfiltered is not None and result.filtered != filtered:
            return False
        return result.shard is None or self.schema is None or result.schema == self.schema

    def _chunks(self, task: ChunkTask) -> Iterator[tuple[int, Chunk]]:
        if task.chunk:
            return iter([task.chunk])
        return enumerate(chunk for chunk, _ in task.piece.chunks(self.setup.reading))

    def _write(self, label: str, task: ChunkTask, chunk: Chunk, filtered: bool) -> list[ChunkResult]:
        by_split = self._converter(
            chunk.parse(self.setup.reading), task.piece, self.schema, filtered=filtered
        )
        results = [self._write_split(label, task.input, converted, filtered) for converted in by_split]
        self.staging.commit(
            label, results, {each.shard.file: each.shard.bytes for each in results if each.shard}
        )
        return results

    def _write_split(self, label: str, input: int, converted: Converted, filtered: bool) -> ChunkResult:
        recipe, split, rows = self._converter.recipe, converted.outcome.split, converted.rows
        result = ChunkResult(input, converted.outcome, filtered)
        if converted.rejects:
            name = f"{label}-{split}.rejects"
            self.staging.records.write(name, [encode_rejects(converted.rejects)])
            result = replace(result, rejects_file=name)
        if rows is None:
            return result
        shard = write_shard(
            self.staging.data,
            split,
            label,
            rows.batch,
            recipe.kind if recipe else "raw",
            input=input,
            origins=rows.lines,
            documents=rows.documents,
            side_columns=rows.side_columns,
        )
        return replace(result, shard=shard, kept_schema=rows.kept_schema.serialize().to_pybytes())


def write_shards(plan: TokenizePlan, staging: StagingDir, fast: bool, run: RunOptions) -> list[ChunkResult]:
    """Writes every chunk, and then again those that turn out to need what only all chunks can tell."""
    job = TokenizeJob(plan.setup, staging, fast)
    results, reused = _run(plan, job, run, "tokenize" if plan.spec else "read")
    if reused:
        log.info(f"kept {reused} finished shard(s) of an earlier run")
    job = replace(job, unfiltered=_splits_without_where_columns(plan, results))
    if job.unfiltered:
        results, _ = _run(plan, job, run, f"keep {', '.join(sorted(job.unfiltered))} whole")
    schemas = {result.kept_schema: result.schema for result in results if result.shard}.values()
    settled = unify_schemas(schemas)
    if any(schema != settled for schema in schemas):
        results, _ = _run(plan, replace(job, schema=settled), run, "give kept columns one type")
    return results


def _splits_without_where_columns(plan: TokenizePlan, results: Sequence[ChunkResult]) -> frozenset[str]:
    """A test set seldom has the scores by which train rows are chosen, and must not vanish for that."""
    outcomes: dict[str, list[Outcome]] = {}
    for result in results if plan.setup.where else ():
        if result.outcome.columns:
            outcomes.setdefault(plan.inputs[result.input].file.split, []).append(result.outcome)
    lacking = {
        split
        for split, found in outcomes.items()
        if plan.setup.where.missing(where_columns(plan.setup, found))
    }
    return frozenset() if "train" in lacking or lacking == set(outcomes) else frozenset(lacking)


def _run(plan: TokenizePlan, job: TokenizeJob, run: RunOptions, what: str) -> tuple[list[ChunkResult], int]:
    results, reused, bad, read, first_bad = [], 0, 0, 0, None
    with track(what, sum(scanned.size for scanned in plan.inputs), "bytes") as advance:
        for done in run_tasks(job, _tasks(plan, run), run, before_fork=job.load_encoder):
            for outcome in (result.outcome for result in done.chunks):
                bad, read = bad + outcome.tally.dropped.get("bad_row", 0), read + outcome.tally.rows_read
                first_bad = first_bad or outcome.first_reject
            plan.setup.reading.stop_if_hopeless(bad, read - bad, first_bad)
            results += done.chunks
            reused += done.reused
            advance(done.size)
    return results, reused


def _tasks(plan: TokenizePlan, run: RunOptions) -> Iterator[ChunkTask]:
    """Whole pieces where there are enough of them. Otherwise the driver cuts chunks for the workers."""
    reading = plan.setup.reading
    pieces = [list(pieces_of(scanned, reading)) for scanned in plan.inputs]
    on_ray, fair_share = run.executor == "ray", sum(s.size for s in plan.inputs) / (4 * worker_count(run))
    # On a cluster the driver would be the bottleneck, so it cuts only a lone piece.
    all_whole = on_ray and sum(map(len, pieces)) > 1
    for position, (scanned, its_pieces) in enumerate(zip(plan.inputs, pieces, strict=True)):
        for number, piece in enumerate(its_pieces):
            whole = all_whole or piece.is_one_chunk or piece.size <= fair_share
            if whole and not (on_ray and scanned.only_here):
                yield ChunkTask(position, number, piece, piece.size)
            else:
                for index, (chunk, size) in enumerate(piece.chunks(reading)):
                    yield ChunkTask(position, number, piece, size, (index, chunk))
