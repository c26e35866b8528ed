"""A tokenizer.json: which family it belongs to, the bytes of its tokens, and the merges that matter."""

import re
import sys
from collections import Counter
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.ragged import Mask, Ragged, to_arrow, to_binary

Step = dict[str, Any]
"""A normalizer, pre-tokenizer or decoder, as tokenizer.json has it."""

SPACE = "▁"
"""How SentencePiece spells a space."""

_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
_BYTE_OF = {chr(byte): byte for byte in _SHOWN} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}
"""The byte that each character of a byte-level token stands for."""

_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Model(msgspec.Struct):
    type: str = "BPE"
    byte_fallback: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    vocab: msgspec.Raw = msgspec.Raw(b"{}")


class _Outline(msgspec.Struct):
    """All but the merges, with the vocabulary left unparsed: parsing those takes tenths of a second."""

    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    decoder: Step | None = None


def _flatten(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    inner = next(value for value in step.values() if isinstance(value, list))
    return [leaf for each in inner for leaf in _flatten(each)]


class Pipeline:
    def __init__(self, serialised: bytes) -> None:
        outline = msgspec.json.decode(serialised, type=_Outline)
        self.serialised, self.model, self.added_tokens = serialised, outline.model, outline.added_tokens
        self.normalizers, self.pre_tokenizers = _flatten(outline.normalizer), _flatten(outline.pre_tokenizer)
        self._decoders = _flatten(outline.decoder)

    @property
    def is_plain_bpe(self) -> bool:
        """Whether it is BPE whose tokens carry no mark for the start or the end of a word."""
        model = self.model
        return model.type == "BPE" and not model.continuing_subword_prefix and not model.end_of_word_suffix

    @property
    def is_byte_level(self) -> bool:
        """GPT-2's family, which has Llama 3 and Qwen: each character of a token stands for one byte."""
        return self.is_plain_bpe and [step["type"] for step in self._decoders] == ["ByteLevel"]

    @property
    def is_sentencepiece(self) -> bool:
        """Llama 2's family, which has Mistral and Gemma: a space is ▁, and unknown characters are bytes."""
        if not (self.is_plain_bpe and self.model.byte_fallback):
            return False
        if not self.normalizers:
            return [(step["type"], step.get("replacement")) for step in self.pre_tokenizers] == [
                ("Metaspace", SPACE)
            ]
        # Gemma's splits at spaces, of which the normalizer has left none.
        splits_nothing = all(step.get("pattern") == {"String": " "} for step in self.pre_tokenizers)
        return splits_nothing and self.normalizers in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES])

    @property
    def added_space(self) -> Literal["never", "at_start", "if_missing", "always"]:
        """When SentencePiece may put a space at the start of a text, or after an added token.

        `at_start` is `if_missing`, but never after an added token.
        """
        if not self.is_sentencepiece or self.normalizers == [_REPLACE_SPACES]:
            return "never"
        if self.normalizers:
            return "always"
        return "at_start" if self.pre_tokenizers[0].get("prepend_scheme") == "first" else "if_missing"

    @property
    def splits_before_spaces(self) -> bool:
        """Whether it adds nothing to a text, and no token reaches from a word across the space after it."""
        steps = [(s["type"], s.get("use_regex"), s.get("add_prefix_space")) for s in self.pre_tokenizers]
        reaches_across = any(
            token.rstrip or token.single_word or re.search(r"\S ", token.content)
            for token in self.added_tokens
        )
        return (
            self.is_byte_level
            and steps == [("ByteLevel", True, False)]
            and self.normalizers in ([], [{"type": "NFC"}])
            and not reaches_across
        )

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """A BPE model's tokens, without the added ones."""
        return msgspec.json.decode(self.model.vocab, type=dict[str, int])

    @property
    def lacking_bytes(self) -> str:
        """The characters that stand for bytes, and are missing from a byte-level BPE model's vocabulary."""
        if self.model.type != "BPE" or not any(step["type"] == "ByteLevel" for step in self.pre_tokenizers):
            return ""
        return "".join(character for character in _BYTE_OF if character not in self.vocabulary)

    @cached_property
    def table(self) -> "TokenTable | None":
        return TokenTable(self) if self.is_byte_level or self.is_sentencepiece else None


class TokenTable:
    """The text of each id as bytes, for a byte-level or SentencePiece pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._added, self._byte_level = pipeline.added_tokens, pipeline.is_byte_level

    @cached_property
    def _tokens(self) -> list[str]:
        numbered = {number: token for token, number in self._pipeline.vocabulary.items()}
        numbered |= {token.id: token.content for token in self._added}
        return [numbered.get(number, "") for number in range(max(numbered) + 1)]

    @cached_property
    def is_added(self) -> Mask:
        return np.isin(np.arange(len(self._tokens)), [token.id for token in self._added])

    @cached_property
    def sizes(self) -> NDArray[np.int32]:
        """How many bytes of a text each id covers."""
        spelled = self._tokens if self._byte_level else map(_sentencepiece_bytes, self._tokens)
        sizes = np.fromiter(map(len, spelled), np.int32)
        for token in self._added:
            sizes[token.id] = len(token.content.encode())
        return sizes

    @cached_property
    def starts_with_space(self) -> Mask:
        """Which ids are ordinary SentencePiece tokens that start with a space."""
        spaced = np.array([token.startswith(SPACE) for token in self._tokens], np.bool_)
        spaced[self.is_added] = False
        return spaced

    @cached_property
    def _pieces(self) -> tuple[pa.Array, pa.Array]:
        """The bytes of each id: as they are, and with none for a special token."""
        pieces = list(map(_byte_level_bytes if self._byte_level else _sentencepiece_bytes, self._tokens))
        special = {token.id for token in self._added if token.special}
        without_special = [b"" if number in special else piece for number, piece in enumerate(pieces)]
        return to_binary(pieces), to_binary(without_special)

    def decode(self, ids: Ragged, skip_special: bool) -> list[str]:
        """The text of each row. A space that SentencePiece added stays in it."""
        taken = self._pieces[skip_special].take(to_arrow(ids.values))
        _, offsets, data = taken.buffers()
        borders = np.frombuffer(offsets, np.int64, len(taken) + 1)[ids.offsets].tolist()
        view = memoryview(data or b"")
        return [str(view[start:stop], "utf-8", "replace") for start, stop in pairwise(borders)]


def _byte_level_bytes(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def _sentencepiece_bytes(token: str) -> bytes:
    if len(token) == 6 and re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace(SPACE, " ").encode()


class Decoder:
    """Ids back to text, from a dataset's tokenizer.json alone. A space at the start of a row may differ."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self._pipeline = Pipeline(tokenizer_json)
        self.control_tokens = [token.content for token in self._pipeline.added_tokens if token.special]

    def decode(self, ids: Ragged, skip_special: bool) -> list[str]:
        if self._pipeline.table:
            return self._pipeline.table.decode(ids, skip_special)
        return [self._tokenizer.decode(ids[row].tolist(), skip_special) for row in range(len(ids))]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(self._pipeline.serialised)


def without_unused_merges(model: dict[str, Any]) -> dict[str, Any]:
    """A plain BPE model that gives the same ids, and loads faster.

    A converted vocabulary lists every way to build a token from two others: Llama 3's has 280,000 merges for
    128,000 tokens. Only one of them is ever applied. Wherever a token comes about, no merge has crossed its
    borders, so its characters were merged in the same order as they are when they stand alone.
    """
    merges = [(left, right) for left, right in model["merges"]]
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    ways = Counter(left + right for left, right in merges)
    # These can also be built from tokens that stand for unknown characters, so all their merges stay.
    stand_ins = ("<0x", model.get("unk_token") or "<0x")
    used = {
        token: _last_merge(token, ranks)
        for token, count in ways.items()
        if count > 1 and stand_ins[0] not in token and stand_ins[1] not in token
    }
    kept = [pair for pair in merges if used.get(pair[0] + pair[1], pair) == pair]
    # The older form, "a b", loads faster. It can't hold a space, and takes "#version" for a comment.
    lines = [" ".join(pair) for pair in kept]
    fits_lines = all(line.count(" ") == 1 and not line.startswith("#version") for line in lines)
    return model | {"merges": lines if fits_lines else kept}


def _last_merge(token: str, ranks: dict[tuple[str, str], int]) -> tuple[str, str] | None:
    """The two parts that BPE makes of the token's characters, or None if it stops at more than two."""
    parts, never = list(token), sys.maxsize
    costs = [ranks.get(pair, never) for pair in pairwise(parts)]
    while len(parts) > 2:
        best = min(costs)
        if best == never:
            return None
        at = costs.index(best)
        parts[at] += parts.pop(at + 1)
        del costs[at]
        if at:
            costs[at - 1] = ranks.get((parts[at - 1], parts[at]), never)
        if at < len(costs):
            costs[at] = ranks.get((parts[at], parts[at + 1]), never)
    return parts[0], parts[1]
