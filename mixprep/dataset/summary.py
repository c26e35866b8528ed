"""A dataset's counts and lengths, as the commands report them."""

from typing import Any

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import Manifest
from mixprep.ragged import Array


def percentiles(lengths: Array) -> dict[str, float]:
    """The mean, the extremes, and for `pN` the smallest limit that keeps N percent of the rows whole."""
    ranks = {f"p{share}": max(-(-len(lengths) * share // 100) - 1, 0) for share in (50, 90, 95, 99)}
    ranks = {"min": 0} | ranks | {"max": len(lengths) - 1}
    ordered = np.sort(lengths)
    return {name: int(ordered[rank]) for name, rank in ranks.items()} | {"mean": float(lengths.mean())}


def summarize_manifest(location: str, manifest: Manifest) -> dict[str, Any]:
    splits = {
        name: {
            "rows": info.rows,
            "tokens": info.tokens,
            "trained_tokens": info.trained_tokens,
            "rows_read": info.tally.rows_read,
            "dropped": info.tally.dropped,
            "counts": info.tally.counts,
        }
        for name, info in manifest.splits.items()
    }
    return {
        "path": location,
        "kind": manifest.kind,
        "identity": manifest.identity,
        "recipe": manifest.options.get("recipe"),
        "tokenizer": manifest.tokenizer.name if manifest.tokenizer else None,
        "encoder": manifest.encoder,
        "splits": splits,
    }


def summarize(dataset: Dataset) -> dict[str, Any]:
    """`summarize_manifest`, with the percentiles of `length` in each tokenized split."""
    summary = summarize_manifest(dataset.home.location, dataset.manifest)
    if dataset.manifest.kind != "raw":
        for name, split in dataset.splits.items():
            summary["splits"][name]["length"] = percentiles(split.column("length"))
    return summary
