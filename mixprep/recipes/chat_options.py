from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    """chat, preference: a Jinja file to use in place of the tokenizer's template, or `none`."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """chat: which turns have labels."""
