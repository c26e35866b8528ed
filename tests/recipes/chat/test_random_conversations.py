"""Seeded random conversations, on every stock template, with no option."""

import random
import re
from itertools import count

import pytest

from tests.recipes.chat.samples import assistant, call, result, user
from tests.recipes.chat.stock import SOURCES, STOCK

CONVERSATIONS = 8


def conversation(draw, markers, with_tools):
    """Its messages, and for each turn: whether to train it, and the words of its answer and its reasoning."""
    numbers, messages, turns = count(100), [], []

    def quoting():
        return f"Qa {' '.join(draw.choices(markers, k=draw.randrange(3)))} Qz"

    for _ in range(draw.randint(1, 3)):
        messages.append(user(quoting()))
        for is_call in [True] * (with_tools and draw.randrange(2)) + [False]:
            word, thought = f"say{next(numbers)}", f"think{next(numbers)}" if draw.random() < 0.6 else None
            message = assistant("", tool_calls=[call("brew", {"what": word})]) if is_call else assistant(word)
            flag = draw.choice([{}] * 6 + [{"weight": 0}, {"finish_reason": "length"}])
            messages.append(message | flag | ({"reasoning_content": thought} if thought else {}))
            turns.append((not flag, word, thought, len(messages)))
            messages += [result(quoting(), "brew")] * is_call
    return messages, turns


@pytest.mark.parametrize("name", STOCK)
def test_no_quote_is_a_token_and_each_sound_turn_is_trained_once(name, all_markers, prepare):
    (folder, tokenizer), source, draw = all_markers, SOURCES[name], random.Random(name)
    markers = ["<|im_end|>", *(token for token in tokenizer.added_tokens_encoder if token in source)]
    marker_ids = set(tokenizer.convert_tokens_to_ids(markers))
    drawn = [conversation(draw, markers, n % 2) for n in range(CONVERSATIONS)]
    made = prepare([{"messages": messages} for messages, _ in drawn], tokenizer=folder, template=source)

    for ids, text in zip(made.column("input_ids"), made.texts, strict=True):
        without_tokens = made.decode([0 if number in marker_ids else number for number in ids])
        assert re.findall("Qa .*? Qz", without_tokens) == re.findall("Qa .*? Qz", text) != []

    bad = {row.position for row in made.prepared.bad}
    assert all(position % 2 for position in bad), made.causes
    for position, (messages, turns) in enumerate(drawn):
        rows = [row for row, kept in zip(made.trained, made.prepared.kept, strict=True) if kept == position]
        trained = "".join(turn for row in rows for turn in row)
        assert "Qa" not in trained
        for is_sound, word, thought, end in turns if position not in bad else ():
            assert trained.count(word) == is_sound
            if thought:
                # Some templates never print reasoning.
                alone = prepare(
                    [{"messages": messages[:end]}], tokenizer=folder, template=source, train_on="assistant"
                )
                assert trained.count(thought) == (is_sound and thought in "".join(alone.texts))
