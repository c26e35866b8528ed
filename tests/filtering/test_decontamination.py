import random
from fractions import Fraction

import numpy as np
import pytest

from mixprep.filtering.decontamination import Item, ItemIndex
from mixprep.filtering.words import split_words

PREAMBLE = "please answer the following question with care and show all of your work"


def index_of(texts, n=8, overlap=Fraction(1, 2)):
    return ItemIndex([Item(text, row) for row, text in enumerate(texts)], n, overlap)


def matching(index, *documents):
    return index.match(split_words(documents)).documents.tolist()


def made_up(name, words):
    return " ".join(f"{name}x{word}" for word in range(words))


def covered(item, document, n):
    """Tulu 3's rule, word by word."""
    n = min(n, len(item))
    grams = {tuple(document[at : at + n]) for at in range(len(document))}
    starts = [at for at in range(len(item) - n + 1) if tuple(item[at : at + n]) in grams]
    return len({at + shift for at in starts for shift in range(n)})


@pytest.mark.parametrize(("n", "overlap"), [(5, Fraction(1, 2)), (6, Fraction(0)), (3, Fraction(9, 10))])
def test_matches_are_those_of_the_rule_written_out(n, overlap):
    chance = random.Random(n)
    items = [chance.choices("abcdef", k=chance.choice([0, 2, *range(13, 30)])) for _ in range(30)]
    documents = []
    for _ in range(200):
        edited = [word if chance.random() < 0.9 else "x" for word in chance.choice(items)]
        documents.append(chance.choices("abcdef", k=chance.randint(0, 9)) + edited[chance.randint(0, 9) :])
    index = index_of([" ".join(item) for item in items], n, overlap)
    found = index.match(split_words([" ".join(document) for document in documents]))
    usable = [item for item in items if len(item) >= min(4, n)]
    best = [max(Fraction(covered(item, each, n), len(item)) for item in usable) for each in documents]
    assert found.documents.tolist() == [number for number, share in enumerate(best) if share > overlap]
    assert 20 < len(found.documents) < 190
    for document, item, count in zip(found.documents, found.items, found.covered, strict=True):
        assert count == covered(items[item], documents[document], n) == best[document] * len(items[item])


@pytest.mark.parametrize("rows", [4, 12, 100])
@pytest.mark.parametrize(
    "form", [f"{PREAMBLE} {{}}", f"{{}} {PREAMBLE}", f"{PREAMBLE} {{}} {made_up('end', 30)}"]
)
def test_an_instruction_counts_neither_as_covered_nor_in_the_length(rows, form):
    bodies = [made_up(f"q{row}", 14) for row in range(rows)]
    index, padding = index_of([form.format(body) for body in bodies]), made_up("pad", 50)
    start = " ".join(bodies[2].split()[:7])
    documents = [
        form.format("something else"),
        form.format(start),
        f"{padding} {bodies[2]}",
        form.format(bodies[3]),
    ]
    found = index.match(split_words(documents))
    assert (found.documents.tolist(), index.item_of[found.items].tolist()) == ([2, 3], [2, 3])
    assert found.covered.tolist() == [14, 14]


def test_a_short_question_is_found_with_its_instruction_or_alone():
    questions = [
        f"what is the capital of place{row}" if row % 2 else made_up(f"q{row}", 6) for row in range(40)
    ]
    index = index_of([f"{PREAMBLE} {question}" for question in questions])
    padding = made_up("pad", 50)
    leaks = [f"{padding} {PREAMBLE} {questions[1]}", questions[1], questions[2]]
    innocent = [f"{PREAMBLE} what is the capital of Peru", f"{padding} {questions[1]}", PREAMBLE]
    assert matching(index, *leaks, *innocent) == [0, 1, 2]


def test_items_made_of_common_pieces_are_found_whole():
    def item(first, second):
        return f"{made_up(f'a{first}', 9)} {made_up('middle', 9)} {made_up(f'b{second}', 9)}"

    index = index_of([item(a, b) for a in range(12) for b in range(12) if (a, b) != (3, 4)])
    assert matching(index, item(3, 4), item(4, 3)) == [1]


def test_a_set_that_lists_each_row_many_times_has_no_instruction():
    questions = [made_up(f"q{row}", 20) for row in range(5)]
    assert matching(index_of(questions * 32), "other", " ".join(questions[1].split()[:12])) == [1]


def test_a_short_item_needs_most_of_a_message_or_a_companion_beside_it():
    question, padding = "which of these is a metal", made_up("pad", 60)
    index = ItemIndex([Item(question, 0, [["tin", "oak wood", "salt"], ["it is tin"]])], 8, Fraction(1, 2))
    leaks = [
        f"quick {question}",
        f"{padding} {question} A tin B oak wood C salt",
        f"{question} it is tin {padding}",
    ]
    innocent = [
        f"{padding} {question}",
        f"{question} salt {padding}",
        f"{question} {padding} tin oak wood salt",
    ]
    assert matching(index, *leaks, *innocent) == [0, 1, 2]
    chat = split_words([padding, question, padding])
    assert index.match(chat, np.array([0, 3])).documents.tolist() == [0]
