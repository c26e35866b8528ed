"""Opening the dataset that a reader names."""

import numpy as np

from mixprep.errors import OptionError
from mixprep.store.dataset import Dataset, open_dataset
from mixprep.store.folder import Location


def open_tokenized(path: Location) -> tuple[Dataset, int]:
    """The dataset at a path, a URL or hf://datasets/REPO[@REVISION], and its pad id."""
    if str(path).startswith("hf://"):
        from mixprep.hub.pull import cached_pull

        path = cached_pull(str(path))
    dataset = open_dataset(path)
    if dataset.manifest.tokenizer is None:
        raise OptionError(f"{dataset.home} holds raw rows, with no tokens. Mix it again with a tokenizer.")
    # glibc keeps freed memory up to the largest block it has seen freed. Without this, it may give each
    # batch's pages back to the kernel, and faulting them in again takes as long as filling them.
    np.empty(30 << 20, np.uint8)
    return dataset, dataset.manifest.tokenizer.pad_id
