"""Cutting inputs into tasks, and the job that turns each task into committed shards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from mixprep.dataset.manifest import Shard
from mixprep.dataset.shards import write_shard
from mixprep.errors import DataError
from mixprep.inputs.pieces import Piece, pieces_of
from mixprep.inputs.rows import Chunk, ReadSettings
from mixprep.inputs.scanning import ScannedInput
from mixprep.ragged import to_numpy
from mixprep.records import digest
from mixprep.running.options import RunOptions
from mixprep.running.tasks import worker_count
from mixprep.storage.output import StagingDir
from mixprep.tokenizing.convert import Converted, Converter
from mixprep.tokenizing.outcome import Outcome
from mixprep.tokenizing.planning import TokenizeSetup


@dataclass(frozen=True)
class Variant:
    """What only all inputs together can tell about how one of them is tokenized."""

    filtered: bool = True
    """False for a split that lacks a column which `where` needs."""
    schema: bytes = b""
    """The types of the kept columns, where they are not the file's own."""
    reference: bool = False
    """Whether the fast encoder has been caught out, so that none of its shards may be kept."""

    @property
    def name(self) -> str:
        return digest([self.filtered, self.schema.hex(), self.reference])[:12]


@dataclass(frozen=True)
class Destination:
    """Where the shards of one input go."""

    staging: StagingDir
    position: int
    """What the names of its shards start with, so that they sort as the inputs do."""

    def label(self, chunk: str) -> str:
        return f"{self.position:05}-{chunk}"


@dataclass(frozen=True)
class ChunkResult:
    """What one chunk gave to one split."""

    chunk: str
    outcome: Outcome
    fast: bool
    """Whether the fast encoder made it."""
    shard: Shard | None = None
    kept_schema: bytes = b""
    shortest: int = 0
    """The length of its shortest row."""


@dataclass(frozen=True)
class ChunkTask:
    input: int
    scanned: ScannedInput
    destination: Destination
    variant: Variant
    number: int = 0
    """The piece's position in its input."""
    piece: Piece | None = None
    size: int = 0
    chunk: tuple[int, Chunk] | None = None
    """One chunk that the driver has cut, with its position. None leaves the whole piece to the worker."""


@dataclass(frozen=True)
class TaskResult:
    input: int
    size: int
    chunks: list[ChunkResult]
    reused: int = 0
    """How many shards an earlier run had finished."""
    error: DataError | None = None


def schema_in(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


@dataclass(frozen=True)
class TokenizeJob:
    setup: TokenizeSetup
    fast: bool

    @cached_property
    def _converter(self) -> Converter:
        return Converter(self.setup, self.fast)

    def __call__(self, task: ChunkTask) -> TaskResult:
        assert task.piece
        results, reused = [], 0
        cut = (chunk for chunk, _ in task.piece.chunks(self.setup.reading))
        try:
            for number, chunk in [task.chunk] if task.chunk else enumerate(cut):
                name = f"{task.number:05}-{number:05}"
                if (found := _finished(task, name)) is None:
                    found = self._write(task, task.piece, name, chunk)
                else:
                    reused += sum(result.shard is not None for result in found)
                results += found
        except DataError as error:
            # The other inputs go on, so that one run finds every damaged file.
            return TaskResult(task.input, task.size, [], error=error)
        return TaskResult(task.input, task.size, results, reused)

    def _write(self, task: ChunkTask, piece: Piece, name: str, chunk: Chunk) -> list[ChunkResult]:
        variant, batch = task.variant, chunk.parse(self.setup.reading)
        # Rows of a file that has changed would otherwise be cached under the hash of its old content.
        if not task.scanned.only_here:
            task.scanned.check_unchanged()
        schema = schema_in(variant.schema) if variant.schema else None
        by_split = self._converter(batch, piece, schema, filtered=variant.filtered)
        results = [self._write_split(task.destination, name, converted) for converted in by_split]
        sizes = {each.shard.file: each.shard.bytes for each in results if each.shard}
        task.destination.staging.commit(f"{variant.name}-{name}", results, sizes)
        return results

    def _write_split(self, destination: Destination, name: str, converted: Converted) -> ChunkResult:
        kind, outcome, rows = self.setup.kind, converted.outcome, converted.rows
        if rows is None:
            return ChunkResult(name, outcome, self.fast)
        shard = write_shard(destination.staging.data, outcome.split, destination.label(name), rows, kind)
        shortest = int(to_numpy(rows.batch["length"]).min()) if kind.has_tokens else 0
        return ChunkResult(name, outcome, self.fast, shard, converted.kept_schema, shortest)


def _finished(task: ChunkTask, chunk: str) -> list[ChunkResult] | None:
    """What an earlier run made of the chunk. One that has the wanted types by itself is not written again."""
    wanted = task.variant.schema
    for variant in dict.fromkeys([replace(task.variant, schema=b""), task.variant]):
        found = task.destination.staging.finished(f"{variant.name}-{chunk}", list[ChunkResult])
        if found is not None and all(not wanted or not r.shard or r.kept_schema == wanted for r in found):
            return found
    return None


def cut_into_tasks(
    whole: ChunkTask, reading: ReadSettings, run: RunOptions, total_bytes: int, *, alone: bool
) -> Iterator[ChunkTask]:
    """The tasks of one input: whole pieces where there are enough of them, or else chunks that are cut here.

    `total_bytes` is the size of all inputs that are tokenized now, and `alone` whether this is the only one.
    """
    scanned = whole.scanned
    pieces = list(pieces_of(scanned, reading))
    on_ray, fair_share = run.executor == "ray", total_bytes / (4 * worker_count(run))
    # On a cluster the driver would be the bottleneck, so it cuts only a lone piece.
    all_whole = on_ray and (len(pieces) > 1 or not alone)
    # The counts of lines are in the pieces by now, and would make each task of a huge file large.
    whole = replace(whole, scanned=replace(scanned, lines=[]))
    for number, piece in enumerate(pieces):
        task = replace(whole, number=number, piece=piece, size=piece.size)
        is_whole = all_whole or piece.is_one_chunk or piece.size <= fair_share
        if is_whole and not (on_ray and scanned.only_here):
            yield task
        else:
            for index, (chunk, size) in enumerate(piece.chunks(reading)):
                yield replace(task, size=size, chunk=(index, chunk))
