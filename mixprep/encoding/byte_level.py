"""Byte-level vocabularies, in which every token stands for a fixed run of bytes."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.ragged import Ints, Ragged, offsets_of, to_arrow

_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
BYTE_OF = {chr(byte): byte for byte in _SHOWN} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}
"""The byte that each character of a token stands for."""


def has_step(step: Any, kind: str) -> bool:
    """Whether a serialised pre-tokenizer is, or holds, one of this type."""
    return bool(step) and (
        step["type"] == kind or any(has_step(s, kind) for s in step.get("pretokenizers", []))
    )


def _token_bytes(token: str) -> bytes:
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def _binary(items: list[bytes]) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets_of(list(map(len, items)))), pa.py_buffer(b"".join(items))]
    return pa.Array.from_buffers(pa.large_binary(), len(items), buffers)


class ByteTable:
    """Decodes whole batches with one Arrow `take`."""

    def __init__(self, pipeline: dict[str, Any], size: int) -> None:
        pieces = [b""] * size
        for token, number in pipeline["model"]["vocab"].items():
            pieces[number] = _token_bytes(token)
        self.sizes: Ints = np.array(list(map(len, pieces)), np.int64)
        for added in pipeline["added_tokens"]:
            pieces[added["id"]] = _token_bytes(added["content"])
            self.sizes[added["id"]] = len(added["content"].encode())
        self._all = _binary(pieces)
        for added in pipeline["added_tokens"]:
            if added["special"]:
                pieces[added["id"]] = b""
        self._ordinary = _binary(pieces)

    def decode(self, ids: Ragged, skip_special: bool) -> list[str]:
        taken = (self._ordinary if skip_special else self._all).take(to_arrow(ids.values))
        _, offsets, data = taken.buffers()
        borders = np.frombuffer(offsets, np.int64, len(taken) + 1)[ids.offsets].tolist()
        view = memoryview(data or b"")
        return [str(view[a:b], "utf-8", "replace") for a, b in pairwise(borders)]
