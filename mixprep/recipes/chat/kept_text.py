"""What is stored beside a row's messages, so that a trainer which renders them itself gets our tokens."""

from dataclasses import replace
from typing import Any

from mixprep.dataset.kinds import RowKind
from mixprep.recipes.chat.conversation import Conversation, Refusal
from mixprep.recipes.chat.example import Example
from mixprep.recipes.chat.quoting import restored
from mixprep.recipes.chat.rendering import Printer

_NO_THINKING = {"enable_thinking": False}


def trainer_variables(example: Example, printer: Printer, kind: RowKind) -> tuple[dict[str, Any], bool]:
    """The template's variables for the row, and whether a trainer of TRL's then gets our ids and mask."""
    conversation = example.conversations[0]
    is_same = not example.cut and not any(text.controls is not None for text in example.texts)
    if example.joined:
        return {}, is_same
    renderer = printer.renderer(conversation)
    variables = renderer.variables | (renderer.date_variables or {})
    is_same &= renderer.date_variables is not None and not conversation.prefill
    is_same &= all(_is_printed_alike(printer, side) for side in example.conversations if side.quoted)
    if kind.has_answers and not kind.is_paired:
        is_same &= _has_usual_mask(example, kind)
    # An empty think block is masked. A trainer does so only where its generation prompt holds the block.
    if all(_starts_with_empty_think(example, side) for side in range(len(example.texts))):
        if not kind.has_one_loss and _prompt_can_hold_block(example, printer):
            variables |= _NO_THINKING
        else:
            is_same = False
    return restored(variables, conversation.quoted), is_same


def _is_printed_alike(printer: Printer, hidden: Conversation) -> bool:
    """Whether the template does nothing about the tokens that the row quotes."""
    shown = replace(hidden, messages=restored(hidden.messages, hidden.quoted))
    try:
        return bool(restored(printer.text(hidden), hidden.quoted) == printer.text(shown))
    except Refusal:
        return False


def _has_usual_mask(example: Example, kind: RowKind) -> bool:
    """For SFT, a trainer masks all but the assistant's turns. For KTO, it masks only the prompt."""
    [conversation], [text] = example.conversations, example.texts
    if conversation.untrained_parts:
        return False
    if not kind.has_one_loss:
        return len(text.spans) == 1 and conversation.answer_start not in conversation.untrained
    turns = replace(conversation, untrained=frozenset()).answers()
    return text.spans == [(0, len(text.text))] or (
        conversation.untrained.isdisjoint(turns) and len(text.spans) == len(example.rendered[0].turns)
    )


def _starts_with_empty_think(example: Example, side: int) -> bool:
    start, blocks = example.conversations[side].answer_start, example.rendered[side].omissions.empty_think
    return bool(blocks) if start is None else start in blocks


def _prompt_can_hold_block(example: Example, printer: Printer) -> bool:
    sides = [replace(side, variables=side.variables | _NO_THINKING) for side in example.conversations]
    prompt = replace(sides[0], messages=sides[0].messages[: sides[0].answer_start])
    try:
        asked = restored(printer.renderer(prompt)(prompt, True)[1], prompt.quoted)
        texts = [restored(printer.text(side), side.quoted) for side in sides]
    except Refusal:
        return False
    return all(
        text == ours.text and asked == text[: ours.spans[0][0]]
        for text, ours in zip(texts, example.texts, strict=True)
    )
