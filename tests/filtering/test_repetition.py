import random

import pytest

import mixprep
from mixprep import TokenizeOptions
from mixprep.filtering.repetition import repetition_of
from mixprep.ragged import Ragged
from tests.factories import GPT2, SMOL, write_jsonl

LOOP = "Wait, let me check that again. " * 30
SOUND = "The sum of two and three is five, since counting on from three twice gives four and then five."


def plainly(tokens):
    seen, repeated = set(), set()
    for start in range(len(tokens) - 15):
        if (stretch := tuple(tokens[start : start + 16])) in seen:
            repeated.update(range(start, start + 16))
        seen.add(stretch)
    return len(repeated) / max(len(tokens), 1)


def test_it_equals_the_plain_definition_whatever_the_neighbours():
    chance = random.Random(0)
    phrases = [chance.choices(range(50), k=chance.randint(1, 30)) for _ in range(8)]
    rows = [
        [token for each in chance.choices(phrases, k=chance.randrange(40)) for token in each]
        for _ in range(200)
    ]
    rows += [[0] * 40_000, [], [7] * 16]
    assert repetition_of(Ragged.from_lists(rows)).tolist() == list(map(plainly, rows))


@pytest.mark.parametrize("form", ["chat", "pairs", "text"])
def test_where_finds_a_loop_in_what_is_trained_on_raw_and_prepared_rows(tmp_path, form):
    rows = {
        "chat": [{"prompt": LOOP, "completion": SOUND}, {"prompt": SOUND, "completion": LOOP}],
        "pairs": [{"prompt": "?", "chosen": a, "rejected": b} for a, b in ((SOUND, LOOP), (LOOP, SOUND))],
        "text": [{"text": SOUND}, {"text": LOOP}],
    }[form]
    path, where = write_jsonl(tmp_path / "a.jsonl", rows), "repetition < 0.5"
    result = mixprep.tokenize(path, tmp_path / "chosen", TokenizeOptions(tokenizer=SMOL, where=where))
    assert not any("repetition" in warning for warning in result["warnings"])
    mixprep.tokenize(path, tmp_path / "all", TokenizeOptions(tokenizer=SMOL))
    mixprep.mix({"sources": [{"path": str(tmp_path / "all"), "where": where}]}, tmp_path / "mixed")
    for name in ("chosen", "mixed"):
        assert mixprep.table(tmp_path / name)["line"].tolist() == [1]
        assert mixprep.table(tmp_path / name, dropped=True)[["line", "reason"]].values.tolist() == [
            [2, "where"]
        ]
    assert [row["line"] for row in mixprep.inspect(tmp_path / "all", where="repetition > 0.9")["rows"]] == [2]
    source = {"path": str(path), "tokenizer": SMOL, "order_by": "repetition DESC"}
    mixprep.mix({"sources": [source]}, tmp_path / "ordered")
    assert mixprep.table(tmp_path / "ordered")["line"].tolist() == [2, 1]


def test_a_column_of_that_name_stays_what_it_is(tiny, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"text": SOUND, "repetition": 3}, {"text": LOOP, "repetition": 0}]
    )
    mixprep.tokenize(path, tmp_path / "out", TokenizeOptions(tokenizer=str(tiny), where="repetition < 0.5"))
    source = {"path": str(path), "tokenizer": str(tiny), "order_by": "repetition", "rows": 1}
    mixprep.mix({"sources": [source]}, tmp_path / "mixed")
    assert [mixprep.table(tmp_path / name)["line"].tolist() for name in ("out", "mixed")] == [[2], [2]]


def test_the_audit_names_the_worst(cli, tmp_path):
    answers = [SOUND, SOUND + LOOP[:250], SOUND + ".", LOOP]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "?", "completion": answer} for answer in answers])
    mixprep.tokenize(path, tmp_path / "out", TokenizeOptions(tokenizer=SMOL))
    [entry] = mixprep.inspect(tmp_path / "out")["audit"]
    assert entry["looping"] == 2 and [each["row"] for each in entry["most_repetitive"]] == [3, 1]
    assert "most repetitive: row 3 (0.9" in cli("inspect", tmp_path / "out").out


@pytest.mark.parametrize("tokenizer", [SMOL, GPT2])
def test_no_answer_of_gsm8k_is_flagged(shared, tmp_path, tokenizer):
    files = [shared / "data" / f"gsm8k_{name}.jsonl" for name in ("train", "test")]
    options = {} if tokenizer == SMOL else {"recipe": "text", "columns": ("text=answer",)}
    mixprep.tokenize(files, tmp_path / "out", TokenizeOptions(tokenizer=tokenizer, **options))
    for split in ("train", "test"):
        assert not mixprep.inspect(tmp_path / "out", split=split, where="repetition >= 0.5")["total"]
    assert mixprep.inspect(tmp_path / "out", where="repetition > 0")["total"]
