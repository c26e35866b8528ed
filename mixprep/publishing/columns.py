"""What the card says about each column."""

import re

from mixprep.store.manifest import Manifest

_MEANINGS = {
    "input_ids": "Token ids, unpadded.",
    "labels": "`input_ids`, unshifted, with -100 where a token is not trained.",
    "chosen_ids": "Token ids of the prompt and the preferred answer, unpadded.",
    "rejected_ids": "Token ids of the prompt and the other answer, unpadded.",
    "prompt_length": "How many leading tokens of each side are the prompt.",
    "length": "The row's tokens; for a pair, those of its longer side.",
    "trained_length": "How many of its tokens are trained; for a pair, on both sides.",
    "row_hash": "A hash of the ids and the mask. Equal rows have equal hashes.",
}
_MIXTURE_MEANINGS = {"source": "The name of the row's source.", "source_row": "Its row number there, from 0."}
_TLDR_MEANINGS = {
    r"query": "The post in the query format, cut to fit.",
    r"query_token": "Token ids of `query`, padded to the query length.",
    r"(.+)_token": r"Token ids of `\1`, cut at its limit and padded on the right.",
    r"(.+)_token_len": r"The tokens of `\1` before cutting and padding.",
    r"(.+)_token_response_label": r"`\1_token`, with the pad id in place of the query.",
    r"reference_response|response[01]|chosen|rejected": "A summary, with a leading space and EOS.",
    r"query_(reference_response|response[01]|chosen|rejected)": r"`query`, then `\1`.",
    r"(response[01]|chosen|rejected)_policy": r"The policy that wrote `\1`.",
    r"policies": "Both policies, sorted and joined by `--`.",
}


def meaning_of(column: str, manifest: Manifest) -> str:
    """A sentence in Markdown."""
    known = _MEANINGS if manifest.kind != "raw" else {}
    if manifest.mixture:
        known = known | _MIXTURE_MEANINGS
    if column in known:
        return known[column]
    recipes = {source.get("recipe") for source in (manifest.mixture or {}).get("sources", [manifest.options])}
    if recipes <= {"tldr", "comparisons"} and column.isidentifier():
        for pattern, meaning in _TLDR_MEANINGS.items():
            if found := re.fullmatch(pattern, column):
                return found.expand(meaning)
    return "Kept from the input."
