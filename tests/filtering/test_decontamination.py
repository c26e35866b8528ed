import random
from fractions import Fraction

import pytest

from mixprep.filtering.decontamination import ItemIndex
from mixprep.filtering.words import split_words


def covered(item, document, n):
    """Tulu 3's rule, word by word."""
    n = min(n, len(item))
    grams = {tuple(document[at : at + n]) for at in range(len(document))}
    starts = [at for at in range(len(item) - n + 1) if tuple(item[at : at + n]) in grams]
    return len({at + shift for at in starts for shift in range(n)})


@pytest.mark.parametrize(("n", "overlap"), [(5, Fraction(1, 2)), (6, Fraction(0)), (3, Fraction(9, 10))])
def test_matches_are_those_of_the_rule_written_out(n, overlap):
    chance = random.Random(n)
    items = [chance.choices("abcdef", k=chance.randint(0, 25)) for _ in range(30)]
    documents = []
    for _ in range(200):
        edited = [word if chance.random() < 0.9 else "x" for word in chance.choice(items)]
        documents.append(chance.choices("abcdef", k=chance.randint(0, 9)) + edited[chance.randint(0, 9) :])
    index = ItemIndex(split_words([" ".join(item) for item in items]), n, overlap)
    found = index.match(split_words([" ".join(document) for document in documents]))
    usable = [item for item in items if len(item) >= min(4, n)]
    best = [max(Fraction(covered(item, each, n), len(item)) for item in usable) for each in documents]
    assert found.documents.tolist() == [number for number, share in enumerate(best) if share > overlap]
    assert 20 < len(found.documents) < 190
    for document, item, count in zip(found.documents, found.items, found.covered, strict=True):
        assert count == covered(items[item], documents[document], n) == best[document] * len(items[item])


def test_boilerplate_alone_is_no_match_and_counts_towards_one():
    preamble = "please answer the following question with care and show all of your work"
    bodies = [" ".join(f"w{item}x{word}" for word in range(20)) for item in range(100)]
    index = ItemIndex(split_words([f"{preamble} {body}" for body in bodies]), 8, Fraction(1, 2))
    start = " ".join(bodies[77].split()[:5])
    found = index.match(split_words([f"{preamble} something else", f"{preamble} {start}", start]))
    assert (found.documents.tolist(), found.items.tolist(), found.covered.tolist()) == ([1], [77], [18])
    assert not index.mostly_boilerplate.any()


def test_items_that_are_mostly_boilerplate_are_known():
    preamble = "please answer the following question with care and show all of your work"
    index = ItemIndex(split_words([f"{preamble} item {n}" for n in range(100)]), 8, Fraction(1, 2))
    found = index.match(split_words([preamble, f"{preamble} item 99"]))
    assert index.mostly_boilerplate.all()
    assert (found.documents.tolist(), found.items[1]) == ([0, 1], 99)
