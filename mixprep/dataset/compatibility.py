"""Whether rows can be used together, or with a given tokenizer: their kinds and vocabularies must agree."""

from collections.abc import Mapping

from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.errors import DataError


def check_alike(sources: Mapping[str, tuple[RowKind, TokenizerInfo | None]]) -> int:
    """Refuses sources, given by name, whose rows can't share a batch. Returns the size of their vocabulary.

    That is the largest of their sizes, since an added pad token makes no other vocabulary. Raw rows give 0.
    """
    (first, (kind, tokenizer)), *others = sources.items()
    for name, (other_kind, other) in others:
        if other_kind != kind:
            fix = (
                "Keep them apart."
                if kind.has_tokens and other_kind.has_tokens
                else "Add `tokenizer:` at the top."
            )
            raise DataError(f"{first!r} holds {kind.noun} and {name!r} holds {other_kind.noun}. {fix}")
        if tokenizer and other and tokenizer.vocabulary != other.vocabulary:
            raise DataError(
                f"{first!r} and {name!r} have different vocabularies, those of {tokenizer.name} and "
                f"{other.name}. Tokenize both with one tokenizer."
            )
    return max(tokenizer.size if tokenizer else 0 for _, tokenizer in sources.values())


def check_vocabulary(stored: TokenizerInfo, given: TokenizerInfo) -> None:
    """Refuses a tokenizer to which a dataset's ids mean other tokens."""
    if stored.vocabulary != given.vocabulary:
        raise DataError(
            f"it was tokenized with {stored.name}, whose vocabulary differs from that of {given.name}. "
            "To use another vocabulary, tokenize its raw files again."
        )
