from dataclasses import dataclass, field

import pytest

from mixprep.storage.build_key import BuildKey, KeyInput, differences, options_of


@dataclass
class Options:
    size: int
    seed: int = 0
    columns: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)


def test_a_key_holds_the_defaults_so_that_one_can_change():
    @dataclass
    class Later(Options):
        seed: int = 1

    assert options_of(Options(4, columns=[]), "names") == {"size": 4, "seed": 0, "columns": []}
    old, new = (BuildKey(1, options_of(kind(4))) for kind in (Options, Later))
    assert differences(old, new) == ["seed was 0 and is now 1"]


def files(*entries):
    return BuildKey(1, inputs=[KeyInput("file", *entry.split("=")) for entry in entries])


def mixture(**sources):
    return BuildKey(1, inputs=[KeyInput("source", name, key) for name, key in sources.items()])


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        (files("b=2", "c=3"), files("a=1", "b=2", "c=3"), ["the file a is new"]),
        (files("a=1", "b=2"), files("b=2"), ["the file a is gone"]),
        (files("a=1", "b=2"), files("a=1", "b=9"), ["the file b has changed"]),
        (files("a=1", "b=2"), files("b=2", "a=1"), ["the files are in another order"]),
        (files("a=1"), files("a=1", "copy=1"), ["the file copy is new"]),
        (files("a=1"), files("moved=1"), []),
        (mixture(en=files("a=1")), mixture(de=files("b=2"), en=files("a=1")), ["the source de is new"]),
        (mixture(en=files("a=1")), mixture(en=files("a=1", "b=2")), ["in the source en, the file b is new"]),
        (BuildKey(1, {"f": [1]}), BuildKey(1, {"f": [True]}), ["f[0] was 1 and is now true"]),
        (BuildKey(1, {"seed": None}), BuildKey(1, {"seed": 3}), ["seed was unset and is now 3"]),
        (
            BuildKey(0),
            files("a=1"),
            ["another release of mixprep built it, by other rules (see CHANGELOG.md)"],
        ),
    ],
)
def test_differences_in_plain_words(old, new, phrases):
    assert differences(old, new) == phrases
    assert (old.rows_digest() == new.rows_digest()) == (not phrases)
    assert old.digest() != new.digest()
