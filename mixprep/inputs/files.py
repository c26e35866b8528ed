"""An input file, and its bytes: local or remote, compressed or not."""

import bz2
import gzip
import io
import lzma
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow as pa

from mixprep.errors import DataError
from mixprep.storage.location import Location

STANDARD_INPUT = "-"

_FIRST_REQUEST_BYTES, _LARGEST_REQUEST_BYTES = 1 << 18, 1 << 24
# A ZIP archive is unpacked to the disk, so one that is past both limits is refused.
_MOST_ZIP_RATIO, _SMALL_ZIP_BYTES = 100, 500_000_000
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@dataclass(frozen=True)
class Stamp:
    """What can be told of a file without reading it."""

    size: int
    version: str
    """It changes when the file is written."""
    is_proof: bool = field(compare=False)
    """Whether no later write can leave `version` as it is."""

    @staticmethod
    def of(info: Mapping[str, Any]) -> "Stamp":
        """From what fsspec says of a remote file. Some stores quote its tag, but not in a listing."""
        tag = str(info.get("ETag") or info.get("etag") or "").strip('"')
        return Stamp(info["size"], tag or str(info.get("mtime") or info.get("last_modified")), bool(tag))


@dataclass(frozen=True)
class InputFile:
    location: str
    """A local path or a URL."""
    name: str
    """For messages and the manifest. It holds no credentials."""
    split: str
    revision: str | None = None
    """The commit of a Hub dataset."""
    member: str | None = None
    """Its name within the ZIP archive at `location`."""
    has_named_split: bool = True
    """False if it is in `train` only because nothing says otherwise."""
    delimiter: str | None = None
    encoding: str | None = None
    """These two are what a Hub dataset's card says. The user's options outrank them."""
    listed: Stamp | None = field(default=None, compare=False)
    """What the listing of a store said of it."""


class _ReadAhead(io.RawIOBase):
    """A remote file whose requests grow for as long as it is read straight on in small steps.

    So a look at its start fetches little, and a pass over all of it takes few requests.
    """

    def __init__(self, file: Any) -> None:
        self._file, self._position, self._request = file, 0, _FIRST_REQUEST_BYTES
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = int(self._file.seek(offset, whence))
        self._ahead, self._request = memoryview(b""), _FIRST_REQUEST_BYTES
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._ahead:
            small = len(buffer) <= _FIRST_REQUEST_BYTES
            self._ahead = memoryview(self._file.read(self._request if small else len(buffer)))
            self._request = min(8 * self._request, _LARGEST_REQUEST_BYTES) if small else _FIRST_REQUEST_BYTES
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def open_raw(location: str) -> Any:
    """The file's bytes as they are stored."""
    place = Location.of(location)
    if not place.remote:
        return place.path.open("rb")
    system, path = place.filesystem()
    return io.BufferedReader(_ReadAhead(system.open(path, "rb", cache_type="none")), _FIRST_REQUEST_BYTES)


def is_file(location: str) -> bool:
    if not (place := Location.of(location)).remote:
        return place.path.is_file()
    system, path = place.filesystem()
    return bool(system.isfile(path))


def stamp(location: str) -> Stamp:
    place = Location.of(location)
    if place.remote:
        system, path = place.filesystem()
        return Stamp.of(system.info(path))
    status = place.path.stat()
    # A program can set the time of modification back, but not the time of change. That has a tick, though,
    # within which a second write goes unnoticed: milliseconds, or two seconds on the coarsest file systems.
    tick = 50_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    version = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Stamp(status.st_size, version, time.time_ns() - status.st_ctime_ns > tick)


@contextmanager
def _open_zip(file: InputFile) -> Iterator[zipfile.ZipFile]:
    try:
        with open_raw(file.location) as raw, zipfile.ZipFile(raw) as archive:
            yield archive
    except _ZIP_ERRORS as error:
        raise DataError(
            f"{file.name}: the ZIP archive is cut short, damaged or encrypted ({error}). Fetch it again, or "
            "unpack it yourself."
        ) from error


def zip_members(file: InputFile) -> list[str]:
    """The names of the files in a ZIP archive."""
    with _open_zip(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    size = sum(member.file_size for member in members)
    if size > max(_SMALL_ZIP_BYTES, _MOST_ZIP_RATIO * stamp(file.location).size):
        raise DataError(
            f"{file.name} unpacks to {size:,} bytes, over the limit of {_MOST_ZIP_RATIO} times its size. "
            "If that is real, unpack it yourself."
        )
    return [member.filename for member in members]


@contextmanager
def open_member(file: InputFile) -> Iterator[IO[bytes]]:
    with _open_zip(file) as archive, archive.open(str(file.member)) as stream:
        yield stream


def compression_of(head: bytes) -> str | None:
    if head[:3] == b"BZh" and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    # The second zstd mark is a skippable frame, with which pzstd starts its files.
    marks = {
        b"\x1f\x8b": "gzip",
        b"\xfd7zXZ\0": "xz",
        b"\x28\xb5\x2f\xfd": "zstd",
        b"\x50\x2a\x4d\x18": "zstd",
    }
    return next((name for mark, name in marks.items() if head.startswith(mark)), None)


class _Unowned:
    """A file to lend to Arrow, which would close it along with its own stream."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read

    def close(self) -> None:
        pass


class _Unpacked(io.RawIOBase):
    """Decompresses no more than is asked for, and reports damage as bad data."""

    def __init__(self, raw: Any, compression: str, name: str) -> None:
        self._what = f"{name}: the {compression} data"
        openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        if compression in openers:
            self._stream = openers[compression](raw)
        else:
            self._stream = pa.CompressedInputStream(pa.PythonFile(_Unowned(raw), mode="r"), "zstd")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise DataError(
                f"{self._what} is cut short or damaged ({error}). Fetch the file again."
            ) from error


@contextmanager
def open_unpacked(file: InputFile, compression: str | None) -> Iterator[tuple[IO[bytes], Any]]:
    """The file's content, and the raw file beneath it, whose position shows the progress."""
    with ExitStack() as stack:
        raw = stack.enter_context(open_raw(file.location))
        yield unpacked(raw, compression, file.name), raw


def unpacked(raw: IO[bytes], compression: str | None, name: str) -> IO[bytes]:
    return io.BufferedReader(_Unpacked(raw, compression, name), 1 << 16) if compression else raw
