"""From the cells of a row to a conversation, or to the two of a preference pair."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.cells import Cells, structure
from mixprep.recipes.chat.conversation import SYSTEM_ROLES, Conversation, Message, Refusal
from mixprep.recipes.chat.messages import TEXT_ONLY, MessageReader
from mixprep.recipes.chat.settings import RESERVED_VARIABLES
from mixprep.recipes.chat_options import ANSWER_ROLES, MEDIA_ROLES, MESSAGES_ROLES, QUESTION_ROLES
from mixprep.sources.batch import Batch, lookup

Weighted = list[tuple[Message, bool]]
_OPENINGS = {*MESSAGES_ROLES, *QUESTION_ROLES} - {"input"}
# The column to name when a row has only the other.
_PARTNERS = {"prompt": "completion", "question": "answer", "instruction": "output"}
_PARTNERS |= {answer: question for question, answer in _PARTNERS.items()}


def _first(cells: Cells, roles: Container[str]) -> str | None:
    return next((role for role in cells if role in roles), None)


def _text(value: Any, role: str) -> str:
    if fault := text_fault(value):
        raise Refusal(fault, role)
    return str(value)


def _said(speaker: str, value: Any, role: str) -> tuple[Message, bool]:
    return {"role": speaker, "content": _text(value, role)}, True


class RowReader:
    def __init__(self, messages: MessageReader, batch: Batch) -> None:
        self._messages, self._mapped = messages, batch.roles.keys()
        # If the format has only text, a cell that spells out messages is messages.
        self._all_text = batch.all_text

    def conversation(self, cells: Cells) -> Conversation:
        answer = _first(cells, ANSWER_ROLES)
        role = self._opening(cells, answered=answer in self._mapped)
        if role is None:
            raise Refusal("it is missing or null", _PARTNERS.get(str(answer), "messages"))
        said = self._prompt(cells, role)
        if role in MESSAGES_ROLES:
            return self._complete(said, cells, role)
        if answer is None:
            raise Refusal("it is missing or null", _PARTNERS.get(role, "output"))
        if not isinstance(self._cell(cells, role), str):
            said = [(message, False) for message, _ in said]
        return self._complete(said + self._turns(cells, answer, "assistant"), cells, role, answer)

    def pair(self, cells: Cells) -> tuple[Conversation, Conversation]:
        """Each side with its prompt. Two texts with no prompt are a lone assistant message each."""
        role, sides = self._opening(cells, answered=True), []
        for side in ("chosen", "rejected"):
            said = self._turns(cells, side, "assistant")
            if not said:
                raise Refusal("it has no messages", side)
            # A side that starts with the user or the system repeats the prompt.
            if role is not None and said[0][0]["role"] == "assistant":
                said = self._prompt(cells, role) + said
            sides.append(self._complete(said, cells, side, *([role] if role else [])))
        return sides[0], sides[1]

    def _opening(self, cells: Cells, answered: bool) -> str | None:
        """The column to start from. Where the answer has its own, `messages` is usually a copy of both."""
        role = _first(cells, _OPENINGS)
        if answered and role not in self._mapped:
            role = _first(cells, _OPENINGS.difference(MESSAGES_ROLES)) or role
        return role or _first(cells, ["input"])

    def _cell(self, cells: Cells, role: str) -> Any:
        value = cells.get(role)
        if role in MESSAGES_ROLES:
            value = structure(value, role)
            if not isinstance(value, list):
                raise Refusal("it must be a list of messages", role)
        elif self._all_text and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            with suppress(Refusal):
                parsed = structure(value, role)
                if parsed and all(
                    map(self._messages.is_message, parsed if type(parsed) is list else [parsed])
                ):
                    return parsed
        return value

    def _turns(self, cells: Cells, role: str, speaker: str) -> Weighted:
        value = self._cell(cells, role)
        if not isinstance(value, list | dict):
            return [_said(speaker, value, role)]
        said: Weighted = []
        try:
            for item in value if isinstance(value, list) else [value]:
                said.append(self._messages.read(item))
        except Refusal as refusal:
            raise Refusal(f"message {len(said) + 1}: {refusal}", role) from refusal
        return said

    def _prompt(self, cells: Cells, role: str) -> Weighted:
        if role in MESSAGES_ROLES or not isinstance(self._cell(cells, role), str):
            return self._turns(cells, role, "user")
        texts = [_text(cells[role], role)]
        extra = _first(cells, ("input", "context"))
        if extra and extra != role and (role == "instruction" or extra in self._mapped):
            texts.append(_text(cells[extra], extra))
        return [*_history(cells), _said("user", "\n".join(filter(None, texts)), role)]

    def _complete(self, said: Weighted, cells: Cells, *roles: str) -> Conversation:
        conversation = Conversation([], roles[0])
        if len(cells) > len(roles):
            said = _system(cells, said) + said
            self._add_context(conversation, cells)
        conversation.messages = [message for message, _ in said]
        conversation.untrained = frozenset([n for n, (_, trained) in enumerate(said) if not trained])
        conversation.joinable = (
            len(said) == len(roles)
            and conversation.tools is None
            and all(role not in MESSAGES_ROLES and type(self._cell(cells, role)) is str for role in roles)
        )
        return conversation

    def _add_context(self, conversation: Conversation, cells: Cells) -> None:
        for role in MEDIA_ROLES:
            if cells.get(role) and cells[role] != "[]":
                raise Refusal(f"the row has {role}, and {TEXT_ONLY}", role)
        if source := _first(cells, ("tools", "functions")):
            conversation.tools = _tools(
                cells, source, wrap=source == "functions" or self._is_share_gpt(cells)
            )
        variables = structure(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict) or not variables.keys().isdisjoint(RESERVED_VARIABLES):
            cause = f"it must be an object, with none of: {', '.join(RESERVED_VARIABLES)}"
            raise Refusal(cause, "chat_template_kwargs")
        conversation.variables = variables

    def _is_share_gpt(self, cells: Cells) -> bool:
        role = _first(cells, MESSAGES_ROLES)
        messages = self._cell(cells, role) if role else []
        return any(isinstance(first, dict) and lookup(first, "role") is None for first in messages[:1])


def _system(cells: Cells, said: Weighted) -> Weighted:
    role = _first(cells, ("system", "system_prompt"))
    if role is None or cells[role] == "" or (said and said[0][0]["role"] in SYSTEM_ROLES):
        return []
    return [_said("system", cells[role], role)]


def _history(cells: Cells) -> Weighted:
    history = structure(cells.get("history"), "history") or []
    if not isinstance(history, list) or any(not isinstance(p, list | tuple) or len(p) != 2 for p in history):
        raise Refusal("it must be a list of [question, answer] pairs", "history")
    speakers = ("user", "assistant")
    return [_said(who, text, "history") for pair in history for who, text in zip(speakers, pair, strict=True)]


def _tools(cells: Cells, role: str, wrap: bool) -> list[Any] | None:
    tools = structure(cells[role], role) or []
    tools = [structure(tool, role) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Refusal("it must be a list of objects", role)
    # ShareGPT and OpenAI's older form list bare functions, and templates expect OpenAI's wrapper.
    bare = [wrap and tool.keys().isdisjoint(["type", "function"]) for tool in tools]
    return [{"type": "function", "function": t} if b else t for t, b in zip(tools, bare, strict=True)] or None
