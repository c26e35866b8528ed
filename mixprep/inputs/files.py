"""An input file, and its bytes: local or remote, compressed or not."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from mixprep.errors import DataError
from mixprep.storage.location import filesystem, is_url

STANDARD_INPUT = "-"


@dataclass(frozen=True)
class InputFile:
    location: str
    """A local path or a URL."""
    name: str
    """For messages and the manifest."""
    split: str
    revision: str | None = None


def open_raw(location: str) -> Any:
    if not is_url(location):
        return Path(location).open("rb")
    system, path = filesystem(location)
    # fsspec's own files take no limit in `readline`.
    return io.BufferedReader(system.open(path, "rb", cache_type="none"), 1 << 18)


def stamp(location: str) -> tuple[int, str]:
    """A file's size, and something that changes when it is written."""
    if is_url(location):
        system, path = filesystem(location)
        info = system.info(path)
        return info["size"], str(info.get("ETag") or info.get("mtime"))
    status = Path(location).stat()
    return status.st_size, str(status.st_mtime_ns)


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


class _Unpacked(io.RawIOBase):
    """Decompresses no more than is asked for, and reports damage as bad data."""

    def __init__(self, raw: Any, compression: str, name: str) -> None:
        self._what = f"{name}: the {compression} data"
        openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        if compression in openers:
            self._stream = openers[compression](raw)
        else:
            self._stream = pa.CompressedInputStream(pa.PythonFile(raw, mode="r"), "zstd")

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
        yield (io.BufferedReader(_Unpacked(raw, compression, file.name)) if compression else raw), raw
