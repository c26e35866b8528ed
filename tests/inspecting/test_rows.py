import datetime
import io
import json
import random

import pytest
from rich.console import Console
from tokenizers import Tokenizer

from mixprep.cli.display import print_row
from mixprep.dataset.kinds import SEQUENCES
from mixprep.inspecting.rows import describe_row, token_texts
from tests.factories import BERT, GPT2, SMOL, T5, make_dataset, write_jsonl

CHAT = [
    {"role": "user", "content": "Say [bold]Plum[/bold].\x1b[2J"},
    {"role": "assistant", "content": "Plum."},
    {"role": "user", "content": "In Japanese?"},
    {"role": "assistant", "content": "梅 🎉"},
]


@pytest.mark.parametrize("name", [GPT2, SMOL, T5, BERT])
def test_the_texts_of_tokens_join_to_the_decoded_row(name):
    tokenizer, chance = Tokenizer.from_pretrained(name), random.Random(0)
    pieces = ["unbelievably", " ", "\n", "語", "🎉", "é", "\ufffd", " नमस्ते", "x", "<|endoftext|>"]
    for _ in range(200):
        ids = tokenizer.encode("".join(chance.choices(pieces, k=12))).ids
        texts = token_texts(ids, [True] * len(ids), tokenizer)
        assert len(texts) == len(ids)
        assert "".join(texts) == tokenizer.decode(ids, skip_special_tokens=False)


def test_a_mask_that_cuts_a_character_is_not_hidden():
    tokenizer = Tokenizer.from_pretrained(GPT2)
    ids = tokenizer.encode("🎉").ids
    assert token_texts(ids, [True] * 3, tokenizer) == ["", "", "🎉"]
    assert token_texts(ids, [False, True, True], tokenizer)[0] == "\ufffd"


def test_trained_tokens_are_coloured_on_a_terminal():
    row = describe_row({"input_ids": [1, 2, 3], "labels": [-100, 2, -100]}, SEQUENCES, None, "here")
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="256", no_color=False, record=True
    )
    print_row(console, row)
    styles = {segment.text: segment.style for segment in console._record_buffer}
    assert [styles[text].bgcolor is not None for text in ("<1>", "<2>", "<3>")] == [False, True, False]


def test_other_columns_become_json():
    row = {"input_ids": [1], "day": datetime.date(2024, 1, 2), "score": float("nan"), "blob": b"\xff"}
    found = json.loads(json.dumps(describe_row(row, SEQUENCES, None, ""), allow_nan=False))
    assert found["columns"] == {"day": "2024-01-02", "score": "NaN", "blob": "b'\\xff'"}


def test_a_chat_shows_its_mask_and_its_line(cli, tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT[:2]}, {"messages": CHAT}])
    path.write_text("\n" + path.read_text())
    cli("tokenize", path, "--out", tmp_path / "out", "--tokenizer", SMOL)
    shown = cli("inspect", tmp_path / "out", "--row", 1).out
    assert shown.splitlines()[0].endswith("chats.jsonl, line 3")
    assert "Say [bold]Plum[/bold].\\x1b[2J<|im_end|>↵\n<|im_start|>assistant↵\n⟦Plum.<|im_end|>⟧↵" in shown
    assert "⟦梅 🎉<|im_end|>⟧" in shown
    assert "\x1b" not in shown


def test_a_pair_shows_both_sides(cli, tmp_path):
    path = make_dataset(tmp_path / "pairs", [4], prompt=2, pairs=True)
    shown = cli("inspect", path, "--row", 0).out
    assert "chosen: 4 tokens, 2 ⟦trained⟧\n<1><2>⟦<3><4>⟧" in shown
    assert "rejected: 3 tokens, 1 ⟦trained⟧\n<1><2>⟦<3>⟧" in shown


def test_a_row_is_found_in_any_split_and_shard(cli, tmp_path):
    path = make_dataset(tmp_path / "data", {"test": [2] * 5, "train": [3] * 5}, shard_rows=2)
    assert cli("inspect", path, "--row", 4, "--json").json["sides"]["input"]["ids"] == [23, 24, 25]
    found = cli("inspect", path, "--row", 3, "--split", "test", "--json").json
    assert found["sides"]["input"]["ids"] == [7, 8]
    assert found["sides"]["input"]["trained"] == [True, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--row", 2], "the rows of train are 0 to 1"),
        (["--row=-1"], "the rows of train are 0 to 1"),
        (["--row", 0, "--split", "trian"], "Did you mean 'train'?"),
        (["--split", "trian"], "Did you mean 'train'?"),
        (["--row", 0, "--step", 1], "not both"),
    ],
)
def test_bad_options(cli, tmp_path, arguments, message):
    assert message in cli("inspect", make_dataset(tmp_path / "data", [3, 4]), *arguments, status=2).err
