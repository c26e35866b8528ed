"""The `inspect` command."""

from typing import Any

import msgspec
import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import read_record
from mixprep.dataset.split import Split
from mixprep.dataset.summary import summarize
from mixprep.encoding.loading import stored_tokenizer
from mixprep.errors import OptionError
from mixprep.indexing.stored import open_index, usable_indexes
from mixprep.inspecting.audit import MEASURED, audit
from mixprep.inspecting.numbers import count_of
from mixprep.inspecting.rows import describe_raw_row, describe_row, describe_step, trace
from mixprep.progress import log
from mixprep.remote.opening import open_dataset
from mixprep.storage.location import PathOrUrl

_FAULTS = dict(
    zip(MEASURED, ("no trained token", "BOS twice at the start", "EOS twice at the end"), strict=True)
)


def inspect(
    path: PathOrUrl,
    *,
    split: str | None = None,
    row: int | None = None,
    step: int | None = None,
    index: str = "default",
) -> dict[str, Any]:
    """A dataset's summary and audit; or one `row`, counted from 0; or one `step` of `index`, counted from 1.

    A row or a step is taken from `train` unless `split` names another.
    """
    if row is not None and step is not None:
        raise OptionError("give a row or a step, not both. A step lists its rows, which --row then shows.")
    for name, value in (("row", row), ("step", step)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
            raise OptionError(f"{name} is {value!r}. Give a whole number.")
    dataset = open_dataset(path)
    if row is None and step is None:
        return _overview(dataset, split)
    chosen = dataset.split(split or ("train" if "train" in dataset.splits else next(iter(dataset.splits))))
    place = {"path": dataset.home.location, "split": chosen.name}
    if row is not None:
        return place | _row(dataset, chosen, int(row))
    return place | describe_step(
        chosen, open_index(dataset, index), int(step or 0), stored_tokenizer(dataset)
    )


def _row(dataset: Dataset, split: Split, row: int) -> dict[str, Any]:
    if not 0 <= row < len(split):
        raise OptionError(f"there is no row {row:,}: the rows of {split.name} are 0 to {len(split) - 1:,}.")
    values = split.take(np.array([row])).to_pylist()[0]
    origin = f"row {row} of {split.name}{trace(dataset, split, row)}"
    if split.kind == "raw":
        return {"row": row} | describe_raw_row(values, origin)
    return {"row": row} | describe_row(values, stored_tokenizer(dataset), origin)


def _overview(dataset: Dataset, only: str | None) -> dict[str, Any]:
    summary, record = summarize(dataset), read_record(dataset.manifest)
    if only is not None:
        # A split whose rows were all dropped has a tally to show, and nothing to open.
        name = only if only in summary["splits"] else dataset.split(only).name
        summary["splits"] = {name: summary["splits"][name]}
    splits = [split for name, split in dataset.splits.items() if name in summary["splits"]]
    entries = [entry for split in splits for entry in audit(dataset, split, record)]
    _warn(entries)
    mixture = None
    if record:
        mixture = {"unit": record.unit, "sources": msgspec.to_builtins(record.sources)}
    indexes = {
        index.name: {
            "options": index.record.options,
            "steps": {name: len(index.split(name)) for name in index.record.splits},
        }
        for index in usable_indexes(dataset)
    }
    return summary | {"audit": entries, "mixture": mixture, "indexes": indexes}


def _warn(entries: list[dict[str, Any]]) -> None:
    for key, fault in _FAULTS.items():
        if faulty := [entry for entry in entries if entry.get(key)]:
            rows, first = count_of(sum(entry[key] for entry in faulty), "row"), faulty[0]
            log.warning(
                f"{rows} with {fault}. See one with --split {first['split']} --row {first['first_rows'][key]}"
            )
