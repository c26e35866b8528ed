import random
import re

import pytest

from mixprep.filtering.words import ngrams, split_words


def words(text):
    return split_words([text])[0].tolist()


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("Don't  PANIC!\n", "don t panic"),
        ("ﬁne Straße ｆｕｌｌ", "fine strasse full"),
        ("cafe\u0301", "CAFÉ"),
        ("$1,000.50 snake_case", "1 000 50 snake case"),
        ("東京はTokyo", "東 京 は tokyo"),
        ("กขค", "ก ข ค"),
        ("half \ud83d pair", "half pair"),
    ],
)
def test_what_is_folded(text, same):
    assert words(text) == words(same) and len(words(text)) == len(same.split())


@pytest.mark.parametrize(("text", "other"), [("12", "13"), ("ab", "ba"), ("cafe", "café"), ("नमस्ते", "नमसते")])
def test_what_is_kept_apart(text, other):
    assert len(words(text)) == 1 and words(text) != words(other)


def test_symbols_are_words_where_asked_for():
    texts = ["2+3", "2 + 3", "2-3", "2<3", "C# 2 3", "C 2, 3."]
    found = [tuple(split_words(texts, symbols=True)[n].tolist()) for n in range(len(texts))]
    assert found[0] == found[1] and len(set(found)) == 5 and len(found[5]) == 3


def test_texts_of_any_length_give_the_words_of_a_regular_expression():
    chance = random.Random(0)
    pieces = ["a", "bc", "Z", "7", " ", " ", ", ", "\n", "é"]
    texts = ["".join(chance.choices(pieces, k=size)) for size in (0, 1, 5, 200_000, 0, 30, 70_000, 3)]
    found, hash_of = split_words(texts), {}
    for number, text in enumerate(texts):
        expected = re.findall(r"\w+", text.lower())
        for word, hashed in zip(expected, found[number].tolist(), strict=True):
            assert hash_of.setdefault(word, hashed) == hashed
    assert len(set(hash_of.values())) == len(hash_of)


def test_no_ngram_spans_two_texts():
    found = ngrams(split_words(["a b c d", "", "c d", "b c d"]), 3)
    assert found.lengths.tolist() == [2, 0, 0, 1]
    assert found[0][1] == found[3][0] != found[0][0]
