"""From messages in any form of `forms.py` to the one form that chat templates take."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from mixprep.findings import Option
from mixprep.inputs.options import fold
from mixprep.inputs.rows import parse_cell
from mixprep.recipes.accounting import MAP, USE_MAP, Remark, unread_remark
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.answers import parsed_arguments
from mixprep.recipes.chat.conversation import REASONING_KEYS, Message, Part, Refusal, content_text
from mixprep.recipes.chat.media import TEXT_ONLY
from mixprep.recipes.chat.rendering import Printer
from mixprep.recipes.forms import (
    COLUMNS,
    FLAG_WORDS,
    MESSAGE_KEYS,
    METADATA,
    PARTS,
    SPEAKERS,
    TELLING_WORDS,
    TOOL_KEYS,
    as_flag,
    has_value,
    is_cut_off,
    meanings,
    words_of,
)
from mixprep.recipes.options import ChatOptions, assignments

_PART_MEANINGS = meanings(PARTS)
# A turn may be written as one object with a key for each speaker: {"human": ..., "assistant": ...}.
_EXCHANGE_KEYS = {
    "system": SPEAKERS["system"],
    "user": SPEAKERS["user"] + COLUMNS["question"] + COLUMNS["context"],
    "assistant": SPEAKERS["assistant"] + COLUMNS["answer"],
}
_CALL_KEYS = frozenset(["type", "function", "name", "arguments", *TOOL_KEYS["id"]])
# The reasoning itself comes before a summary of it.
_THOUGHT_KEYS = (*PARTS["reasoning"], "reasoningtext", "text", "value", "content", "summary")
# OpenRouter and LiteLLM give the reasoning as parts too.
_REASONING_PARTS = ("reasoning_details", "thinking_blocks")
_UNPRINTABLE = frozenset([*COLUMNS["media"], "tool_responses"])
_TAGGED_CALLS = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(.*)", re.DOTALL)
_OTHERS_MARKED = Remark(
    "others_marked",
    "A message that is not the assistant's is marked to be trained, and it is not trained.",
    (Option("train_on", "all"), " trains every token."),
)


@dataclass(slots=True)
class FlaggedMessage:
    message: Message
    trained: bool = True
    untrained_parts: tuple[Part, ...] = ()
    fault: str | None = None


@dataclass(slots=True)
class Extras:
    """What the messages of a row hold besides the conversation."""

    column: str = ""
    """The column that is being read."""
    remarks: list[Remark] = field(default_factory=list)
    tools: Any = None

    def leave_unread(self, keys: dict[str, Any], *, mappable: bool = False) -> None:
        for key, value in keys.items():
            self.remarks.append(unread_key(self.column, key, value, mappable))


def unread_key(column: str, key: str, value: Any, mappable: bool) -> Remark:
    """The remark for a key of a message, a part or a call that changes nothing in the row's tokens.

    `mappable` says whether `message_keys` can reach the key where it stands.
    """
    if not has_value(value) or fold(str(key)) in METADATA:
        return Remark("unread", "", unread=f"{column}.{key}")
    fix = USE_MAP
    words = set(words_of(str(key)))
    if mappable and as_flag(value) is not None and words & FLAG_WORDS:
        fix = (
            "Read it with ",
            _key_option("weight", key),
            f" if true means trained, or masked={key} if false does",
        )
    elif mappable and isinstance(value, str) and words.intersection(TELLING_WORDS["reasoning"]):
        fix = (
            "If it is the reasoning, read it with ",
            _key_option("reasoning", key),
            "; otherwise use ",
            MAP,
        )
    return unread_remark(f"{column}.{key}", "it has a value inside a message", fix)


def _key_option(meaning: str, key: str) -> Option:
    return Option("message_keys", (f"{meaning}={key}",))


def checked_text(value: Any, what: str) -> str:
    if fault := text_fault(value):
        raise Refusal(f"{what}: {fault}")
    return str(value)


def present(item: dict[str, Any]) -> dict[str, Any]:
    """The keys that are not null, in lower case."""
    return {fold(str(key)): value for key, value in item.items() if value is not None}


def structure(value: Any, role: str) -> Any:
    """A list or an object that may have been written into a cell as text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value) if value.strip() else None
    except ValueError as error:
        raise Refusal(f"it is text that is not JSON ({error})", role) from error


def pop_first(item: dict[str, Any], names: Iterable[str]) -> Any:
    """Removes and returns the value of the first of `names` that `item` has, or None."""
    for name in names:
        if name in item:
            return item.pop(name)
    return None


class MessageReader:
    def __init__(self, options: ChatOptions, template: Printer | None = None) -> None:
        """With no `template`, the keys that are not in the table of forms are unread."""
        self._template, self._trains_all = template, options.train_on == "all"
        named = assignments("role_names", options.role_names, SPEAKERS)
        self.speakers = meanings(SPEAKERS) | {fold(name): role for role, name in named}
        mapped = dict(assignments("message_keys", options.message_keys, MESSAGE_KEYS))
        self.keys = dict(MESSAGE_KEYS) | {meaning: (fold(key),) for meaning, key in mapped.items()}
        self.keeps_developer = self.template_names("developer")
        self.plain_speakers = {
            name: role for name, role in self.speakers.items() if role != "developer" or self.keeps_developer
        }
        """Those whose role stays the same once a row is parsed."""
        self._known = {*meanings(self.keys), *COLUMNS["media"], "tool_call_id", "name", "refusal", "channel"}
        self._flag_keys = frozenset(self.keys["weight"] + self.keys["masked"])
        self._reasoning_keys = frozenset(self.keys["reasoning"] + _REASONING_PARTS)
        self._tool_keys = frozenset(self.keys["tools"] + self.keys["calls"])
        self._ending_keys = frozenset([*self.keys["finish_reason"], "status"])
        self._spelling = lru_cache(maxsize=1024)(self._known_spelling)

    def _known_spelling(self, key: Any) -> Any:
        """Unknown keys keep their spelling, for templates that read them."""
        return fold(key) if fold(str(key)) in self._known else key

    def template_names(self, word: str) -> bool:
        """Whether the template knows this role, key or variable. True where there is no template."""
        return self._template is None or self._template.names(word)

    def is_message(self, item: Any) -> bool:
        return isinstance(item, dict) and not present(item).keys().isdisjoint(self.keys["role"])

    def plain_keys(self, chats: Iterable[Any]) -> tuple[str, str]:
        """The keys of the role and of the content, as the first message of `chats` spells them."""
        first = next((chat[0] for chat in chats if isinstance(chat, list) and chat), None)
        keys = first if isinstance(first, dict) else {}
        role, content = (
            next((key for key in self.keys[meaning] if key in keys), self.keys[meaning][0])
            for meaning in ("role", "content")
        )
        return role, content

    def read(self, item: Any, extras: Extras) -> list[FlaggedMessage]:
        """The messages that one item of a conversation stands for. Most items are one message."""
        if not isinstance(item, dict):
            raise Refusal("it must be an object with a role and content")
        if len(item) == 2:
            # Nearly all messages are just a role and a text.
            for role_key, content_key in zip(self.keys["role"], self.keys["content"], strict=False):
                content, role = item.get(content_key), self.speakers.get(str(item.get(role_key)))
                if type(content) is str and role and role != "function_call" and not text_fault(content):
                    return [FlaggedMessage({"role": role, "content": content})]
        # Nulls go, as in transformers.
        given = {self._spelling(key): value for key, value in item.items() if value is not None}
        name = pop_first(given, self.keys["role"])
        if name is None:
            return self._read_without_role(present(item), extras)
        role = self.speakers.get(fold(str(name)))
        if role is None:
            naming = Option("role_names", (f"ROLE={name}",))
            fix = ("Say whose it is with ", naming, f", where ROLE is one of: {', '.join(SPEAKERS)}.")
            raise Refusal(f"the role {name!r} is unknown", fix=fix)
        return self._read_message(role, pop_first(given, self.keys["content"]), given, extras)

    def _read_without_role(self, item: dict[str, Any], extras: Extras) -> list[FlaggedMessage]:
        """Reasoning, a call or a result by itself, as in OpenAI's Responses API, or a whole exchange."""
        meaning = _PART_MEANINGS.get(str(item.get("type")))
        if meaning in ("reasoning", "call", "result"):
            ending = {key: item.pop(key) for key in (*self.keys["finish_reason"], "status") if key in item}
            return self._read_message("user" if meaning == "result" else "assistant", [item], ending, extras)
        if not _is_exchange(item):
            key = next((key for key, value in item.items() if fold(str(value)) in self.speakers), None)
            named = key or ("KEY" if all(isinstance(value, str) for value in item.values()) else None)
            fix = ("If a key names the speaker, give ", _key_option("role", named), ".") if named else ()
            raise Refusal(f"it has no {self.keys['role'][0]!r}, and its keys are {', '.join(item)}", fix=fix)
        texts = {role: pop_first(item, names) for role, names in _EXCHANGE_KEYS.items()}
        extras.leave_unread(item)
        return [
            FlaggedMessage({"role": role, "content": checked_text(text, role)})
            for role, text in texts.items()
            if text is not None and (text or role != "system")
        ]

    def _read_message(
        self, role: str, content: Any, given: dict[str, Any], extras: Extras
    ) -> list[FlaggedMessage]:
        """`given` holds the other keys. Each step takes out those that it reads."""
        if not _UNPRINTABLE.isdisjoint(given):
            _refuse_unprintable(given)
        if role == "assistant" and not content and given.get("refusal"):
            content = given.pop("refusal")
        message: Message = {"role": role} if content is None else {"role": role, "content": content}
        fault = None
        if role == "function_call":
            message, fault = _call_message(content)
        elif "channel" in given and not (self._template and self._template.names("channel")):
            message = _from_channel(message, given)
        flagged = FlaggedMessage(message, fault=fault)
        if not self._ending_keys.isdisjoint(given):
            endings = [given.pop(key) for key in self.keys["finish_reason"] if key in given]
            flagged.fault = "cut_off" if any(map(is_cut_off, [*endings, given.get("status")])) else fault
        if not self._flag_keys.isdisjoint(given):
            flagged.trained = self._is_trained(message["role"], given, extras)
        if not self._reasoning_keys.isdisjoint(given):
            self._read_reasoning(message, given)
        if not self._tool_keys.isdisjoint(given):
            self._read_tools(message, given, extras)
        results = []
        if isinstance(message.get("content"), list):
            results = self._read_parts(flagged, extras)
        elif not (role == "tool" and isinstance(content, dict)) and (
            content is not None or len(message) == 1
        ):
            checked_text(message.get("content"), "content")
        if "reasoning_content" in message:
            # The two names under which transformers hands reasoning to a template.
            message.setdefault("thinking", message["reasoning_content"])
        for key in list(given):
            of_result = role == "tool" and key in ("name", "tool_call_id")
            readable = self._template and key not in ("role", "content") and self._template.may_read(key)
            if of_result or readable:
                message[key] = given.pop(key)
        extras.leave_unread(given, mappable=True)
        for call in message.get("tool_calls", ()):
            extras.leave_unread(self._unread_in_call(call))
        return results if results and not message["content"] else [*results, flagged]

    def _unread_in_call(self, call: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in (call | call["function"]).items()
            if key not in _CALL_KEYS and not (self._template and self._template.may_read(key))
        }

    def _is_trained(self, role: str, given: dict[str, Any], extras: Extras) -> bool:
        """Takes out the flags of a message or a part. One that isn't 0 or 1 stays, and so is unread."""
        if (
            role == "assistant"
            and "weight" in self.keys["weight"]
            and as_flag(given.get("weight", 1)) is None
        ):
            raise Refusal(f"its weight is {given['weight']!r}, and must be 0 or 1")
        verdicts = [
            as_flag(given.pop(key)) == (meaning == "weight")
            for meaning in ("weight", "masked")
            for key in self.keys[meaning]
            if as_flag(given.get(key)) is not None
        ]
        if role != "assistant" and any(verdicts) and not self._trains_all:
            extras.remarks.append(_OTHERS_MARKED)
        return all(verdicts)

    def _read_reasoning(self, message: Message, given: dict[str, Any]) -> None:
        texts = {key: _thought(given.pop(key)) for key in self.keys["reasoning"] if key in given}
        if (parts := [given.pop(key) for key in _REASONING_PARTS if key in given]) and (
            thought := _thought(parts)
        ):
            texts = texts if any(texts.values()) else {"reasoning_content": thought}
        if texts and (message["role"] == "assistant" or any(texts.values())):
            message |= {key: text for key, text in texts.items() if key in REASONING_KEYS}
            message["reasoning_content"] = next(filter(None, texts.values()), "")

    def _read_tools(self, message: Message, given: dict[str, Any], extras: Extras) -> None:
        """Calls and definitions. A key that the template prints as it is, as OLMo's does, is left to it."""
        role = message["role"]
        for key in [key for key in self.keys["tools"] + self.keys["calls"] if key in given]:
            value = given.pop(key)
            if not has_value(value):
                continue
            if (
                key != "tool_calls"
                and type(value) is str
                and self._template
                and self._template.prints(role, key)
            ):
                message[key] = value
            elif key in self.keys["tools"] and extras.tools is None:
                extras.tools = value
            elif key in self.keys["tools"] or "tool_calls" in message:
                extras.leave_unread({key: value})
            elif role != "assistant":
                raise Refusal(f"it has tool calls, and its role is {role}")
            else:
                message["tool_calls"] = read_calls(value)

    def _read_parts(self, flagged: FlaggedMessage, extras: Extras) -> list[FlaggedMessage]:
        """Leaves the text parts as the content. Returns the tools' results, which are messages themselves."""
        message, role = flagged.message, flagged.message["role"]
        if role == "tool" and not all(map(_is_part, message["content"])):
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
            return []
        texts: list[dict[str, str]] = []
        thoughts, results = [], []
        for item in message["content"]:
            kind, part = _typed_part(item)
            meaning = "reasoning" if part.pop("thought", False) is True else _PART_MEANINGS.get(kind)
            if meaning == "text":
                if not self._is_trained(role, part, extras):
                    flagged.untrained_parts += (("content", len(texts)),)
                text = checked_text(pop_first(part, ("text", "value", "content", "refusal")), "a text part")
                texts.append({"type": "text", "text": text})
            elif meaning == "reasoning" and not message.get("reasoning_content"):
                thoughts.append(_thought(part))
                part = {key: value for key, value in part.items() if key not in (*_THOUGHT_KEYS, "data")}
            elif meaning == "call" and role == "assistant":
                calls = pop_first(part, (kind, "value"))
                message["tool_calls"] = message.get("tool_calls", []) + read_calls(calls or _pop_call(part))
            elif meaning == "result":
                results.append(FlaggedMessage(_result(part, kind)))
            elif meaning:
                raise Refusal(f"it has a part of the type {kind!r}, which this message can't hold")
            else:
                raise Refusal(f"it has a part of the type {kind!r}, and {TEXT_ONLY}")
            extras.leave_unread(part, mappable=meaning == "text" and _are_flags(part))
        message["content"] = texts or ""
        if any(thoughts):
            message["reasoning_content"] = "".join(thoughts)
        if len(flagged.untrained_parts) == len(texts) > 0 and not thoughts and "tool_calls" not in message:
            flagged.trained, flagged.untrained_parts = False, ()
        return results


def _is_exchange(item: dict[str, Any]) -> bool:
    """Whether all its keys are speakers. `model` is mostly a name, so it counts only beside `user`."""
    answers = [key for key in item if key in _EXCHANGE_KEYS["assistant"]]
    if len(answers) > 1 or (answers == ["model"] and "user" not in item):
        return False
    return bool(item.keys() - {"system"}) and item.keys() <= meanings(_EXCHANGE_KEYS).keys()


def _thought(value: Any) -> str:
    """The text of reasoning, which each API nests in its own way. Encrypted reasoning has none."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_thought, value)))
    if isinstance(value, dict):
        inner = present(value)
        return next(filter(None, (_thought(inner[key]) for key in _THOUGHT_KEYS if key in inner)), "")
    return checked_text(value, "its reasoning")


def _are_flags(keys: dict[str, Any]) -> bool:
    return all(as_flag(value) is not None for value in keys.values())


def _refuse_unprintable(given: dict[str, Any]) -> None:
    for key in COLUMNS["media"]:
        if given.get(key):
            raise Refusal(f"it has {key}, and {TEXT_ONLY}")
    if given.get("tool_responses"):
        raise Refusal("it has tool_responses, which would be trained. Make each a message of the role tool")


def _typed_part(item: Any) -> tuple[str, dict[str, Any]]:
    """A part's type, and its other keys. Gemini and Bedrock give the type as a key: {"text": ...}."""
    part = present(item) if isinstance(item, dict) else {"text": item}
    kind = part.pop("type", None) or next((key for key in part if key in _PART_MEANINGS), ", ".join(part))
    return fold(str(kind)), part


def _is_part(item: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    if not isinstance(item, dict):
        return False
    is_media = not {"text", "image", "audio", "video"}.isdisjoint(str(present(item).get("type")).split("_"))
    return is_media or _PART_MEANINGS.get(_typed_part(item)[0]) == "result"


def _result(part: dict[str, Any], kind: str) -> Message:
    if isinstance(part.get(kind), dict):
        part |= present(part.pop(kind))
    content = pop_first(part, TOOL_KEYS["result"])
    if isinstance(content, list):
        typed = [_typed_part(item) for item in content]
        if any(kind == "image" for kind, _ in typed):
            raise Refusal(f"a tool's result has an image, and {TEXT_ONLY}")
        if all(kind == "text" and isinstance(inner.get("text"), str) for kind, inner in typed):
            content = "".join(inner["text"] for _, inner in typed)
        elif len(typed) == 1 and typed[0][0] == "json":
            content = _unboxed(content[0])
    if not isinstance(content, str | dict):
        content = "" if content is None else json.dumps(content, ensure_ascii=False)
    origin = {"name": part.pop("name", None), "tool_call_id": _pop_id(part)}
    return {"role": "tool", "content": content} | {key: value for key, value in origin.items() if value}


def _unboxed(value: Any) -> Any:
    """Bedrock writes a schema or a result as {"json": ...}."""
    return value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value


def _pop_id(item: dict[str, Any]) -> Any:
    """An `id` beside a `call_id` is that of the item, so the more exact names go first."""
    return pop_first(item, reversed(TOOL_KEYS["id"]))


def _pop_call(part: dict[str, Any]) -> dict[str, Any]:
    names = ("function", "name", *TOOL_KEYS["arguments"], *TOOL_KEYS["id"])
    return {name: part.pop(name) for name in names if name in part}


def _call_message(content: Any) -> tuple[Message, str | None]:
    """A message of the speaker `function_call`, and its fault. LLaMA-Factory puts reasoning first."""
    message: Message = {"role": "assistant", "content": ""}
    calls = content
    if isinstance(content, str) and (tagged := _TAGGED_CALLS.match(content)):
        if tagged[1] is not None:
            message["reasoning_content"] = tagged[1].strip("\n")
        calls = re.findall(r"<tool_call>(.*?)</tool_call>", tagged[2], re.DOTALL) or tagged[2]
        content = tagged[2]
    try:
        calls = read_calls(calls)
    except _NotJson:
        return message | {"content": content if isinstance(content, str) else str(content)}, "bad_tool_call"
    return (message | {"tool_calls": calls} if calls else message), None


def _from_channel(message: Message, given: dict[str, Any]) -> Message:
    """A message of OpenAI's Harmony format: `analysis` is reasoning, and one sent to a tool is a call."""
    if given["channel"] not in ("analysis", "commentary", "final"):
        return message
    channel, recipient = given.pop("channel"), str(given.pop("recipient", "all"))
    given.pop("content_type", None)
    if message["role"] != "assistant" or (channel != "analysis" and recipient in ("all", "user")):
        return message
    text = _thought(message.get("content", ""))
    if recipient in ("all", "user"):
        return {"role": "assistant", "content": "", "reasoning_content": text}
    call = {"name": recipient.removeprefix("functions."), "arguments": text}
    return {"role": "assistant", "content": "", "tool_calls": read_calls(call)}


class _NotJson(Refusal):
    """A call is text that can't be read."""


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Tool calls in OpenAI's form, from objects, from their JSON, or from text such as `f(city="Oslo")`."""
    if isinstance(value, list):
        return [call for item in value for call in read_calls(item)]
    if not isinstance(value, str):
        return [_call(value)]
    try:
        parsed = parse_cell(value)
    except ValueError as error:
        parsed = _python_calls(value)
        if not parsed:
            raise _NotJson(f"its tool call is not JSON: {error}") from error
    return read_calls(parsed) if isinstance(parsed, list) else [_call(parsed)]


def _python_calls(text: str) -> list[dict[str, Any]]:
    """The calls, or none unless all of `text` is calls with literal, named arguments. Nothing is run."""

    def literal(node: ast.expr) -> Any:
        try:
            return ast.literal_eval(node)
        except ValueError:
            # OLMo writes values as JSON, with `true` and `null`.
            return json.loads(ast.get_source_segment(text, node) or "")

    calls, text = [], text.strip()
    try:
        for statement in ast.parse(text).body:
            value = statement.value if isinstance(statement, ast.Expr) else None
            for node in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
                    return []
                arguments = {keyword.arg: literal(keyword.value) for keyword in node.keywords}
                calls.append({"name": ast.unparse(node.func), "arguments": arguments})
        # A literal such as a set has no JSON.
        json.dumps(calls)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    return calls


def _call(item: Any) -> dict[str, Any]:
    call = present(item) if isinstance(item, dict) else {}
    if isinstance(call.get("function"), dict):
        function = present(call["function"])
    else:
        function = {key: call.pop(key) for key in ("name", *TOOL_KEYS["arguments"]) if key in call}
        if identifier := _pop_id(call):
            call["id"] = identifier
        if unread := call.keys() - {"id", "type", "index"}:
            raise Refusal(f"a tool call has {min(unread)!r}, and must have only a name and arguments")
    checked_text(function.get("name"), "the name of a tool call")
    key = next((key for key in TOOL_KEYS["arguments"] if key in function), "arguments")
    arguments = function.get(key, {}) if key == "arguments" else function.pop(key)
    if isinstance(arguments, str) and arguments.startswith('"'):
        arguments = _decoded_once(arguments)
    if isinstance(arguments, str) and "\\u003" in arguments and (parsed := parsed_arguments(arguments)):
        # Some writers of JSON escape `<`, which would hide a quoted control token until it is printed.
        arguments = json.dumps(parsed, ensure_ascii=False)
    if not isinstance(arguments, dict | str):
        raise Refusal(f"the arguments of {function['name']} must be an object, or its JSON")
    call.setdefault("type", "function")
    return call | {"function": function | {"arguments": arguments}}


def _decoded_once(arguments: str) -> str:
    """Some datasets encode the arguments' JSON a second time."""
    try:
        inner: str = json.loads(arguments)
        return inner if isinstance(json.loads(inner), dict) else arguments
    except (ValueError, RecursionError):
        return arguments


def read_definitions(tools: list[dict[str, Any]], wrap: bool) -> list[dict[str, Any]]:
    """Tools in OpenAI's form, which templates expect. A bare function stays bare, unless `wrap`."""
    read = []
    for tool in tools:
        spelled = {fold(key): key for key in tool}
        if declared := pop_first(spelled, TOOL_KEYS["definitions"]):
            functions = tool[declared] if isinstance(tool[declared], list) else [tool[declared]]
            if not all(isinstance(function, dict) for function in functions):
                raise Refusal(f"its {declared} must be objects", "tools")
            read += read_definitions(functions, wrap=True)
        elif key := pop_first(spelled, TOOL_KEYS["schema"]):
            function = {"parameters" if name == key else name: value for name, value in tool.items()}
            read.append({"type": "function", "function": function | {"parameters": _unboxed(tool[key])}})
        elif wrap and tool.keys().isdisjoint(["type", "function"]):
            read.append({"type": "function", "function": tool})
        else:
            read.append(tool)
    return read


def as_turns(messages: list[FlaggedMessage]) -> list[FlaggedMessage]:
    """One message for each turn of the assistant, and the tools' results in the order of its calls."""
    if len(messages) == 1:
        return messages
    turns: list[FlaggedMessage] = []
    for role, run in groupby(messages, lambda flagged: flagged.message["role"]):
        if role == "tool" and turns:
            turns += _in_order_of_calls(list(run), turns[-1].message.get("tool_calls", []))
        elif role == "assistant":
            turns.append(next(run))
            for following in run:
                if (joined := _joined(turns[-1], following)) is None:
                    turns.append(following)
                else:
                    turns[-1] = joined
        else:
            turns += run
    return turns


def _joined(first: FlaggedMessage, second: FlaggedMessage) -> FlaggedMessage | None:
    """Two messages of the assistant as one, if the model shouldn't stop after the first.

    A turn is reasoning, then text, then calls. Two texts, or text after a call, are two turns.
    """
    one, other = first.message, second.message
    text, more = content_text(one), content_text(other)
    joined = one | {key: value for key, value in other.items() if key not in one}
    only_reasons = not text and "tool_calls" not in one
    if thought := other.get("reasoning_content"):
        if not only_reasons:
            return None
        thought = "\n\n".join(filter(None, [one.get("reasoning_content"), thought]))
        joined |= {key: thought for key in REASONING_KEYS if key in joined}
    fault, untrained_parts = first.fault or second.fault, first.untrained_parts
    if not more and "tool_calls" in other:
        calls = joined["tool_calls"] = one.get("tool_calls", []) + other["tool_calls"]
        if first.trained == second.trained:
            return FlaggedMessage(joined, first.trained, untrained_parts, fault)
        if first.trained:
            masked = range(len(calls) - len(other["tool_calls"]), len(calls))
        elif one.get("reasoning_content"):
            return None
        else:
            masked = range(len(calls) - len(other["tool_calls"]))
            joined["content"] = [{"type": "text", "text": text}] if text else ""
            untrained_parts = (("content", 0),) if text else ()
        return FlaggedMessage(joined, True, (*untrained_parts, *(("tool_calls", n) for n in masked)), fault)
    if first.trained != second.trained or "tool_calls" in one:
        return None
    if only_reasons:
        joined["content"], untrained_parts = other.get("content", ""), second.untrained_parts
    elif not more or first.untrained_parts or second.untrained_parts:
        return None
    elif text.rstrip().endswith("</think>"):
        joined["content"] = f"{text.rstrip()}\n\n{more}"
    elif more.startswith("<tool_call>") or second.fault == "bad_tool_call":
        joined["content"] = f"{text}\n{more}"
    else:
        return None
    return FlaggedMessage(joined, first.trained, untrained_parts, fault)


def _in_order_of_calls(results: list[FlaggedMessage], calls: list[dict[str, Any]]) -> list[FlaggedMessage]:
    """Most templates print no ids, so only the order says which call a result answers."""
    if len(results) == 1:
        return results
    orders = {
        "tool_call_id": [call.get("id") for call in calls],
        "name": [call["function"]["name"] for call in calls],
    }
    for key, order in orders.items():
        given = [result.message.get(key) for result in results]
        if all(name is not None and order.count(name) == 1 for name in given):
            return sorted(results, key=lambda result: order.index(result.message[key]))
    return results
