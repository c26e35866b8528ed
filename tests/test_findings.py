import json
import logging
import pickle

import pytest

from mixprep import DataError, OptionError, mix
from mixprep.findings import Option, about, collected, note, warn, warnings_in
from tests.factories import make_dataset, write_jsonl


def test_one_finding_reads_as_a_flag_or_as_a_key_and_leaves_the_users_text():
    words = ("the cell '--max-length 3' is bad. Add ", Option("on_error", "skip"), ".")
    with collected() as found:
        warn("bad", *words)
        with about(source="web", in_config=True):
            warn("bad", *words, count=2)
    assert warnings_in(found) == [
        "the cell '--max-length 3' is bad. Add --on-error skip.",
        "source 'web': the cell '--max-length 3' is bad. Add on_error: skip.",
    ]
    summary = found[1].summary()
    assert [summary[key] for key in ("code", "source", "count", "option")] == ["bad", "web", 2, "on_error"]


def test_an_error_is_worded_alike_and_survives_a_worker():
    with pytest.raises(DataError) as raised, about("index", in_config=True):
        raise DataError("Give ", Option("keep_text", True), ".")
    assert (
        str(raised.value) == str(pickle.loads(pickle.dumps(raised.value))) == "index: Give keep_text: true."
    )


def test_hidden_findings_go_no_further(caplog):
    with collected() as outer, collected(shown=False) as inner:
        warn("quiet", "Hush.")
    assert (outer, len(inner), caplog.text) == ([], 1, "")


def test_a_repeated_note_is_logged_for_a_few_and_collected_for_all(caplog):
    caplog.set_level("INFO", "mixprep")
    with collected() as found:
        for number in range(8):
            with about(source=str(number)):
                note("same", "Alike.")
    assert len(found) == 8 and caplog.text.count("Alike.") == 5 and "3 notes like" in caplog.text


def test_json_has_the_findings_and_a_run_that_is_up_to_date_gives_them_again(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}, {"text": "b" * 50}])
    first, again = (tokenize(path, "--max-length", 9, "--overlong", "drop").json for _ in range(2))
    [dropped] = [finding for finding in first["findings"] if finding["level"] == "warning"]
    assert [dropped[key] for key in ("code", "count", "option")] == ["many_dropped", 1, "max_length"]
    assert first["warnings"] == [dropped["message"]] and "Raise --max-length" in dropped["message"]
    assert not again["changed"] and again["findings"] == first["findings"]


def test_json_has_the_error_as_a_finding(cli, tiny, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}, {"text": 5}])
    (tmp_path / "c.json").write_text(json.dumps({"tokenizer": str(tiny), "sources": ["in.jsonl"]}))
    error = cli("mix", tmp_path / "c.json", "--dry-run", "--json", status=1).json["findings"][-1]
    assert [error[key] for key in ("level", "source", "option")] == ["error", "in", "on_error"]
    assert "add on_error: skip" in error["message"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("index: {strategy: pack, batch_size: 2}", "line 2: index.strategy: .* such as pack_length: 2048"),
        ("index: {seed: 1}", "line 2: index: .* as batch_size, for rows or packs, or as batch_tokens"),
        ("sample_files: 3", "line 2: sample_files: sample_files is 3, which is no share"),
    ],
)
def test_an_options_own_check_names_keys_in_a_config(tmp_path, keys, message):
    (tmp_path / "c.yaml").write_text(f"seed: 1\n{keys}\nsources: [in.jsonl]\n")
    with pytest.raises(OptionError, match=message) as raised:
        mix(tmp_path / "c.yaml", tmp_path / "out")
    assert raised.value.finding.summary()["option"]


def test_what_inspect_warns_of_is_a_finding(cli, tmp_path):
    # Every id is 1, so the long rows repeat themselves. The factory stores no lines.
    path = make_dataset(tmp_path / "data", [40, 3, 40], size=2, prompt=1)
    cli("index", path, "--batch-size", 1)
    next((path / "index/default/train").iterdir()).unlink()
    for flags, expected in [
        ([], [("looping", 2), ("unusable_index", None)]),
        (["--row", 1], [("unknown_origins", 1)]),
    ]:
        found = cli("inspect", path, *flags, "--json").json
        assert [(each["code"], each["count"]) for each in found["findings"]] == expected
        assert found["warnings"] == [each["message"] for each in found["findings"]]


@pytest.mark.parametrize(
    ("value", "arguments"),
    [
        (True, ["--a-b"]),
        (False, ["--no-a-b"]),
        (0, ["--a-b", "0"]),
        ("x y", ["--a-b", "x y"]),
        ("-x", ["--a-b=-x"]),
        (("x", "y"), ["--a-b", "x", "y"]),
    ],
)
def test_an_option_on_a_command_line(value, arguments):
    assert Option("a_b", value).as_arguments() == arguments


@pytest.mark.parametrize("disabled", [False, True], ids=["logged", "logger disabled"])
def test_no_warnings_sees_what_an_index_that_is_up_to_date_warned_of(tiny, tmp_path, monkeypatch, disabled):
    many = write_jsonl(tmp_path / "many.jsonl", [{"text": f"row {n}"} for n in range(20)])
    last = write_jsonl(tmp_path / "last.jsonl", [{"text": "in the tail"}])
    config = {"tokenizer": str(tiny), "sources": [many, last], "shuffle": False, "index": {"batch_size": 10}}
    monkeypatch.setattr(logging.getLogger("mixprep"), "disabled", disabled)
    assert "is in no step" in mix(config, tmp_path / "out")["warnings"][0]
    with pytest.raises(DataError, match=r"no_warnings is set.*is in no step.*tail: keep"):
        mix(config | {"expect": {"no_warnings": True}}, tmp_path / "out")
