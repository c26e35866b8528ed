"""The task that a worker runs: chunks of one input to committed shards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from mixprep.sources.chunks import Chunk
from mixprep.sources.pieces import Piece
from mixprep.store.manifest import Shard, Tally
from mixprep.store.output import Area
from mixprep.store.shards import write_shard
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.rejects import Reject
from mixprep.tokenizing.setup import Setup


@dataclass(frozen=True)
class Task:
    input: int
    number: int
    """The piece's position in its input."""
    piece: Piece
    size: int
    chunk: tuple[int, Chunk] | None = None
    """One chunk that the driver has cut, with its position. None leaves the whole piece to the worker."""


@dataclass(frozen=True)
class Part:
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
class Done:
    parts: list[Part]
    size: int
    reused: int
    """How many shards an earlier run had finished."""


@dataclass(frozen=True)
class Job:
    setup: Setup
    area: Area
    fast: bool
    schema: pa.Schema | None = None
    """The settled types of the kept columns. A shard that has others is written again."""

    @cached_property
    def _converter(self) -> Converter:
        return Converter(self.setup, self.fast)

    def __call__(self, task: Task) -> Done:
        parts, reused = [], 0
        for number, chunk in self._chunks(task):
            label = f"{task.input:05}-{task.number:05}-{number:05}"
            found = self.area.finished(label, list[Part])
            if found is None or any(self.schema not in (None, part.schema) for part in found if part.shard):
                found = self._write(label, task, chunk)
            else:
                reused += sum(part.shard is not None for part in found)
            parts += found
        return Done(parts, task.size, reused)

    def _chunks(self, task: Task) -> Iterator[tuple[int, Chunk]]:
        if task.chunk:
            return iter([task.chunk])
        return enumerate(chunk for chunk, _ in task.piece.chunks(self.setup.reading))

    def _write(self, label: str, task: Task, chunk: Chunk) -> list[Part]:
        recipe, parts = self._converter.recipe, []
        for made in self._converter(chunk.parse(self.setup.reading), task.piece, self.schema):
            part = Part(made.split, made.tally, made.rejects, None, made.kept_schema.serialize().to_pybytes())
            if made.rows is not None:
                kind = recipe.kind if recipe else "raw"
                shard = write_shard(
                    self.area.data, made.split, label, made.rows, kind, input=task.input, origins=made.lines
                )
                part = replace(part, shard=shard)
            parts.append(part)
        self.area.commit(label, parts, {part.shard.file: part.shard.bytes for part in parts if part.shard})
        return parts
