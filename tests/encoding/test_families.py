"""Ids and masks of the fast encoders, against AutoTokenizer, for each family of tokenizers."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from mixprep.encoding import fast
from mixprep.encoding.encoder import Encoder, fast_encoder_repays
from mixprep.encoding.loading import load_tokenizer
from mixprep.encoding.pipeline import Decoder, without_unused_merges
from mixprep.inputs.rows import RawRows
from mixprep.recipes.chat.recipes import ChatRecipe
from mixprep.recipes.chat.tokens import Marked, SpanEncoder
from mixprep.recipes.options import RecipeOptions
from tests.factories import GPT2, ROBERTA, T5
from tests.tokenizers_made import auto, byte_backend, odd_strings, save

LARGE = ["llama3", "qwen3", "mistral"]
# Letters and marks that are newer than some encoder's Unicode tables, and a space that stopped being one.
UNSTABLE = ["\u0898", "\u1c89", "\ua7ce", "\U00011935\U00011930", "\U00010d50", "\U000323b0", "\u180e"]


def texts_beside(tokens, count):
    rng = random.Random(5)
    parts = [
        *tokens,
        *tokens,
        *UNSTABLE,
        *" a▁\n\t.é🍅\u0338\u0301",
        "  ",
        "b c",
        "'s",
        "12",
        "<0x41>",
        " the",
    ]
    return ["".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(count)]


def assert_equal_ids_and_masks(folder, count=600):
    """Each row gets spans at random. A token is trained if its offsets overlap one."""
    encoder, tokenizer, rng = Encoder(load_tokenizer(str(folder))), auto(str(folder)), random.Random(7)
    added = list(encoder.spec.added_tokens)
    texts = odd_strings(count) + texts_beside(added[:3] + added[-4:], count)
    for escape in (False, True):
        ids = encoder.encode(texts, special=True, escape=escape)
        assert ids.to_arrow().to_pylist() == tokenizer(texts, split_special_tokens=escape)["input_ids"]
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = None
    borders = [sorted(rng.choices(range(len(text) + 1), k=4)) for text in texts]
    rows = [Marked(text, [(a, b), (c, d)]) for text, (a, b, c, d) in zip(texts, borders, strict=True)]
    masked = SpanEncoder(encoder)(rows)
    for row, (start, stop) in zip(rows, pairwise(masked.ids.offsets), strict=True):
        encoding = backend.encode(row.text)
        trained = [any(a < b and s < b and a < e for a, b in row.spans) for s, e in encoding.offsets]
        assert masked.ids.values[start:stop].tolist() == encoding.ids, row
        assert masked.trained[start:stop].tolist() == trained, row


@pytest.mark.parametrize("name", LARGE)
def test_odd_strings_and_text_beside_added_tokens(large_tokenizers, name, monkeypatch):
    # Otherwise the reference would escape so little text.
    monkeypatch.setattr("mixprep.encoding.encoder._QUICK_VOCABULARY", 1 << 20)
    assert_equal_ids_and_masks(large_tokenizers / name)


@pytest.mark.parametrize("name", LARGE)
def test_every_token_and_its_neighbour(large_tokenizers, name):
    """Covers each merge that is kept, and so would show one that was left out wrongly."""
    encoder, tokenizer = (
        Encoder(load_tokenizer(str(large_tokenizers / name))),
        auto(str(large_tokenizers / name)),
    )
    size = encoder.spec.info.size
    texts = tokenizer.backend_tokenizer.decode_batch(
        [range(n, min(n + 200, size)) for n in range(0, size, 200)]
    )
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert encoder.encode(texts).to_arrow().to_pylist() == expected


@pytest.mark.parametrize("name", LARGE)
def test_ordinary_chats_need_no_reference(large_tokenizers, name, monkeypatch):
    folder = str(large_tokenizers / name)
    turns = [{"role": role, "content": "Café, 番茄 🍅"} for role in ("user", "assistant") * 2]
    text = auto(folder).apply_chat_template(turns, tokenize=False)
    monkeypatch.delattr(SpanEncoder, "_by_offsets")
    masked = SpanEncoder(Encoder(load_tokenizer(folder)))([Marked(text, [(0, 1)]), Marked("Hi", [(0, 2)])])
    assert masked.trained.sum() == 2


@pytest.mark.parametrize("name", LARGE)
def test_public_chats(large_tokenizers, shared, name):
    """The ids are `apply_chat_template`'s, and the masks those that the reference encoder's offsets give."""
    data, folder = shared / "data", str(large_tokenizers / name)
    files = ["openai_chat.jsonl", "llamafactory/kto_en_demo.json"]
    texts = [(data / file).read_text() for file in files]
    rows = [*map(json.loads, texts[0].splitlines()), *json.loads(texts[1])]
    for line in (data / "gsm8k_test.jsonl").read_text().splitlines()[:200]:
        turns = zip(("user", "assistant"), json.loads(line).values(), strict=True)
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    batch = RawRows.of([{"messages": row["messages"]} for row in rows])
    made, by_offsets = (
        ChatRecipe(RecipeOptions(), Encoder(load_tokenizer(folder), is_fast)).prepare(batch)
        for is_fast in (True, False)
    )
    assert len(made.kept) > 0.95 * len(rows)
    expected = auto(folder).apply_chat_template([rows[row]["messages"] for row in made.kept])["input_ids"]
    assert made.columns["input_ids"].to_pylist() == expected
    assert made.columns["labels"].equals(by_offsets.columns["labels"])


SPACES_REPLACED = normalizers.Replace(" ", "▁")
SENTENCEPIECE_FORMS = {
    "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES_REPLACED]), None),
    "gemma": (SPACES_REPLACED, pre_tokenizers.Split(" ", "merged_with_previous")),
    "always": (None, pre_tokenizers.Metaspace(prepend_scheme="always", split=False)),
    "split": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=True)),
}


@pytest.mark.parametrize("form", SENTENCEPIECE_FORMS)
def test_other_forms_of_sentencepiece(large_tokenizers, tmp_path, form):
    backend = Tokenizer.from_file(str(large_tokenizers / "mistral/tokenizer.json"))
    backend.normalizer, backend.pre_tokenizer = SENTENCEPIECE_FORMS[form]
    backend.add_tokens([AddedToken("<turn>", normalized=False), AddedToken("<normalized>")])
    # Gemma has tokens of white space, and Phi-3 has tokens that strip it.
    backend.add_tokens(
        [AddedToken("\n\n" if form == "gemma" else "<|end|>", rstrip=form != "gemma", normalized=False)]
    )
    assert_equal_ids_and_masks(save(backend, tmp_path), 300)


DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


@pytest.mark.parametrize(
    ("form", "engine"),
    [("deepseek", "first"), ("deepseek", "fastokens"), ("digits", "first"), ("nfc", "first")],
)
def test_other_byte_level_pipelines(tmp_path, monkeypatch, form, engine):
    backend = Tokenizer.from_str(auto(GPT2).backend_tokenizer.to_str())
    if form == "deepseek":
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    elif form == "digits":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    else:
        backend.normalizer = normalizers.NFC()
        backend.add_tokens([AddedToken("<normalized>"), AddedToken("  ")])
    # An engine is kept for each pipeline, so each gets a pipeline of its own.
    backend.add_special_tokens([AddedToken(f"<{engine}>", lstrip=form != "nfc")])
    if engine == "fastokens":
        monkeypatch.setattr(fast, "_suits_gigatoken", lambda pipeline: False)
    assert_equal_ids_and_masks(save(backend, tmp_path), 300)


def test_ids_that_are_not_in_the_order_of_the_merges():
    texts = odd_strings(500) + [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    ids = Encoder(load_tokenizer(ROBERTA)).encode(texts, special=True)
    assert ids.to_arrow().to_pylist() == auto(ROBERTA)(texts)["input_ids"]


def test_leaving_out_unused_merges_changes_no_id():
    rng = random.Random(2)
    for _ in range(30):
        words = {"".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(30)} | {"a", "b"}
        merges = [(w[:n], w[n:]) for w in sorted(words) for n in range(1, len(w)) if {w[:n], w[n:]} <= words]
        rng.shuffle(merges)
        vocabulary = {word: number for number, word in enumerate(sorted(words))}
        whole = {"type": "BPE", "vocab": vocabulary, "merges": merges}
        pruned = without_unused_merges(whole)
        assert (
            len({merge.replace(" ", "") for merge in pruned["merges"]}) == len(pruned["merges"]) < len(merges)
        )
        first, second = (Tokenizer.from_str(json.dumps({"model": model})) for model in (whole, pruned))
        for text in ["".join(rng.choices("ab", k=12)) for _ in range(100)]:
            assert first.encode(text).ids == second.encode(text).ids


def test_a_character_that_an_engine_gets_wrong_goes_to_the_reference(tmp_path, monkeypatch):
    encode = fast.FastEncoder.encode
    monkeypatch.setattr(
        fast.FastEncoder,
        "encode",
        lambda self, texts: encode(self, [text.replace("ж", "x") for text in texts]),
    )
    folder = str(save(byte_backend(filler=3), tmp_path))
    texts = ["é", "é", *["a" * 3000] * 200, "a" * 3000 + "ж"]
    assert Encoder(load_tokenizer(folder)).encode(texts)[202].tolist() == auto(folder).encode(texts[-1])


def test_an_engine_that_has_grown_is_loaded_again(tmp_path, monkeypatch):
    encoder, loads, load = (
        Encoder(load_tokenizer(str(save(byte_backend(filler=4), tmp_path)))),
        [],
        fast._Gigatoken._load,
    )
    monkeypatch.setattr(fast._Gigatoken, "_load", lambda self: loads.append(self) or load(self))
    monkeypatch.setattr(fast, "_MOST_GROWTH_BYTES", -1)
    assert encoder.encode(["ab"]).values.tolist() == encoder.encode(["ab"]).values.tolist() == [64, 65]
    assert len(loads) == 2


def test_only_a_large_vocabulary_waits_for_enough_text(large_tokenizers):
    large, small = load_tokenizer(str(large_tokenizers / "llama3")), load_tokenizer(GPT2)
    assert fast_encoder_repays(small, 100) and fast_encoder_repays(large, 1_000_000)
    assert not fast_encoder_repays(large, 50_000)


@pytest.mark.parametrize("name", [GPT2, T5, "mistral"])
def test_decoding_from_a_tokenizer_json(name, request):
    name = str(request.getfixturevalue("large_tokenizers") / name) if name == "mistral" else name
    spec, text = load_tokenizer(name), "Two words, and more"
    decoder = Decoder(spec.files["tokenizer/tokenizer.json"])
    ids = Encoder(spec, fast=False).encode([text + spec.special_tokens["eos_token"], ""])
    assert [row.strip() for row in decoder.decode(ids, skip_special=True)] == [text, ""]
    assert spec.special_tokens["eos_token"] in decoder.control_tokens
