import pytest

from mixprep.inputs.rows import RawRows
from mixprep.tokenizing.keys import row_keys

TURN = {"role": "user", "content": "é", "weight": 1}


def keys_of(*rows):
    return row_keys(RawRows.of(list(rows)), ["text", "messages"]).tolist()


def test_keys_are_those_that_datasets_store():
    assert keys_of({"text": "a"}, {"messages": [TURN]}) == [17232361764818961771, 10789663718639901509]


@pytest.mark.parametrize(
    "turn", [TURN | {"weight": 1.0}, TURN | {"name": None}, dict(reversed(TURN.items()))]
)
def test_what_parquet_does_to_an_object_changes_no_key(turn):
    assert keys_of({"messages": [turn]}) == keys_of({"messages": [TURN]})


def test_numbers_of_any_size_tell_rows_apart():
    numbers = [0.5, 1, -(2**63), 2**64, 2**64 + 1, -(2**70)]
    assert len(set(keys_of(*({"messages": [TURN | {"weight": n}]} for n in numbers)))) == len(numbers)


def test_a_whole_number_of_any_size_is_the_same_as_a_float():
    for number in (sign * (2**power - less) for power in range(53) for less in (0, 1) for sign in (1, -1)):
        whole, decimal = keys_of(*({"messages": [TURN | {"weight": n}]} for n in (number, float(number))))
        assert whole == decimal, number
