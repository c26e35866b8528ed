import pytest

from tests.factories import GPT2, write_jsonl
from tests.plots.layout import HARD_NAMES
from tests.plots.pages import Page


def comparison(first="ref", second="sup", **more):
    info = {"id": "t3_a", "subreddit": "tea", "title": "Kettle", "post": "It leaks."}
    summaries = [{"text": " A leak.", "policy": first}, {"text": " No tea.", "policy": second}]
    return {"info": info, "summaries": summaries, "choice": 0, **more}


@pytest.fixture
def plot(cli, drawn, tmp_path):
    def call(**splits):
        inputs = [f"{name}={write_jsonl(tmp_path / f'{name}.jsonl', rows)}" for name, rows in splits.items()]
        cli("tokenize", *inputs, "--out", tmp_path / "out", "--tokenizer", GPT2)
        cli("visualize", tmp_path / "out")
        return Page(tmp_path / "out/visuals").rows

    return call


def test_counts_by_split(plot, drawn):
    train = [comparison(extra={"confidence": value}) for value in (9, 9, 10, None)]
    rows = plot(train=train, validation=[comparison("sup", "ppo", extra={"confidence": 2})])
    start = rows.index(["confidence", "train", "validation"])
    assert rows[start + 1 :] == [
        *(["2", "0", "1"], ["9", "2", "0"], ["10", "1", "0"], ["missing", "1", "0"]),
        ["policy", "train", "validation"],
        *(["sup", "4", "1"], ["ref", "4", "0"], ["ppo", "0", "1"]),
        ["policies", "train", "validation"],
        *(["ref--sup", "4", "0"], ["ppo--sup", "0", "1"]),
        ["policy", "won", "comparisons", "win rate"],
        *(["ref", "4", "4", "100%"], ["sup", "1", "5", "20.0%"], ["ppo", "0", "1", "0%"]),
    ]
    assert "20.0% of 5" in drawn["win_rates.png"]
    assert "1 to 4 favour response 0, 6 to 9 favour response 1" in " ".join(drawn["confidence.png"])
    assert "2 · 50.0%" in drawn["confidence.png"]
    assert {name.removesuffix(".png") for name in drawn} == {
        *("token_len", "pair_lengths", "repeated_pairs", "confidence"),
        *("policies", "policy_comparisons", "win_rates"),
    }


def test_lengths_and_labels_that_disagree(tokenize, cli, drawn, tmp_path):
    answers = [("long answer", "no")] * 2 + [("yes", "nope"), ("nope", "yes"), ("yes", "nope"), ("ab", "cd")]
    rows = [{"prompt": "Q: ", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    cli("visualize", tokenize(write_jsonl(tmp_path / "pairs.jsonl", rows)).path)
    assert Page(tmp_path / "out/visuals").rows[-5:] == [
        ["train", "4", "3", "50.0%", "16.7%", "33.3%"],
        ["pairs that", "train"],
        ["occur once", "1"],
        ["repeated, labels agree", "1"],
        ["repeated, labels disagree", "1"],
    ]
    assert "chosen is longer in 50.0%" in drawn["pair_lengths.png"]


@pytest.mark.parametrize(
    ("extras", "missing"),
    [
        ([{}, {}], 2),
        ([{"extra": {"confidence": None}}, {"extra": None}], 2),
        ([{"extra": {"confidence": 3}}, {"extra": {"note": "quick"}}, {"extra": "none"}, {}], 3),
    ],
)
def test_missing_confidences_are_counted(plot, extras, missing):
    assert ["missing", str(missing)] in plot(train=[comparison(**extra) for extra in extras])


def test_many_policies_with_hard_names(plot, drawn):
    names = [*HARD_NAMES, *(f"policy {number}" for number in range(90))]
    many = [comparison(name, HARD_NAMES[0]) for name in names[1:]]
    rows = plot(train=many, a=many[:3], b=many[:1])
    assert set(names) <= {row[0] for row in rows}
    assert {HARD_NAMES[0], "22 others"} <= set(drawn["policies.png"])
