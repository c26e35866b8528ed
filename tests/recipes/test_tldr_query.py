import random

import pytest

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.recipes.tldr_query import QueryFormat, QueryTruncator
from tests.factories import BERT, GPT2, PYTHIA, T5
from tests.tokenizers_made import auto, byte_backend, save

WORDS = [
    "the",
    "a",
    "internationalization",
    "don't",
    "1234",
    "café",
    "番茄",
    "🍅",
    "...",
    "=" * 20,
    "<|endoftext|>",
    "x" * 60,
]
GAPS = [" "] * 12 + ["", "", "  ", "\n", "\n\n", ". ", "\t"]
FORMATS = ["Post: {post}\n\nTL;DR:", "{post}", "{post}ization", "{post} or {post}?"]


def literal_loop(encoder, format, post, separator, limit):
    while len(auto(encoder.spec.info.name).encode(format.format(post=post))) > limit:
        if not post:
            return None
        post = post[: post.rindex(separator)] if separator in post else post[:-1]
    return format.format(post=post)


@pytest.mark.parametrize("name", [GPT2, PYTHIA, T5, BERT, "joins words"])
def test_the_fast_cut_equals_the_literal_loop(name, tmp_path):
    fast = name in (GPT2, PYTHIA)
    if name == "joins words":
        merges = [("t", "h"), ("th", "e"), ("the", "Ġ"), ("theĠ", "a"), ("x", "x"), ("xx", "xx")]
        name = str(save(byte_backend(merges, use_regex=False), tmp_path))
    encoder, rng, cut = Encoder(load_tokenizer(name), fast), random.Random(7), 0
    formats = {text: QueryTruncator(QueryFormat.parse(text), "post", "\n", 1, encoder) for text in FORMATS}
    for _ in range(120):
        gaps = rng.choice([GAPS, [" "], [""]])
        post = "".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(rng.choice([5, 15, 40])))
        format, truncator = rng.choice(list(formats.items()))
        truncator.separator, truncator.limit = rng.choice(["\n", "\n\n", ". ", "=="]), rng.randint(4, 40)
        expected = literal_loop(encoder, format, post, truncator.separator, truncator.limit)
        if expected != format.format(post=post):
            assert truncator.cut({"post": post}) == expected, (
                post,
                format,
                truncator.separator,
                truncator.limit,
            )
            cut += 1
    assert cut > 50


@pytest.mark.parametrize("unit", ["Plain words go on. ", "番茄的叶子", "line\n"])
def test_the_work_does_not_grow_with_the_post(unit, monkeypatch):
    encoder, sizes = Encoder(load_tokenizer(GPT2)), []
    encode = encoder.encode
    monkeypatch.setattr(
        encoder, "encode", lambda texts, **k: sizes.extend(map(len, texts)) or encode(texts, **k)
    )
    truncator = QueryTruncator(QueryFormat.parse(FORMATS[0]), "post", "\n", 512, encoder)
    short, work = truncator.cut({"post": unit * 2000}), sum(sizes)
    assert truncator.cut({"post": unit * 200_000}) == short
    assert sum(sizes) == 2 * work
