"""The fast encoder, as it comes. `Encoder` guards it."""

from typing import Any

import fastokens
import msgspec
import numpy as np

from mixprep.encoding.byte_level import BYTE_OF, has_step
from mixprep.errors import MixprepError
from mixprep.ragged import Ragged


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
