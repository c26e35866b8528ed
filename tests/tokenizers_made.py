"""Real tokenizers, and small ones made for a test."""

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
