"""The options of the recipes `chat` and `preference`, and the columns that they read."""

from dataclasses import dataclass
from typing import Literal

# Each tuple lists the usual names of one thing. The first that a row has is used.
MESSAGES_ROLES = ("messages", "conversations", "conversation")
QUESTION_ROLES = ("instruction", "prompt", "question", "input")
MEDIA_ROLES = ("images", "image", "audios", "audio", "videos", "video")
PROMPT_ROLES = (
    *MESSAGES_ROLES,
    *QUESTION_ROLES,
    *("context", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs"),
)
ANSWER_ROLES = ("output", "completion", "answer", "response", "canonical_solution")
CHAT_ROLES = (*PROMPT_ROLES, *ANSWER_ROLES, *MEDIA_ROLES)
PREFERENCE_ROLES = (*PROMPT_ROLES, "chosen", "rejected", *MEDIA_ROLES)


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    """chat, preference: a Jinja file to use in place of the tokenizer's template, or `none`."""
    template_vars: tuple[str, ...] = ()
    """chat, preference: NAME=VALUE for each extra variable of the template, such as enable_thinking=false.
    A value is JSON, or else text."""
    template_date: str = "2025-01-01"
    """chat, preference: the date that a template prints as today's."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """chat: train on every assistant turn, on the last one, or on all tokens."""
    message_keys: tuple[str, ...] = ()
    """chat, preference: role=KEY and content=KEY, if a message has neither role and content nor from and
    value."""
    role_names: tuple[str, ...] = ()
    """chat, preference: ROLE=NAME for each unusual name of a speaker, such as user=customer. The roles are
    system, user, assistant, tool and function_call."""
