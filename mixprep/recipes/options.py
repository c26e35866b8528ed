from dataclasses import dataclass
from typing import Literal

from mixprep.checks import check_choices, check_positive
from mixprep.recipes.chat_options import ChatOptions


@dataclass(frozen=True, kw_only=True)
class TldrOptions:
    preset: Literal["cleanrl-pythia"] | None = None
    """tldr, comparisons: the limits, padding and extra columns that CleanRL's Pythia trainers read."""
    query_length: int = 512
    """tldr, comparisons: the query is cut and padded to this many tokens."""
    query_format: str | None = None
    """tldr, comparisons: the query, with fields of the row in braces. Default: OpenAI's."""
    truncate_field: str = "post"
    """tldr, comparisons: the field that is cut until the query fits."""
    truncate_text: str = "\\n"
    """tldr, comparisons: the field is cut just before this text."""
    padding: Literal["space", "pad"] | None = None
    """tldr, comparisons: pad the query with a space (the default) or the pad token."""
    pad_side: Literal["left", "right"] = "left"
    """tldr, comparisons: where the query is padded."""
    pad_token: str = "[PAD]"
    """tldr, comparisons: the pad token, added to the tokenizer if it is new."""
    max_response_length: int | None = None
    """tldr, comparisons: the limit of a response. Default: 48 and 153."""
    max_query_response_length: int | None = None
    """tldr, comparisons: the limit of query and response together. Default: 560 and 665."""
    clean_up_spaces: bool = False
    """tldr, comparisons: decode the query as transformers 4 did, with no space before punctuation."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(TldrOptions, ChatOptions):
    max_length: int | None = None
    """text, chat, preference: the most tokens in a row."""
    overlong: Literal["split", "truncate", "drop", "drop-oldest-turns"] | None = None
    """What becomes of a row past --max-length. Default: split for text, drop for the others."""
    special_text: Literal["keep", "escape", "drop"] = "keep"
    """text, chat, preference: a control token quoted in the data becomes that token, becomes plain text,
    or drops its row."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "max_length", "query_length", "max_response_length", "max_query_response_length")
