from itertools import pairwise

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from mixprep.dataset.columns import hash_ids
from mixprep.ragged import offsets_of


@pytest.mark.parametrize("seed", range(20))
def test_a_row_has_the_hash_of_its_own_ids_and_mask_wherever_it_lies(seed):
    random = np.random.default_rng(seed)
    offsets = offsets_of(random.choice([0, 0, 1, 900, 1 << 15, 1 << 16, 70_000], seed)).tolist()
    ids, untrained = random.integers(0, 1 << 16, offsets[-1], np.uint16), random.random(offsets[-1]) < 0.5
    for mask, values in ((None, ids), (untrained, ids + untrained * (1 << 31))):
        expected = [xxh3_64_intdigest(values[a:b].astype("<u4").tobytes()) for a, b in pairwise(offsets)]
        assert hash_ids(ids, offsets, mask) == expected
