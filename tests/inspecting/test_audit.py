import json
import shutil

import numpy as np
import pytest

from mixprep import inspect
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.inspecting.audit import rows_with_doubled_marker
from mixprep.ragged import Ragged
from tests.factories import ROBERTA, SMOL, make_dataset, write_jsonl


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def mix(cli, folder, sources, **keys):
    (folder / "mix.json").write_text(json.dumps({"sources": sources, **keys}))
    cli("mix", folder / "mix.json", "--out", folder / "mix")
    return folder / "mix"


def test_the_summary_and_the_trained_share(cli, tmp_path):
    path = make_dataset(tmp_path / "data", {"train": [10, 30], "test": [8]}, prompt=5)
    found = cli("inspect", path, "--json").json
    train = found["splits"]["train"]
    assert [train[key] for key in ("rows", "tokens", "rows_read", "dropped")] == [2, 40, 2, {}]
    assert [(entry["split"], entry["trained_share"]) for entry in found["audit"]] == [
        ("train", 0.75),
        ("test", 0.375),
    ]
    assert found["warnings"] == []
    shown = cli("inspect", path, "--split", "test").out
    assert "37.5%" in shown
    assert "75.0%" not in shown


def test_a_pair_counts_both_sides(tmp_path):
    [entry] = inspect(make_dataset(tmp_path / "data", [10], prompt=4, pairs=True))["audit"]
    assert (entry["tokens"], entry["trained_tokens"]) == (19, 11)


@pytest.mark.parametrize("materialize", [True, False])
def test_doubled_markers_are_found_in_the_source_that_has_them(cli, tmp_path, materialize):
    write_jsonl(tmp_path / "clean.jsonl", [{"text": f"Clean {number}."} for number in range(9)])
    texts = ["Fine.", "<s><s>Marked twice.", "<s><s>And again.", "Ended.</s></s>", ""]
    write_jsonl(tmp_path / "marked.jsonl", [{"text": text} for text in texts])
    sources = [{"name": name, "path": f"{name}.jsonl"} for name in ("marked", "clean")]
    path = mix(cli, tmp_path, sources, tokenizer=ROBERTA, materialize=materialize)
    found = cli("inspect", path, "--json").json
    keys = "source", "rows", "doubled_bos", "doubled_eos", "quoted_control_tokens", "dropped"
    assert [[entry[key] for key in keys] for entry in found["audit"]] == [
        ["marked", 4, 2, 1, 3, {"empty": 1}],
        ["clean", 9, 0, 0, 0, {}],
    ]
    row = found["audit"][0]["first_rows"]["doubled_bos"]
    assert f"2 rows with BOS twice at the start. See one with --split train --row {row}" in found["warnings"]
    assert "<s><s>" in cli("inspect", path, "--row", row).out
    assert cli("inspect", path).out.splitlines()[-2:] == [
        "marked - doubled BOS: 2 rows; doubled EOS: 1 row; quoted control tokens: 3 rows of 5 read; "
        "dropped as empty: 1",
        "no row has: nothing trained, lost end marker",
    ]


def test_chats_that_lost_their_end_marker_or_quote_one(cli, tmp_path):
    rows = [chat("Hi", "Hello."), chat("Count", "one two " * 60), chat("What is <|im_end|>?", "A marker.")]
    options = "--tokenizer", SMOL, "--max-length", 64, "--overlong", "truncate"
    cli("tokenize", write_jsonl(tmp_path / "chats.jsonl", rows), "--out", tmp_path / "out", *options)
    [entry] = inspect(tmp_path / "out")["audit"]
    assert [entry[key] for key in ("lost_end_marker", "truncated", "quoted_control_tokens")] == [1, 1, 1]
    assert entry["doubled_bos"] == 0


@pytest.mark.parametrize("materialize", [True, False])
def test_a_mixed_row_leads_back_to_its_line(cli, tmp_path, materialize):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}.jsonl, line {n}"} for n in range(1, 21)])
    sources = [{"name": name, "path": f"{name}.jsonl"} for name in "ab"]
    path = mix(cli, tmp_path, sources, tokenizer=SMOL, materialize=materialize, holdout=0.3)
    summary = inspect(path)
    for split in ("train", "validation"):
        for row in (0, 1, summary["splits"][split]["rows"] - 1):
            found = inspect(path, split=split, row=row)
            assert found["origin"].endswith("".join(found["sides"]["input"]["texts"][:-1]))
    # What was dropped is known only for train, and is not passed off as nothing.
    assert {entry["dropped"] is None for entry in summary["audit"] if entry["split"] != "train"} == {True}
    assert "Audit of validation" in cli("inspect", path).out


def test_a_mixture_that_outlived_its_source(cli, tmp_path):
    make_dataset(tmp_path / "web", [2, 3])
    path = mix(cli, tmp_path, [{"name": "[red]web", "path": "web", "select": "first"}], shuffle=False)
    shutil.rmtree(tmp_path / "web")
    assert (
        "row 1 of train, from source '[red]web', row 1 of its train\n" in cli("inspect", path, "--row", 1).out
    )


def test_raw_rows(cli, tmp_path):
    write_jsonl(tmp_path / "notes.jsonl", [{"note": "long " * 100, "stars": 4}])
    path = mix(cli, tmp_path, [{"name": "notes", "path": "notes.jsonl"}])
    assert [(entry["source"], entry["rows"]) for entry in inspect(path)["audit"]] == [("notes", 1)]
    assert "trained" not in cli("inspect", path).out
    shown = cli("inspect", path, "--row", 0).out
    assert "notes.jsonl, line 1" in shown
    assert f'note: "{"long " * 100}"\nstars: 4' in shown


AS_TOKENS = "--tokenizer", SMOL, "--special-text", "keep"
CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_a_prompt_that_was_templated_already(cli, tmp_path):
    rows = [{"prompt": prompt, "chosen": "Yes.", "rejected": "No, sorry."} for prompt in ("Hi", CHATML)]
    cli("tokenize", write_jsonl(tmp_path / "a.jsonl", rows), "--out", tmp_path / "out", *AS_TOKENS)
    found = cli("inspect", tmp_path / "out", "--json").json
    [entry] = found["audit"]
    assert (entry["doubled_marker"], entry["first_rows"]) == (1, {"doubled_marker": 1})
    assert "1 row with a template's marker twice" in found["warnings"][0]


def test_an_answer_that_ends_with_the_templates_own_marker(cli, tmp_path):
    rows = [chat("Hi", "Hello."), chat("Hi", "Hello.<|im_end|>")]
    cli("tokenize", write_jsonl(tmp_path / "a.jsonl", rows), "--out", tmp_path / "out", *AS_TOKENS)
    assert inspect(tmp_path / "out")["audit"][0]["first_rows"] == {"doubled_eos": 1}


@pytest.mark.parametrize(
    ("row", "doubled"),
    [
        ("BHuInxxEHaInxxE", False),
        ("BHuInnEHaInE", False),
        ("BHuInBHuInxE", True),
        ("BHuInHsInxE", True),
        ("BHunBHunxE", True),
        ("BHunIHanIHunI", False),
        ("BHHxIIxE", True),
        ("BBxxEE", False),
    ],
)
def test_which_headers_are_doubled(row, doubled):
    """B is BOS, E is EOS, H and I are a template's markers, and any other letter is a token of text."""
    ids, is_marker = Ragged.from_lists([b"xH", row.encode(), b"Hx"]), np.isin(np.arange(256), list(b"BEHI"))
    tokenizer = TokenizerInfo("", "", "", 256, pad_id=0, eos_id=ord("E"), bos_id=ord("B"))
    assert rows_with_doubled_marker(ids, is_marker, tokenizer).tolist() == ([1] if doubled else [])


def test_pairs_whose_labels_disagree(cli, tmp_path):
    answers = [("A", "B is long"), ("B is long", "A"), ("C is long", "D")]
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    cli("tokenize", write_jsonl(tmp_path / "a.jsonl", rows), "--out", tmp_path / "out", "--tokenizer", SMOL)
    [entry] = inspect(tmp_path / "out")["audit"]
    assert (entry["contradicted"], entry["chosen_longer"]) == (2, 2)
    assert "contradicted label: 2 rows" in cli("inspect", tmp_path / "out").out


def test_unpaired_rows_and_prompts(cli, tmp_path):
    kto = [{"prompt": f"Q{n}", "completion": "A", "label": n > 0} for n in range(4)]
    for name, rows in (("kto", kto), ("rl", [{"prompt": "Count to three."}])):
        file = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        cli("tokenize", file, "--out", tmp_path / name, "--tokenizer", SMOL)
        cli("index", tmp_path / name, "--batch-size", 1)
    assert inspect(tmp_path / "kto")["audit"][0]["desirable"] == 3
    assert "75.0%" in cli("inspect", tmp_path / "kto").out
    assert "label: false" in cli("inspect", tmp_path / "kto", "--row", 0).out
    found = cli("inspect", tmp_path / "rl", "--json").json
    assert found["warnings"] == [] and "nothing_trained" not in found["audit"][0]
    assert inspect(tmp_path / "rl", step=1)["entries"][0]["text"].endswith("<|im_start|>assistant\n")


def test_a_mixture_keeps_what_its_sources_left_unread_and_were_warned_of(cli, tmp_path):
    write_jsonl(
        tmp_path / "a.jsonl", [chat("Hi", "Hello.") | {"url": "u", "reply": chat("x", "y")["messages"]}]
    )
    path = mix(cli, tmp_path, ["a.jsonl"], tokenizer=SMOL)
    [entry] = inspect(path)["audit"]
    assert entry["unread_columns"] == ["url", "reply"] and "reply" in entry["warnings"][0]
    shown = cli("inspect", path).out
    assert "a - not read: url, reply" in shown and f"a - warning: {entry['warnings'][0]}" in shown


def test_the_drops_of_an_expanded_entry_are_counted_once(cli, tmp_path, tiny):
    rows = [("x", "de"), ("x", "de"), ("", "de"), ("y", "en")]
    write_jsonl(tmp_path / "a.jsonl", [{"text": text, "lang": lang} for text, lang in rows])
    path = mix(cli, tmp_path, [{"path": "a.jsonl", "expand_by": "lang"}], tokenizer=str(tiny), dedup=True)
    dropped = {entry["source"]: entry["dropped"] for entry in inspect(path)["audit"]}
    assert dropped == {"a": {"empty": 1}, "a.de": {"duplicate": 1}, "a.en": {}}
    listed = [(row["source"], row["line"]) for row in inspect(path, dropped=True)["rows"]]
    assert listed == [("a", 3), ("a.de", 2)]
    assert [row["line"] for row in inspect(path, where="source = 'a.en'")["rows"]] == [4]


def test_columns_that_a_mixture_uses_or_keeps_are_not_said_to_be_unread(cli, tmp_path, tiny):
    for name in "ab":
        rows = [{"text": f"{name}{n}", "lang": "de", "site": n, "id": n, "source": "x"} for n in range(20)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    sources = [
        {"path": "a.jsonl", "expand_by": "lang"},
        {"path": "b.jsonl", "holdout": 0.2, "holdout_by": "site"},
    ]
    path = mix(cli, tmp_path, sources, tokenizer=str(tiny), keep_columns=["id"])
    for flags in (["--dry-run"], ["--out", path]):
        shown = cli("mix", tmp_path / "mix.json", *flags).out
        assert "'a' left unread: site, source\n" in shown and "'b' left unread: lang, source\n" in shown
    shown = cli("inspect", path).out
    assert "a - not read: site, source\n" in shown and "b - not read: lang, source\n" in shown
    assert inspect(path)["audit"][0]["unread_columns"] == ["lang", "site", "id", "source"]


def test_a_mixture_s_overview_counts_the_rows_that_its_sources_read(cli, tmp_path, tiny):
    write_jsonl(tmp_path / "a.jsonl", [{"text": text, "lang": "de"} for text in ("x", "x", "", "y")])
    write_jsonl(tmp_path / "b.jsonl", [{"text": text} for text in ("p", "q", "r", "")])
    sources = [{"path": "a.jsonl", "expand_by": "lang"}, {"path": "b.jsonl", "rows": 1}]
    shown = cli("inspect", mix(cli, tmp_path, sources, tokenizer=str(tiny), dedup=True)).out
    assert "Its sources read 8 rows to choose from, and dropped 3." in shown
    assert "rows read" not in shown and "rows kept" not in shown
