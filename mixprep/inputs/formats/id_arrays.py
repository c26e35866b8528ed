"""Files of token ids: Megatron's .bin with its .idx, and arrays whose documents end at the end token."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.findings import Option
from mixprep.inputs.files import open_raw
from mixprep.inputs.rows import Chunk, RawRows, ReadSettings, Vocabulary
from mixprep.ragged import Array, Ints, Ragged, offsets_of

MEGATRON_MARK = b"MMIDIDX\0\0"
# The mark, the version, the code of the ids' type, the sequences, and the documents plus one.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c and modded-nanogpt put 256 integers before the ids, the first of which tells their type.
_LLM_C_TYPES, _LLM_C_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_HEAD_IDS = 1 << 16
_TELLING = 16
"""Fewer ids or documents than this may look wrong by chance."""
_MAKER = ("Give the ", Option("tokenizer"), " that made the ids")


@dataclass(frozen=True)
class IdLayout:
    dtype: str
    count: int
    start: int = 0
    """The bytes before the first id."""
    sequences: int = 0
    documents: int = 0
    """These two are Megatron's. A document is one sequence or more."""

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class IdChunk(Chunk):
    ids: Ragged
    places: Ints

    def parse(self, reading: ReadSettings) -> RawRows:
        if reading.used is None:
            rows = [{"input_ids": self.ids[row].tolist()} for row in range(len(self.ids))]
            return RawRows(rows, self.places)
        kind = pa.large_list(pa.from_numpy_dtype(self.ids.values.dtype))
        return RawRows([{}] * len(self.ids), self.places, skipped={"input_ids": kind}, ids=self.ids)


def index_of(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def _read(file: IO[bytes], dtype: str, at: int, count: int, name: str) -> Array:
    file.seek(at)
    size = count * np.dtype(dtype).itemsize
    if len(data := file.read(size)) != size:
        raise DataError(f"{name} is cut short. Fetch the file again.")
    return np.frombuffer(data, dtype)


def _ids(file: IO[bytes], name: str, layout: IdLayout, start: int, stop: int) -> Array:
    count = min(stop, layout.count) - start
    return _read(file, layout.dtype, layout.start + start * layout.width, count, name)


def _check_type(name: str, dtype: str, stated: str | None) -> None:
    if stated and np.dtype(stated).itemsize != np.dtype(dtype).itemsize:
        raise DataError(
            f"{name} says that its ids are {np.dtype(dtype).name}. Leave out ",
            Option("token_type", stated),
            ".",
        )


def array_layout(file: IO[bytes], name: str, stated: str | None) -> IdLayout:
    """A header, which would otherwise be read as ids, gives the type. Else the user must."""
    size, promised = file.seek(0, io.SEEK_END), None
    file.seek(0)
    head = file.read(12)
    if head.startswith(b"\x93NUMPY"):
        file.seek(0)
        dtype, promised = _numpy_header(file, name)
        start = file.tell()
    elif dtype := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"), ""):
        start, promised = _LLM_C_BYTES, int.from_bytes(head[8:], "little")
    elif stated:
        dtype, start = np.dtype(stated).newbyteorder("<").str, 0
    else:
        raise DataError(
            f"{name} has no .idx beside it. If it is a bare array of ids, give ",
            Option("token_type", "uint16"),
            " or uint32. If it is something else, give ",
            Option("format"),
            " or ",
            Option("exclude"),
            ".",
        )
    _check_type(name, dtype, stated)
    count, rest = divmod(size - start, np.dtype(dtype).itemsize)
    if promised is not None and (rest or count != promised):
        raise DataError(f"{name} has {count:,} ids, and its header says {promised:,}. Fetch the file again.")
    if rest:
        raise DataError(
            f"{name} has {size:,} bytes, which is no whole number of {stated}. Check ",
            Option("token_type"),
            ", or fetch the file again.",
        )
    return IdLayout(dtype, count, start)


def _numpy_header(file: IO[bytes], name: str) -> tuple[str, int]:
    npy: Any = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except ValueError as error:
        raise DataError(f"{name} has a damaged header ({error}). Fetch the file again.") from error
    if len(shape) != 1 or dtype.kind not in "iu" or not dtype.isnative:
        raise DataError(f"{name} holds {dtype} in the shape {shape}. Give a flat array of ids.")
    return dtype.str, shape[0]


def megatron_layout(file: IO[bytes], location: str, name: str, stated: str | None) -> IdLayout:
    """`file` is the .bin at `location`."""
    with open_raw(index_of(location)) as index:
        header = index.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        mark, version, code, sequences, borders = _MEGATRON_HEADER.unpack(header)
        if (mark, version) != (MEGATRON_MARK, 1) or code not in _MEGATRON_TYPES:
            raise DataError(f"{index_of(name)} is no index of ids as Megatron writes it. Check the file.")
        _check_type(index_of(name), _MEGATRON_TYPES[code], stated)
        if index.seek(0, io.SEEK_END) < _MEGATRON_HEADER.size + 12 * sequences + 8 * borders:
            raise DataError(f"{index_of(name)} is cut short. Fetch the file again.")
        count, rest = divmod(size := file.seek(0, io.SEEK_END), np.dtype(_MEGATRON_TYPES[code]).itemsize)
        layout = IdLayout(_MEGATRON_TYPES[code], count, 0, sequences, max(borders - 1, 0))
        if rest or (count and not sequences):
            raise _mismatch(name, size)
        if sequences:
            # This checks that the last document ends where the file does.
            _borders(index, name, layout, range(_rows_of(layout) - 1, _rows_of(layout)))
    return layout


def _rows_of(layout: IdLayout) -> int:
    """Those of a Megatron file. If its writer never ended a document, each sequence is one."""
    return layout.documents or layout.sequences


def _mismatch(name: str, size: int) -> DataError:
    return DataError(
        f"{index_of(name)} doesn't describe the {size:,} bytes of {name}. One of them is cut short or "
        "damaged, or they don't belong together. Fetch both again."
    )


def _borders(index: IO[bytes], name: str, layout: IdLayout, rows: range) -> Ints:
    """Where each of these documents starts among the ids, and where the last one ends."""
    lengths_at, mismatch = _MEGATRON_HEADER.size, _mismatch(name, layout.count * layout.width)
    pointers_at, documents_at = lengths_at + 4 * layout.sequences, lengths_at + 12 * layout.sequences
    firsts = np.arange(rows.start, rows.stop + 1)
    if layout.documents:
        firsts = _read(index, "<i8", documents_at + 8 * rows.start, len(rows) + 1, index_of(name))
    first, stop, is_last = int(firsts[0]), int(firsts[-1]), rows.stop == _rows_of(layout)
    if (np.diff(firsts, prepend=0, append=layout.sequences) < 0).any() or (first and not rows.start):
        raise mismatch
    lengths = _read(index, "<i4", lengths_at + 4 * first, stop - first, index_of(name))
    # The next sequence's pointer too, so that a gap or an overlap between two pieces shows.
    known = min(stop + 1, layout.sequences) - first
    pointers = _read(index, "<i8", pointers_at + 8 * first, known, index_of(name))
    pointers = np.append(pointers, layout.count * layout.width)[: stop - first + 1]
    starts = pointers[0] // layout.width + offsets_of(lengths)
    is_whole = (rows.start or starts[0] == 0) and (not is_last or stop == layout.sequences)
    if not is_whole or (lengths < 0).any() or not np.array_equal(starts * layout.width, pointers):
        raise mismatch
    if starts[0] < 0 or starts[-1] > layout.count:
        raise mismatch
    return np.asarray(starts[firsts - first])


def spans_of(layout: IdLayout, shard_bytes: int) -> list[range]:
    """Runs of Megatron's documents, or else of ids, that hold about `shard_bytes` each."""
    total = _rows_of(layout) or layout.count
    step = max(shard_bytes * total // max(layout.count * layout.width, 1), 1)
    return [range(start, min(start + step, total)) for start in range(0, total, step)]


def cut_megatron(
    file: IO[bytes], location: str, name: str, layout: IdLayout, reading: ReadSettings, rows: range
) -> Iterator[Chunk]:
    options = reading.options
    with open_raw(index_of(location)) as index:
        borders = _borders(index, name, layout, rows)
        if reading.vocabulary and not rows.start:
            ends = _borders(index, name, layout, range(min(_rows_of(layout), 8 * _TELLING)))[1:]
            head = _ids(file, name, layout, 0, min(int(ends[-1]), 16 * _HEAD_IDS))
            _check_width(name, layout, reading.vocabulary)
            _check_ends(name, head, np.unique(ends[(ends > 0) & (ends <= len(head))]), reading.vocabulary)
    if len(large := np.flatnonzero(np.diff(borders) * layout.width > options.max_row_bytes)):
        reading.too_large(name, rows.start + int(large[0]) + 1, unit="row", fatal=True)
    # Long documents may lie together, so a run of them can be far more than a shard.
    parts = (borders[:-1] - borders[0]) * layout.width // (2 * options.id_chunk_bytes)
    for first, stop in pairwise([*np.flatnonzero(np.diff(parts, prepend=-1)).tolist(), len(rows)]):
        own = borders[first : stop + 1]
        ids = Ragged(_ids(file, name, layout, int(own[0]), int(own[-1])), own - own[0])
        yield IdChunk(ids, rows.start + 1 + np.arange(first, stop))


def cut_array(
    file: IO[bytes], name: str, layout: IdLayout, reading: ReadSettings, span: range
) -> Iterator[Chunk]:
    """The documents that start within `span`. Each one's place is that of its first id."""
    if (vocabulary := reading.vocabulary) is None:
        # A first look, before the tokenizer is known.
        ids = _ids(file, name, layout, span.start, min(span.stop, span.start + _TELLING))
        yield IdChunk(Ragged(ids, offsets_of([len(ids)])), np.array([span.start + 1]))
        return
    if not span.start:
        _check_stated_type(name, _ids(file, name, layout, 0, _HEAD_IDS), vocabulary)
        _check_width(name, layout, vocabulary)
    # The id before the span tells whether a document starts with it.
    at, beyond = max(span.start - 1, 0), _HEAD_IDS
    while True:
        ids = _ids(file, name, layout, at, span.stop + beyond)
        ends = np.flatnonzero(ids == (-1 if vocabulary.end_id is None else vocabulary.end_id)) + at + 1
        borders = ends if span.start else np.append(0, ends)
        starts, stop = (
            borders[borders < span.stop],
            int(borders[borders >= span.stop].min(initial=at + len(ids))),
        )
        if not len(starts):
            return
        sizes = np.diff(starts, append=stop) * layout.width
        is_complete = stop == layout.count or borders[-1] >= span.stop
        if is_complete or sizes[-1] > reading.options.max_row_bytes:
            break
        beyond *= 4
    if not span.start and not len(ends) and vocabulary.end_id is not None:
        raise DataError(
            f"{name}: none of its first {len(ids):,} ids is {vocabulary.end_id}, which ends a document for "
            f"{vocabulary.name}. ",
            *_MAKER,
            ", or their ",
            Option("end_token"),
            ". If the file is one document, give ",
            Option("end_token", "none"),
            ".",
        )
    if len(large := starts[sizes > reading.options.max_row_bytes]):
        reading.too_large(name, int(large[0]) + 1, unit="token", fatal=True)
    yield IdChunk(Ragged(ids[starts[0] - at : stop - at], np.append(starts, stop) - starts[0]), starts + 1)


def _check_stated_type(name: str, head: Array, vocabulary: Vocabulary) -> None:
    """Read with the wrong type, a file may well give only valid ids."""
    if len(head) >= _TELLING and head.view(np.uint8).max() <= 1:
        raise DataError(
            f"{name} holds a mask, and mixprep reads only ids. To train on all tokens, give it to ",
            Option("exclude"),
            ". Otherwise start from the conversations.",
        )
    if head.itemsize == 2 and len(head) >= _TELLING and head[1::2].max() <= (vocabulary.size - 1) >> 16:
        why, right = "every other id is 0, or nearly", "uint32"
    elif head.itemsize == 4 and head.max() >= vocabulary.size > head.view(np.uint16).max() > 0:
        # Ids of a larger vocabulary have small upper halves.
        if head.max() < 1 << 20:
            return
        why, right = f"it has the id {head.max():,}", "uint16"
    else:
        return
    raise DataError(f"{name}: read as {head.dtype.name}, {why}. Give ", Option("token_type", right), ".")


def _check_width(name: str, layout: IdLayout, vocabulary: Vocabulary) -> None:
    if vocabulary.size - 1 > np.iinfo(layout.dtype).max:
        raise DataError(
            f"{name} has ids of type {np.dtype(layout.dtype).name}, which can't hold the "
            f"{vocabulary.size:,} tokens of {vocabulary.name}. ",
            *_MAKER,
            ".",
        )


def _check_ends(name: str, head: Array, ends: Ints, vocabulary: Vocabulary) -> None:
    """An id that ends every document, and stands nowhere else, is the end token of the ids' tokenizer."""
    if len(ends) < _TELLING or vocabulary.end_id is None:
        return
    last = int(head[ends[0] - 1])
    if last not in vocabulary.endings and np.array_equal(np.flatnonzero(head[: ends[-1]] == last) + 1, ends):
        raise DataError(
            f"{name}: its documents end with the id {last}, which ends none for {vocabulary.name}. ",
            *_MAKER,
            ". If this is that one, add ",
            Option("end_token", "none"),
            ".",
        )
