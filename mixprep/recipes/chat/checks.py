"""Results that are almost never meant, such as an empty answer, and the warning that each gets."""

import re
from collections.abc import Iterator
from functools import cache

from mixprep.encoding.spec import TokenizerSpec
from mixprep.findings import Option, Words
from mixprep.recipes.accounting import (
    DOUBLED_MARKER,
    JSON_SOURCE,
    MAP,
    QUOTED_TOKEN,
    Remark,
    is_json_source,
    mapping,
)
from mixprep.recipes.chat.conversation import Conversation, Message, content_text
from mixprep.recipes.chat.masking import Rendered
from mixprep.recipes.chat.messages import unread_key
from mixprep.recipes.chat.rendering import Printer
from mixprep.recipes.forms import has_value

_TEMPLATE = Option("chat_template")
_LEAVE_OUT = ("Check the input, or leave such rows out with ", Option("where"), ".")
NO_PROMPT = Remark(
    "no_prompt",
    "The pair has no prompt, so its answers are compared out of context.",
    ("Name the prompt's column with ", mapping("prompt", "NAME"), "."),
    counted_as="empty_prompt",
)
WEIGHTS_IN_PAIR = Remark(
    "weights_in_pair",
    "Some of an answer is marked not to be trained, and a pair has no mask, so all of it counts.",
    ("Remove that text with ", MAP, "."),
)
_EMPTY_PROMPT = Remark(
    "empty_prompt",
    "A message of the user is empty, and the answer to it is kept.",
    _LEAVE_OUT,
    counted_as="empty_prompt",
)
_NO_QUESTION = Remark(
    "no_question",
    "Only the assistant speaks, so the answer is trained with no prompt.",
    ("Add the user's message with ", MAP, "."),
    counted_as="empty_prompt",
)
_EMPTY_ANSWER = Remark(
    "empty_answer",
    "An answer is empty, which teaches the model to say nothing.",
    _LEAVE_OUT,
    counted_as="empty_answer",
)
_TWO_ANSWERS = Remark(
    "two_answers",
    "The assistant speaks twice in a row, so the model learns to stop after the first message.",
    ("If they are one turn, join them with ", MAP, "."),
)
_NO_DEFINITIONS = Remark(
    "undefined_tool",
    "The assistant calls a tool that the row doesn't define.",
    (
        "Name the definitions with ",
        mapping("tools", "NAME"),
        ", where NAME may be a path such as metadata.tools.",
    ),
)
_CALL_IS_TEXT = Remark(
    "call_is_text",
    "An answer is the JSON of a tool call, and is trained as text, not in the template's form for calls.",
    (
        "Read a column of calls with ",
        mapping("answers", "NAME"),
        ", or move them to tool_calls with ",
        MAP,
        ".",
    ),
)
_TEMPLATED_PROMPT = Remark(
    "templated_prompt",
    "The text already has a chat template's markers, and the template adds its own around them.",
    ("Add ", Option("chat_template", "none"), " to take the text as it is."),
)
_TEMPLATED_MESSAGE = Remark(
    "templated_message",
    "A message already has a chat template's markers, and the template adds its own around them.",
    ("Remove them with ", MAP, "."),
)
_LOST_TOOLS = Remark(
    "lost_tools",
    "The template has no place for the tools' definitions, so the model never sees them.",
    ("Write them into the system message with ", MAP, ", or give another ", _TEMPLATE, "."),
)
_LOST_TEXT = Remark(
    "lost_text",
    "The template leaves out some of a message's text, such as the text beside a tool call.",
    ("Give another ", _TEMPLATE, " to keep it."),
)
_LOST_REASONING = Remark(
    "lost_reasoning",
    "The template leaves out the reasoning.",
    ("Give a ", _TEMPLATE, " that prints it, if it is to be trained."),
)
_EACH = (Option("train_on", "each"), " makes a row of each turn, with its reasoning.")
_LOST_EARLIER_REASONING = Remark(
    "lost_earlier_reasoning",
    "The template leaves out the reasoning of earlier turns, so they are trained without it.",
    _EACH,
)
_EMPTIED_REASONING = Remark(
    "emptied_reasoning",
    "The template leaves out the reasoning of earlier turns, so they are trained as <think></think>.",
    _EACH,
)

# The markers of well-known templates, which this tokenizer may not have as tokens.
_OPENING_MARKERS = (
    *("<|im_start|>", "<|system|>", "<|user|>", "<|assistant|>", "<|begin_of_text|>", "<|start_header_id|>"),
    *("<|start|>", "<｜", "<bos>", "<start_of_turn>", "[INST]", "<s>[INST]", "<s> [INST]"),
)
_CLOSING_MARKERS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<end_of_turn>", "[/INST]")
PROMPT_ENDINGS = ("\nAssistant:", "ASSISTANT:", "### Response:")
"""How the templates that are written in plain words end a prompt."""
_CALL_AS_TEXT = re.compile(r"""(\[\s*)?\{\s*["']name["']\s*:.*["']arguments["']\s*:""", re.DOTALL)
_OTHER_OUTPUT = ("tool_calls", "function_calls", "reasoning_content")
_TAG = re.compile(r"<[^<>\s]+>")


class Checks:
    """Looks at each rendered row, for one tokenizer and its template."""

    def __init__(self, printer: Printer, spec: TokenizerSpec) -> None:
        self._printer, self._spec = printer, spec
        bos, eos = (spec.special_tokens.get(name) for name in ("bos_token", "eos_token"))
        self._opening = (*_OPENING_MARKERS, *([bos] if bos else []))
        self._closing = (*_CLOSING_MARKERS, *PROMPT_ENDINGS, *([eos] if eos else []))
        fix: Words = ("Another ", _TEMPLATE, " avoids that.")
        if "enable_thinking" in printer.variable_names:
            variable = Option("template_vars", ("enable_thinking=false",))
            fix = (
                "If the model should answer without reasoning, put the block in the prompt with ",
                variable,
                ".",
            )
        message = "The answer has no reasoning, so the template adds an empty think block, which is trained."
        self._empty_think = Remark("empty_think", message, fix, "note")

    def of_template(self) -> Remark | None:
        """A warning for every row that it prints, if the template is not this tokenizer's."""
        text = self._printer.default.adapter.after_answer.lstrip() if self._printer.default else ""
        end = _TAG.match(text)
        if end is None or end[0] in self._spec.added_tokens:
            return None
        lacking = [tag for tag in dict.fromkeys(_TAG.findall(text)) if tag not in self._spec.added_tokens]
        return Remark(
            "foreign_template",
            f"This tokenizer lacks the chat template's markers {', '.join(lacking)}, so each is several "
            "ordinary tokens, and no one token ends a turn. Use the tokenizer that the template belongs to.",
        )

    def of_row(
        self, conversation: Conversation, rendered: Rendered, trained: list[int], quotes: bool, column: str
    ) -> Iterator[Remark]:
        """`trained` lists the assistant's trained messages; `quotes` says if any text has a control token."""
        yield from conversation.remarks
        yield from self._of_messages(conversation, trained, quotes)
        if rendered.omissions.lost or rendered.omissions.tools or rendered.omissions.empty_think:
            yield from self._of_omissions(conversation, rendered, trained)
        for key, value in rendered.omissions.keys.items():
            yield unread_key(column, key, value, mappable=True)
        for name, value in conversation.variables.items():
            if name not in self._printer.variable_names:
                yield _unread_variable(name, has_value(value))

    def _of_messages(self, conversation: Conversation, trained: list[int], quotes: bool) -> Iterator[Remark]:
        messages, has_markers = conversation.messages, False
        for position, message in enumerate(messages):
            text, is_trained = content_text(message).strip(), position in trained
            has_markers = has_markers or text.endswith(self._closing) or text.startswith(self._opening)
            if (is_trained or message["role"] == "user") and is_json_source(text):
                yield JSON_SOURCE
            if message["role"] == "user" and not text:
                yield _EMPTY_PROMPT
            if is_trained:
                if not text and not any(map(message.get, _OTHER_OUTPUT)):
                    yield _EMPTY_ANSWER
                if position and messages[position - 1]["role"] == "assistant":
                    yield _TWO_ANSWERS
                if conversation.tools and _CALL_AS_TEXT.match(text):
                    yield _CALL_IS_TEXT
                if "tool_calls" in message and not _has_definitions(conversation, position):
                    yield _NO_DEFINITIONS
        if conversation.answer_start is None and all(message["role"] == "assistant" for message in messages):
            yield _NO_QUESTION
        if not has_markers:
            if quotes:
                yield QUOTED_TOKEN
        elif not self._printer.joins(conversation):
            yield _TEMPLATED_PROMPT if conversation.joinable else _TEMPLATED_MESSAGE
        if self._spec.prefix and self._printer.joins(conversation):
            bos = self._spec.special_tokens.get("bos_token")
            if bos and messages[0]["content"].startswith(bos):
                yield DOUBLED_MARKER

    def _of_omissions(
        self, conversation: Conversation, rendered: Rendered, trained: list[int]
    ) -> Iterator[Remark]:
        omissions, messages = rendered.omissions, conversation.messages
        if omissions.tools:
            yield _LOST_TOOLS
        for position in lost_messages(rendered, trained):
            what, role = omissions.lost[position], messages[position]["role"]
            if what == "system message":
                yield _lost_system_message(role)
            elif what == "text":
                yield _LOST_TEXT
            elif not self._prints_reasoning(conversation, position):
                yield _LOST_REASONING
            else:
                yield _EMPTIED_REASONING if position in omissions.empty_think else _LOST_EARLIER_REASONING
        if any(position in omissions.empty_think and position not in omissions.lost for position in trained):
            yield self._empty_think

    def _prints_reasoning(self, conversation: Conversation, position: int) -> bool:
        """Whether the template would print this message's reasoning, if the conversation ended with it."""
        if position + 1 == len(conversation.messages) or self._printer.joins(conversation):
            return False
        adapter = self._printer.renderer(conversation).adapter
        return adapter.prints_key("assistant", "reasoning_content") or adapter.prints_key(
            "assistant", "thinking"
        )


def lost_messages(rendered: Rendered, trained: list[int]) -> list[int]:
    """The messages whose lost text matters. Reasoning in a prompt is lost in use just as it is here."""
    return [n for n, what in rendered.omissions.lost.items() if what != "reasoning" or n in trained]


def _has_definitions(conversation: Conversation, position: int) -> bool:
    """Definitions may also be written into an earlier message, or into a variable of the template."""
    if conversation.tools:
        return True
    earlier: list[Message] = [
        m for m in conversation.messages[:position] if m["role"] not in ("assistant", "tool")
    ]
    text = str([earlier, conversation.variables])
    return all(call["function"]["name"] in text for call in conversation.messages[position]["tool_calls"])


@cache
def _lost_system_message(role: str) -> Remark:
    fix: Words = ("Move its text into the user's message with ", MAP, ", or give another ", _TEMPLATE, ".")
    if role != "system":
        fix = ("Read it as the system message with ", Option("role_names", (f"system={role}",)), ".")
    return Remark("lost_system_message", f"The template leaves out a message of the role {role!r}.", fix)


def _unread_variable(name: str, warns: bool) -> Remark:
    path = f"chat_template_kwargs.{name}"
    message = f"The row sets the variable {name!r}, which this template never reads."
    fix = (
        "Give the ",
        _TEMPLATE,
        " that the data was made for, or add ",
        Option("ignore_columns", (path,)),
        ".",
    )
    return Remark("unread_variable", message if warns else "", fix, unread=path)
