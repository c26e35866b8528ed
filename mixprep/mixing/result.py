"""What `mix` returns. These are plain dicts, typed so that an editor completes their keys."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

import msgspec

from mixprep.dataset.manifest import Kind
from mixprep.dataset.mixture import Amounts, Deviation, MixtureRecord, Unit
from mixprep.dataset.summary import SplitSummary
from mixprep.indexing.run import IndexResult
from mixprep.mixing.config.node import Node
from mixprep.mixing.config.paths import source_name


class TallySummary(TypedDict):
    rows_read: int
    dropped: dict[str, int]
    counts: dict[str, int]


class SourceSummary(TypedDict):
    """The fields of `SourceRecord`, which says what they mean."""

    name: str
    entry: str | None
    role: Literal["main", "replay"]
    amount: str
    requested: int
    requested_share: float
    available: Amounts
    taken: Amounts
    shares: dict[Unit, float]
    deviation: Deviation | None
    epochs: float
    held_out: int
    tally: TallySummary
    recipe: str | None
    inputs: list[dict[str, Any]]
    license: str | None
    contaminated: dict[str, int]
    warnings: list[str]
    unread_columns: list[str]
    longest_unsplittable: int | None
    seen_rows: int
    first_passes: list[int]


class StageSummary(TypedDict):
    start: int
    stop: int
    taken: dict[str, Amounts]


class MixtureSummary(TypedDict):
    """The fields of `MixtureRecord`, less `parts`."""

    unit: Unit
    seed: int
    shuffle: bool
    sources: list[SourceSummary]
    expanded: list[SourceSummary]
    stages: list[StageSummary]
    limited_by: str | None
    splits: dict[str, dict[str, Amounts]]
    after: dict[str, Any] | None
    warnings: list[str]


class PlannedSplit(TypedDict):
    rows: int


class PlannedSteps(TypedDict):
    steps: int


class PlannedIndex(TypedDict):
    name: str
    splits: dict[str, PlannedSteps]


class MixResult(TypedDict, total=False):
    """`print_config` gives only `changed`, `form`, `unused_keys` and `config`."""

    changed: bool
    """Whether anything was written. In a dry run with an output: whether anything would be."""
    form: str
    """`mixprep`, or the other tool whose config was read."""
    unused_keys: list[str]
    config: dict[str, Any]
    path: str
    kind: Kind
    identity: str
    """A dry run has it only if `expect` names one."""
    recipe: str | None
    tokenizer: str | None
    encoder: str | None
    splits: dict[str, SplitSummary] | dict[str, PlannedSplit]
    kept_columns: list[str]
    """The unread columns that are stored beside the tokens, if there are any."""
    grouped_by: dict[str, list[str]]
    """For each source that has some, the unread columns that `expand_by` or `holdout_by` uses."""
    mixture: MixtureSummary
    index: IndexResult | PlannedIndex
    warnings: list[str]
    dry_run: bool
    up_to_date: bool
    differences: list[str]
    """This and `up_to_date` come from a dry run with an output."""


def summarize_record(record: MixtureRecord) -> MixtureSummary:
    summary: Any = msgspec.to_builtins(record)
    del summary["parts"]
    return cast(MixtureSummary, summary)


def grouping_columns(config: Mapping[str, Any], record: MixtureRecord) -> dict[str, list[str]]:
    """`MixResult.grouped_by`, from the config as the manifest stores it."""
    used = {}
    for entry in config.get("sources", ()):
        keys = {**config, **entry}
        holds_out = keys.get("holdout") or keys.get("holdout_rows")
        paths = (keys.get("expand_by"), keys.get("holdout_by") if holds_out else None)
        name = source_name(Node(None, "config").wrap(entry).entries())
        used[name] = {str(path).partition(".")[0] for path in paths if path}
    found = {
        source.name: [
            name for name in source.unread_columns if name in used.get(source.entry or source.name, ())
        ]
        for source in (*record.expanded, *record.sources)
    }
    return {name: columns for name, columns in found.items() if columns}
