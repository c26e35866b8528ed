"""Which file and line each row of a dataset came from.

A tokenized shard knows its own lines. A mixture copies those of its sources into one small file, in which
a row is found by its `source` and `source_row`. So the answer outlives the sources, and the shards, and
with them the identity, are the same with or without it. The file holds numbers, and no path.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mixprep.dataset.arrow_streams import encode_stream, refusing_damage
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import Manifest
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.provenance import Input
from mixprep.dataset.shards import pack_numbers, unpack_numbers
from mixprep.dataset.split import StoredSplit, groups
from mixprep.ragged import Ints, offsets_of, take_texts, to_arrow, to_binary, to_numpy

ORIGINS = "origins.arrow"
UNKNOWN = -1


@dataclass(frozen=True)
class Origins:
    """Of some rows."""

    files: Ints
    """Positions in `inputs_of(manifest)`, or UNKNOWN."""
    lines: Ints
    """From 1, in the file's `unit`. 0 where the file is unknown."""

    @staticmethod
    def unknown(rows: int) -> "Origins":
        return Origins(np.full(rows, UNKNOWN, np.int64), np.zeros(rows, np.int64))

    def file_names(self, inputs: Sequence[Input]) -> pa.Array:
        """The name of each row's file, which is empty where it is unknown."""
        return take_texts(["", *(file.name for file in inputs)], self.files + 1)


def inputs_of(manifest: Manifest) -> list[Input]:
    """The files that a dataset's rows came from. For a mixture, those of each source in turn."""
    record = manifest.mixture
    return [file for source in record.as_read() for file in source.inputs] if record else manifest.inputs


class Tracer:
    """Finds the origins of the rows of one dataset. It reads no tokens."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._record = dataset, dataset.manifest.mixture

    def __call__(self, split: StoredSplit, rows: Ints) -> Origins:
        if self._record:
            return self._through_sources(self._record, split, rows)
        found = Origins.unknown(len(rows))
        shards, positions = split.locate(rows)
        for shard, at in groups(shards):
            file, lines = split.info.shards[shard].input, split.lines(shard)
            if file is not None and lines is not None:
                found.files[at], found.lines[at] = file, lines[positions[at]]
        return found

    def _through_sources(self, record: MixtureRecord, split: StoredSplit, rows: Ints) -> Origins:
        found = Origins.unknown(len(rows))
        if ORIGINS not in self.dataset.manifest.files:
            return found
        first_file = _first_files(record)
        parts, source_rows = parts_of(record, split, rows)
        for number, at in groups(parts):
            link = record.parts[split.name][number].link
            own = self._stored.find(link.source, link.split, source_rows[at])
            found.files[at] = np.where(own.files == UNKNOWN, UNKNOWN, own.files + first_file[link.source])
            found.lines[at] = own.lines
        return found

    @cached_property
    def _stored(self) -> "_OriginsFile":
        path = self.dataset.file(ORIGINS)
        with refusing_damage(path):
            return _OriginsFile(path.read_bytes())


def _first_files(record: MixtureRecord) -> dict[str, int]:
    """Where the inputs of each source start in `inputs_of`. Those from one `expand_by` share theirs."""
    as_read = record.as_read()
    starts = offsets_of([len(source.inputs) for source in as_read]).tolist()
    first = {source.name: start for source, start in zip(as_read, starts, strict=False)}
    return {each.name: first[each.name if each.name in first else str(each.entry)] for each in record.sources}


def parts_of(record: MixtureRecord, split: StoredSplit, rows: Ints) -> tuple[Ints, Ints]:
    """For rows of a mixture: each one's position in `record.parts[split.name]`, and its row in that part."""
    parts, stored = record.parts[split.name], split.take(rows, ["source", "source_row"])
    source_rows = to_numpy(stored["source_row"]).astype(np.int64)
    if split.name != "train":
        return np.searchsorted(offsets_of([part.rows for part in parts]), rows, side="right") - 1, source_rows
    numbers = {part.link.source: number for number, part in enumerate(parts)}
    sources = stored["source"].dictionary_encode()
    known = np.array([numbers[name] for name in sources.dictionary.to_pylist()], np.int64)
    return known[to_numpy(sources.indices)], source_rows


def encode_origins(splits: Mapping[tuple[str, str], tuple[Tracer, StoredSplit]]) -> bytes:
    """The content of ORIGINS, given the splits that rows are taken from by (source, name of the split).

    It has a record for each of their shards. That lists only the rows whose origin is not the line after
    that of the row before, so a file with no dropped row takes a few bytes a shard.
    """
    tables: dict[int, int] = {}
    names, records = [], []
    for (source, name), (tracer, split) in splits.items():
        # The sources that one entry expands to share their split.
        if id(split) not in tables:
            tables[id(split)] = len(tables)
            records += [(tables[id(split)], *record) for record in _shard_records(tracer, split)]
        names.append([source, name, tables[id(split)]])
    table, start, rows, files, lines = zip(*records, strict=True)
    batch = pa.record_batch(
        {"table": to_arrow(np.array(table)), "start": to_arrow(np.array(start))}
        | {"rows": to_binary(rows), "files": to_binary(files), "lines": to_binary(lines)}
    ).replace_schema_metadata({"tables": json.dumps(names)})
    return b"".join(encode_stream(batch.schema, [batch]))


def _shard_records(tracer: Tracer, split: StoredSplit) -> Iterator[tuple[int, bytes, bytes, bytes]]:
    for shard, (start, stop) in enumerate(pairwise(split.starts.tolist())):
        if split.info.shards[shard].input is None and ORIGINS not in tracer.dataset.manifest.files:
            origins = Origins.unknown(1)
        else:
            origins = tracer(split, np.arange(start, stop))
        follows = (np.diff(origins.files) == 0) & ((np.diff(origins.lines) == 1) | (origins.lines[1:] == 0))
        listed = np.flatnonzero(np.append(True, ~follows))
        files, lines = origins.files[listed], origins.lines[listed]
        yield start, pack_numbers(listed), pack_numbers(files), pack_numbers(lines)


class _OriginsFile:
    def __init__(self, data: bytes) -> None:
        self._records = pa.ipc.open_stream(data).read_next_batch()
        self._records.validate(full=True)
        names = json.loads(self._records.schema.metadata[b"tables"])
        self._tables = {(source, split): table for source, split, table in names}

    def find(self, source: str, split: str, rows: Ints) -> Origins:
        """The origins of rows of a source's split. Files count in that source's inputs."""
        found = Origins.unknown(len(rows))
        records = np.flatnonzero(to_numpy(self._records["table"]) == self._tables[source, split])
        starts = to_numpy(self._records["start"])[records]
        for shard, at in groups(np.searchsorted(starts, rows, side="right") - 1):
            listed, files, lines = (
                unpack_numbers(self._records[name][records[shard]].as_py())
                for name in ("rows", "files", "lines")
            )
            positions = rows[at] - starts[shard]
            runs = np.searchsorted(listed, positions, side="right") - 1
            found.files[at] = files[runs]
            found.lines[at] = np.where(files[runs] == UNKNOWN, 0, lines[runs] + positions - listed[runs])
        return found
