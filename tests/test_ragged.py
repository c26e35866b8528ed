import numpy as np
import pytest

from mixprep.ragged import Ragged, sparse_positions, to_binary


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
def test_sparse_positions_equal_flatnonzero_at_any_length(share):
    draw = np.random.default_rng(0)
    for length in [*range(20), 1000, 1003]:
        mask = draw.random(length) < share
        assert sparse_positions(mask).tolist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("rows", [[], [[]], [[1, 2**32 - 1], [], [3]], [list(range(n)) for n in range(300)]])
def test_rows_from_buffers_are_counted_in_values_and_not_in_bytes(rows):
    joined = Ragged.from_buffers((np.array(row, np.uint32) for row in rows), np.uint32)
    assert [joined[row].tolist() for row in range(len(joined))] == rows


@pytest.mark.parametrize("items", [[], [b""], [b"a", b"", "é".encode() * 999]])
def test_a_binary_array_is_made_from_an_iterator(items):
    array = to_binary(iter(items))
    array.validate(full=True)
    assert array.to_pylist() == items
