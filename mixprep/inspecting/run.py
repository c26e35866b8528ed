"""The `inspect` command, and the overview of a dataset that it gives by default."""

import os
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast, overload

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import MOST_RANKS
from mixprep.dataset.mixture import Unit
from mixprep.dataset.summary import Summary, summarize
from mixprep.errors import OptionError
from mixprep.findings import Option, warn
from mixprep.indexing.stored import open_index, usable_indexes
from mixprep.inputs.options import ReadOptions
from mixprep.inspecting.audit import MEASURED, AuditEntry, audit
from mixprep.inspecting.first_look import FirstLook, first_look
from mixprep.inspecting.numbers import count_of
from mixprep.inspecting.rows import Step, StoredRow, describe_step, describe_stored_row
from mixprep.inspecting.search import DroppedRows, FoundRows, find_rows, list_dropped
from mixprep.mixing.result import grouping_columns, summarize_record
from mixprep.progress import human_bytes, log
from mixprep.remote.opening import is_raw, open_dataset
from mixprep.storage.location import PathOrUrl

# The audit fetches the tokens of a dataset at a URL only if they take no more than this.
_MOST_FETCHED_BYTES = 4_000_000


class MixtureOverview(TypedDict):
    unit: Unit
    sources: list[dict[str, Any]]
    """Each `SourceRecord`, as JSON."""


class IndexOverview(TypedDict):
    options: dict[str, Any]
    step: str
    """Its size in words."""
    steps: dict[str, int]
    """By split."""


class Overview(Summary):
    audit: list[AuditEntry]
    mixture: MixtureOverview | None
    indexes: dict[str, IndexOverview]
    grouped_by: NotRequired[dict[str, list[str]]]
    """For each source that has some, the unread columns that `expand_by`, `holdout_by` or `order_by` uses."""


Inspected = Overview | StoredRow | Step | FoundRows | DroppedRows | FirstLook


@overload
def inspect(
    path: PathOrUrl, *, split: str | None = None, reading: ReadOptions = ...
) -> Overview | FirstLook: ...
@overload
def inspect(path: PathOrUrl, *, row: int, split: str | None = None) -> StoredRow: ...
@overload
def inspect(
    path: PathOrUrl, *, step: int, split: str | None = None, index: str = ..., world_size: int | None = None
) -> Step: ...
@overload
def inspect(
    path: PathOrUrl, *, where: str, split: str | None = None, index: str = ..., limit: int | None = None
) -> FoundRows: ...
@overload
def inspect(
    path: PathOrUrl,
    *,
    dropped: Literal[True],
    split: str | None = None,
    where: str | None = None,
    limit: int | None = None,
) -> DroppedRows: ...
@overload
def inspect(path: PathOrUrl, **options: Any) -> Inspected: ...
def inspect(  # type: ignore[misc]
    path: PathOrUrl,
    *,
    split: str | None = None,
    row: int | None = None,
    step: int | None = None,
    index: str = "default",
    world_size: int | None = None,
    where: str | None = None,
    dropped: bool = False,
    limit: int | None = None,
    reading: ReadOptions | None = None,
) -> Inspected:
    """A dataset's counts and audit, or the part of it that one option asks for. Nothing is written.

    - `row`, counted from 0: its tokens, its mask, and where it came from.
    - `step` of `index`, counted from 1: its rows with their origins, and their ranks for a `world_size`.
    - `where`, an SQL expression: the rows that pass, with their origins and the steps that use them.
    - `dropped`: the rows that were dropped, with the reason. `where` then chooses among those.

    Rows and steps come from `train` unless `split` names another. `limit` lists at most that many rows.

    Of raw files or a Hub dataset, it describes a sample, and gives the `command` that tokenizes them.
    `reading` says how to read them, where their content doesn't.

        inspect("mixed", step=37)["origins"][0]  # Its row, source, file and line.
    """
    asked = {"row": row, "step": step, "dropped": dropped or None, "where": None if dropped else where}
    _check_options(asked, world_size, limit)
    if all(value is None for value in (split, *asked.values())) and is_raw(path):
        return first_look(os.fspath(path), reading or ReadOptions())
    dataset = open_dataset(path)
    if reading not in (None, ReadOptions()):
        raise OptionError(f"{dataset.home} is prepared already. Leave out the options for reading raw files.")
    if split is not None and split not in dataset.manifest.splits:
        dataset.split(split)  # Raises the error that names the splits.
    if dropped:
        return list_dropped(dataset, split, where, limit)
    if row is None and step is None and where is None:
        return _overview(dataset, split)
    rows = dataset.split(split or ("train" if "train" in dataset.splits else next(iter(dataset.splits))))
    if row is not None:
        return describe_stored_row(dataset, rows, int(row))
    if step is not None:
        return describe_step(dataset, rows, open_index(dataset, index), int(step), world_size)
    return find_rows(dataset, rows, str(where), index, limit)


def _check_options(asked: Mapping[str, object], world_size: int | None, limit: int | None) -> None:
    given = [name for name, value in asked.items() if value is not None]
    if len(given) > 1:
        raise OptionError(
            f"give --{given[0]} or --{given[1]}, not both. Any row that is listed, --row shows."
        )
    numbers = {"row": asked["row"], "step": asked["step"], "world_size": world_size, "limit": limit}
    for name, value in numbers.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
            raise OptionError(f"{name} is {value!r}. Give a whole number.")
    if not isinstance(asked["where"], str | None):
        raise OptionError(f'where is {asked["where"]!r}. Give an SQL expression, such as "length > 100".')
    if world_size is not None and given != ["step"]:
        raise OptionError("--world-size says which rank gets each row of a step. Add --step N.")
    if world_size is not None and not 1 <= world_size <= MOST_RANKS:
        raise OptionError(f"world_size is {world_size:,}. Give 1 to {MOST_RANKS:,}.")
    if limit is not None and limit < 0:
        raise OptionError(f"limit is {limit}. Give 0 or more.")


def _overview(dataset: Dataset, only: str | None) -> Overview:
    summary, record = summarize(dataset), dataset.manifest.mixture
    if only is not None:
        summary["splits"] = {only: summary["splits"][only]}
    # A split whose rows were all dropped has a tally to show, and nothing to audit.
    splits = [split for name, split in dataset.splits.items() if name in summary["splits"]]
    read_tokens = not dataset.home.remote or _is_worth_fetching(dataset)
    entries = [entry for split in splits for entry in audit(dataset, split, record, read_tokens=read_tokens)]
    _warn_of_faults(entries)
    mixture = None
    if record:
        mixture = MixtureOverview(
            unit=record.unit, sources=summarize_record(record, dataset.manifest.findings)["sources"]
        )
    indexes = {
        index.name: IndexOverview(
            options=dict(index.record.build_key.options),
            step=index.describe_step(),
            steps={name: len(index.split(name)) for name in index.record.splits},
        )
        for index in usable_indexes(dataset)
    }
    overview = cast(Overview, {**summary, "audit": entries, "mixture": mixture, "indexes": indexes})
    if record and (grouped_by := grouping_columns(dataset.manifest.options, record)):
        overview["grouped_by"] = grouped_by
    return overview


def _is_worth_fetching(dataset: Dataset) -> bool:
    size = sum(shard.bytes for shard in dataset.manifest.shards)
    if not dataset.kind.has_tokens or (size <= _MOST_FETCHED_BYTES and not dataset.manifest.links):
        return True
    log.info(
        f"the tokens were not fetched, so doubled markers are not counted. To count them, pull the dataset "
        f"({human_bytes(size)}) and inspect the copy."
    )
    return False


def _warn_of_faults(entries: list[AuditEntry]) -> None:
    for key, fault in MEASURED.items():
        counts = [cast(int, entry.get(key, 0)) for entry in entries]
        if any(counts):
            first = entries[np.flatnonzero(counts)[0]]
            words = Option("split", first["split"]), " ", Option("row", first["first_rows"][key])
            warn(
                key, f"{count_of(sum(counts), 'row')} with {fault}. See one with ", *words, count=sum(counts)
            )
