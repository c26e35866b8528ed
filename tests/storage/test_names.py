"""What may name an input or an output."""

import io
import os

import pytest
from rich.text import Text

import mixprep
from mixprep.cli.display import make_console, print_table
from tests.factories import TEMPLATE, write_jsonl


class Place(os.PathLike):
    """It is no Path, and doesn't print as its path."""

    def __init__(self, path):
        self._path = str(path)

    def __fspath__(self):
        return self._path


def test_any_path_like_serves_every_public_function(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"text": "word " * number} for number in range(1, 9)])
    (tmp_path / "mix.yaml").write_text("sources: [{path: data}]")
    data, one = Place("data"), mixprep.RunOptions(workers=1)
    options = mixprep.TokenizeOptions(tokenizer=str(tiny))
    identity = mixprep.tokenize(Place("in.jsonl"), data, options)["identity"]
    assert not mixprep.tokenize([Place("in.jsonl")], data, options)["changed"]
    mixprep.index(data, mixprep.IndexOptions(batch_size=2))
    assert mixprep.inspect(data)["identity"] == mixprep.verify(data)["identity"] == identity
    assert len(mixprep.table(data)) == 8 and len(list(mixprep.Reader(data))) == 4
    assert mixprep.pull(data, Place("pulled"), one)["identity"] == identity
    assert mixprep.diff(data, Place("pulled"))["a"]["path"] == str(tmp_path / "data")
    mixed = mixprep.mix(Place("mix.yaml"), Place("mixed"), mixprep.MixOptions(cache_dir=Place("parts")))
    assert mixprep.mix({"sources": [{"path": data}]}, Place("again"))["identity"] == mixed["identity"]
    for path in (Place("mixed"), {"a": data}):
        assert len(next(iter(mixprep.OnlineReader(path, 2, history=Place("weights.jsonl"))))["rows"]) == 2
    assert mixprep.export(data, Place("exported"), run=one)["path"] == str(tmp_path / "exported")
    assert mixprep.push(data, "me/data", mixprep.PushOptions(dry_run=True, no_plots=True))["files"]
    mixprep.visualize(data, Place("plots"))
    mixprep.init(Place("starter"))
    made = {"data", "pulled", "mixed", "again", "exported", "plots", "starter", "weights.jsonl"}
    assert {path.name for path in tmp_path.iterdir()} - {"parts"} == made | {"in.jsonl", "mix.yaml"}


def test_any_path_like_serves_every_option_that_names_a_file(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Add them.", "completion": "It is 3."}])
    (tmp_path / "own.jinja").write_text("{{ tools | tojson }}" + TEMPLATE)
    (tmp_path / "tools.json").write_text('[{"name": "add", "parameters": {}}]')
    (tmp_path / "same.py").write_text("def row(row): return row")
    names = {
        "tokenizer": str(tiny),
        "chat_template": "own.jinja",
        "tools": "tools.json",
        "map": "same.py:row",
    }
    mixprep.tokenize("in.jsonl", "data", mixprep.TokenizeOptions(**names))
    places = {option: Place(name) for option, name in names.items()}
    assert not mixprep.tokenize("in.jsonl", "data", mixprep.TokenizeOptions(**places))["changed"]
    assert mixprep.verify("data", tokenizer=Place(tiny))["rows"] == 1
    assert mixprep.mix({"sources": ["in.jsonl"]}, "mixed", mixprep.MixOptions(tokenizer=Place(tiny)))[
        "changed"
    ]
    assert mixprep.FitOptions(predict=Place("other.csv")) == mixprep.FitOptions(predict="other.csv")


CODE, SPELLED = "\x1b]0;title\x07\x9b2J", r"\x1b]0;title\x07\x9b2J"


def test_no_command_sends_an_escape_code_in_a_name_to_the_terminal(cli, tiny, tmp_path, monkeypatch):
    folder = tmp_path / f"a{CODE}"
    monkeypatch.setenv("MIXPREP_CACHE", str(folder / "cache"))
    source, data = write_jsonl(folder / f"in{CODE}.jsonl", [{"text": "one"}, {"text": ""}]), folder / "data"
    config = write_jsonl(folder / "mix.json", [{"sources": [{"name": "a", "path": str(source)}]}])
    for words in (
        ["init", folder / "starter"],
        ["tokenize", source, "--tokenizer", tiny, "--out", data],
        ["mix", config, "--out", folder / "mixed"],
        ["index", data, "--batch-size", 1],
        ["inspect", data],
        ["inspect", data, "--row", 0],
        ["inspect", data, "--dropped"],
        ["verify", data],
        ["diff", data, data],
        ["export", data, "--out", folder / "exported", "--for", "axolotl", "--workers", 1],
        ["pull", data, "--out", folder / "pulled", "--workers", 1],
        ["cache"],
        ["verify", folder / "missing"],
    ):
        outcome = cli(*words, status=int(folder / "missing" in words))
        said = outcome.out + outcome.err
        assert SPELLED in said and not set(said) & set("\x1b\x07\x9b"), words


@pytest.mark.parametrize(
    "show",
    [
        lambda console: console.print(Text(CODE[:-4], "bold")),
        lambda console: print_table(console, [CODE], [[CODE]]),
    ],
)
def test_a_terminal_gets_the_console_s_own_codes_and_no_others(show, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    console = make_console()
    console.file = io.StringIO()
    show(console)
    assert "\x1b[1m" in console.file.getvalue() and "\x1b]" not in console.file.getvalue()
    assert r"\x1b]0;title" in console.file.getvalue()
