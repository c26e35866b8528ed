import hashlib
import json
from pathlib import Path

import pytest
from datasets import load_from_disk

from tests.factories import GPT2, PYTHIA, ROBERTA, SMOL, T5, stored_rows, write_jsonl
from tests.tokenizers_made import auto, odd_strings

CASES = [
    json.loads(line) for line in Path(__file__).with_name("tldr_edge_cases.jsonl").read_text().splitlines()
]
POST = {"subreddit": "gardening", "title": "Tomatoes", "post": "Six plants , one bed .", "summary": "Yellow."}


def flags(options):
    named = [(f"--{name.replace('_', '-')}", value) for name, value in options.items() if name != "tokenizer"]
    return [word for pair in named for word in pair]


def comparison(info=POST, choice=1):
    summaries = [{"text": " Short.", "policy": "sup"}, {"text": " A longer one.", "policy": "ppo"}]
    return {"info": info, "summaries": summaries, "choice": choice}


@pytest.mark.parametrize("number", range(7))
def test_digests_of_the_original_code(tokenize, shared, number):
    run = json.loads((shared / "expected/tldr_digests.json").read_text())[number]
    made = tokenize(shared / run["input"], *flags(run["options"]), tokenizer=run["options"]["tokenizer"])
    assert (made.json["recipe"], made.json["encoder"]) == (run["recipe"], "fast")
    columns = load_from_disk(made.path)["train"].to_dict()
    assert len(columns["query"]) == run["rows"]
    for name, expected in run["sha256"].items():
        assert (
            hashlib.sha256(json.dumps(columns[name], separators=(",", ":")).encode()).hexdigest() == expected
        ), name


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_edge_cases_of_the_original_code(tokenize, tmp_path, case):
    path, fails = write_jsonl(tmp_path / "in.jsonl", [case["row"]]), case["expected"] == "error"
    made = tokenize(path, *flags(case["options"]), tokenizer=case["options"]["tokenizer"], status=int(fails))
    if fails:
        assert "in.jsonl, line 1, field 'post'" in made.err
        assert not made.path.exists()
    else:
        [row] = stored_rows(made.path)
        assert {name: row[name] for name in case["expected"]} == case["expected"]


def test_labels_train_the_response_only(tokenize, tmp_path):
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [POST | {"length": "long"}]), tokenizer=GPT2)
    [row] = stored_rows(made.path)
    query, response = auto(GPT2).encode(row["query"]), auto(GPT2).encode(" Yellow.<|endoftext|>")
    assert (row["input_ids"], row["labels"]) == (query + response, [-100] * len(query) + response)
    assert (row["original_length"], row["length"], row["post"]) == (
        "long",
        len(query + response),
        POST["post"],
    )
    assert "needs an embedding" in made.err


def test_cuts_are_counted_and_a_row_without_its_response_is_kept(tokenize, tmp_path):
    rows = [POST, POST | {"post": "word " * 100}]
    limits = ["--query-length", 40, "--max-query-response-length", 36, "--max-response-length", 2]
    train = tokenize(write_jsonl(tmp_path / "in.jsonl", rows), *limits, tokenizer=GPT2).json["splits"][
        "train"
    ]
    counts = {
        "truncated": 1,
        "lost_end_marker": 1,
        "response_cut_away": 1,
        "lone_response_lost_end_marker": 2,
    }
    assert (train["rows"], train["counts"]) == (2, counts)


def test_options_of_the_query(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"votes": 7, "body": "a , b; c d; e f g h", "summary": "S"}])
    options = ["--query-format", r"{votes}\n{body}!", "--truncate-field", "body", "--truncate-text", ";"]
    options += ["--query-length", 9, "--clean-up-spaces", "--padding", "pad", "--pad-token", "<|endoftext|>"]
    [row] = stored_rows(tokenize(path, "--recipe", "tldr", *options, tokenizer=GPT2).path)
    assert row["query"] == "7\na, b; c d!"
    assert row["reference_response_token"][-1] == auto(GPT2).eos_token_id


@pytest.mark.parametrize(
    "text", ["{post.__class__}", "{post[0]}", "{0}", "{}", "{post!r}", "{post:>9999999999}", "{"]
)
def test_a_format_reaches_only_fields(tokenize, tmp_path, text):
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [POST]), "--query-format", text, status=2)
    assert "query_format" in made.err


@pytest.mark.parametrize("name", [ROBERTA, T5])
def test_padding_and_lone_responses_get_no_special_tokens(tokenize, tmp_path, name):
    path, tokenizer = write_jsonl(tmp_path / "in.jsonl", [POST]), auto(name, "[PAD]")
    [row] = stored_rows(tokenize(path, "--padding", "pad", tokenizer=name).path)
    alone = tokenizer.encode(" Yellow.</s>", add_special_tokens=False)
    assert row["reference_response_token"] == alone + [tokenizer.pad_token_id] * (48 - len(alone))
    assert row["query"] == tokenizer.decode(row["query_token"], skip_special_tokens=True).lstrip()
    assert row["input_ids"] == tokenizer.encode(row["query_reference_response"])
    assert [label for label in row["labels"] if label != -100][: len(alone)] == alone


def test_choice_picks_the_chosen_side_and_the_preset_adds_its_columns(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [comparison(choice=1), comparison(choice=0)])
    first, second = stored_rows(tokenize(path, "--preset", "cleanrl-pythia", tokenizer=PYTHIA).path)
    tokenizer = auto(PYTHIA, "[PAD]")
    query, pad = tokenizer.encode(first["query"]), [tokenizer.pad_token_id]
    answer = tokenizer.encode(" A longer one.<|endoftext|>")
    assert first["chosen_ids"] == second["rejected_ids"] == query + answer
    assert first["prompt_length"] == first["query_token_len"] == len(query)
    assert (first["chosen_policy"], second["chosen_policy"], first["policies"]) == ("ppo", "sup", "ppo--sup")
    assert first["query_token"] == pad * (512 - len(query)) + query
    assert first["chosen_token"] == answer + pad * (169 - len(answer))
    assert first["query_chosen_token_response_label"] == pad * len(query) + answer + pad * (
        638 - len(query + answer)
    )


def test_news_go_to_a_split_of_their_own(tokenize, tmp_path):
    news = {"article": "It rained.\n" + "Then it rained more. " * 600, "post": None}
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [comparison(), comparison(news)]), tokenizer=GPT2)
    splits = load_from_disk(made.path)
    [row] = splits["train_cnndm"]
    assert (row["query"], row["info"]) == ("Article:\nIt rained.\n\nTL;DR:\n", news)
    assert (len(row["query_token"]), len(row["query_response0_token"])) == (1919, 2021)
    assert [split["rows_read"] for split in made.json["splits"].values()] == [1, 1]
    assert splits["train"].features == splits["train_cnndm"].features


@pytest.mark.parametrize(
    ("change", "field"),
    [({"choice": 2}, "choice"), ({"summaries": []}, "summaries"), ({"info": {}}, "info.subreddit")],
)
def test_a_bad_comparison_names_its_field(tokenize, tmp_path, change, field):
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [comparison(), comparison() | change]), status=1)
    assert f"line 2, field '{field}'" in made.err


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOL])
@pytest.mark.parametrize("padding", [[], ["--padding", "pad", "--pad-side", "right"]])
def test_the_shortcuts_give_the_reference_encoders_rows(tokenize, tmp_path, name, padding):
    odd = odd_strings(1500)
    rows = [{"title": odd[n], "post": odd[n + 500], "summary": odd[n + 1000]} for n in range(500)]
    options = [
        write_jsonl(tmp_path / "in.jsonl", rows),
        "--query-format",
        "{title}{post}",
        "--query-length",
        64,
        *padding,
    ]
    fast = tokenize(*options, tokenizer=name)
    reference = tokenize(*options, "--encoder", "reference", tokenizer=name, out="reference")
    assert fast.json["encoder"] == "fast"
    assert stored_rows(fast.path) == stored_rows(reference.path)
