"""The checksums of stored files, in hexadecimal. A checksum's length tells which kind it is.

Shards of rows have XXH3-128, which is quicker than SHA-256, and finds damage but not forgery. SHA-256 is
for the files that others may check, such as those on the Hub and exports, and for all of format 1.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from xxhash import xxh3_64, xxh3_64_digest, xxh3_128

Hash = Callable[[], Any]
"""Makes an object with `update` and `hexdigest`."""

QUICK: Hash = xxh3_128
SHA256: Hash = hashlib.sha256
_QUICK_DIGITS = 32
SEAL_BYTES = 8


def checksum_of(content: Path | Iterable[Any], kind: Hash) -> str:
    """That of a file, or of buffers end to end."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            return str(hashlib.file_digest(file, kind).hexdigest())
    hasher = kind()
    for part in content:
        hasher.update(part)
    return str(hasher.hexdigest())


def sha256_of(path: Path) -> str:
    return checksum_of(path, SHA256)


def has_checksum(content: Path | Iterable[Any], checksum: str) -> bool:
    return checksum_of(content, QUICK if len(checksum) == _QUICK_DIGITS else SHA256) == checksum


def sealed(buffers: Iterable[Any]) -> list[Any]:
    """The buffers and then their own checksum, for working data that no record lists."""
    parts = list(buffers)
    return [*parts, bytes.fromhex(checksum_of(parts, xxh3_64))]


def is_sealed(data: bytes) -> bool:
    """Whether these are the bytes that `sealed` gave."""
    return xxh3_64_digest(memoryview(data)[:-SEAL_BYTES]) == data[-SEAL_BYTES:]
