"""The forms in which public datasets write conversations, as one table of names.

To read a new form, add its names here. docs/chat.md shows this table, and a test keeps the two equal.
All names are in lower case. Where a row has several names for one thing, the first in the table is read.
"""

import re
from collections.abc import Mapping
from typing import Any

from mixprep.inputs.options import fold

Names = Mapping[str, tuple[str, ...]]
"""For each meaning, the names that datasets give it."""


def _names(table: Mapping[str, str]) -> Names:
    return {meaning: tuple(names.split()) for meaning, names in table.items()}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FINISH_REASONS = "finish_reason stop_reason finishreason stopreason done_reason"
COLUMNS = _names(
    {
        "conversation": "messages conversations conversation contents",
        "question": "instruction prompt question query problem inputs request",
        "context": "input context",
        "history": "history",
        "system": "system system_prompt system_instruction systeminstruction",
        "tools": "tools functions",
        "variables": "chat_template_kwargs",
        "variable": "enable_thinking reasoning_effort",
        "answer": "output completion response solution answer canonical_solution answers targets",
        "reasoning": "reasoning_content reasoning thinking",
        "weights": "message_loss_mask",
        "finish_reason": _FINISH_REASONS,
        "chosen": "chosen chosen_messages chosen_response preferred_output",
        "rejected": "rejected rejected_messages rejected_response non_preferred_output",
        "label": "label kto_tag",
        "media": "images image audios audio videos video",
    }
)
MESSAGE_KEYS = _names(
    {
        "role": "role from",
        "content": "content value parts text",
        "reasoning": "reasoning_content thinking reasoning",
        "calls": "tool_calls function_call function_calls",
        "tools": "tools functions",
        "weight": "weight loss loss_weight loss_scale loss_mask step_loss_mask train training trainable",
        "masked": "masked",
        "finish_reason": _FINISH_REASONS,
    }
)
SPEAKERS = _names(
    {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai",
        "function_call": "function_call tool_call",
        "tool": "tool observation function function_response tool_response tool_result ipython environment",
    }
)
PARTS = _names(
    {
        "text": "text input_text output_text refusal",
        "reasoning": "thinking reasoning reasoningcontent redacted_thinking",
        "call": "tool_call tool_use function_call functioncall tooluse",
        "result": "tool_result function_call_output functionresponse toolresult",
    }
)
TOOL_KEYS = _names(
    {
        "id": "id tool_call_id call_id tool_use_id tooluseid",
        "arguments": "arguments input args parameters",
        "result": "content output response value",
        "schema": "input_schema inputschema",
        "definitions": "functiondeclarations function_declarations toolspec",
    }
)
FORMS: Mapping[str, Names] = {
    "column": COLUMNS,
    "message key": MESSAGE_KEYS,
    "speaker": SPEAKERS,
    "part": PARTS,
    "tool key": TOOL_KEYS,
}

AMBIGUOUS_COLUMNS = _words("contents query problem inputs request context solution answers targets")
"""Names that corpora of plain text use for other things. A `text` column outranks them."""
SWITCHES = ("on", "off", "low", "medium", "high")
"""What a column called `reasoning` holds when it is a setting, and no reasoning."""
METADATA = _words(
    "id uuid url index type timestamp created_at create_time model status signature cache_control is_error "
    "parallel_tool_calls stream store attention_mask object created usage stop_sequence annotations "
    "citations logprobs thoughtsignature thought_signature encrypted_content temperature top_p top_k seed "
    "max_tokens max_completion_tokens max_output_tokens stop generationconfig inferenceconfig modelid "
    "tool_choice"
)
"""Columns and keys that can't change what is trained, and so get no warning for being unread."""

TOKEN_MASKS = ("labels", "loss_mask", "assistant_masks", "completion_mask")
"""The columns that say which of a row's `input_ids` are trained."""
_CUT_OFF = _words(
    "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete content_filter"
)
_MEDIA_WORDS = _words(
    "image images img imgs picture pictures photo photos screenshot audio audios video videos"
)
_FILE_WORDS = _words("path paths file files filename filepath name url urls uri bytes data base b input")

# A column with a name that is not in the table is never read unasked. Its words say whether to warn of it.
TELLING_WORDS = _names(
    {
        "context": "context contexts passage passages document documents article schema choices"
        " options option story paragraph paragraphs evidence support background knowledge table snippet",
        "system": "system sys instructions",
        "reasoning": "reasoning thinking thought thoughts cot rationale explanation",
        "tools": "tools functions",
        "calls": "calls",
        "history": "history",
        "rejected": "rejected reject dispreferred negative bad wrong incorrect worse loser",
    }
)
"""For each role, the words that suggest it, as in `sql_context`."""
DESCRIBING_WORDS = _words(
    "id ids url model score rating length len count source type name title effort mode language format "
    "path file hash version fingerprint date budget tokens"
)
"""A name that ends with one of these only describes what it suggests, as `rejected_model` does."""
LOSS_WORDS = _words("train trainable learn loss mask masks weight weights")
"""A list of numbers with one of these words in its name may say which messages to train."""
VERDICT_WORDS = LOSS_WORDS | _words(
    "label correct correctness incorrect keep skip good bad valid reward desirable accepted approved "
    "chosen rejected preferred verified passed success resolved verdict judgement judgment feedback thumbs"
)
"""A flag with one of these words in its name may say whether to train the row."""
FLAG_WORDS = VERDICT_WORDS | _words("is tag")
"""0 and 1 are flags only in a column with one of these words, since they also start every numbering."""
ANSWER_WORDS = _words(
    "answer answers response responses solution solutions output outputs completion completions "
    "reply replies target generation generations"
)
"""A column with one of these words in its name may hold an answer."""

_FLAGS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
VERDICTS = dict.fromkeys(_words("good correct desirable chosen accepted thumbs_up"), True)
VERDICTS |= dict.fromkeys(_words("bad incorrect undesirable rejected wrong thumbs_down"), False)
"""Words that make a column a flag, whatever its name."""
_LABELS = VERDICTS | {"yes": True, "pass": True, "no": False, "fail": False, "-1": False}


def columns_for(*meanings: str) -> tuple[str, ...]:
    return tuple(name for meaning in meanings for name in COLUMNS[meaning])


def meanings(names: Names) -> dict[str, str]:
    """The meaning of each name."""
    return {name: meaning for meaning, spellings in names.items() for name in spellings}


def words_of(name: str) -> list[str]:
    """The words of `sql_context` or `sqlContext`, in lower case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


def as_flag(value: Any) -> bool | None:
    """True or False for a boolean, 0, 1 or their spelling as text, and None for any other value."""
    return _FLAGS.get(fold(str(value))) if isinstance(value, int | float | str) else None


def as_label(value: Any) -> bool | None:
    """As `as_flag`, but a verdict on an answer may also be a word such as `bad`, or -1."""
    return _LABELS.get(fold(str(value)), as_flag(value)) if isinstance(value, int | str) else as_flag(value)


def is_cut_off(finish_reason: Any) -> bool:
    """Whether an API says so of an answer that it stopped before the model had finished."""
    return isinstance(finish_reason, str) and fold(finish_reason) in _CUT_OFF


def is_media_name(name: str) -> bool:
    """True for `image`, `image_path` and `audio_2`, and false for `image_caption`."""
    words = set(words_of(name))
    return not words.isdisjoint(_MEDIA_WORDS) and words <= _MEDIA_WORDS | _FILE_WORDS


def has_value(value: Any) -> bool:
    """False and 0 are values. Null and empty texts, lists and objects are not."""
    return value is not None and value not in ("", "[]", "{}", [], {})


def looks_like_messages(value: Any) -> bool:
    """Whether `value` is a message or a list that starts with one, in any spelling of the table."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    keys = {fold(str(key)) for key, item in first.items() if item is not None}
    if not keys.isdisjoint(MESSAGE_KEYS["role"]):
        return not keys.isdisjoint(MESSAGE_KEYS["content"] + MESSAGE_KEYS["calls"])
    is_exchange = not keys.isdisjoint(SPEAKERS["user"]) and not keys.isdisjoint(SPEAKERS["assistant"])
    return is_exchange and keys <= meanings(SPEAKERS).keys()
