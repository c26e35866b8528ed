"""Where a row came from."""

import numpy as np

from mixprep.errors import MixprepError
from mixprep.store.dataset import Dataset, link_location, open_dataset
from mixprep.store.folder import is_url
from mixprep.store.manifest import Link
from mixprep.store.mixture import read_record
from mixprep.store.split import Split


def trace(dataset: Dataset, split: Split, row: int) -> str:
    """A phrase that leads back through any mixtures to the file and line, as far as they are known."""
    record = read_record(dataset.manifest)
    if record is None:
        origin = split.origin(row)
        if origin is None:
            return ""
        source = dataset.manifest.inputs[origin[0]]
        return f", from {source.name}, {source.unit} {origin[1]}"
    found = split.take(np.array([row]), ["source", "source_row"]).to_pylist()[0]
    link = record.origin(split.name, row, found["source"])
    phrase = f", from source {found['source']!r}, row {found['source_row']} of its {link.split}"
    prepared = _open(dataset, link)
    return phrase + (trace(prepared, prepared.split(link.split), found["source_row"]) if prepared else "")


def _open(mixture: Dataset, link: Link) -> Dataset | None:
    """The prepared source, unless it is gone, has changed, or would have to be downloaded."""
    location = link_location(mixture.home, link)
    if is_url(location) and not mixture.manifest.links:
        return None
    try:
        source = open_dataset(location)
    except (MixprepError, OSError):
        return None
    return source if source.identity == link.identity and source.home != mixture.home else None
