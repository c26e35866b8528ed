"""From texts with spans to ids with a mask. A token that straddles a span's border is in the span."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.spec import TokenizerSpec
from mixprep.ragged import Ints, Ragged, offsets_of
from mixprep.recipes.chat.conversation import Span

Mask = NDArray[np.bool_]

# `tokenizers` keeps about 100 bytes for each token of a call.
_OFFSET_ROWS = 256


@dataclass(frozen=True)
class MaskedIds:
    ids: Ragged
    trained: Mask

    def take(self, rows: Ints) -> "MaskedIds":
        return (
            self
            if len(rows) == len(self.ids)
            else MaskedIds(self.ids.take(rows), self._mask.take(rows).values)
        )

    def cut(self, limit: int) -> "MaskedIds":
        return MaskedIds(self.ids.cut(limit), self._mask.cut(limit).values)

    def first_trained(self) -> Ints:
        """For each row, how many tokens come before any that is trained."""
        places, starts = np.append(np.flatnonzero(self.trained), len(self.trained)), self.ids.offsets[:-1]
        distances: Ints = places[np.searchsorted(places, starts)] - starts
        return np.minimum(distances, self.ids.lengths)

    def cut_within_turn(self, limit: int) -> Mask:
        """Which rows would lose the end of a trained stretch that they keep the start of."""
        inside = self.ids.lengths > limit
        places = self.ids.offsets[:-1][inside] + limit
        inside[inside] = self.trained[places - 1] & self.trained[places]
        return inside

    def replace(self, rows: Ints, others: "MaskedIds") -> "MaskedIds":
        return MaskedIds(self.ids.replace(rows, others.ids), self._mask.replace(rows, others._mask).values)

    def enclosed(self, rows: Ints, spec: TokenizerSpec, train_prefix: bool) -> "MaskedIds":
        """Gives those rows the tokenizer's own special tokens, and a trained EOS unless they end with it."""
        part, eos = self.take(rows), spec.info.eos_id
        suffix = spec.suffix if eos is None or eos in spec.suffix else [*spec.suffix, eos]
        mask = part._mask.wrap([train_prefix] * len(spec.prefix), [True] * len(suffix))
        ids = part.ids.wrap(spec.prefix, suffix)
        if suffix == [eos]:
            doubled = (part.ids.lengths > 0) & (ids.values[ids.offsets[1:] - 2 + (ids.lengths < 2)] == eos)
            mask, ids = mask.cut(ids.lengths - doubled), ids.cut(ids.lengths - doubled)
        return self.replace(rows, MaskedIds(ids, mask.values))

    @property
    def _mask(self) -> Ragged:
        return Ragged(self.trained, self.ids.offsets)


@dataclass(slots=True)
class Marked:
    text: str
    spans: list[Span]
    """In order, in characters."""
    controls: list[Span] | None = None
    """If set, only these control tokens are real, and any other is text."""


class SpanEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._stand_ins: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}

    def __call__(self, rows: Sequence[Marked]) -> MaskedIds:
        if self._encoder.fast and self._encoder.token_sizes is not None:
            ids = self._encoder.encode([row.text for row in rows])
            mask, unsure = self._mask_by_sizes(rows, ids, self._encoder.token_sizes)
        else:
            ids = Ragged(np.empty(0, np.uint32), np.zeros(len(rows) + 1, np.int64))
            mask, unsure = np.empty(0, np.bool_), np.arange(len(rows))
        side = MaskedIds(ids, mask)
        return side.replace(unsure, self._by_offsets([rows[n] for n in unsure])) if len(unsure) else side

    def _mask_by_sizes(self, rows: Sequence[Marked], ids: Ragged, sizes: Ints) -> tuple[Mask, Ints]:
        """Adds up the bytes of the tokens. Also gives the rows whose tokens don't spell their text."""
        places = offsets_of(sizes[ids.values])
        row_starts = places[ids.offsets].tolist()
        borders: list[int] = []
        unsure = []
        for number, row in enumerate(rows):
            points = [*chain.from_iterable(row.spans), len(row.text)]
            if not row.text.isascii():
                points = _in_bytes(row.text, points)
            start, size = row_starts[number], points.pop()
            if (
                start + size != row_starts[number + 1]
                or row.controls is not None
                or self._is_altered(row.text)
            ):
                unsure.append(number)
            else:
                borders += [start + point for point in points]
        return _overlapping(places[:-1], places[1:], borders), np.array(unsure, np.int64)

    def _is_altered(self, text: str) -> bool:
        """A normaliser may lengthen one part of a text by as much as it shortens another."""
        normalizer = None if text.isascii() else self._encoder.reference.normalizer
        return normalizer is not None and normalizer.normalize_str(text) != text

    def _by_offsets(self, rows: Sequence[Marked]) -> MaskedIds:
        ids, masks = [], []
        for first in range(0, len(rows), _OFFSET_ROWS):
            part = rows[first : first + _OFFSET_ROWS]
            plain = iter(self._plain.encode_batch([row.text for row in part if row.controls is None]))
            for row in part:
                row_ids, offsets = self._escaped(row) if row.controls is not None else _unpack(next(plain))
                ids.append(row_ids)
                masks.append(_overlapping(offsets[:, 0], offsets[:, 1], [*chain.from_iterable(row.spans)]))
        return MaskedIds(Ragged.from_arrays(ids), np.concatenate(masks))

    def _escaped(self, row: Marked) -> tuple[Ints, Ints]:
        """Encodes all control tokens as text, after swapping the real ones for stand-ins of their length."""
        pieces, done = [], 0
        for start, end in row.controls or []:
            pieces += [row.text[done:start], self._stand_in(row.text[start:end])]
            done = end
        ids, offsets = _unpack(self._escaping.encode("".join(pieces) + row.text[done:]))
        return np.array([self._real_ids.get(number, number) for number in ids.tolist()], np.int64), offsets

    def _stand_in(self, token: str) -> str:
        from tokenizers import AddedToken

        if token not in self._stand_ins:
            real_id = self._encoder.spec.control_tokens[token]
            real = self._escaping.get_added_tokens_decoder()[real_id]
            # A noncharacter, then private use: no text holds that, and no normaliser changes it.
            rank = sorted(self._encoder.spec.control_tokens).index(token)
            text = chr(0x100000 + rank).rjust(len(token), "\ufdd0")
            self._escaping.add_tokens(
                [AddedToken(text, lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized)]
            )
            self._stand_ins[token], self._real_ids[self._escaping.token_to_id(text)] = text, real_id
        return self._stand_ins[token]

    @cached_property
    def _plain(self) -> Any:
        return self._copy(escape=self._encoder.spec.always_escapes)

    @cached_property
    def _escaping(self) -> Any:
        return self._copy(escape=True)

    def _copy(self, escape: bool) -> Any:
        reference = self._encoder.reference
        tokenizer = type(reference).from_str(reference.to_str())
        # It would add BOS, and take the spaces out of the offsets.
        tokenizer.post_processor = None
        tokenizer.encode_special_tokens = escape
        return tokenizer


def _unpack(encoding: Any) -> tuple[Ints, Ints]:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
    return np.array(encoding.ids, np.int64), offsets.reshape(-1, 2)


def _in_bytes(text: str, points: list[int]) -> list[int]:
    found, done, size = [], 0, 0
    for point in points:
        size += len(text[done:point].encode())
        found.append(size)
        done = point
    return found


def _overlapping(starts: Ints, ends: Ints, borders: list[int]) -> Mask:
    """Which tokens overlap a span. `borders` holds the start and the end of each span in turn."""
    spans = np.array(borders, np.int64).reshape(-1, 2)
    spans = spans[spans[:, 0] < spans[:, 1]]
    steps = np.zeros(len(starts) + 1, np.int8)
    np.add.at(steps, np.searchsorted(ends, spans[:, 0], "right"), 1)
    np.add.at(steps, np.searchsorted(starts, spans[:, 1], "left"), -1)
    return np.cumsum(steps[:-1], dtype=np.int8) > 0
