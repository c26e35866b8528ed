"""From the columns of a raw row, in any form of `forms.py`, to a conversation or to the two of a pair."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

from mixprep.findings import Option, Words
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows, lookup, parse_cell, without_filling
from mixprep.recipes.accounting import MAP, USE_MAP, Remark, columns_read, mapping, unread_remark
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.candidates import LISTED, ScoredAnswers
from mixprep.recipes.chat.conversation import SYSTEM_ROLES, Conversation, Refusal, content_text
from mixprep.recipes.chat.given import FORMATTED, GivenPrompt, field_role
from mixprep.recipes.chat.media import refuse_placeholders
from mixprep.recipes.chat.messages import (
    Extras,
    FlaggedMessage,
    MessageReader,
    as_turns,
    present,
    read_calls,
    read_definitions,
    structure,
)
from mixprep.recipes.chat.responses import best_answer, response_messages
from mixprep.recipes.forms import (
    AMBIGUOUS_COLUMNS,
    COLUMNS,
    SWITCHES,
    as_flag,
    as_label,
    columns_for,
    has_value,
    is_cut_off,
    looks_like_messages,
    meanings,
    words_of,
)
from mixprep.recipes.options import RESERVED_VARIABLES, PromptOptions

Cells = dict[str, Any]
"""A row's values that are not null, by role."""
Messages = list[FlaggedMessage]

_MEANINGS = meanings(COLUMNS)
_CONVERSATIONS = COLUMNS["conversation"]
# The columns that a conversation can start from, the likeliest first.
_OPENINGS = sorted(columns_for("conversation", "question", "context"), key=AMBIGUOUS_COLUMNS.__contains__)
_SETTINGS = frozenset(columns_for("system", "tools", "variables", "variable"))
# The column to name when a row has only the other.
_PARTNERS = {"prompt": "completion", "question": "answer", "instruction": "output"}
_PARTNERS |= {answer: question for question, answer in _PARTNERS.items()}
# How a list of messages starts when it is written as JSON, or by Python's `str`.
_SPELLED_OUT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")

_SAVED_RESPONSE = re.compile(
    r"""\s*\{.*?["'](?:(?:finish|stop|done)_?reason|usage)["']\s*:""", re.DOTALL | re.IGNORECASE
)
_CHOICE = re.compile(r"\d\d?(\.0)?|[A-J]")
_CHOICE_WORDS = frozenset(["choice", "choices", "option", "options", "ending", "endings"])

_NOTHING_GIVEN = GivenPrompt(PromptOptions())
_NO_INSTRUCTION = Remark(
    "no_instruction",
    "The instruction is missing, so the prompt is only the input.",
    ("To leave such rows out, add ", Option("where", "'instruction IS NOT NULL'"), "."),
    counted_as="empty_prompt",
)
_SEVERAL_ANSWERS = Remark(
    "several_answers",
    "The row lists several answers, and the first is trained.",
    (MAP, " can choose another."),
)
_TOOLS_IN_SYSTEM = Remark(
    "tools_in_system",
    "The system message already defines the row's tools, so the template is not given them again.",
    level="note",
)


def columns_of(batch: RawRows, roles: Iterable[str]) -> dict[str, list[Any]]:
    """The batch's values for each role that it has. A mapped column plays only the role it was given."""
    taken = {fold(name) for name in batch.roles.values()}
    free = [role for role in roles if role not in batch.roles and role not in taken]
    return {role: batch.column(role) for role in columns_read(batch, [*batch.roles, *free])}


def cells_of(batch: RawRows, roles: Iterable[str], positions: Iterable[int] | None = None) -> Iterator[Cells]:
    """The cells of each row, or of the rows at `positions`."""
    columns = columns_of(batch, roles)
    nested = {role: kind for role in columns if (kind := batch.nested_type(batch.name(role))) is not None}
    for row in range(len(batch)) if positions is None else positions:
        cells = {role: values[row] for role, values in columns.items() if values[row] is not None}
        for role in cells.keys() & nested.keys():
            cells[role] = without_filling(cells[role], nested[role])
        yield cells


@contextmanager
def _in_column(role: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        refusal.role = refusal.role or role
        raise


def _text(value: Any, role: str) -> str:
    if fault := text_fault(value):
        raise Refusal(fault, role)
    return str(value)


def _first_letters(text: str) -> str:
    """A `prompt` column that copies the first message may differ from it in case, spacing and ending."""
    return re.sub(r"\W+", "", text[:200].casefold())[:30]


def _message(speaker: str, text: Any, role: str) -> FlaggedMessage:
    return FlaggedMessage({"role": speaker, "content": _text(text, role)})


def _ends_with_answer(messages: Messages) -> bool:
    return bool(messages) and messages[-1].message["role"] == "assistant"


def _without_answer(messages: Messages) -> Messages:
    messages = list(messages)
    while _ends_with_answer(messages):
        messages.pop()
    return messages


def _with_system(messages: Messages, text: str) -> Messages:
    """With this system message, unless they start with one that has text."""
    has_own = bool(messages) and messages[0].message["role"] in SYSTEM_ROLES
    if not messages or (has_own and content_text(messages[0].message).strip()):
        return messages
    return [FlaggedMessage({"role": "system", "content": text}), *messages[has_own:]]


class RowParser:
    """Reads one row, and notes which of its cells that took."""

    def __init__(
        self,
        cells: Cells,
        batch: RawRows,
        reader: MessageReader,
        row: Mapping[str, Any] | None = None,
        given: GivenPrompt = _NOTHING_GIVEN,
        candidates: ScoredAnswers | None = None,
    ) -> None:
        """`row` has all the columns, with a role or not. It serves only to refuse what needs one of them."""
        self._cells, self._batch, self._reader, self._row = cells, batch, reader, row or {}
        self._mapped, self._given, self._candidates = batch.roles.keys(), given, candidates
        self._fields = {name: cells.get(field_role(name)) for name in given.fields}
        self._extras = Extras()
        self._listed: set[str] = set()
        """The roles whose cell held messages, not one text."""
        self.read: set[str] = set()
        """The roles whose cell went into the result."""

    def conversation(self) -> Conversation:
        """The row as one conversation. An answer in a column of its own is the last turn."""
        if self._candidates:
            return self._of_candidates(self._candidates, paired=False)[0]
        answer = self._answer_role()
        role = self._opening(answered=answer in self._mapped)
        if role is None:
            raise Refusal("it is missing or null", _PARTNERS.get(str(answer), "messages"))
        messages = self._prompt(role)
        if role in _CONVERSATIONS:
            is_wanted = answer in self._mapped or not _ends_with_answer(messages)
            if answer is None or not is_wanted or not has_value(self._cells[answer]):
                return self._finish([self._complete(self._with_columns(messages, None), role)])[0]
            messages = _without_answer(messages)
        elif answer is None:
            raise Refusal("it is missing or null", _PARTNERS.get(role, "output"))
        elif role in self._listed:
            for flagged in messages:
                flagged.trained = False
        answers = self._answer(
            answer, spelled_out=role in self._listed and isinstance(self._cells[role], str)
        )
        conversation = self._complete(messages + self._with_columns(answers, answer), role, answer)
        conversation.answer_start = len(conversation.messages) - len(answers)
        return self._finish([conversation])[0]

    def prompt(self) -> Conversation:
        """A conversation loses its last answer. In a `prompt`, that is a prefill, and stays."""
        role = self._opening(answered=False)
        if role is None:
            raise Refusal("it is missing or null", "prompt")
        messages = self._prompt(role)
        if _ends_with_answer(messages) and role not in _CONVERSATIONS and content_text(messages[-1].message):
            conversation = self._complete(messages, role)
            conversation.prefill = True
            return self._finish([conversation])[0]
        if _ends_with_answer(messages):
            message = "The conversation ends with an answer, which is left out of the prompt."
            self._extras.remarks.append(Remark("answer_left_out", message, level="note"))
        return self._finish([self._complete(_without_answer(messages), role)])[0]

    def pair(self) -> list[Conversation]:
        """The chosen and the rejected side, each with its prompt. Two texts alone are a message each."""
        if self._candidates:
            return self._of_candidates(self._candidates, paired=True)
        chosen, rejected = self._first(COLUMNS["chosen"]), self._first(COLUMNS["rejected"]) or "rejected"
        role = self._opening(answered=chosen is not None)
        prompt = self._prompt(role) if role in _CONVERSATIONS and chosen is None else []
        if role and _ends_with_answer(prompt):
            # ms-swift's form: the conversation is the chosen side, and the other answers its last request.
            return self._finish([self._complete(prompt, role), self._side(rejected, role, from_request=True)])
        chosen = chosen or self._answer_role() or "chosen"
        return self._finish([self._side(chosen, role), self._side(rejected, role)])

    def label(self) -> bool:
        role = self._first(COLUMNS["label"]) or "label"
        value = self._take(role)
        flag = as_label(value)
        if flag is None:
            found = "missing or null" if value is None else repr(value)[:40]
            raise Refusal(f"it is {found}, and must be true for a good answer or false for a bad one", role)
        return flag

    def _of_candidates(self, candidates: ScoredAnswers, paired: bool) -> list[Conversation]:
        """Only the answers were scored, so the assistant's earlier turns are context."""
        role = self._opening(answered=True)
        if role is None:
            raise Refusal("it is missing or null", "prompt")
        prompt = self._prompt(role)
        prompt = _without_answer(prompt) if role in _CONVERSATIONS else prompt
        for flagged in prompt:
            flagged.trained &= flagged.message["role"] != "assistant"
        answers, roles = candidates.choose(self._cells, partial(self._messages, role=LISTED), paired=paired)
        self.read |= roles
        sides = []
        for answer in answers:
            if len(answer) > 1 or not isinstance(answer[0].message.get("content"), str):
                self._listed.add(LISTED)
            # An answer that starts with the user or the system repeats the prompt.
            is_whole = answer[0].message["role"] != "assistant"
            side = self._complete(answer if is_whole else prompt + answer, role, LISTED)
            side.answer_start = None if is_whole else len(side.messages) - len(answer)
            sides.append(side)
        return self._finish(sides)

    def _side(self, side: str, role: str | None, from_request: bool = False) -> Conversation:
        messages = self._answer(side, spelled_out=True)
        if not messages:
            raise Refusal("it has no messages", side)
        if role is None:
            return self._complete(messages, side)
        # A side that starts with the user or the system repeats the prompt.
        if messages[0].message["role"] == "assistant":
            prompt = self._prompt(role)
            requests = [n for n, flagged in enumerate(prompt) if flagged.message["role"] == "user"]
            if from_request and requests:
                del prompt[requests[-1] + 1 :]
            # A whole conversation beside the two sides ends with a copy of one of them.
            messages = (_without_answer(prompt) if role in _CONVERSATIONS else prompt) + messages
        return self._complete(messages, side, role)

    def _take(self, role: str) -> Any:
        self.read.add(role)
        return self._cells.get(role)

    def _first(self, roles: Iterable[str]) -> str | None:
        """The first of `roles` that the row has. One that the user has mapped comes before all others."""
        first = None
        for role in roles:
            if role in self._cells:
                if role in self._mapped:
                    return role
                first = first or role
        return first

    def _answer_role(self) -> str | None:
        """An answer that is empty or a number gives way to a later column, unless it is mapped."""
        role = self._first(COLUMNS["answer"])
        if role is None or role in self._mapped:
            return role
        for name in COLUMNS["answer"]:
            value = self._cells.get(name)
            if value and isinstance(value, str | list | dict):
                return name
        return role

    def _opening(self, answered: bool) -> str | None:
        """The column to start from. Where the answer has its own, `messages` is usually a copy of both."""
        if self._fields:
            return FORMATTED
        role = self._first(_OPENINGS)
        if role in self._mapped and role in COLUMNS["context"]:
            # A mapped context goes after the question, if there is one.
            role = (
                self._first(
                    name for name in _OPENINGS if name not in self._mapped or name not in COLUMNS["context"]
                )
                or role
            )
        if answered and role in _CONVERSATIONS and role not in self._mapped:
            return self._first(name for name in COLUMNS["question"] if name not in AMBIGUOUS_COLUMNS) or role
        return role

    def _listing(self, role: str, spelled_out: bool) -> list[Any] | None:
        """The items of a cell that holds messages, or None. With `spelled_out`, text may be their JSON."""
        value = self._take(role)
        if role in _CONVERSATIONS:
            value = structure(value, role)
        elif isinstance(value, str):
            if not (spelled_out or self._batch.all_text) or not _SPELLED_OUT.match(value):
                return None
            with suppress(Refusal):
                parsed = structure(value, role)
                if self._holds_messages(parsed):
                    value = parsed
        if isinstance(value, dict) and not self._reader.is_message(value):
            with _in_column(role):
                value = self._unwrapped(value, role)
        elif isinstance(value, dict) and all(isinstance(items, list) for items in value.values()):
            # A `Sequence` of objects in `datasets` is stored as an object of lists.
            value = [dict(zip(value, items, strict=True)) for items in zip_longest(*value.values())]
        if role in _CONVERSATIONS and not isinstance(value, list):
            raise Refusal("it must be a list of messages", role)
        if not isinstance(value, list | dict):
            return None
        self._listed.add(role)
        return value if isinstance(value, list) else [value]

    def _holds_messages(self, value: Any) -> bool:
        if isinstance(value, dict):
            value = next((item for key, item in present(value).items() if key in _CONVERSATIONS), [value])
        is_list = isinstance(value, list) and len(value) > 0
        if is_list and self._batch.all_text:
            return all(map(self._reader.is_message, value))
        return is_list and all(map(looks_like_messages, value))

    def _unwrapped(self, value: dict[str, Any], role: str) -> Any:
        """The messages of an object like {"messages": ..., "tools": ...}. Its other keys join the row."""
        inner = present(value)
        key = next((key for key in _CONVERSATIONS if key in inner), None)
        if key is None and "model" in inner and "input" in inner and role not in COLUMNS["answer"]:
            # A request of OpenAI's Responses API.
            key, text = "input", inner["input"]
            inner["input"] = [{"role": "user", "content": text}] if isinstance(text, str) else text
            inner |= {"system": inner.pop("instructions")} if "instructions" in inner else {}
        if key is None:
            return response_messages(value) or value
        messages = structure(inner.pop(key), role)
        for name in _SETTINGS:
            if name in inner and self._cells.setdefault(name, inner[name]) == inner[name]:
                del inner[name]
        self._extras.column = self._batch.name(role)
        self._extras.leave_unread(inner)
        return messages

    def _messages(self, items: list[Any], role: str) -> Messages:
        self._extras.column, messages = self._batch.name(role), []
        weights = self._weights(len(items)) if role in _CONVERSATIONS else None
        for number, item in enumerate(items):
            try:
                read = self._reader.read(item, self._extras)
            except Refusal as refusal:
                raise Refusal(f"message {number + 1}: {refusal}", role, refusal.fix) from refusal
            if weights and not weights[number]:
                for flagged in read:
                    flagged.trained = False
            messages += read
        return as_turns(messages)

    def _weights(self, count: int) -> list[bool | None] | None:
        role = self._first(COLUMNS["weights"])
        weights = structure(self._take(role), role) if role else None
        if role is None or not has_value(weights):
            return None
        flags = [as_flag(weight) for weight in weights] if isinstance(weights, list) else []
        if len(flags) != count or None in flags:
            raise Refusal(f"it must be a list with a 0 or 1 for each of the {count} messages", role)
        return flags

    def _prompt(self, role: str) -> Messages:
        """The messages of the opening column. A text is one user message, with its context after it."""
        if role == FORMATTED:
            self.read.update(map(field_role, self._fields))
            return [*self._history(), _message("user", self._given.question(self._fields), role)]
        items = self._listing(role, spelled_out=True)
        if items is not None:
            return self._messages(items, role)
        texts = [_text(self._cells[role], role)]
        if role == "input" and "instruction" in map(fold, self._batch.names):
            self._extras.remarks.append(_NO_INSTRUCTION)
        for extra in COLUMNS["context"]:
            value = self._cells.get(extra)
            if extra == role or value is None:
                continue
            if extra in self._mapped or (role, extra) == ("instruction", "input"):
                texts.append(_text(self._take(extra), extra))
            elif extra == "context" and isinstance(value, str):
                # A `prompt` may have been put together from the row's other columns.
                is_repeated = role != "instruction" and value in texts[0]
                texts.append("" if is_repeated else _text(value, extra))
                self.read.add(extra)
        return [*self._history(), _message("user", "\n".join(filter(None, texts)), role)]

    def _history(self) -> Messages:
        history = structure(self._take("history"), "history") if "history" in self._cells else None
        if not history:
            return []
        if isinstance(history, list) and all(isinstance(item, dict) for item in history):
            return self._messages(history, "history")
        if not isinstance(history, list) or any(
            not isinstance(p, list | tuple) or len(p) != 2 for p in history
        ):
            raise Refusal("it must be a list of [question, answer] pairs, or of messages", "history")
        return [
            _message(speaker, text, "history")
            for pair in history
            for speaker, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _answer(self, role: str, spelled_out: bool) -> Messages:
        if role == "answers" and self._first(COLUMNS["tools"]):
            # xLAM's form: the answer is the calls alone.
            with suppress(Refusal):
                calls = read_calls(self._take(role))
                self._listed.add(role)
                return [FlaggedMessage({"role": "assistant", "content": "", "tool_calls": calls})]
        if role == "answers":
            # SQuAD's form: several answers that are all right.
            value = self._take(role)
            if self._batch.all_text:
                with suppress(Refusal):
                    value = structure(value, role)
            texts = lookup(value, "text") if isinstance(value, dict) else value
            if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
                if len(set(texts)) > 1:
                    self._extras.remarks.append(_SEVERAL_ANSWERS)
                return [_message("assistant", texts[0] if texts else "", role)]
        value = self._take(role)
        with _in_column(role):
            best, items = best_answer(value), self._saved_response(value)
        if best is None and items is None:
            items = self._listing(role, spelled_out)
        if items is not None:
            self._listed.add(role)
            return self._messages(items, role)
        if type(value) in (int, float) and math.isfinite(value):
            value = str(value)
        if isinstance(value, str) and _CHOICE.fullmatch(value):
            self._refuse_choices(role, value)
        return [_message("assistant", value if best is None else best, role)]

    def _saved_response(self, value: Any) -> list[Any] | None:
        """The messages of an API's response that is stored as its JSON, which is never meant as text."""
        if not (isinstance(value, str) and _SAVED_RESPONSE.match(value)):
            return None
        try:
            response = parse_cell(value)
        except ValueError:
            return None
        return [response] if self._reader.is_message(response) else response_messages(response)

    def _refuse_choices(self, role: str, answer: str) -> None:
        """An answer such as 1 or B means nothing without its choices, and 1 may be the first or second."""
        used = {fold(self._batch.name(other)) for other in self._mapped}
        for name in (*(name for name, value in self._row.items() if has_value(value)), *self._batch.skipped):
            if (name == "A" or not _CHOICE_WORDS.isdisjoint(words_of(name))) and fold(name) not in used:
                fix: Words = (
                    "Write them into the prompt with ",
                    Option("prompt_format"),
                    " or ",
                    MAP,
                    ".",
                )
                fix += (" If the prompt has them already, add ", Option("ignore_columns", (name,)), ".")
                raise Refusal(f"it is {answer}, which picks one of {name!r}, and that is not read", role, fix)

    def _with_columns(self, messages: Messages, answer: str | None) -> Messages:
        """Gives the last answer what the row's other columns say of it."""
        if _ends_with_answer(messages):
            reasons = [self._take(role) for role in COLUMNS["finish_reason"] if role in self._cells]
            if any(map(is_cut_off, reasons)):
                messages[-1].fault = "cut_off"
        return self._with_reasoning(messages, answer)

    def _with_reasoning(self, messages: Messages, answer: str | None) -> Messages:
        """Gives the last answer the row's column of reasoning, unless it has reasoning of its own."""
        role = self._first(COLUMNS["reasoning"])
        if role is None or not _ends_with_answer(messages):
            return messages
        last, value = messages[-1].message, self._cells[role]
        if role not in self._mapped:
            is_unclear = answer is None and role != "reasoning_content"
            if is_unclear or not isinstance(value, str) or value in SWITCHES:
                return messages
        if not last.get("reasoning_content") and "</think>" not in content_text(last):
            text = _text(self._take(role), role)
            if text:
                last |= {"thinking": text, "reasoning_content": text}
        return messages

    def _complete(self, messages: Messages, *roles: str) -> Conversation:
        """Adds the row's system prompt, tools and variables to the `messages` of the columns `roles`."""
        conversation = Conversation([], roles[0])
        has_more = not _SETTINGS.isdisjoint(self._cells) or self._extras.tools is not None
        has_more |= self._given.tools is not None
        if has_more:
            messages = self._system(messages) + messages
            conversation.variables = self._variables()
        if self._given.system:
            messages = _with_system(messages, self._given.system)
        if not self._reader.keeps_developer:
            messages = self._without_developer(messages)
        for position, flagged in enumerate(messages):
            conversation.messages.append(flagged.message)
            if flagged.fault:
                conversation.faults[position] = flagged.fault
            if not flagged.trained:
                conversation.untrained |= {position}
            if flagged.untrained_parts:
                conversation.untrained_parts[position] = flagged.untrained_parts
        refuse_placeholders(conversation.messages, self._row)
        if has_more:
            conversation.tools = self._tools(conversation)
        conversation.joinable = (
            len(messages) == len(roles) and conversation.tools is None and self._listed.isdisjoint(roles)
        )
        return conversation

    def _without_developer(self, messages: Messages) -> Messages:
        """For a template that lacks that role, it is the system. Most print only one system message."""
        kept: Messages = []
        for flagged in messages:
            message = flagged.message
            if message["role"] == "developer":
                if kept and kept[-1].message["role"] == "system":
                    message = {"content": f"{content_text(kept.pop().message)}\n\n{content_text(message)}"}
                flagged = FlaggedMessage(message | {"role": "system"})
            kept.append(flagged)
        return kept

    def _system(self, messages: Messages) -> Messages:
        role = self._first(COLUMNS["system"])
        if role is None or (messages and messages[0].message["role"] in SYSTEM_ROLES):
            return []
        value = self._take(role)
        if not has_value(value):
            return []
        if not isinstance(value, list | dict):
            return [_message("system", value, role)]
        # Gemini gives a message, and Anthropic a list of parts.
        item = present(value) if isinstance(value, dict) else {self._reader.keys["content"][0]: value}
        return self._messages([item | {self._reader.keys["role"][0]: "system"}], role)

    def _variables(self) -> dict[str, Any]:
        role = self._first(COLUMNS["variables"])
        variables = (structure(self._take(role), role) if role else None) or {}
        if not isinstance(variables, dict) or not variables.keys().isdisjoint(RESERVED_VARIABLES):
            raise Refusal(f"it must be an object, with none of: {', '.join(RESERVED_VARIABLES)}", role)
        for name in COLUMNS["variable"]:
            if has_value(self._cells.get(name)) and self._reader.template_names(name):
                value = self._take(name)
                variables = {name: value if as_flag(value) is None else as_flag(value)} | variables
        return variables

    def _tools(self, conversation: Conversation) -> list[Any] | None:
        role = self._first(COLUMNS["tools"])
        tools = structure(self._take(role), role) if role else None
        # Rows in OpenAI's own form keep their tools exactly as `apply_chat_template` would get them.
        wrap = role != "tools" or "answers" in self._listed or self._is_share_gpt()
        if not tools:
            role, wrap = conversation.role, True
            tools = structure(self._extras.tools, role)
        elif self._extras.tools is not None and structure(self._extras.tools, conversation.role) != tools:
            self._extras.leave_unread({"tools": self._extras.tools})
        tools = tools or self._given.tools
        if not tools or role is None:
            return None
        tools = [structure(tool, role) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise Refusal("it must be a list of objects", role)
        tools = read_definitions(tools, wrap)
        names = [lookup(tool, "function.name") or tool.get("name") for tool in tools]
        if _system_defines(conversation, names):
            self._extras.remarks.append(_TOOLS_IN_SYSTEM)
            return None
        return tools

    def _is_share_gpt(self) -> bool:
        role = self._first(_CONVERSATIONS)
        items = structure(self._cells[role], role) if role in self._listed and role else None
        return isinstance(items, list) and any(lookup(first, "role") is None for first in items[:1])

    def _finish(self, conversations: list[Conversation]) -> list[Conversation]:
        """Warns of each cell that has a role in the table, and yet found no place in the conversations."""
        left = [
            role
            for role, value in self._cells.items()
            if role not in self.read and role in _MEANINGS and has_value(value)
        ]
        if left:
            texts = {
                text.strip()
                for conversation in conversations
                for message in conversation.messages
                for text in (content_text(message), message.get("reasoning_content", ""))
            }
            self._extras.remarks += filter(None, (self._left_over(role, texts) for role in left))
        for conversation in conversations:
            conversation.remarks = self._extras.remarks
        return conversations

    def _left_over(self, role: str, texts: Collection[str]) -> Remark | None:
        meaning, value, name = _MEANINGS[role], self._cells[role], self._batch.name(role)
        rival = next((other for other in COLUMNS[meaning] if other in self.read), None)
        if meaning in ("answer", "chosen", "rejected"):
            # Beside whole conversations, an answer column is only a reference.
            if rival is None or rival in self._mapped or value == self._cells.get(rival):
                return None
            why = f"it may be the answer: {self._batch.name(rival)!r} is trained instead"
            return unread_remark(name, why, ("Choose it with ", mapping(role, name)))
        if (
            meaning in ("label", "media", "variable", "finish_reason")
            or isinstance(value, int | float)
            or value in SWITCHES
        ):
            return None
        if self._is_copy(role, texts):
            return None
        fix = USE_MAP
        if role not in self._mapped:
            if meaning == "conversation" or (meaning == "reasoning" and rival is None):
                fix = ("Read it with ", mapping(role, name))
            elif meaning in ("question", "context") and not self._listed and isinstance(value, str):
                fix = ("Add it to the prompt with ", mapping("context", name))
            elif meaning == "context" and not self._listed and looks_like_messages(value):
                fix = ("Put it before the prompt with ", mapping("history", name))
        return unread_remark(name, "it holds a part of a conversation", fix)

    def _is_copy(self, role: str, texts: Collection[str]) -> bool:
        """Whether the cell only repeats the conversation, or is the conversation put into a prompt format."""
        value = self._cells[role]
        if isinstance(value, str) and role not in _CONVERSATIONS:
            if any(value.strip() in text for text in texts):
                return True
            if role not in COLUMNS["question"]:
                return False
            return any(
                text.partition("\n")[0] in value or _first_letters(text) == _first_letters(value)
                for text in texts
                if text
            )
        try:
            items = structure(value, role)
            items = items if isinstance(items, list) else [items]
            messages = [flagged.message for item in items for flagged in self._reader.read(item, Extras())]
        except Refusal:
            return False
        return all(content_text(message).strip() in texts for message in messages)


def _system_defines(conversation: Conversation, names: Iterable[Any]) -> bool:
    """Whether the system message spells out a definition of each of these tools, as Hermes' datasets do."""
    first = conversation.messages[0] if conversation.messages else {"role": ""}
    if first["role"] not in SYSTEM_ROLES:
        return False
    text = content_text(first)
    defined = re.findall(r"""["']name["']\s*:\s*["']([^"']+)["']""", text)
    # An example of a call has the tool's name too, but no description.
    return all(name in defined for name in names) and bool(re.search(r"""["']description["']""", text))
