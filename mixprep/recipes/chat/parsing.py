"""From the cells of a raw row, in any usual form, to a conversation or to the two of a pair."""

import ast
import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from mixprep.inputs.rows import RawRows, fold, lookup
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.conversation import REASONING_KEYS, SYSTEM_ROLES, Conversation, Message, Refusal
from mixprep.recipes.options import (
    ANSWER_ROLES,
    MEDIA_ROLES,
    MESSAGES_ROLES,
    QUESTION_ROLES,
    RESERVED_VARIABLES,
    ChatOptions,
    assignments,
)

Cells = dict[str, Any]

_NAMES = {
    "system": ["system"],
    "developer": ["developer"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "chatgpt", "model", "bot"],
    "tool": ["tool", "observation", "function", "function_response", "ipython"],
    "function_call": ["function_call", "tool_call"],
}
_KNOWN_KEYS = {"tool_calls", "function_call", "tool_call_id", "name", "weight", *REASONING_KEYS, *MEDIA_ROLES}
TEXT_ONLY = "mixprep prepares text only"

Weighted = list[tuple[Message, bool]]
_OPENINGS = {*MESSAGES_ROLES, *QUESTION_ROLES} - {"input"}
# The column to name when a row has only the other.
_PARTNERS = {"prompt": "completion", "question": "answer", "instruction": "output"}
_PARTNERS |= {answer: question for question, answer in _PARTNERS.items()}


def cells_of(batch: RawRows, roles: Iterable[str]) -> Iterator[Cells]:
    """For each row, its values that are not null. The roles that the user has mapped come first."""
    taken = {fold(name) for name in batch.roles.values()}
    free = [role for role in roles if role not in batch.roles and role not in taken]
    types = {} if batch.table is None else {fold(field.name): field.type for field in batch.table.schema}
    columns = {}
    for role in [*batch.roles, *free]:
        values, kind = batch.column(role), types.get(fold(batch.name(role)))
        if kind is not None and pa.types.is_nested(kind):
            values = [_without_filling(value, kind) for value in values]
        if values.count(None) < len(values):
            columns[role] = values
    for row in range(len(batch)):
        yield {role: values[row] for role, values in columns.items() if values[row] is not None}


def _without_filling(value: Any, kind: pa.DataType) -> Any:
    """An Arrow struct gives each row the keys of all rows, with nulls."""
    if pa.types.is_struct(kind) and isinstance(value, dict):
        present = (field for field in kind if value.get(field.name) is not None)
        return {field.name: _without_filling(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type") and pa.types.is_nested(kind.value_type):
        return [_without_filling(item, kind.value_type) for item in value]
    return value


def structure(value: Any, role: str) -> Any:
    """A list or an object that may have been written into a cell as JSON, or by Python's `str`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Refusal(f"it is text that is not JSON ({error})", role) from error


def checked_text(value: Any, what: str) -> str:
    if fault := text_fault(value):
        raise Refusal(f"{what}: {fault}")
    return str(value)


def _present(item: dict[str, Any]) -> dict[str, Any]:
    return {fold(str(key)): value for key, value in item.items() if value is not None}


class MessageReader:
    def __init__(self, options: ChatOptions) -> None:
        self._roles = {name: role for role, names in _NAMES.items() for name in names}
        self._roles |= {
            fold(name): role for role, name in assignments("role_names", options.role_names, _NAMES)
        }
        keys = dict(assignments("message_keys", options.message_keys, ("role", "content")))
        self._role_keys = [fold(keys["role"])] if "role" in keys else ["role", "from"]
        self._content_keys = [fold(keys["content"])] if "content" in keys else ["content", "value"]
        self._known = {*_KNOWN_KEYS, *self._role_keys, *self._content_keys}

    def is_message(self, item: Any) -> bool:
        return isinstance(item, dict) and not _present(item).keys().isdisjoint(self._role_keys)

    def read(self, item: Any) -> tuple[Message, bool]:
        """The message, and whether its weight lets it be trained."""
        if not isinstance(item, dict):
            raise Refusal("it must be an object with a role and content")
        # Nearly all messages are just a role and a text.
        if len(item) == 2 and type(content := item.get(self._content_keys[0])) is str:
            role = self._roles.get(str(item.get(self._role_keys[0])), "function_call")
            if role != "function_call" and (content.isascii() or not text_fault(content)):
                return {"role": role, "content": content}, True
        message = self._renamed(item)
        weight = message.pop("weight", 1)
        if message["role"] == "assistant" and weight not in (0, 1):
            raise Refusal(f"its weight is {weight!r}, and must be 0 or 1")
        _refuse_unprintable(message)
        _read_calls(message)
        _read_content(message)
        return message, bool(weight)

    def _renamed(self, item: dict[str, Any]) -> Message:
        """Other keys keep their spelling, for templates that read them. Nulls go, as in transformers."""
        given = {
            fold(key) if fold(str(key)) in self._known else key: value
            for key, value in item.items()
            if value is not None
        }
        name = next((given.pop(key) for key in self._role_keys if key in given), None)
        if name is None:
            raise Refusal(f"it has no {self._role_keys[0]!r}. Name its key with --message-keys role=KEY")
        if (role := self._roles.get(fold(str(name)))) is None:
            raise Refusal(f"the role {name!r} is unknown. Say whose it is, as in --role-names user={name}")
        key = next((key for key in self._content_keys if key in given), None)
        message = {"role": role} if key is None else {"role": role, "content": given.pop(key)}
        message |= {key: value for key, value in given.items() if key not in ("role", "content")}
        if role == "function_call":
            message |= {"role": "assistant", "tool_calls": message.get("content", ""), "content": ""}
        return message


def _refuse_unprintable(message: Message) -> None:
    for key in MEDIA_ROLES:
        if message.get(key):
            raise Refusal(f"it has {key}, and {TEXT_ONLY}")
    if message.get("tool_responses"):
        raise Refusal("it has tool_responses, which would be trained. Make each a message of the role tool")


def _read_calls(message: Message) -> None:
    calls = message.pop("tool_calls", None)
    if calls is None or calls == []:
        calls = message.pop("function_call", None)
    if calls is None:
        return
    if message["role"] != "assistant":
        raise Refusal(f"it has tool calls, and its role is {message['role']}")
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except ValueError as error:
            raise Refusal(f"its tool call is not JSON: {error}") from error
    if calls != []:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(item: Any) -> dict[str, Any]:
    call = _present(item) if isinstance(item, dict) else {}
    if isinstance(call.get("function"), dict):
        function = _present(call["function"])
    else:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        if unread := call.keys() - {"id", "type", "index"}:
            raise Refusal(f"a tool call has {min(unread)!r}, and must have only a name and arguments")
    checked_text(function.get("name"), "the name of a tool call")
    if not isinstance(function.setdefault("arguments", {}), dict | str):
        raise Refusal(f"the arguments of {function['name']} must be an object, or its JSON")
    call.setdefault("type", "function")
    return call | {"function": function}


def _read_content(message: Message) -> None:
    content, role = message.get("content"), message["role"]
    if role == "tool" and isinstance(content, list) and not all(map(_is_part, content)):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        _read_parts(message)
    elif not (role == "tool" and isinstance(content, dict)) and (
        content is not None or message.keys().isdisjoint(["tool_calls", *REASONING_KEYS])
    ):
        checked_text(content, "content")
    thoughts = [checked_text(message[key], key) for key in REASONING_KEYS if key in message]
    if thoughts:
        # The names under which transformers hands reasoning to a template.
        message.setdefault("thinking", thoughts[0])
        message["reasoning_content"] = thoughts[0]


def _is_part(item: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    kind = str(_present(item).get("type")) if isinstance(item, dict) else ""
    return any(word in kind.split("_") for word in ("text", "image", "audio", "video"))


def _read_parts(message: Message) -> None:
    parts, thoughts = [], []
    for item in message["content"]:
        part = _present(item) if isinstance(item, dict) else {"text": item}
        kind = fold(str(part.get("type", "text" if "text" in part else ", ".join(part))))
        if kind in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": checked_text(part.get("text"), "a text part")})
        elif kind in ("thinking", "reasoning") and message.keys().isdisjoint(REASONING_KEYS):
            thoughts.append(checked_text(part.get(kind, part.get("text")), f"a {kind} part"))
        else:
            raise Refusal(f"it has a part of the type {kind!r}, and {TEXT_ONLY}")
    message["content"] = parts or ""
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)


def _first(cells: Cells, roles: Container[str]) -> str | None:
    return next((role for role in cells if role in roles), None)


def _text(value: Any, role: str) -> str:
    if fault := text_fault(value):
        raise Refusal(fault, role)
    return str(value)


def _said(speaker: str, value: Any, role: str) -> tuple[Message, bool]:
    return {"role": speaker, "content": _text(value, role)}, True


class RowReader:
    def __init__(self, messages: MessageReader, batch: RawRows) -> None:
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
