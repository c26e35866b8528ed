"""The fast engines, unchecked: `guard.py` checks them.

gigatoken loads and encodes fastest, and knows the split patterns of the common tokenizers. fastokens takes
any pattern, so it runs the other BPE tokenizers.
"""

import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from mixprep.encoding.pipeline import Pipeline, Step
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import MixprepError
from mixprep.ragged import Ragged

# gigatoken remembers every word that it has seen, which on Chinese text takes five times the text's size.
_MOST_GROWTH_BYTES = 400_000_000
_GROWTH_SLACK_BYTES = 20_000_000


class NotExact(MixprepError):
    """The fast encoder can't be relied on for this tokenizer or this text. The message says why."""


class FastEncoder:
    """Adds no special tokens. An id past the vocabulary's size marks a byte that it lacks.

    With `escape`, it encodes control tokens as text.
    """

    def __init__(self, spec: TokenizerSpec, pipeline: Pipeline, escape: bool) -> None:
        if pipeline.model.type != "BPE":
            raise NotExact(f"the fast encoder doesn't support {pipeline.model.type} tokenizers")
        serialised = _with_every_byte(spec, pipeline)
        self._encode: Callable[[list[str]], Ragged]
        if _suits_gigatoken(pipeline):
            # It refuses a split pattern that it doesn't know.
            with suppress(Exception):
                self._encode = _Gigatoken(serialised, escape)
                return
        try:
            self._encode = _Fastokens(serialised, escape)
        except Exception as error:
            raise NotExact(f"the fast encoder doesn't support this tokenizer ({error})") from error

    def encode(self, texts: list[str]) -> Ragged:
        try:
            return self._encode(texts)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A Rust panic is no `Exception`.
            raise NotExact(f"the fast encoder failed ({error})") from error


class _Gigatoken:
    def __init__(self, serialised: bytes, escape: bool) -> None:
        if escape:
            added = msgspec.json.decode(_parts(serialised)["added_tokens"])
            serialised = _changed(serialised, added_tokens=[token for token in added if not token["special"]])
        self._serialised = serialised
        self._tokenizer = self._load()
        self._memory_limit: int | None = None

    def _load(self) -> Any:
        from gigatoken import Tokenizer

        return Tokenizer.from_json(self._serialised).backend

    def __call__(self, texts: list[str]) -> Ragged:
        self._bound_memory()
        # `encode_batch` is no faster, and imports awkward, which takes a quarter of a second.
        return Ragged.from_buffers(map(self._tokenizer.encode, texts), np.uint32)

    def _bound_memory(self) -> None:
        """Loads the engine again, to make it forget its words, whenever the process reaches a new peak."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if self._memory_limit is None:
            self._memory_limit = peak + _MOST_GROWTH_BYTES
        elif peak > self._memory_limit:
            # The old one goes first, so that the new one gets its memory.
            del self._tokenizer
            self._tokenizer, self._memory_limit = self._load(), peak + _GROWTH_SLACK_BYTES


class _Fastokens:
    def __init__(self, serialised: bytes, escape: bool) -> None:
        from fastokens import Tokenizer

        self._tokenizer = Tokenizer.from_json_str(
            _changed(serialised, post_processor=None, decoder=None).decode()
        )
        self._escape = escape

    def __call__(self, texts: list[str]) -> Ragged:
        ids, offsets = self._tokenizer.encode_batch_flat(texts, False, self._escape)
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


def _suits_gigatoken(pipeline: Pipeline) -> bool:
    """gigatoken passes over some steps and settings that it doesn't know, so it gets only the usual forms."""
    added = pipeline.added_tokens
    # It differs where one added token strips the white space that another is made of.
    strips = any(token.lstrip or token.rstrip for token in added)
    has_spaces = any(token.content != token.content.strip() for token in added)
    if (strips and has_spaces) or any(token.single_word for token in added):
        return False
    if pipeline.is_sentencepiece:
        return True
    if not pipeline.is_byte_level or not pipeline.pre_tokenizers:
        return False
    *splits, last = pipeline.pre_tokenizers
    return (
        pipeline.normalizers in ([], [{"type": "NFC"}])
        and all(map(_isolates_matches, splits))
        and (last["type"], last.get("add_prefix_space"), last.get("use_regex"))
        == ("ByteLevel", False, not splits)
    )


def _isolates_matches(step: Step) -> bool:
    how = (step.get("behavior"), step.get("invert"))
    return (
        step["type"] == "Split"
        and "Regex" in step["pattern"]
        and how in (("Isolated", False), ("Removed", True))
    )


def _with_every_byte(spec: TokenizerSpec, pipeline: Pipeline) -> bytes:
    """Both engines refuse a vocabulary that lacks a byte, as SmolLM2's does. Such bytes get spare ids."""
    if not spec.lacking_bytes:
        return pipeline.serialised
    spares = {character: spec.info.size + number for number, character in enumerate(spec.lacking_bytes)}
    added = {token.content: token.id for token in pipeline.added_tokens}
    model = _changed(_parts(pipeline.serialised)["model"], vocab=added | pipeline.vocabulary | spares)
    return _changed(pipeline.serialised, model=msgspec.Raw(model))


def _parts(serialised: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    return msgspec.json.decode(serialised, type=dict[str, msgspec.Raw])


def _changed(serialised: bytes | msgspec.Raw, **values: Any) -> bytes:
    """A JSON object with other values for some keys. The rest is not parsed."""
    return msgspec.json.encode(_parts(serialised) | values)
