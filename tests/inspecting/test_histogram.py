import numpy as np
import pytest

from mixprep.inspecting.lengths import choose_bins
from mixprep.inspecting.numbers import compact, percent


def test_every_row_is_in_one_bin_and_no_bin_straddles_the_limit():
    chance = np.random.default_rng(0)
    for _ in range(2000):
        values = chance.lognormal(chance.uniform(0, 9), chance.uniform(0, 2.5), chance.integers(1, 50))
        values, most = values.astype(np.int64), int(chance.integers(5, 80))
        limit = int(chance.integers(1, 2 * values.max() + 2)) if chance.random() < 0.7 else None
        bins = choose_bins(int(values.min()), int(np.median(values)), int(values.max()), most, limit)
        counts = bins.count(values)
        assert counts.sum() == len(values)
        assert (np.diff(bins.edges) > 0).all()
        assert len(counts) <= most + 2
        if limit:
            assert limit in bins.edges
            assert counts[bins.edges[:-1] >= limit].sum() == (values > limit).sum()


def test_even_lengths_show_no_false_peaks():
    counts = choose_bins(1, 66, 132, 50).count(np.arange(1, 133))
    assert set(counts) == {3}


def test_one_outlier_does_not_squeeze_the_rest_into_a_bar():
    values = np.array([*range(20, 400), 1_000_000])
    assert (choose_bins(20, 210, 1_000_000, 50).count(values) > 0).sum() > 10


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (1e-9, "<0.01%"),
        (0.004, "0.40%"),
        (0.25, "25.0%"),
        (0.9996, "99.96%"),
        (1 - 1e-9, ">99.99%"),
    ],
)
def test_only_none_and_all_read_as_such(share, text):
    assert percent(share) == text


def test_compact_numbers():
    assert [compact(value) for value in (0.25, 2500, 12_500, 3e6)] == ["0.25", "2,500", "12.5k", "3M"]
