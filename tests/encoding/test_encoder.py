import random
import threading

import numpy as np
import pytest
from tokenizers import AddedToken

from mixprep.encoding.encoder import Encoder, _Engines
from mixprep.encoding.fast import FastEncoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.ragged import Ragged
from mixprep.recipes.chat.tokens import MaskedIds
from tests.factories import BERT, GPT2, PYTHIA, ROBERTA, SMOL, T5, stored_rows, stored_texts, write_jsonl
from tests.tokenizers_made import auto, byte_backend, odd_strings, save


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOL])
@pytest.mark.parametrize("escape", [False, True])
def test_the_fast_encoder_equals_auto_tokenizer(name, escape):
    encoder, texts = Encoder(load_tokenizer(name, pad_token="[PAD]")), odd_strings(2000)
    ids, tokenizer = encoder.encode(texts, special=True, escape=escape), auto(name, "[PAD]")
    expected = tokenizer(texts, split_special_tokens=escape)["input_ids"]
    assert [ids[row].tolist() for row in range(len(ids))] == expected
    for skip in (False, True):
        cut = [row[:5] for row in expected]
        assert encoder.decode(ids.cut(5), skip) == [
            tokenizer.decode(row, skip_special_tokens=skip) for row in cut
        ]


@pytest.mark.parametrize(
    ("name", "encoder"),
    [(GPT2, "fast"), (PYTHIA, "fast"), (SMOL, "fast"), (T5, "reference"), (BERT, "reference")],
)
def test_which_encoder_a_tokenizer_gets(tokenize, tmp_path, name, encoder):
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "Hello"}]), tokenizer=name)
    assert made.json["encoder"] == encoder
    assert made.err.count("using the reference encoder") == (encoder == "reference")


def test_a_mask_token_that_strips_spaces(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a  <mask> b"}])
    made = tokenize(path, "--special-text", "keep", tokenizer=ROBERTA)
    assert stored_rows(made.path)[0]["input_ids"] == auto(ROBERTA).encode("a  <mask> b")


@pytest.mark.parametrize("trigger", ["full stop", "row 9"], ids=["in a probe", "in a late row"])
def test_a_disagreement_gives_the_whole_output_to_the_reference(tokenize, tmp_path, monkeypatch, trigger):
    encode = FastEncoder.encode

    def faulty(self, texts):
        return encode(self, [text.upper() if trigger in text else text for text in texts])

    texts = [f"row {number}" for number in range(10)]
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    forced = tokenize(path, "--shard-bytes", 40, "--encoder", "reference", out="forced")
    monkeypatch.setattr(FastEncoder, "encode", faulty)
    monkeypatch.setattr(_Engines, "_of_thread", threading.local())
    made = tokenize(path, "--shard-bytes", 40)
    assert stored_texts(made.path) == texts
    assert (made.json["encoder"], made.json["identity"]) == ("reference", forced.json["identity"])
    assert made.err.count("using the reference encoder") == 1
    assert "finished shard" not in made.err


def test_a_fallback_works_on_standard_input(process, tmp_path):
    process("tokenize", "-", "--out", tmp_path / "out", "--tokenizer", T5, input=b'{"text": "Hello"}\n')
    assert stored_rows(tmp_path / "out")[0]["input_ids"] == auto(T5).encode("Hello")


def test_ids_and_lengths_past_16_bits(tokenize, tmp_path):
    backend = byte_backend(filler=65_530 - 256)
    backend.add_tokens([AddedToken(f"<new{number}>") for number in range(10)])
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "<new9>" * 70_000}])
    [row] = stored_rows(tokenize(path, tokenizer=save(backend, tmp_path / "wide")).path)
    assert (row["length"], set(row["input_ids"])) == (70_000, {65_539})


def test_ragged_operations_equal_those_on_lists():
    rng = random.Random(1)
    rows, others = (
        [[rng.randrange(2) for _ in range(rng.randrange(5))] for _ in range(300)] for _ in range(2)
    )
    ragged = Ragged.from_lists(rows)
    assert ragged.wrap([7], [8, 9]).to_arrow().to_pylist() == [[7, *row, 8, 9] for row in rows]
    assert ragged.cut(2).to_arrow().to_pylist() == [row[:2] for row in rows]
    assert ragged.padded(4, 9, np.uint8, left=True).tolist() == [[9] * (4 - len(row)) + row for row in rows]
    assert ragged.count(ragged.values == 1).tolist() == [sum(row) for row in rows]
    first_ones = MaskedIds(ragged, ragged.values == 1).first_trained()
    assert first_ones.tolist() == [[*row, 1].index(1) for row in rows]
    shared = [
        max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
        for a, b in zip(rows, others, strict=True)
    ]
    assert ragged.common_prefix(Ragged.from_lists(others)).tolist() == shared
