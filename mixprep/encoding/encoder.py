"""The encoder that recipes use: fast where that gives AutoTokenizer's ids, and checked as it goes."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from mixprep.encoding.fast import ByteTable, FastEncoder, NotExact
from mixprep.encoding.probes import probes
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.ragged import Ints, Ragged

# The reference encoder is a hundred times slower, so each call checks only this many characters.
_SAMPLE_CHARACTERS = 8000
_SAMPLE_ROW_CHARACTERS = 2000
# `tokenizers` keeps about 100 bytes for each token of a call.
_REFERENCE_ROWS = 256


class Encoder:
    """Parts load on first use. With `fast`, any call may raise NotExact."""

    def __init__(self, spec: TokenizerSpec, fast: bool = True) -> None:
        self.spec, self.fast = spec, fast

    def encode(
        self, texts: Sequence[str], special: bool = False, escape: bool = False, *, guard: bool = True
    ) -> Ragged:
        """`special` adds the tokenizer's own BOS and the like; `escape` encodes control tokens as text."""
        texts, escape = list(texts), escape or self.spec.always_escapes
        if self.fast:
            ids = self._encode_fast(self._fast, texts, escape)
            if guard:
                self.check_sample(texts, ids, escape)
        else:
            ids = self._encode_reference(texts, escape)
        return ids.wrap(self.spec.prefix, self.spec.suffix) if special else ids

    def decode(self, ids: Ragged, skip_special: bool = False) -> list[str]:
        """The text of each row, with no clean-up of spaces."""
        if self.fast and self._bytes:
            return self._bytes.decode(ids, skip_special)
        rows = (ids[row].tolist() for row in range(len(ids)))
        if self.spec.backend is None:
            plain = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
            return [self._python.decode(row, **plain) for row in rows]
        return [self.reference.decode(row, skip_special_tokens=skip_special) for row in rows]

    @cached_property
    def reference(self) -> Any:
        """The `tokenizers.Tokenizer` inside AutoTokenizer."""
        from tokenizers import Tokenizer

        if self.spec.backend is None:
            raise OptionError(
                f"tokenizer {self.spec.info.name} is written in Python, and doesn't say where in a text "
                "its tokens lie. Use a version of it that has a tokenizer.json."
            )
        tokenizer = Tokenizer.from_str(self.spec.backend)
        tokenizer.encode_special_tokens = self.spec.always_escapes
        return tokenizer

    @property
    def token_sizes(self) -> Ints | None:
        """The UTF-8 bytes of each id, if the vocabulary is byte-level."""
        return self._bytes.sizes if self._bytes else None

    @property
    def plain(self) -> ByteTable | None:
        """The vocabulary, if `shortcuts.py` applies to this encoder."""
        spec = self.spec
        usual = self.fast and not (spec.prefix or spec.suffix or spec.always_escapes)
        return self._bytes if usual and self._bytes and self._bytes.is_plain else None

    @cached_property
    def tokens(self) -> list[str]:
        """The vocabulary, as the tokenizer spells it."""
        return list((self.reference if self.spec.backend else self._python).get_vocab())

    @cached_property
    def _python(self) -> Any:
        from mixprep.encoding.hf_tokenizer import restore

        return restore(self.spec)

    @cached_property
    def _bytes(self) -> ByteTable | None:
        pipeline = msgspec.json.decode(self.spec.backend or "{}")
        if (pipeline.get("decoder") or {}).get("type") == "ByteLevel" and pipeline["model"]["type"] == "BPE":
            return ByteTable(pipeline, self.spec.info.size)
        return None

    @cached_property
    def _fast(self) -> FastEncoder:
        if self.spec.backend is None:
            raise NotExact("the fast encoder doesn't support tokenizers written in Python")
        fast = FastEncoder(msgspec.json.decode(self.spec.backend), self.spec.info.size)
        texts, escape = probes(self.spec.added_tokens), self.spec.always_escapes
        self._compare(texts, self._encode_fast(fast, texts, escape), escape)
        return fast

    def _encode_fast(self, fast: FastEncoder, texts: list[str], escape: bool) -> Ragged:
        ids = fast.encode(texts, escape)
        if len(ids.values) and ids.values.max() >= self.spec.info.size:
            rows = np.flatnonzero(ids.count(ids.values >= self.spec.info.size))
            ids = ids.replace(rows, self._encode_reference([texts[row] for row in rows], escape))
        return ids

    def _encode_reference(self, texts: list[str], escape: bool) -> Ragged:
        if self.spec.backend is None:
            plain = {"add_special_tokens": False, "split_special_tokens": escape}
            return Ragged.from_lists([self._python(text, **plain)["input_ids"] for text in texts])
        rows = []
        self.reference.encode_special_tokens = escape
        try:
            for start in range(0, len(texts), _REFERENCE_ROWS):
                part = texts[start : start + _REFERENCE_ROWS]
                found = self.reference.encode_batch_fast(part, add_special_tokens=False)
                rows += [np.array(encoding.ids, np.uint32) for encoding in found]
        finally:
            self.reference.encode_special_tokens = self.spec.always_escapes
        return Ragged.from_arrays(rows)

    def check_sample(self, texts: list[str], ids: Ragged, escape: bool = False) -> None:
        """The sample depends on `texts` alone, so the verdict is the same for any number of workers."""
        unusual = islice((row for row, text in enumerate(texts) if not text.isascii()), 2)
        rows, size = [], 0
        for row in dict.fromkeys([*unusual, *_spread(len(texts))]):
            rows.append(row)
            size += min(len(texts[row]), _SAMPLE_ROW_CHARACTERS) + 20
            if size >= _SAMPLE_CHARACTERS:
                break
        whole = [row for row in rows if len(texts[row]) <= _SAMPLE_ROW_CHARACTERS]
        self._compare([texts[row] for row in whole], ids.take(np.array(whole, np.int64)), escape)
        starts = [texts[row][:_SAMPLE_ROW_CHARACTERS] for row in rows if row not in whole]
        self._compare(starts, self._encode_fast(self._fast, starts, escape), escape)

    def _compare(self, texts: list[str], ids: Ragged, escape: bool) -> None:
        expected = self._encode_reference(texts, escape)
        for row, text in enumerate(texts):
            if not np.array_equal(ids[row], expected[row]):
                raise NotExact(f"the fast encoder gave other ids for the text that starts {text[:40]!r}")


def _spread(count: int) -> list[int]:
    """Up to 64 positions, in an order whose every start is spread over the whole range."""
    return list(range(count)) if count <= 64 else [int(n * 0.618034 % 1 * count) for n in range(64)]


def round_trip(encoder: Encoder, texts: list[str], ids: Ragged) -> list[str]:
    """`ids` decoded less special tokens, given the `texts` that they encode. Needs `encoder.plain`."""
    table = encoder.plain
    assert table
    # Decoding gives a normalised text back less some bytes, so if none is missing it gives the text.
    sizes, filled = np.zeros(len(ids), np.int32), ids.lengths > 0
    sizes[filled] = np.add.reduceat(table.decoded_sizes[ids.values], ids.offsets[:-1][filled], dtype=np.int32)
    decoded = list(texts)
    for row, (text, size) in enumerate(zip(texts, sizes.tolist(), strict=True)):
        if text.isascii():
            is_whole = len(text) == size
        else:
            is_whole = len(text.encode()) == size and (not table.normalises or _is_nfc(text))
        if not is_whole:
            decoded[row] = encoder.reference.decode(ids[row].tolist(), skip_special_tokens=True)
    return decoded


def _is_nfc(text: str) -> bool:
    # Python may know an older Unicode than the tokenizer, so a character that it doesn't know is suspect.
    return unicodedata.is_normalized("NFC", text) and "".join(text.split()).isprintable()


def encode_joined(
    encoder: Encoder, texts: list[str], heads: Ragged, tails: list[str], tail_ids: Ragged
) -> Ragged:
    """The ids of `texts`, each of which is a stripped head, given as ids, and then its tail."""
    if not encoder.plain or not all(tail.startswith(" ") for tail in tails):
        return encoder.encode(texts, special=True)
    # No token reaches from a word across the space after it.
    ids = heads.join(tail_ids)
    encoder.check_sample(texts, ids)
    return ids
