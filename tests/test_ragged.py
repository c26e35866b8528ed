import numpy as np
import pytest

from mixprep.ragged import sparse_positions


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
def test_sparse_positions_equal_flatnonzero_at_any_length(share):
    draw = np.random.default_rng(0)
    for length in [*range(20), 1000, 1003]:
        mask = draw.random(length) < share
        assert sparse_positions(mask).tolist() == np.flatnonzero(mask).tolist()
