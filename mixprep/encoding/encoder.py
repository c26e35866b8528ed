"""The encoder that recipes use: fast where that gives AutoTokenizer's ids, and checked as it goes."""

import atexit
import threading
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mixprep.encoding.fast import NotExact
from mixprep.encoding.guard import GuardedEncoder
from mixprep.encoding.pipeline import Pipeline, TokenTable
from mixprep.encoding.reference import ReferenceEncoder
from mixprep.encoding.spec import TokenizerSpec
from mixprep.ragged import Ragged

# Up to this many tokens, a fast encoder loads in about a tenth of a second.
_QUICK_VOCABULARY = 1 << 16
_KEPT_TOKENIZERS = 3


def fast_encoder_repays(spec: TokenizerSpec, text_bytes: int) -> bool:
    """Whether to load the fast encoder for this much text.

    Loading it takes about as long as the reference needs for three bytes for each token of the vocabulary.
    """
    return spec.info.size <= _QUICK_VOCABULARY or text_bytes >= 3 * spec.info.size


class _Engines:
    """All that is costly to load for one tokenizer. Each part loads on first use."""

    _of_thread = threading.local()

    def __init__(self, spec: TokenizerSpec) -> None:
        self._spec, self.reference = spec, ReferenceEncoder(spec)
        self._guarded: dict[bool, GuardedEncoder] = {}

    @classmethod
    def of(cls, spec: TokenizerSpec) -> "_Engines":
        """The same for all specs with this pipeline. Engines aren't thread-safe: each thread has its own."""
        kept: dict[Any, _Engines] = vars(cls._of_thread).setdefault("kept", {})
        key = (spec.backend or spec.info.identity, spec.always_escapes)
        kept[key] = kept.pop(key) if key in kept else cls(spec)
        if len(kept) > _KEPT_TOKENIZERS:
            del kept[next(iter(kept))]
        return kept[key]

    @cached_property
    def pipeline(self) -> Pipeline | None:
        return Pipeline(self._spec.backend) if self._spec.backend else None

    def guarded(self, escape: bool) -> GuardedEncoder:
        if self.pipeline is None:
            raise NotExact("the fast encoder doesn't support tokenizers written in Python")
        if escape not in self._guarded:
            self._guarded[escape] = GuardedEncoder(self._spec, self.pipeline, escape, self.reference)
        return self._guarded[escape]


def load_engines(spec: TokenizerSpec, fast: bool) -> None:
    """Loads now what an encoder's first call would, so that the forks of this process share it."""
    engines = _Engines.of(spec)
    if fast:
        engines.guarded(spec.always_escapes)
    if spec.backend:
        _ = engines.reference.tokenizer


@atexit.register
def _leave_engines_to_the_system() -> None:
    """Freeing Llama 3's token by token takes 0.1 s. In a cycle, they outlast the command line's exit."""
    kept = vars(_Engines._of_thread).get("kept", {})
    kept[None] = kept


class Encoder:
    """Cheap to make, as a tokenizer's encoders share its engines. With `fast`, a call may raise NotExact."""

    def __init__(self, spec: TokenizerSpec, fast: bool = True) -> None:
        self.spec, self.fast = spec, fast
        self._engines = _Engines.of(spec)

    def encode(
        self, texts: Sequence[str], special: bool = False, escape: bool = False, *, sample: bool = True
    ) -> Ragged:
        """The ids that AutoTokenizer gives for each text.

        `special` adds the tokenizer's own BOS and the like, and `escape` encodes control tokens as text.
        `sample=False` spares the guard's sample, for ids that are not stored, or are sampled later.
        """
        texts, escape = list(texts), escape or self.spec.always_escapes
        needs_second_engine = escape != self.spec.always_escapes
        if self.fast and (not needs_second_engine or fast_encoder_repays(self.spec, sum(map(len, texts)))):
            guarded = self._engines.guarded(escape)
            ids = guarded.encode(texts)
            if sample:
                guarded.check_sample(texts, ids)
        else:
            ids = self._engines.reference.encode(texts, escape)
        return ids.wrap(self.spec.prefix, self.spec.suffix) if special else ids

    def decode(self, ids: Ragged, skip_special: bool = False) -> list[str]:
        """The text that AutoTokenizer gives for each row, with no clean-up of spaces."""
        if self.table and self.pipeline and self.pipeline.is_byte_level:
            return self.table.decode(ids, skip_special)
        return self._engines.reference.decode(ids, skip_special)

    @property
    def reference(self) -> Any:
        """The `tokenizers.Tokenizer` inside AutoTokenizer, less its post-processor. It is shared."""
        return self._engines.reference.tokenizer

    @property
    def reference_encoder(self) -> ReferenceEncoder:
        return self._engines.reference

    @property
    def pipeline(self) -> Pipeline | None:
        return self._engines.pipeline

    @property
    def table(self) -> TokenTable | None:
        """The bytes of each id, if the encoder is fast and its tokens spell out their text."""
        return self.pipeline.table if self.fast and self.pipeline else None

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is fast, adds nothing to a text, and always splits one before the space after a word."""
        spec, pipeline = self.spec, self.pipeline
        adds_or_escapes = spec.prefix or spec.suffix or spec.always_escapes
        return bool(self.fast and not adds_or_escapes and pipeline and pipeline.splits_before_spaces)

    def round_trip(self, texts: list[str], ids: Ragged) -> list[str]:
        """`decode(ids, skip_special=True)`, given the `texts` that the ids encode."""
        if not self.is_plain or self.spec.lacking_bytes:
            return self.decode(ids, skip_special=True)
        # A byte-level text comes back as it was, unless it holds an added token or NFC changes it.
        added = list(self.spec.added_tokens.values())
        changed = np.zeros(len(ids), np.bool_)
        if added and ids.values.max(initial=0) >= min(added):
            changed |= ids.count(np.isin(ids.values, added)) > 0
        if self.pipeline and self.pipeline.normalizers:
            changed |= np.array([not unicodedata.is_normalized("NFC", text) for text in texts], np.bool_)
        decoded, rows = list(texts), np.flatnonzero(changed)
        if len(rows):
            for row, text in zip(rows.tolist(), self.decode(ids.take(rows), skip_special=True), strict=True):
                decoded[row] = text
        return decoded

    def check_sample(self, texts: list[str], ids: Ragged) -> None:
        """Has the guard check ids that the caller has put together from the fast encoder's."""
        self._engines.guarded(self.spec.always_escapes).check_sample(texts, ids)
