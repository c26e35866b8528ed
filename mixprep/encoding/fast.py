"""The fast encoder, as it comes. `Encoder` guards it."""

import re
from functools import cached_property
from itertools import pairwise
from typing import Any

import fastokens
import msgspec
import numpy as np
import pyarrow as pa

from mixprep.errors import MixprepError
from mixprep.ragged import Ints, Ragged, to_arrow, to_binary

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


def is_plain(pipeline: dict[str, Any]) -> bool:
    """Whether a byte-level pipeline adds nothing to a text, and always splits it before a word's space."""
    step = pipeline["pre_tokenizer"] or {}
    spanning = any(t["rstrip"] or re.search(r"\S ", t["content"]) for t in pipeline["added_tokens"])
    return (
        (step.get("type"), step.get("use_regex"), step.get("add_prefix_space")) == ("ByteLevel", True, False)
        and pipeline["normalizer"] in (None, {"type": "NFC"})
        and not spanning
        and not any(token["single_word"] for token in pipeline["added_tokens"])
    )


class ByteTable:
    """Decodes whole batches with one Arrow `take`."""

    def __init__(self, pipeline: dict[str, Any], size: int) -> None:
        self.is_plain, self._added = is_plain(pipeline), pipeline["added_tokens"]
        self.normalises = pipeline["normalizer"] is not None
        self._tokens = [""] * size
        for token, number in pipeline["model"]["vocab"].items():
            self._tokens[number] = token
        self.sizes: Ints = np.array(list(map(len, self._tokens)), np.int64)
        """The bytes of text that each id stands for."""
        self.decoded_sizes = self.sizes.astype(np.int32)
        """The bytes that each id decodes to, with special tokens skipped."""
        for added in self._added:
            number, text = added["id"], added["content"]
            self._tokens[number], self.sizes[number] = text, len(text.encode())
            self.decoded_sizes[number] = 0 if added["special"] else len(_token_bytes(text))

    @cached_property
    def _pieces(self) -> tuple[pa.Array, pa.Array]:
        """The bytes of each id: as they are, and with none for a special token."""
        pieces = list(map(_token_bytes, self._tokens))
        skipped = {added["id"] for added in self._added if added["special"]}
        return to_binary(pieces), to_binary(
            [b"" if n in skipped else piece for n, piece in enumerate(pieces)]
        )

    def decode(self, ids: Ragged, skip_special: bool) -> list[str]:
        taken = self._pieces[skip_special].take(to_arrow(ids.values))
        _, offsets, data = taken.buffers()
        borders = np.frombuffer(offsets, np.int64, len(taken) + 1)[ids.offsets].tolist()
        view = memoryview(data or b"")
        return [str(view[a:b], "utf-8", "replace") for a, b in pairwise(borders)]


class NotExact(MixprepError):
    """The fast encoder can't be relied on for this tokenizer or this text. The message says why."""


class FastEncoder:
    """Adds no special tokens. An id of `size` or more marks a byte that the vocabulary lacks."""

    def __init__(self, pipeline: dict[str, Any], size: int) -> None:
        model = pipeline["model"]
        if model["type"] != "BPE":
            raise NotExact(f"the fast encoder doesn't support {model['type']} tokenizers")
        if has_step(pipeline["pre_tokenizer"], "ByteLevel"):
            # fastokens refuses a vocabulary that lacks a byte, as SmolLM2's does.
            lacking = [character for character in BYTE_OF if character not in model["vocab"]]
            spares = {character: size + n for n, character in enumerate(lacking)}
            added = {token["content"]: token["id"] for token in pipeline["added_tokens"] if spares}
            model = model | {"vocab": added | model["vocab"] | spares}
        serialised = msgspec.json.encode(pipeline | {"model": model, "post_processor": None, "decoder": None})
        try:
            self._tokenizer = fastokens.Tokenizer.from_json_str(serialised.decode())
        except Exception as error:
            raise NotExact(f"the fast encoder doesn't support this tokenizer ({error})") from error

    def encode(self, texts: list[str], escape: bool) -> Ragged:
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts, False, escape)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A Rust panic is no `Exception`.
            raise NotExact(f"the fast encoder failed ({error})") from error
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))
