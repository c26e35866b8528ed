"""Ways to skip decoding and encoding, which are exact for tokenizers built as GPT-2's is."""

import unicodedata

import numpy as np

from mixprep.encoding.encoder import Encoder
from mixprep.ragged import Ragged


def round_trip(encoder: Encoder, texts: list[str], ids: Ragged) -> list[str]:
    """`ids` decoded less special tokens, given the `texts` that they encode. Needs `encoder.plain`."""
    table = encoder.plain
    assert table
    # Decoding gives a normalised text back less some bytes, so if none is missing it gives the text.
    sizes, filled = np.zeros(len(ids), np.int32), ids.lengths > 0
    sizes[filled] = np.add.reduceat(table.decoded_sizes[ids.values], ids.offsets[:-1][filled], dtype=np.int32)
    decoded = list(texts)
    for row, (text, size) in enumerate(zip(texts, sizes.tolist(), strict=True)):
        if text.isascii():
            is_whole = len(text) == size
        else:
            is_whole = len(text.encode()) == size and (not table.normalises or _is_nfc(text))
        if not is_whole:
            decoded[row] = encoder.reference.decode(ids[row].tolist(), skip_special_tokens=True)
    return decoded


def _is_nfc(text: str) -> bool:
    # Python may know an older Unicode than the tokenizer, so a character that it doesn't know is suspect.
    return unicodedata.is_normalized("NFC", text) and "".join(text.split()).isprintable()


def encode_joined(
    encoder: Encoder, texts: list[str], heads: Ragged, tails: list[str], tail_ids: Ragged
) -> Ragged:
    """The ids of `texts`, each of which is a stripped head, given as ids, and then its tail."""
    if not encoder.plain or not all(tail.startswith(" ") for tail in tails):
        return encoder.encode(texts, special=True)
    # No token reaches from a word across the space after it.
    ids = heads.join(tail_ids)
    encoder.check_sample(texts, ids)
    return ids
