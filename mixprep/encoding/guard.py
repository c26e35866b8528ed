"""The guard, which holds a fast engine against the reference encoder.

It makes three checks. Before the first text it compares the probes, strings on which encoders tend to differ.
It tries each character when it first comes up, and gives the reference any row with one that differs. And it
compares a sample of every batch. A difference in a probe or a sample raises NotExact.
"""

import re
import sys
import unicodedata
from itertools import islice

import numpy as np

from mixprep.encoding.fast import FastEncoder, NotExact
from mixprep.encoding.pipeline import Pipeline
from mixprep.encoding.probes import probes
from mixprep.encoding.reference import ReferenceEncoder
from mixprep.encoding.spec import TokenizerSpec
from mixprep.ragged import Ragged

# The reference encoder is a hundred times slower, so each call checks only this many characters.
_SAMPLE_CHARACTERS = 4000
_SAMPLE_ROW_CHARACTERS = 2000

# Its ids show whether a character counts as a letter, a digit, a space or a mark, and how NFC orders it.
_CHARACTER_PROBE = "a{0}'s {0}1.{0}\u0301\u0316 a\u0345{0}  {0}{0}B {0}\n"
_UNTRIED, _SAFE, _UNSAFE = 0, 1, 2
# ASCII is in the probes. Han characters and Hangul syllables are many, and alike in every Unicode version.
_NEVER_TRIED = (slice(0x80), slice(0x4E00, 0x9FA6), slice(0xAC00, 0xD7A4))


class GuardedEncoder:
    """A fast engine under the guard. Its verdicts depend on the texts alone, not on who encodes them."""

    def __init__(
        self, spec: TokenizerSpec, pipeline: Pipeline, escape: bool, reference: ReferenceEncoder
    ) -> None:
        self._fast, self._reference = FastEncoder(spec, pipeline, escape), reference
        self._size, self._escape = spec.info.size, escape
        self._probes_left = probes(spec.added_tokens)
        # Such a token is looked for after NFC, which may have joined its last character to a mark after it.
        self._needs_nfc = {"type": "NFC"} in pipeline.normalizers and any(
            token.normalized for token in pipeline.added_tokens
        )
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.uint8)
        for characters in _NEVER_TRIED:
            self._verdicts[characters] = _SAFE

    def encode(self, texts: list[str]) -> Ragged:
        """The ids of `texts`. The caller then gives them, or ids made from them, to `check_sample`."""
        if self._probes_left:
            self._compare(self._probes_left, self._encode(self._probes_left))
            self._probes_left = []
        return self._encode(texts)

    def check_sample(self, texts: list[str], ids: Ragged) -> None:
        """Compares two non-ASCII rows, and others from all over the batch. Of a long row, only its start."""
        unusual = islice((row for row, text in enumerate(texts) if not text.isascii()), 2)
        whole, starts, size = [], [], 0
        for row in dict.fromkeys([*unusual, *_spread(len(texts))]):
            if len(texts[row]) <= _SAMPLE_ROW_CHARACTERS:
                whole.append(row)
            else:
                starts.append(texts[row][:_SAMPLE_ROW_CHARACTERS])
            size += min(len(texts[row]), _SAMPLE_ROW_CHARACTERS) + 20
            if size >= _SAMPLE_CHARACTERS:
                break
        self._compare([texts[row] for row in whole], ids.take(np.array(whole, np.int64)))
        self._compare(starts, self._encode(starts))

    def _encode(self, texts: list[str]) -> Ragged:
        """The fast engine's ids, and the reference's for each row that the engine can't be trusted with."""
        ids, doubtful = self._fast.encode(texts), set(self._rows_with_unsafe_characters(texts))
        if len(ids.values) and ids.values.max() >= self._size:
            doubtful.update(np.flatnonzero(ids.count(ids.values >= self._size)).tolist())
        if self._needs_nfc:
            doubtful.update(
                row for row, text in enumerate(texts) if not unicodedata.is_normalized("NFC", text)
            )
        if not doubtful:
            return ids
        rows = sorted(doubtful)
        return ids.replace(np.array(rows), self._reference.encode([texts[row] for row in rows], self._escape))

    def _rows_with_unsafe_characters(self, texts: list[str]) -> list[int]:
        beyond_ascii = [text.encode() for text in texts if not text.isascii()]
        if not beyond_ascii:
            return []
        data = np.frombuffer(b"".join(beyond_ascii), np.uint8)
        points = np.frombuffer(data[data >= 0x80].tobytes().decode().encode("utf-32-le"), "<u4")
        doubtful = sorted(set(points[self._verdicts.take(points) != _SAFE].tolist()))
        self._try([point for point in doubtful if self._verdicts[point] == _UNTRIED])
        unsafe = "".join(chr(point) for point in doubtful if self._verdicts[point] == _UNSAFE)
        if not unsafe:
            return []
        search = re.compile(f"[{unsafe}]").search
        return [row for row, text in enumerate(texts) if not text.isascii() and search(text)]

    def _try(self, points: list[int]) -> None:
        if not points:
            return
        texts = [_CHARACTER_PROBE.format(chr(point)) for point in points]
        ids, expected = self._fast.encode(texts), self._reference.encode(texts, self._escape)
        for row, point in enumerate(points):
            is_safe = not _is_suspect(point) and np.array_equal(ids[row], expected[row])
            self._verdicts[point] = _SAFE if is_safe else _UNSAFE

    def _compare(self, texts: list[str], ids: Ragged) -> None:
        expected = self._reference.encode(texts, self._escape)
        for row, text in enumerate(texts):
            if not np.array_equal(ids[row], expected[row]):
                raise NotExact(f"the fast encoder gave other ids for the text that starts {text[:40]!r}")


def _is_suspect(point: int) -> bool:
    """Whether Unicode versions disagree on a character. That may show only beside certain others."""
    is_emoji = 0x1F000 <= point < 0x1FB00
    is_new = unicodedata.category(chr(point)) == "Cn" and not is_emoji
    in_rare_script = 0x10000 <= point < 0x1D000
    was_a_space = point == 0x180E
    return is_new or in_rare_script or was_a_space


def _spread(count: int) -> list[int]:
    """Up to 64 positions, in an order whose every start is spread over the whole range."""
    return list(range(count)) if count <= 64 else [int(n * 0.618034 % 1 * count) for n in range(64)]
