"""Finds the rows that are about an image, a sound or a video, which would be trained without it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mixprep.findings import Option
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows
from mixprep.recipes.base import BadRow
from mixprep.recipes.chat.conversation import Message, Refusal, content_text
from mixprep.recipes.forms import COLUMNS, has_value, is_media_name

TEXT_ONLY = "mixprep prepares text only"
PLACEHOLDER_STARTS = ("<image", "<|image", "<img", "<audio", "<|audio", "<video", "<|video")

_PLACEHOLDER = re.compile(r"<\|?(?:image|img|audio|video)(?:[_ ]?\d+|_pad)?\|?>")
# Where LLaVA's and LLaMA-Factory's data put it. Elsewhere, it may be a tag of HTML or SVG.
_LONE_PLACEHOLDER = re.compile(r"\A<image>(?! [a-z])|\n<image>\s*\Z")
_MEDIA_FILE = re.compile(
    r"data:(?:image|audio|video)/|[^\n]*\.(?:jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|m4a|webm|avi|mov)\Z",
    re.IGNORECASE,
)


def rows_with_media(batch: RawRows) -> dict[int, BadRow]:
    """By position, the rows that have a value in a column of media, such as `images` or `image_path`."""
    mapped = [batch.roles[role] for role in COLUMNS["media"] if role in batch.roles]
    others = {fold(name) for name in batch.roles.values()}
    names = [name for name in batch.names if is_media_name(name) and fold(name) not in others]
    bad: dict[int, BadRow] = {}
    for name in (*mapped, *names):
        fix = ("If the text makes sense without it, add ", Option("ignore_columns", (name,)), ".")
        for position, value in enumerate(batch.column(name)):
            if has_value(value) and not isinstance(value, int | float):
                bad.setdefault(
                    position, BadRow(position, name, f"the row has {name}, and {TEXT_ONLY}", fix=fix)
                )
    return bad


def refuse_placeholders(messages: Iterable[Message], row: Mapping[str, Any]) -> None:
    """Refuses a user's message that marks the place of an image, whatever the row calls that image."""
    for message in messages:
        text = content_text(message) if message["role"] == "user" else ""
        found = _PLACEHOLDER.search(text)
        if found and (_LONE_PLACEHOLDER.search(text) or _names_a_file(list(row.values()))):
            raise Refusal(f"a message has the placeholder {found[0]}, and {TEXT_ONLY}")


def _names_a_file(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_names_a_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes) or (isinstance(value, str) and _MEDIA_FILE.match(value) is not None)
