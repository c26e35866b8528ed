"""What `mix` returns. These are plain dicts, typed so that an editor completes their keys."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from mixprep.dataset.kinds import KindName
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.summary import SplitSummary
from mixprep.findings import Finding, FindingSummary, warnings_in, warnings_of_source
from mixprep.indexing.run import IndexResult
from mixprep.mixing.choosing_columns import choosing_columns
from mixprep.mixing.config.node import Node
from mixprep.mixing.config.paths import source_name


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
    kind: KindName
    identity: str
    """A dry run has it only if `expect` names one."""
    recipe: str | None
    tokenizer: str | None
    encoder: str | None
    splits: dict[str, SplitSummary] | dict[str, PlannedSplit]
    kept_columns: list[str]
    """The unread columns that are stored beside the tokens, if there are any."""
    grouped_by: dict[str, list[str]]
    """For each source that has some, the unread columns that `expand_by`, `holdout_by` or `order_by` uses."""
    mixture: dict[str, Any]
    """The fields of `MixtureRecord`, which says what they mean."""
    index: IndexResult | PlannedIndex
    warnings: list[str]
    findings: list[FindingSummary]
    """The warnings and notes, as data."""
    dry_run: bool
    up_to_date: bool
    differences: list[str]
    """This and `up_to_date` come from a dry run with an output."""


def summarize_record(record: MixtureRecord, findings: Sequence[Finding]) -> dict[str, Any]:
    """The record less `parts`, with each source's warnings from tokenizing, and the others."""
    summary: dict[str, Any] = msgspec.to_builtins(record)
    del summary["parts"]
    for source in [*summary["sources"], *summary["expanded"]]:
        source["warnings"] = warnings_of_source(findings, source["name"])
        source["order_by"] = (source.pop("order", None) or {}).get("by")
    return summary | {"warnings": warnings_in(finding for finding in findings if not finding.subjects)}


def grouping_columns(config: Mapping[str, Any], record: MixtureRecord) -> dict[str, list[str]]:
    """`MixResult.grouped_by`, from the config as the manifest stores it."""
    used = {}
    for entry in config.get("sources", ()):
        keys = {**config, **entry}
        holds_out = keys.get("holdout") or keys.get("holdout_rows")
        holdout_by = keys.get("holdout_by") if holds_out else None
        given = (holdout_by, keys.get("expand_by"), keys.get("order_by"))
        name = source_name(Node(None, "config").wrap(entry).entries())
        used[name] = choosing_columns(*(str(key) if key else None for key in given))
    found = {
        source.name: [
            name for name in source.unread_columns if name in used.get(source.entry or source.name, ())
        ]
        for source in (*record.expanded, *record.sources)
    }
    return {name: columns for name, columns in found.items() if columns}
