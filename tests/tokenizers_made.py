"""Real tokenizers, and small ones made for a test."""

import random
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@cache
def auto(name, pad_token=None):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if pad_token:
        tokenizer.add_special_tokens({"pad_token": pad_token})
    return tokenizer


def save(backend, folder, **special):
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def byte_backend(merges=(), filler=0, use_regex=True):
    """A byte-level BPE whose first ids are the 256 bytes."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokens += [f"filler{number}" for number in range(filler)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.decoder = decoders.ByteLevel()
    return backend


def odd_strings(count):
    rng = random.Random(3)
    parts = [
        *" \t\n\r'.,0\x04\x1d",
        "  ",
        "the",
        "'s",
        "é",
        "e\u0301",
        "番",
        "🍅",
        "<|endoftext|>",
        "<|im_end|>",
        "[PAD]",
    ]

    def part():
        return (
            rng.choice(parts)
            if rng.random() < 0.8
            else chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)]))
        )

    return ["".join(part() for _ in range(rng.randrange(12))) for _ in range(count)]
