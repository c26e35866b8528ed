"""Text in any encoding and with any line ends, as UTF-8."""

import codecs
import io
import json
from typing import IO, Any

from mixprep.errors import DataError, OptionError
from mixprep.findings import Option, Words

NOT_UTF8 = "it is not UTF-8"
ENCODING_FIX: Words = (
    "If the file has a legacy encoding, name it, as in ",
    Option("encoding", "cp1252"),
    ".",
)


def decode_text(data: bytes, place: str) -> str:
    """The text of a small file, such as a config or a template."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError(f"{place}, line {line}: it is not UTF-8. Save the file as UTF-8.") from error


class _Recoded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], encoding: str, returns_end_lines: bool, name: str) -> None:
        self._stream, self._name, self._encoding = stream, name, encoding
        self._errors = "surrogateescape" if encoding == "utf-8" else "strict"
        self._decoder = codecs.getincrementaldecoder(encoding)(self._errors)
        self._returns_end_lines, self._ready, self._line = returns_end_lines, b"", 1

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            data = self._stream.read(1 << 16)
            try:
                text = self._decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise DataError(
                    f"{self._name}, line {self._line} or soon after: it is not {self._encoding} ({error}). "
                    "Give the right ",
                    Option("encoding"),
                    ", or fetch the file again if it is cut short.",
                ) from error
            text = text.replace("\r", "\n") if self._returns_end_lines else text
            self._line += text.count("\n")
            self._ready = text.encode("utf-8", self._errors)
            if not data:
                break
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def as_utf8(stream: IO[bytes], encoding: str, returns_end_lines: bool, name: str) -> IO[bytes]:
    if encoding == "utf-8" and not returns_end_lines:
        return stream
    return io.BufferedReader(_Recoded(stream, encoding, returns_end_lines, name), 1 << 16)
