"""From texts with spans to ids with a mask. A token that straddles a span's border is in the span."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.pipeline import TokenTable
from mixprep.encoding.reference import ReferenceEncoder
from mixprep.encoding.spec import TokenizerSpec
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of, true_runs
from mixprep.recipes.chat.conversation import Span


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
        (run_starts, run_stops), starts = true_runs(self.trained), self.ids.offsets[:-1]
        next_run = np.append(run_starts, len(self.trained))[np.searchsorted(run_stops, starts, "right")]
        distances: Ints = np.clip(next_run - starts, 0, self.ids.lengths)
        return distances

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
    """Encodes rows, and finds their spans among the tokens.

    The fast encoder doesn't say where its tokens lie, so their sizes are added up. A row whose tokens don't
    spell out its text goes to the reference encoder, which gives offsets.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._markers = encoder, tuple(encoder.spec.markers)

    def __call__(self, rows: Sequence[Marked]) -> MaskedIds:
        if not rows:
            return MaskedIds(Ragged.from_arrays([]), np.empty(0, np.bool_))
        table, pipeline = self._encoder.table, self._encoder.pipeline
        if table is None or pipeline is None:
            return self._by_offsets(rows)
        texts = [row.text for row in rows]
        ids = self._encoder.encode(texts)
        sizes = np.frombuffer(self._encoder.spec.token_sizes, np.int32).take(ids.values)
        if pipeline.added_space != "never":
            sizes[_added_spaces(texts, ids, sizes, table, pipeline.added_space)] -= 1
        mask, unsure = self._mask_by_sizes(rows, ids, sizes)
        masked = MaskedIds(ids, mask)
        return masked.replace(unsure, self._by_offsets([rows[n] for n in unsure])) if len(unsure) else masked

    def _mask_by_sizes(self, rows: Sequence[Marked], ids: Ragged, sizes: Array) -> tuple[Mask, Ints]:
        """The mask, from the bytes that each token covers, and the rows for which that doesn't hold."""
        spans, texts = [row.spans for row in rows], [row.text for row in rows]
        borders = Ragged(
            np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64),
            2 * offsets_of(list(map(len, spans))),
        )
        text_sizes = np.array(list(map(len, texts)))
        unsure = np.array([row.controls is not None for row in rows])
        for row in [row for row, text in enumerate(texts) if not text.isascii()]:
            *borders[row][:], text_sizes[row] = _in_bytes(
                texts[row], [*borders[row].tolist(), len(texts[row])]
            )
            unsure[row] |= self._is_altered(texts[row])
        places = _places(sizes)
        row_starts = places[ids.offsets]
        unsure |= np.diff(row_starts) != text_sizes
        in_batch = borders.values + np.repeat(row_starts[:-1], borders.lengths)
        in_batch = in_batch[np.repeat(~unsure, borders.lengths)].astype(places.dtype)
        # A token that is only an added space goes with the character after it, as in the reference.
        ends = places[1:] if sizes.all() else places[1:] + (sizes == 0)
        return _overlapping(places[:-1], ends, in_batch), np.flatnonzero(unsure)

    def _is_altered(self, text: str) -> bool:
        """A normaliser may lengthen one part of a text by as much as it shortens another."""
        pipeline = self._encoder.pipeline
        if pipeline is None or not pipeline.normalizers or pipeline.is_sentencepiece:
            return False
        if pipeline.normalizers == [{"type": "NFC"}]:
            return not unicodedata.is_normalized("NFC", text)
        return bool(self._encoder.reference.normalizer.normalize_str(text) != text)

    def _by_offsets(self, rows: Sequence[Marked]) -> MaskedIds:
        ids, masks, encoder = [], [], self._encoder.reference_encoder
        plain = encoder.encodings([row.text for row in rows if row.controls is None])
        for row in rows:
            if row.controls is None:
                row_ids, offsets = _unpack(next(plain))
            elif self._encoder.spec.sanitizes:
                row_ids, offsets = self._sanitized(row)
            else:
                row_ids, offsets = _escaper(encoder, self._markers)(row)
            ids.append(row_ids)
            masks.append(_overlapping(offsets[:, 0], offsets[:, 1], np.array(row.spans, np.int64)))
        return MaskedIds(Ragged.from_arrays(ids), np.concatenate(masks))

    def _sanitized(self, row: Marked) -> tuple[Ints, Ints]:
        """As transformers sanitizes: each quoted token, and the text between two, is encoded by itself."""
        tokens = sorted(self._markers, key=len, reverse=True)
        found = (match.span() for match in re.finditer("|".join(map(re.escape, tokens)), row.text))
        quoted = [span for span in found if span not in (row.controls or [])]
        escaper, reference = _escaper(self._encoder.reference_encoder, self._markers), self._encoder.reference
        newline = reference.encode("\n").ids
        parts: list[tuple[Ints, Ints]] = []
        for start, end in pairwise([0, *chain.from_iterable(quoted), len(row.text)]):
            encode = escaper.as_text if (start, end) in quoted else reference.encode
            # After a newline, SentencePiece adds no space, so the newline is encoded too and then left out.
            ids, offsets = _unpack(encode("\n" + row.text[start:end]))
            if parts and ids[: len(newline)].tolist() == newline:
                ids, offsets = ids[len(newline) :], offsets[len(newline) :] - 1
            else:
                ids, offsets = _unpack(encode(row.text[start:end]))
            parts.append((ids, offsets + start))
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([offsets for _, offsets in parts])


def _places(sizes: Array) -> Array:
    """Where each token starts, and the last one ends. It is `offsets_of`, in half the memory."""
    places = np.zeros(len(sizes) + 1, np.int32 if sizes.sum(dtype=np.int64) < 1 << 30 else np.int64)
    np.cumsum(sizes, dtype=places.dtype, out=places[1:])
    return places


def _added_spaces(texts: list[str], ids: Ragged, sizes: Array, table: TokenTable, when: str) -> Ints:
    """The tokens that start with a space that SentencePiece added, at a row's start or after an added token.

    A token taken for one by mistake makes its row's sizes fall short, which sends it to the reference.
    """
    first = np.zeros(len(ids.values) + 1, np.bool_)
    if when != "at_start":
        first[1:] = table.is_added.take(ids.values)
    first[ids.offsets] = True
    tokens = np.flatnonzero(first[:-1])
    tokens = tokens[table.starts_with_space[ids.values[tokens]]]
    if when == "always" or not len(tokens):
        return tokens
    # A space was added only if the text has none there. Each one shifts the rest of its row by a byte.
    rows, places = np.searchsorted(ids.offsets, tokens, "right") - 1, _places(sizes)
    within_row = places[tokens] - places[ids.offsets[rows]]
    added, current, data, shift = [], -1, b"", 0
    for token, row, place in zip(tokens.tolist(), rows.tolist(), within_row.tolist(), strict=True):
        if row != current:
            current, data, shift = row, texts[row].encode(), 0
        if not data.startswith(b" ", place - shift):
            added.append(token)
            shift += 1
    return np.array(added, np.int64)


class _Escaper:
    """A copy of the reference encoder that takes control tokens for text, unless a row lists them."""

    def __init__(self, encoder: ReferenceEncoder, markers: tuple[str, ...]) -> None:
        self._tokenizer = encoder.new_tokenizer()
        self._real = self._tokenizer.get_added_tokens_decoder()
        # Only special tokens can be taken for text.
        self._tokenizer.add_special_tokens(
            [token.content for token in self._real.values() if token.content in markers and not token.special]
        )
        self._tokenizer.encode_special_tokens = True
        self._stand_ins: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}

    def __call__(self, row: Marked) -> tuple[Ints, Ints]:
        """Ids and offsets. Each real control token is swapped for a stand-in of its length, and back."""
        pieces, done = [], 0
        for start, end in row.controls or []:
            pieces += [row.text[done:start], self._stand_in(row.text[start:end])]
            done = end
        ids, offsets = _unpack(self._tokenizer.encode("".join(pieces) + row.text[done:]))
        return np.array([self._real_ids.get(number, number) for number in ids.tolist()], np.int64), offsets

    def as_text(self, text: str) -> Any:
        """The encoding of a text in which no added token counts, special or not."""
        return self._without_added_tokens.encode(text)

    @cached_property
    def _without_added_tokens(self) -> Any:
        bare = type(self._tokenizer)(self._tokenizer.model)
        bare.normalizer, bare.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        return bare

    def _stand_in(self, token: str) -> str:
        from tokenizers import AddedToken

        if token not in self._stand_ins:
            real_id = self._tokenizer.token_to_id(token)
            real = self._real[real_id]
            # A noncharacter, then private use: no text holds that, and no normaliser changes it.
            text = chr(0x100000 + len(self._stand_ins)).rjust(len(token), "\ufdd0")
            self._tokenizer.add_tokens(
                [AddedToken(text, lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized)]
            )
            self._stand_ins[token], self._real_ids[self._tokenizer.token_to_id(text)] = text, real_id
        return self._stand_ins[token]


_escaper = lru_cache(maxsize=1)(_Escaper)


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


def _overlapping(starts: Array, ends: Array, borders: Array) -> Mask:
    """Which tokens overlap a span. `borders` holds the start and the end of each span in turn."""
    spans = borders.reshape(-1, 2)
    spans = spans[spans[:, 0] < spans[:, 1]]
    runs = np.empty(spans.size + 2, np.int64)
    runs[0], runs[-1] = 0, len(starts)
    runs[1:-1:2] = np.searchsorted(ends, spans[:, 0], "right")
    runs[2:-1:2] = np.searchsorted(starts, spans[:, 1], "left")
    # One token may overlap two spans, and then belongs to the first one's run.
    lengths = np.diff(np.maximum.accumulate(runs))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
