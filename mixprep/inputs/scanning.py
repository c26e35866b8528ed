"""Opening the inputs so that they can be read many times, and hashing those that may have changed."""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import IO

from xxhash import xxh3_128

from mixprep.errors import DataError
from mixprep.inputs.detection import FileLayout, detect
from mixprep.inputs.files import STANDARD_INPUT, InputFile, Stamp, open_member, open_raw, open_unpacked, stamp
from mixprep.inputs.formats.id_arrays import index_of
from mixprep.inputs.formats.lines import count_lines
from mixprep.inputs.options import ReadOptions
from mixprep.progress import track
from mixprep.records import digest
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks, worker_count
from mixprep.storage.cache import INPUT_HASHES, sources_cache
from mixprep.storage.location import Location
from mixprep.storage.output import StagingDir
from mixprep.version import __version__

# An input's hash is that of its blocks' hashes, so this can never change.
_BLOCK_BYTES = 1 << 25
_CONNECTIONS = 8


@dataclass(frozen=True)
class OpenedInput:
    """An input that can be read any number of times."""

    file: InputFile
    layout: FileLayout
    stamp: Stamp
    only_here: bool
    """Whether it lies where other machines can't read it."""
    damage: DataError | None
    """Why it can't be read. The run goes on with the other inputs, and then fails."""
    index: "OpenedInput | None"
    """Megatron's .idx, which is part of the input."""

    @property
    def size(self) -> int:
        return self.stamp.size


@dataclass(frozen=True)
class ScannedInput(OpenedInput):
    hash: str
    lines: list[int]
    """The line breaks in each block of `shard_bytes`, if it has plain lines."""

    def check_unchanged(self) -> None:
        for each in filter(None, (self, self.index)):
            if stamp(each.file.location) != each.stamp:
                raise DataError(f"{each.file.name} changed while it was read. Run again once it is complete.")


def open_inputs(
    files: Sequence[InputFile],
    options: ReadOptions,
    known_columns: Set[str],
    spools: ExitStack,
    most_copied: int | None = None,
) -> list[OpenedInput]:
    """Files in a store are opened many at once. One that is listed as unchanged takes no request.

    `most_copied` is for a caller that wants only the rows within so many bytes.
    """
    settings = [
        __version__,
        [getattr(options, each.name) for each in fields(ReadOptions)],
        sorted(known_columns),
    ]
    memory, shared = _memory(), digest(settings)

    def remembered(file: InputFile) -> OpenedInput | None:
        with suppress(OSError):
            known = file.listed and memory.finished(entry_of(file), tuple[Stamp, FileLayout])
            if known and known[0] == file.listed:
                return OpenedInput(file, known[1], known[0], False, None, None)
        return None

    def entry_of(file: InputFile) -> str:
        return digest([file.location, shared])[:32]

    def open_new(file: InputFile) -> OpenedInput:
        opened = _open_input(file, options, known_columns, spools, most_copied)
        # With one stamp before and after it, the layout is that of the file with this stamp.
        is_steady = opened.stamp == file.listed and opened.stamp.is_proof
        if is_steady and not (opened.only_here or opened.damage or opened.index):
            with suppress(OSError):
                memory.commit(entry_of(file), (opened.stamp, opened.layout), {})
        return opened

    if not any(Location.of(file.location).remote for file in files):
        return list(map(open_new, files))
    known = list(map(remembered, files))
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        new = pool.map(open_new, [file for file, opened in zip(files, known, strict=True) if not opened])
        return [opened or next(new) for opened in known]


def _memory() -> StagingDir:
    """What the cache knows of inputs. Tokenizing needs no cache, so one that can't be used is no error."""
    folder = sources_cache() / INPUT_HASHES
    return StagingDir(folder, folder)


def _open_input(
    file: InputFile, options: ReadOptions, known_columns: Set[str], spools: ExitStack, most_copied: int | None
) -> OpenedInput:
    """Copies what can be read only once, or only from its start, to a file that lasts as long as `spools`."""
    original = file.location
    if file.member:
        with open_member(file) as stream:
            file = _spool(file, stream, spools, most_copied)
    elif original == STANDARD_INPUT:
        file = _spool(file, sys.stdin.buffer, spools, most_copied)
    elif Location.of(original).is_http:
        file = _download(file, spools, most_copied)
    elif not Location.of(original).remote and not Path(original).is_file():
        with open_raw(original) as stream:
            file = _spool(file, stream, spools, most_copied)
    layout, damage = FileLayout("text"), None
    try:
        layout = detect(file, options, known_columns)
        if layout.format == "parquet" and layout.compression:
            with open_unpacked(file, layout.compression) as (stream, _):
                file, layout = _spool(file, stream, spools), replace(layout, compression=None)
    except DataError as error:
        damage = error
    is_copy, found = file.location != original, stamp(file.location)
    found = replace(found, is_proof=found.is_proof and not is_copy)
    opened = OpenedInput(file, layout, found, is_copy or file.revision is not None, damage, None)
    if layout.format != "megatron":
        return opened
    index = replace(file, location=index_of(file.location), name=index_of(file.name))
    return replace(opened, index=replace(opened, file=index, stamp=stamp(index.location)))


def _spool(file: InputFile, stream: IO[bytes], spools: ExitStack, most: int | None = None) -> InputFile:
    with tempfile.NamedTemporaryFile(prefix="mixprep-", delete=False) as copy:
        spools.callback(Path(copy.name).unlink, missing_ok=True)
        copy.write(start := stream.read(most or 0))
        # Parquet is read from its end.
        if most is None or start.startswith(b"PAR1"):
            shutil.copyfileobj(stream, copy, 1 << 20)
    return replace(file, location=copy.name, member=None)


def _download(file: InputFile, spools: ExitStack, most: int | None) -> InputFile:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(file.location, timeout=60) as response:
            copy, promised = _spool(file, response, spools, most), response.headers.get("Content-Length")
    except (OSError, HTTPException) as error:
        raise DataError(f"{file.name} can't be fetched ({error}). Check the URL, or try again.") from error
    if promised and Path(copy.location).stat().st_size not in (int(promised), most):
        raise DataError(f"the download of {file.name} was cut short. Try again.")
    return copy


def _scan_block(block: tuple[str, range, int, bool]) -> tuple[str, Counter[int], int]:
    """A hash of a range of bytes, its line breaks by the number of their shard, and its size."""
    location, span, shard_bytes, has_lines = block
    hasher, lines, at = xxh3_128(), Counter[int](), span.start
    # Local reads stay within the processor's cache; a remote read is one request.
    most = _BLOCK_BYTES if Location.of(location).remote else 1 << 18
    with open_raw(location) as stream:
        stream.seek(at)
        while data := stream.read(min(span.stop - at, most, shard_bytes - at % shard_bytes)):
            hasher.update(data)
            if has_lines:
                lines[at // shard_bytes] += count_lines(data)
            at += len(data)
    return hasher.hexdigest(), lines, len(span)


def scan(inputs: Sequence[OpenedInput], shard_bytes: int, run: RunOptions) -> list[ScannedInput]:
    """Each input with its hash. The cache remembers that, so a file is read only if it may have changed."""
    scanned = _scan([*inputs, *(each.index for each in inputs if each.index)], shard_bytes, run)
    indexes = iter(scanned[len(inputs) :])
    return [
        replace(each, hash=digest([each.hash, next(indexes).hash])[:32]) if each.index else each
        for each in scanned[: len(inputs)]
    ]


def known_scan(opened: OpenedInput, shard_bytes: int) -> ScannedInput | None:
    """What an earlier run found, if the file can't have changed since."""
    with suppress(OSError):
        known = _memory().finished(_scan_entry(opened, shard_bytes), tuple[Stamp, str, list[int]])
        if known and known[0] == opened.stamp:
            return ScannedInput(**vars(opened), hash=known[1], lines=known[2])
    return None


def _scan_entry(opened: OpenedInput, shard_bytes: int) -> str:
    place = str(Location.of(opened.file.location).resolve())
    return digest([place, shard_bytes, opened.layout.has_plain_lines])[:32]


def _scan(inputs: Sequence[OpenedInput], shard_bytes: int, run: RunOptions) -> list[ScannedInput]:
    known = [known_scan(opened, shard_bytes) for opened in inputs]
    unknown = [opened for opened, scanned in zip(inputs, known, strict=True) if not scanned]
    read = _read(unknown, shard_bytes, run) if unknown else []
    for each in read:
        # Should the file have changed meanwhile, it will never have this stamp again.
        if each.stamp.is_proof:
            with suppress(OSError):
                _memory().commit(_scan_entry(each, shard_bytes), (each.stamp, each.hash, each.lines), {})
    new = iter(read)
    return [scanned or next(new) for scanned in known]


def _read(inputs: Sequence[OpenedInput], shard_bytes: int, run: RunOptions) -> list[ScannedInput]:
    starts = [range(0, opened.size, _BLOCK_BYTES) for opened in inputs]
    blocks = [
        (opened.file.location, span, shard_bytes, opened.layout.has_plain_lines)
        for opened, its_starts in zip(inputs, starts, strict=True)
        for span in map(range, its_starts, [*its_starts[1:], opened.size])
    ]
    scanned = []
    with ExitStack() as stack:
        advance = stack.enter_context(track("hash inputs", sum(opened.size for opened in inputs), "bytes"))
        results: Iterator[tuple[str, Counter[int], int]]
        if run.executor == "ray" and not any(opened.only_here for opened in inputs):
            results = run_tasks(_scan_block, blocks, run)
        else:
            waits = any(Location.of(opened.file.location).remote for opened in inputs)
            pool = ThreadPoolExecutor(min(max(worker_count(run), _CONNECTIONS if waits else 1), 32))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(_scan_block, blocks)
        for opened, its_starts in zip(inputs, starts, strict=True):
            hashes, lines = [], Counter[int]()
            for block_hash, block_lines, size in islice(results, len(its_starts)):
                hashes.append(block_hash)
                lines.update(block_lines)
                advance(size)
            scanned.append(ScannedInput(**vars(opened), hash=digest(hashes)[:32], lines=list(lines.values())))
    return scanned
