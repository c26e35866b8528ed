"""The options of all recipes."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from mixprep.checks import check_choices, check_positive
from mixprep.errors import OptionError, suggest

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# Each row is padded to these lengths, so a slip of a few zeros would fill the memory.
_PADDED_LENGTHS = ("query_length", "max_response_length", "max_query_response_length")
_MOST_PADDED_TOKENS = 131_072


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    max_length: int | None = None
    """text, conversations, tokens: the most tokens in a row."""
    overlong: Literal["split", "truncate", "drop", "drop-oldest-turns", "drop-last-turns"] | None = None
    """What becomes of a row past --max-length. Default: split for text, drop for the others."""


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    system: str | None = None
    """conversations: the system prompt of the rows that have none."""
    prompt_format: str | None = None
    """conversations: make the user's message from columns, named in braces, as in '{body}\\n{question}'."""
    tools: str | None = None
    """conversations: a JSON file with the tools of the rows that have none."""


@dataclass(frozen=True, kw_only=True)
class CandidateOptions:
    candidates: str | None = None
    """chat, preference: a column that lists scored answers. chat trains the best that isn't broken, and
    preference pairs it with the worst."""
    score: str | None = None
    """chat, preference: the key of each answer's score, or a column that lists the scores. With "rank ASC",
    the lowest is the best. Default: score."""
    min_margin: float | None = None
    """preference: drop a pair whose scores differ by less than this. A tie is always dropped."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """For the recipes whose rows are conversations: chat, preference, unpaired and prompt."""

    chat_template: str | None = None
    """conversations: a Jinja file to use in place of the tokenizer's template, or `none`."""
    template_vars: tuple[str, ...] = ()
    """conversations: NAME=VALUE for each extra variable of the template, such as enable_thinking=false.
    A value is JSON, or else text."""
    template_date: str = "2025-01-01"
    """conversations: the date that a template prints as today's."""
    train_on: Literal["auto", "assistant", "last", "each", "all"] = "auto"
    """chat: `auto` trains every assistant turn, and splits a conversation where the template would drop
    earlier reasoning. `assistant` never splits. The others train the last turn, each turn in a row of its
    own, or all tokens."""
    keep_broken: bool = False
    """conversations: also train the turns that are cut off, empty, or call a tool with broken JSON."""
    keep_text: bool = False
    """conversations: also store the messages, in the columns that TRL's trainers read."""
    message_keys: tuple[str, ...] = ()
    """conversations: MEANING=KEY for each unusual key of a message, such as role=speaker. The meanings
    are role, content, reasoning, calls, tools, weight, masked and finish_reason."""
    role_names: tuple[str, ...] = ()
    """conversations: ROLE=NAME for each unusual name of a speaker, such as user=customer. The roles are
    system, user, assistant, tool and function_call."""


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    text_format: str | None = None
    """text: make the text from several columns, named in braces, as in '{question}\\n{answer}'."""
    end_token: str | None = None
    """text, tokens: the token that ends each document, or `none`. Default: the tokenizer's EOS, or its
    end-of-text token where EOS ends a turn of a chat."""
    special_text: Literal["auto", "keep", "escape", "drop"] = "auto"
    """text, conversations: what becomes of a control token that the data quotes. `escape` leaves it text,
    `keep` makes it that token, and `drop` drops its row. `auto` escapes it, but for plain text that starts
    or ends with one, and so was formatted already."""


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
class RecipeOptions(TldrOptions, TextOptions, ChatOptions, CandidateOptions, PromptOptions, LengthOptions):
    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "max_length", *_PADDED_LENGTHS)
        for name in ("system", "prompt_format", "candidates", "score"):
            if (text := getattr(self, name)) is not None and not (isinstance(text, str) and text.strip()):
                raise OptionError(f"{name} is {text!r}. Give a text, or leave it out.")
        if self.min_margin is not None and not self.min_margin >= 0:
            raise OptionError(f"min_margin is {self.min_margin}. Give a difference of scores, 0 or more.")
        for name in _PADDED_LENGTHS:
            if (getattr(self, name) or 0) > _MOST_PADDED_TOKENS:
                raise OptionError(
                    f"{name} is {getattr(self, name):,}, and every row is padded to that length. "
                    f"The limit is {_MOST_PADDED_TOKENS:,}."
                )

    @property
    def template_file(self) -> str | None:
        """`chat_template`, unless it is `none` or the template itself."""
        given = self.chat_template or "none"
        return None if given.lower() == "none" or "{{" in given or "{%" in given else given

    @property
    def tools_file(self) -> str | None:
        """`tools`, unless it is the JSON itself."""
        return None if str(self.tools).lstrip().startswith(("[", "{")) else self.tools


def assignments(option: str, entries: Iterable[str], names: Collection[str]) -> list[tuple[str, str]]:
    """The sides of each NAME=VALUE."""
    if not isinstance(entries, list | tuple):
        raise OptionError(f"{option} must be a list of NAME=VALUE.")
    pairs = []
    for entry in entries:
        name, equals, value = str(entry).partition("=")
        if not equals:
            raise OptionError(f"{option} has {entry!r}. Write NAME=VALUE.")
        if name.strip() not in names:
            raise OptionError(f"{option} sets {name!r}, which is not used. {suggest(name, sorted(names))}")
        pairs.append((name.strip(), value))
    return pairs


def template_variables(entries: Iterable[str], used: Collection[str]) -> dict[str, Any]:
    """A variable that the template never reads is refused, since a typo would change nothing."""
    pairs = assignments("template_vars", entries, set(used) - set(RESERVED_VARIABLES))
    return {name: _value(text) for name, text in pairs}


def _value(text: str) -> Any:
    try:
        # As text, Python's False would be true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def template_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(str(text))
    except ValueError as error:
        raise OptionError(f"template_date is {text!r}. Write a date such as 2025-01-31.") from error
