"""A piece is a part of one input that can be read alone: a byte range, row groups, or the whole file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from mixprep.inputs.decoding import as_utf8
from mixprep.inputs.detection import FileLayout
from mixprep.inputs.files import InputFile, open_raw, open_unpacked
from mixprep.inputs.formats.columnar import cut_arrow, cut_parquet, row_group_runs
from mixprep.inputs.formats.delimited import cut_table
from mixprep.inputs.formats.id_arrays import IdLayout, cut_array, cut_megatron, spans_of
from mixprep.inputs.formats.json_rows import cut_values
from mixprep.inputs.formats.lines import cut_paragraphs, cut_range, cut_stream, cut_whole
from mixprep.inputs.rows import Chunk, ReadSettings
from mixprep.inputs.scanning import ScannedInput


@dataclass(frozen=True)
class Piece:
    file: InputFile
    layout: FileLayout
    size: int
    """Its share of the file's bytes."""
    span: range | None = None
    """Its bytes, row groups, documents or ids. None is the whole file."""
    before: int = 0
    """The line breaks or rows before it."""

    @property
    def is_one_chunk(self) -> bool:
        return self.span is not None and self.layout.format != "parquet"

    def chunks(self, reading: ReadSettings) -> Iterator[tuple[Chunk, int]]:
        """Each chunk, with the bytes of the piece that it stands for."""
        with open_unpacked(self.file, self.layout.compression) as (stream, raw):
            done = 0
            for chunk in self._cut(stream, reading):
                position = self.size if self.span is not None else min(raw.tell(), self.size)
                yield chunk, max(position - done, 0)
                done = max(position, done)

    def _cut(self, stream: IO[bytes], reading: ReadSettings) -> Iterator[Chunk]:
        layout, name, span = self.layout, self.file.name, self.span
        if layout.ids:
            return self._cut_ids(stream, layout.ids, reading)
        if layout.format == "parquet":
            return cut_parquet(stream, name, reading, span, self.before)
        if layout.format == "arrow":
            return cut_arrow(stream, name, reading)
        is_json = layout.format == "jsonl"
        if span is not None:
            return iter([cut_range(stream, name, is_json, reading, span.start, span.stop, self.before)])
        stream = as_utf8(stream, layout.encoding, layout.returns_end_lines, name)
        if layout.dialect:
            return cut_table(stream, name, layout.dialect, reading)
        if layout.format == "json":
            return cut_values(stream, name, reading)
        if _by_lines(layout, reading):
            return cut_stream(stream, name, is_json, reading)
        return (cut_whole if reading.options.text_rows == "file" else cut_paragraphs)(stream, name, reading)

    def _cut_ids(self, stream: IO[bytes], ids: IdLayout, reading: ReadSettings) -> Iterator[Chunk]:
        for span in spans_of(ids, reading.options.id_chunk_bytes) if self.span is None else [self.span]:
            if self.layout.format == "megatron":
                yield from cut_megatron(stream, self.file.location, self.file.name, ids, reading, span)
            else:
                yield from cut_array(stream, self.file.name, ids, reading, span)


def _by_lines(layout: FileLayout, reading: ReadSettings) -> bool:
    return layout.format == "jsonl" or (layout.format == "text" and reading.options.text_rows == "line")


def pieces_of(scanned: ScannedInput, reading: ReadSettings) -> Iterator[Piece]:
    file, layout, step = scanned.file, scanned.layout, reading.options.chunk_bytes
    if layout.ids:
        spans = spans_of(layout.ids, reading.options.id_chunk_bytes)
        for span in spans:
            yield Piece(file, layout, scanned.size * len(span) // spans[-1].stop, span)
    elif layout.format == "parquet":
        with open_raw(file.location) as stream:
            for start, stop, before, share in row_group_runs(stream, file.name, reading):
                yield Piece(file, layout, round(scanned.size * share), range(start, stop), before)
    elif _by_lines(layout, reading) and layout.has_plain_lines:
        before = 0
        for number, lines in enumerate(scanned.lines):
            span = range(number * step, min((number + 1) * step, scanned.size))
            yield Piece(file, layout, len(span), span, before)
            before += lines
    else:
        yield Piece(file, layout, scanned.size)
