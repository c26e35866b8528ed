"""From rows back to their source, file and line, and on to the steps that use them."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
import pyarrow as pa

from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.origins import ORIGINS, UNKNOWN, Tracer, inputs_of, parts_of
from mixprep.dataset.provenance import Link
from mixprep.dataset.split import StoredSplit, groups, restore_order
from mixprep.errors import MixprepError
from mixprep.findings import warn
from mixprep.indexing.stored import SplitIndex
from mixprep.inspecting.numbers import count_of
from mixprep.ragged import Ints, to_arrow, to_strings
from mixprep.remote.opening import open_dataset
from mixprep.storage.location import Location


class RowOrigin(TypedDict):
    row: int
    source: str | None
    """None outside a mixture."""
    file: str | None
    """None where the dataset doesn't record it."""
    line: int | None
    """From 1. In a format with no lines, such as Parquet, it counts rows."""


class RowTracer:
    """The origins of a dataset's rows by name. It reads no tokens."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._tracer = dataset, Tracer(dataset)
        self._record, self._inputs = dataset.manifest.mixture, inputs_of(dataset.manifest)
        self._prepared_sources: dict[Link, RowTracer | None] = {}

    def __call__(self, split: StoredSplit, rows: Ints) -> pa.RecordBatch:
        """The columns of `RowOrigin`, and `unit`, which says what `line` counts."""
        sources = split.take(rows, ["source"])["source"] if self._record else pa.nulls(len(rows), pa.string())
        places = self._places(split, rows)
        return pa.record_batch(
            {"row": to_arrow(rows), "source": sources} | {name: places[name] for name in places.schema.names}
        )

    def _places(self, split: StoredSplit, rows: Ints) -> pa.RecordBatch:
        if self._record and ORIGINS not in self.dataset.manifest.files and len(rows):
            # An older mixture knows only where its prepared sources were.
            parts, source_rows = parts_of(self._record, split, rows)
            found = list(groups(parts))
            links = [self._record.parts[split.name][number].link for number, _ in found]
            batches = [
                self._places_in(link, source_rows[at]) for link, (_, at) in zip(links, found, strict=True)
            ]
            return restore_order(batches, [at for _, at in found])
        origins = self._tracer(split, rows)
        known = origins.files != UNKNOWN
        files = pa.array(origins.files, mask=~known)
        return pa.record_batch(
            {
                "file": to_strings(file.name for file in self._inputs).take(files),
                "line": pa.array(origins.lines, mask=~known),
                "unit": to_strings(file.unit for file in self._inputs).take(files),
            }
        )

    def _places_in(self, link: Link, rows: Ints) -> pa.RecordBatch:
        if link not in self._prepared_sources:
            self._prepared_sources[link] = self._open(link)
        if source := self._prepared_sources[link]:
            return source._places(source.dataset.split(link.split), rows)
        kinds = {"file": pa.string(), "line": pa.int64(), "unit": pa.string()}
        return pa.record_batch({name: pa.nulls(len(rows), kind) for name, kind in kinds.items()})

    def _open(self, link: Link) -> "RowTracer | None":
        """The prepared source, unless it is gone, has changed, or would have to be downloaded."""
        location = link_location(self.dataset.home, link)
        if Location.of(location).remote and not self.dataset.manifest.links:
            return None
        try:
            source = open_dataset(location)
        except (MixprepError, OSError):
            return None
        if source.identity != link.identity or source.home == self.dataset.home:
            return None
        return RowTracer(source)

    def explain_gaps(self, missing: int) -> None:
        """Says why that many rows have no file and line, if any have none."""
        if not missing:
            return
        if self._record and ORIGINS not in self.dataset.manifest.files:
            cause = (
                "this mixture doesn't store them, as older ones don't, and its prepared sources are not at "
                "hand. Mix it again with --overwrite."
            )
        else:
            cause = "they come from a dataset that doesn't store them, such as one pulled from the Hub."
        warn(
            "unknown_origins",
            f"file and line are not known for {count_of(missing, 'row')}: {cause}",
            count=missing,
        )


def uses_of_rows(index: SplitIndex) -> Iterator[tuple[Ints, Ints]]:
    """The row and the step of each entry of an index, in the order of the steps, a part at a time."""
    first_step = 1
    for steps in index.runs():
        yield steps["rows"], steps.step_of_entries() + first_step
        first_step += len(steps)


def first_steps(index: SplitIndex, rows: int) -> Ints:
    """Past the last step for a row that no step uses."""
    first = np.full(rows, len(index) + 1, np.int64)
    for used, steps in uses_of_rows(index):
        np.minimum.at(first, used, steps)
    return first
