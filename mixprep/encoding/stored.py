"""The tokenizer that a prepared dataset carries."""

from typing import Any

from mixprep.store.dataset import Dataset


def stored_tokenizer(dataset: Dataset) -> Any | None:
    """A `tokenizers.Tokenizer`, or None if the dataset has no tokenizer.json."""
    from tokenizers import Tokenizer

    path = dataset.root / "tokenizer" / "tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.is_file() else None
