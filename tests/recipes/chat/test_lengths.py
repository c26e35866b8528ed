import pytest

from mixprep.errors import OptionError
from tests.recipes.chat.samples import assistant, chatml, system, user

SHORT = {"prompt": "Hi", "completion": "Yes"}
LONG_PROMPT = {"prompt": " word" * 200, "completion": "Yes"}
LONG_ANSWER = {"prompt": "Hi", "completion": "Yes" + " word" * 200}


def test_overlong_rows_are_dropped_by_default(prepare):
    made = prepare([LONG_PROMPT, SHORT, LONG_ANSWER], template=chatml(), max_length=32)
    assert (made.prepared.kept.tolist(), made.prepared.dropped) == ([1], {"overlong": 2})


def test_truncation_drops_a_row_with_nothing_left_to_train(prepare):
    made = prepare([LONG_PROMPT, SHORT, LONG_ANSWER], template=chatml(), max_length=32, overlong="truncate")
    assert made.prepared.dropped == {"nothing_to_train": 1}
    assert made.prepared.counts == {"truncated": 1, "lost_end_marker": 1}
    assert made.column("length")[1] == 32
    assert made.trained[1][0].startswith("Yes word")


def test_the_limit_is_inclusive_and_a_cut_after_the_end_marker_loses_none(prepare):
    [length] = prepare([SHORT]).column("length")
    assert prepare([SHORT], max_length=length).column("length") == [length]
    assert prepare([SHORT], max_length=length - 1, overlong="truncate").prepared.counts == {"truncated": 1}


def test_dropping_the_oldest_turns_keeps_the_system_message_and_all_that_fits(prepare):
    turns = [say for n in range(9) for say in (user(f"Ask {n}?"), assistant(f"Say {n}.", weight=n % 2))]
    endings = [{"messages": [system("Be kind."), *turns[start:]]} for start in range(0, 16, 2)]
    whole = prepare(endings)
    for row, length in enumerate(whole.column("length")):
        made = prepare(endings[:1], max_length=length + 1, overlong="drop-oldest-turns")
        assert made.column("labels") == [whole.column("labels")[row]]
        assert made.prepared.counts == ({"truncated": 1} if row else {})
    made = prepare([endings[0], LONG_ANSWER], max_length=20, overlong="drop-oldest-turns")
    assert made.prepared.dropped == {"overlong": 2}


def test_conversations_are_never_split(prepare):
    with pytest.raises(OptionError, match="can't be split"):
        prepare([SHORT], max_length=8, overlong="split")
