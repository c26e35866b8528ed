"""Exact duplicates, near-duplicates and the holdout, on arrays."""

from fractions import Fraction

import numpy as np
import pytest

from mixprep.filtering import duplicates, near_duplicates
from mixprep.filtering.duplicates import find_copies
from mixprep.filtering.holdout import choose_held_out, with_related_rows
from mixprep.filtering.near_duplicates import Banding, Parts, band_keys, confirm, find_candidates, shingles_of
from mixprep.hashing import scramble
from mixprep.ragged import Ragged


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(duplicates, "_CHUNK", 7)


def test_each_copy_points_to_the_first_that_counts(small_chunks):
    chance = np.random.default_rng(0)
    hashes, considered = chance.integers(0, 60, 200).astype(np.uint64), chance.random(200) < 0.7
    first, expected = {}, []
    for row in np.flatnonzero(considered).tolist():
        if first.setdefault(hashes[row], row) != row:
            expected.append((row, first[hashes[row]]))
    assert list(zip(*find_copies(hashes, considered), strict=True)) == expected


def test_a_larger_holdout_adds_rows_and_the_order_plays_no_part(small_chunks):
    groups, usable = np.arange(1, 101, dtype=np.uint64), np.arange(100) % 4 > 0
    few, many = (choose_held_out(groups, usable, count) for count in (5, 30))
    assert (few.sum(), many.sum()) == (5, 30) and not (few & ~many).any() and not (many & ~usable).any()
    assert choose_held_out(groups[::-1], usable[::-1], 5).tolist() == few[::-1].tolist()


def test_equal_rows_and_groups_follow_however_far():
    contents, groups = np.array([[1, 2, 2, 3, 3, 4, 1], [7, 7, 8, 8, 9, 6, 6]], np.uint64)
    held, usable = np.arange(7) == 0, np.arange(7) != 6
    assert np.flatnonzero(with_related_rows(held, usable, [contents, groups])).tolist() == [0, 1, 2, 3, 4]


def near(documents, threshold, on_compare=lambda: None):
    shingles = shingles_of(
        Ragged.from_arrays([scramble(np.array(d, np.uint64)) for d in documents], np.uint64)
    )
    banding = Banding.for_threshold(threshold)
    candidates = find_candidates(
        band_keys(shingles, banding).__getitem__, banding.bands, shingles.lengths > 0
    )
    sets = [np.unique(shingles[document]) for document in candidates.documents]

    def parts_of(candidate):
        on_compare()
        return Parts([sets[candidate]])

    return confirm(candidates, parts_of, threshold, 0)


def similarity(first, second):
    one, other = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (first, second))
    return Fraction(len(one & other), len(one | other))


@pytest.mark.parametrize("threshold", [Fraction(4, 5), Fraction(1, 2), Fraction(19, 20)])
def test_planted_pairs_are_found_and_nothing_below_the_threshold_goes(threshold):
    chance, documents = np.random.default_rng(1), []
    for _ in range(1000):
        words = chance.integers(1, 1 << 40, chance.integers(60, 400))
        edited = words.copy()
        edited[chance.integers(0, len(words), chance.integers(1, 14))] = chance.integers(1, 1 << 40)
        documents += [words.tolist(), edited.tolist()]
    found = near(documents, threshold)
    alike = {n for n in range(1, 2000, 2) if similarity(documents[n - 1], documents[n]) >= threshold}
    assert set(found.documents.tolist()) <= alike and (found.originals == found.documents - 1).all()
    assert len(found.documents) >= 0.99 * len(alike) > 40


def test_a_chain_of_small_changes_does_not_collapse():
    documents = [list(range(start, start + 104)) for start in range(1, 200, 4)]
    found = near(documents, Fraction(4, 5))
    kept = sorted(set(range(50)) - set(found.documents.tolist()))
    assert kept == list(range(0, 50, 3))
    for document, original, measured in zip(*vars(found).values(), strict=True):
        assert original in kept
        assert measured == pytest.approx(float(similarity(documents[document], documents[original])))


def test_shared_boilerplate_drops_nothing_hides_nothing_and_takes_bounded_work():
    boilerplate = list(range(1, 100))
    documents = [boilerplate + list(range(100 * n, 100 * n + 20)) for n in range(1, 1501)]
    comparisons = []
    found = near([*documents, [*documents[0], 7]], Fraction(4, 5), lambda: comparisons.append(1))
    assert (found.documents.tolist(), found.originals.tolist()) == ([1500], [0])
    assert len(comparisons) <= 17 * 1501


def test_signatures_do_not_depend_on_the_neighbours(monkeypatch):
    chance, banding = np.random.default_rng(2), Banding(4, 3)
    rows = [chance.integers(0, 1 << 60, size).astype(np.uint64) for size in (1, 50, 16, 1, 1, 200, 3)]
    alone = np.hstack([band_keys(Ragged.from_arrays([row], np.uint64), banding) for row in rows])
    monkeypatch.setattr(near_duplicates, "_BLOCK", 17)
    assert (band_keys(Ragged.from_arrays(rows, np.uint64), banding) == alone).all()
