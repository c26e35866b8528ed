"""The indexes that a dataset's overview and plots cover."""

from collections.abc import Iterator

from mixprep.errors import DataError
from mixprep.indexing.stored import Index, list_indexes, open_index
from mixprep.progress import log
from mixprep.store.dataset import Dataset


def usable_indexes(dataset: Dataset) -> Iterator[Index]:
    """A damaged or stale index is left out with a warning, since the rows can still be looked at."""
    for name in list_indexes(dataset):
        try:
            yield open_index(dataset, name)
        except DataError as error:
            log.warning(f"index {name!r} is left out: {error}")
