"""The reference encoder: the one inside AutoTokenizer. It is a hundred times slower than a fast one."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.ragged import Ragged

# `tokenizers` keeps about 100 bytes for each token of a call.
_BATCH_ROWS = 256
# A batch call starts threads, after which the caller's process can't fork. Less text doesn't need them.
_LEAST_BATCH_CHARACTERS = 100_000


class ReferenceEncoder:
    """Adds no special tokens. It loads on first use."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self._spec = spec

    @cached_property
    def tokenizer(self) -> Any:
        return self.new_tokenizer()

    def new_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` of the caller's own."""
        from tokenizers import Tokenizer

        if self._spec.backend is None:
            raise OptionError(
                f"tokenizer {self._spec.info.name} is written in Python, and doesn't say where in a text "
                "its tokens lie. Use a version of it that has a tokenizer.json."
            )
        tokenizer = Tokenizer.from_buffer(self._spec.backend)
        tokenizer.encode_special_tokens = self._spec.always_escapes
        # The spec has the ids that this would add, and it would take the spaces out of tokens' offsets.
        tokenizer.post_processor = None
        return tokenizer

    @cached_property
    def _python(self) -> Any:
        from mixprep.encoding.hf_tokenizer import restore

        return restore(self._spec)

    def encode(self, texts: list[str], escape: bool) -> Ragged:
        if self._spec.backend is None:
            plain = {"add_special_tokens": False, "split_special_tokens": escape}
            return Ragged.from_lists([self._python(text, **plain)["input_ids"] for text in texts])
        self.tokenizer.encode_special_tokens = escape
        try:
            encodings = self.encodings(texts, offsets=False)
            return Ragged.from_arrays([np.array(encoding.ids, np.uint32) for encoding in encodings])
        finally:
            self.tokenizer.encode_special_tokens = self._spec.always_escapes

    def encodings(self, texts: list[str], *, offsets: bool = True) -> Iterator[Any]:
        """The `tokenizers.Encoding` of each text."""
        tokenizer, would_start_threads = self.tokenizer, os.environ.get("TOKENIZERS_PARALLELISM") != "false"
        for start in range(0, len(texts), _BATCH_ROWS):
            batch = texts[start : start + _BATCH_ROWS]
            if would_start_threads and sum(map(len, batch)) < _LEAST_BATCH_CHARACTERS:
                yield from map(tokenizer.encode, batch)
            else:
                yield from tokenizer.encode_batch(batch) if offsets else tokenizer.encode_batch_fast(batch)

    def decode(self, ids: Ragged, skip_special: bool) -> list[str]:
        rows = (ids[row].tolist() for row in range(len(ids)))
        if self._spec.backend is None:
            plain = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
            return [self._python.decode(row, **plain) for row in rows]
        return [self.tokenizer.decode(row, skip_special_tokens=skip_special) for row in rows]

    @cached_property
    def tokens(self) -> list[str]:
        """The vocabulary, as the tokenizer spells it."""
        return list((self.tokenizer if self._spec.backend else self._python).get_vocab())
