"""Cutting a plan into tasks, and the job that turns each task into committed shards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from mixprep.dataset.manifest import Shard, Tally
from mixprep.dataset.shards import write_shard
from mixprep.errors import OptionError
from mixprep.inputs.pieces import Piece, pieces_of
from mixprep.inputs.rows import Chunk, fold
from mixprep.progress import log, track
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks, worker_count
from mixprep.storage.output import StagingDir
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.drop_checks import Reject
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

    split: str
    tally: Tally
    rejects: list[Reject]
    shard: Shard | None
    kept_schema: bytes

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.kept_schema))


@dataclass(frozen=True)
class TaskResult:
    parts: list[ChunkResult]
    size: int
    reused: int
    """How many shards an earlier run had finished."""


@dataclass(frozen=True)
class TokenizeJob:
    setup: TokenizeSetup
    staging: StagingDir
    fast: bool
    schema: pa.Schema | None = None
    """The settled types of the kept columns. A shard that has others is written again."""

    @cached_property
    def _converter(self) -> Converter:
        return Converter(self.setup, self.fast)

    def __call__(self, task: ChunkTask) -> TaskResult:
        parts, reused = [], 0
        for number, chunk in self._chunks(task):
            label = f"{task.input:05}-{task.number:05}-{number:05}"
            found = self.staging.finished(label, list[ChunkResult])
            if found is None or any(self.schema not in (None, part.schema) for part in found if part.shard):
                found = self._write(label, task, chunk)
            else:
                reused += sum(part.shard is not None for part in found)
            parts += found
        return TaskResult(parts, task.size, reused)

    def _chunks(self, task: ChunkTask) -> Iterator[tuple[int, Chunk]]:
        if task.chunk:
            return iter([task.chunk])
        return enumerate(chunk for chunk, _ in task.piece.chunks(self.setup.reading))

    def _write(self, label: str, task: ChunkTask, chunk: Chunk) -> list[ChunkResult]:
        recipe, parts = self._converter.recipe, []
        for made in self._converter(chunk.parse(self.setup.reading), task.piece, self.schema):
            part = ChunkResult(
                made.split, made.tally, made.rejects, None, made.kept_schema.serialize().to_pybytes()
            )
            if made.rows is not None:
                kind = recipe.kind if recipe else "raw"
                shard = write_shard(
                    self.staging.data,
                    made.split,
                    label,
                    made.rows,
                    kind,
                    input=task.input,
                    origins=made.lines,
                    documents=made.documents,
                )
                part = replace(part, shard=shard)
            parts.append(part)
        self.staging.commit(label, parts, {part.shard.file: part.shard.bytes for part in parts if part.shard})
        return parts


def write_shards(plan: TokenizePlan, staging: StagingDir, fast: bool, run: RunOptions) -> list[ChunkResult]:
    parts, reused = _run(
        plan, TokenizeJob(plan.setup, staging, fast), run, "tokenize" if plan.spec else "read"
    )
    if reused:
        log.info(f"kept {reused} finished shard(s) of an earlier run")
    schemas = {part.kept_schema: part.schema for part in parts if part.shard}.values()
    settled = unify_schemas(schemas)
    for name in plan.options.keep_columns if schemas else ():
        if fold(name) not in map(fold, settled.names):
            raise OptionError(f"keep_columns has {name!r}, and no row has such a column. Check its spelling.")
    if any(schema != settled for schema in schemas):
        parts, _ = _run(
            plan, TokenizeJob(plan.setup, staging, fast, settled), run, "give kept columns one type"
        )
    return parts


def _run(plan: TokenizePlan, job: TokenizeJob, run: RunOptions, what: str) -> tuple[list[ChunkResult], int]:
    parts, reused = [], 0
    with track(what, sum(scanned.size for scanned in plan.inputs), "bytes") as advance:
        for done in run_tasks(job, _tasks(plan, run), run):
            parts += done.parts
            reused += done.reused
            advance(done.size)
    return parts, reused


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
