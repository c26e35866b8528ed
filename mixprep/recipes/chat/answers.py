"""What the text of an assistant's message holds: its own reasoning and calls, in tags, and any fault."""

import json
import re
from typing import Any

from mixprep.inputs.rows import parse_json
from mixprep.recipes.chat.conversation import Message, Span, content_text

FAULTS = ("cut_off", "empty_answer", "bad_tool_call")
"""Why a turn is broken, as it is counted."""
ANSWER_TAGS = ("<tool_call>", "</think>")
"""An answer that has neither, and neither starts nor ends with a tag, is broken only if it is empty."""

_OPENER = r"(?:<(?![^<>]*(?:/|end|no_?think))[^<>\s]*(?:think|thought)[^<>\s]*>|\[THINK\]|<\|channel>thought)"
_CLOSER = r"(?:<[^<>\s]?(?:/|end)[^<>\s]*?(?:think|thought)[^<>\s]*>|\[/THINK\]|<channel\|>)"
REASONING_TAG = re.compile(f"{_OPENER}|{_CLOSER}", re.IGNORECASE)
EMPTY_REASONING = re.compile(rf"\s*(?:{_OPENER}\s*)?{_CLOSER}\n*", re.IGNORECASE)
_OPENING = re.compile(rf"\s*({_OPENER})", re.IGNORECASE)
_CLOSING = re.compile(_CLOSER, re.IGNORECASE)
_CALL_TAG = re.compile(
    r"<(?![^<>]*(?:result|response|output))[^<>\s]*(?:call|python_tag|arg_|tool.sep)[^<>\s]*>"
    r"|\[(?:TOOL_CALLS|CALL_ID|ARGS)\]",
    re.IGNORECASE,
)
# JSON, a further tag, or a function's name. In a sentence about the tag, a space and a word follow it.
_CALL_START = re.compile(r"\s*(?:[{\[]|<(?!/))|\n?\w")
_JSON_CALL = re.compile(r"<tool_call>\s*(?=\{)")
_QUOTE_MARKS = ("`", "'", '"')


def reasoning_tags(text: str) -> list[Span]:
    """The tags around the reasoning that an answer starts with. Any other such tag is only quoted.

    The opening tag may be missing, since some templates put it into the prompt.

    >>> reasoning_tags("<think>Hm.</think>Yes."), reasoning_tags("End it with </think> then.")
    ([(0, 7), (10, 18)], [])
    """
    if opening := _OPENING.match(text):
        closers = list(_CLOSING.finditer(text, opening.end()))
        unquoted = [tag for tag in closers if not _is_in_quotes(text, tag)]
        return [opening.span(1), *(tag.span() for tag in (unquoted or closers)[:1])]
    # Every such tag holds one of these words, and the pattern is slow where `<` is frequent.
    lower = text.lower()
    tag = REASONING_TAG.search(text) if "think" in lower or "thought" in lower or "channel" in lower else None
    if tag is None or not _CLOSING.fullmatch(tag[0]):
        return []
    before = text[: tag.start()]
    ends_line = text.startswith("\n", tag.end()) and not before.endswith(" ") and not _is_in_code(before)
    return [tag.span()] if ends_line else []


def call_tags(text: str, start: int = 0) -> list[Span]:
    """The tags of the calls that are written out in an answer, from `start` on."""
    tags = list(_CALL_TAG.finditer(text, start))
    for number, tag in enumerate(tags):
        is_quoted = _is_in_quotes(text, tag) or _is_in_code(text[start : tag.start()])
        if "/" not in tag[0] and not is_quoted and _CALL_START.match(text, tag.end()):
            return [each.span() for each in tags[number:]]
    return []


def own_tags(text: str) -> list[Span]:
    """The tags that an answer uses, as against those that it speaks of."""
    reasoning = reasoning_tags(text)
    return reasoning + call_tags(text, reasoning[-1][1] if reasoning else 0)


def _is_in_quotes(text: str, tag: re.Match[str]) -> bool:
    mark = text[tag.start() - 1 : tag.start()]
    return mark in _QUOTE_MARKS and text.startswith(mark, tag.end())


def _is_in_code(before: str) -> bool:
    return before.count("`") % 2 == 1


def after_reasoning(text: str) -> str | None:
    """The answer less the reasoning that it starts with, or None if that reasoning never ends."""
    tags = reasoning_tags(text) if "<" in text or "[" in text else []
    if not tags:
        return text
    return text[tags[-1][1] :] if _CLOSING.match(text, tags[-1][0]) else None


def fault_of(message: Message) -> str | None:
    """Which of `FAULTS` the text and calls of an assistant's message show, if any."""
    answer, calls = after_reasoning(content_text(message)), message.get("tool_calls", ())
    if answer is None:
        return "cut_off"
    if not (answer.strip() or calls or message.get("function_calls")):
        return "empty_answer"
    if calls and any(parsed_arguments(call["function"]["arguments"]) is None for call in calls):
        return "bad_tool_call"
    return "bad_tool_call" if "<tool_call>" in answer and _writes_broken_call(answer) else None


def parsed_arguments(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments as an object, or None if they are text that is not the JSON of one."""
    try:
        parsed = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _writes_broken_call(answer: str) -> bool:
    end = 0
    for start, _ in call_tags(answer):
        if start >= end and (call := _JSON_CALL.match(answer, start)):
            try:
                end = json.JSONDecoder().raw_decode(answer, call.end())[1]
            except (ValueError, RecursionError):
                return True
            if not answer[end:].lstrip().startswith("</tool_call>"):
                return True
    return False
