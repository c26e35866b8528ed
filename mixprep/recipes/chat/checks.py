"""Results that are almost never meant, such as an empty answer, and the warning that each gets."""

import re
from collections.abc import Iterator
from functools import cache

from mixprep.encoding.spec import TokenizerSpec
from mixprep.findings import Option, Words
from mixprep.recipes.accounting import (
    JSON_SOURCE,
    MAP,
    Remark,
    is_json_source,
    mapping,
)
from mixprep.recipes.chat.conversation import Conversation, Message, content_text
from mixprep.recipes.chat.masking import Rendered
from mixprep.recipes.chat.messages import unread_key
from mixprep.recipes.chat.quoting import restored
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

# The markers of well-known templates, which this tokenizer may not have as tokens.
_OPENING_MARKERS = (
    *("<|im_start|>", "<|system|>", "<|user|>", "<|assistant|>", "<|begin_of_text|>", "<|start_header_id|>"),
    *(
        "<|start|>",
        "<bos>",
        "<start_of_turn>",
        "[INST]",
        "<s>[INST]",
        "<s> [INST]",
        "<|START_OF_TURN_TOKEN|>",
    ),
    *(
        "<extra_id_0>System",
        "<extra_id_1>User",
        "<SPECIAL_10>",
        "<｜begin▁of▁sentence｜>",
        "<｜User｜>",
        "[gMASK]",
    ),
)
_CLOSING_MARKERS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "[/INST]",
    "\n<extra_id_1>",
)
PROMPT_ENDINGS = ("\nAssistant:", "ASSISTANT:", "### Response:")
"""How the templates that are written in plain words end a prompt."""
_CALL_AS_TEXT = re.compile(r"""(\[\s*)?\{\s*["']name["']\s*:.*["']arguments["']\s*:""", re.DOTALL)
_TAG = re.compile(r"<[^<>\s]+>")


class Checks:
    """Looks at each rendered row, for one tokenizer and its template."""

    def __init__(self, printer: Printer, spec: TokenizerSpec, train_on: str) -> None:
        self._printer, self._spec, self._never_splits = printer, spec, train_on in ("assistant", "all")
        bos, eos = (spec.special_tokens.get(name) for name in ("bos_token", "eos_token"))
        self._opening = (*_OPENING_MARKERS, *([bos] if bos else []))
        self._closing = (*_CLOSING_MARKERS, *PROMPT_ENDINGS, *([eos] if eos else []))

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
        self, conversation: Conversation, rendered: Rendered, trained: list[int], column: str
    ) -> Iterator[Remark]:
        """`trained` lists the assistant's trained messages."""
        yield from conversation.remarks
        yield from self._of_messages(conversation, trained)
        if not rendered.omissions.empty_think.isdisjoint(trained):
            yield counted("empty_think_masked")
        for position in lost_messages(rendered, trained):
            if rendered.omissions.lost[position] == "text":
                yield _LOST_TEXT
            elif not (self._never_splits and self._prints_reasoning(conversation, position)):
                yield _LOST_REASONING
        for key, value in rendered.omissions.keys.items():
            yield unread_key(column, key, value, mappable=True)
        for name, value in conversation.variables.items():
            if name not in self._printer.variable_names:
                yield _unread_variable(name, has_value(value))

    def _of_messages(self, conversation: Conversation, trained: list[int]) -> Iterator[Remark]:
        messages, markers, positions = conversation.messages, list[str](), set(trained)
        for position, message in enumerate(messages):
            text, is_trained = (
                restored(content_text(message), conversation.quoted).strip(),
                position in positions,
            )
            if text.startswith(self._opening):
                markers += filter(text.startswith, self._opening)
            # A user's message among others may well end by quoting a marker.
            if text.endswith(self._closing) and (conversation.joinable or message["role"] == "assistant"):
                markers += filter(text.endswith, self._closing)
            if (is_trained or message["role"] == "user") and is_json_source(text):
                yield JSON_SOURCE
            if message["role"] == "user" and not text:
                yield _EMPTY_PROMPT
            if is_trained:
                if position and messages[position - 1]["role"] == "assistant":
                    yield _TWO_ANSWERS
                if conversation.tools and _CALL_AS_TEXT.match(text):
                    yield _CALL_IS_TEXT
                if "tool_calls" in message and not _has_definitions(conversation, position):
                    yield _NO_DEFINITIONS
        if conversation.answer_start is None and all(message["role"] == "assistant" for message in messages):
            yield _NO_QUESTION
        if markers and not self._printer.joins(conversation):
            yield self._templated(markers, conversation.joinable)

    def _templated(self, markers: list[str], is_text: bool) -> Remark:
        """Text in another model's markers would be wrong with no template too."""
        names = ", ".join(dict.fromkeys(marker.strip() for marker in markers))
        templates = "".join(self._spec.chat_templates.values())
        fix: Words = ("Remove them with ", MAP, ".")
        own = (*self._spec.added_tokens, *PROMPT_ENDINGS)
        if is_text and all(marker in own or marker in templates for marker in markers):
            fix = ("Add ", Option("chat_template", "none"), " to take the text as it is.")
        message = f"The text already has a chat template's markers ({names}), "
        message += "and the template adds its own around them."
        return Remark("templated_text", message, fix)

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
def counted(name: str) -> Remark:
    """Counts a row under this name, and says nothing."""
    return Remark(name, "", counted_as=name)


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
