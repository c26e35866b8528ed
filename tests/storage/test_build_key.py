from dataclasses import dataclass, field

import pytest
from mixprep.storage.up_to_date import differences, settings_of


@dataclass
class Options:
    size: int
    seed: int = 0
    columns: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)


@dataclass
class LaterOptions(Options):
    align: int = 8


def test_a_new_option_at_its_default_changes_no_request():
    assert settings_of(Options(4)) == settings_of(LaterOptions(4, columns=[])) == {"size": 4}
    assert settings_of(LaterOptions(4, align=16, columns=("a",)), "size") == {"columns": ["a"], "align": 16}
    assert settings_of(LaterOptions(4), always=["seed"]) == {"size": 4, "seed": 0}


def mixture(*names):
    return {"sources": {name: {"rows": 5} for name in names}, "source_order": list(names)}


def inputs(*hashes):
    return {f"input {number}": f"train, jsonl, {each}" for number, each in enumerate(hashes, 1)}


NAMES = {"1": "a.jsonl", "2": "b.jsonl", "3": "c.jsonl", "edited": "b.jsonl"}


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        (mixture("en"), mixture("de", "en"), ["the source de is new"]),
        (mixture("de", "en"), mixture("en"), ["the source de is gone"]),
        (mixture("de", "en"), mixture("en", "de"), ["the sources are in another order"]),
        (inputs("2", "3"), inputs("1", "2", "3"), ["the file a.jsonl is new"]),
        (inputs("1", "2"), inputs("2"), ["the file a.jsonl is gone"]),
        (inputs("1", "2"), inputs("1", "edited"), ["input 2 has changed (the file b.jsonl)"]),
        (inputs("1", "2"), inputs("2", "1"), ["the files are in another order, or repeated otherwise"]),
        (
            {"sources": {"en": {"data": inputs("1")}}},
            {"sources": {"en": {"data": inputs("1", "2")}}},
            ["the file b.jsonl is new in the source en"],
        ),
        ({"keep_columns": []}, {}, []),
        ({}, {"seed": 3}, ["seed was unset and is now 3"]),
    ],
)
def test_differences_in_plain_words(old, new, phrases):
    assert differences(old, new, NAMES, NAMES) == phrases
