"""Plots of the `comparisons` recipe: the labellers' confidence, and the policies that were compared."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import Split
from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.charts import FEW, Measure, Scale, draw_bars, draw_list
from mixprep.plots.figure import BLUE, GREY, FigureTable, Sheet

Counts = dict[str, Counter[str]]
"""By split, then by name."""

MISSING = "missing"
_MOST_LINES = 2 * FEW


def comparison_plots(dataset: Dataset) -> Iterator[Sheet]:
    needed = {"response0_policy", "response1_policy", "policies"}
    splits = {name: split for name, split in dataset.splits.items() if needed <= set(split.schema.names)}
    if not splits or dataset.manifest.kind != "pairs":
        return
    confidences = {name: _confidences(split) for name, split in splits.items()}
    order = sorted(set().union(*confidences.values()), key=_confidence_order)
    caption = "Comparisons by how sure the labeller was (extra.confidence)."
    if not any("extra" in split.schema.names for split in splits.values()):
        caption += " The column extra was not in the input, or was not kept."
    yield _plot("confidence.png", "Confidence", caption, "confidence", confidences, order)

    policies = {name: _count(split, "response0_policy", "response1_policy") for name, split in splits.items()}
    caption = "Responses by the policy that wrote them. Each comparison has two."
    yield _plot("policies.png", "Policies", caption, "policy", policies, _by_frequency(policies))

    pairs = {name: _count(split, "policies") for name, split in splits.items()}
    caption = "Comparisons by the two policies that they set against each other."
    yield _plot(
        "policy_comparisons.png", "Policy comparisons", caption, "policies", pairs, _by_frequency(pairs)
    )


def _tally(values: pa.Array) -> Iterator[tuple[Any, int]]:
    for entry in values.value_counts().to_pylist():
        yield entry["values"], entry["counts"]


def _count(split: Split, *columns: str) -> Counter[str]:
    counts = Counter[str]()
    for batch in split.batches(columns):
        for values in batch.columns:
            for value, count in _tally(values):
                counts[MISSING if value is None else str(value)] += count
    return counts


def _confidences(split: Split) -> Counter[str]:
    if "extra" not in split.schema.names:
        return Counter({MISSING: len(split)})
    counts = Counter[str]()
    for batch in split.batches(["extra"]):
        for value, count in _confidence_tally(batch["extra"]):
            counts[_confidence_name(value)] += count
    return counts


def _confidence_tally(extra: pa.Array) -> Iterator[tuple[Any, int]]:
    if isinstance(extra.type, pa.JsonType):
        for text, count in _tally(extra.storage):
            value = json.loads(text or "null")
            yield value.get("confidence") if isinstance(value, dict) else None, count
    elif pa.types.is_struct(extra.type) and "confidence" in extra.type.names:
        # Unlike `field`, this is null wherever the whole object is.
        values = extra.flatten()[extra.type.names.index("confidence")].to_pylist()
        yield from ((value, 1) for value in values)
    else:
        yield None, len(extra)


def _confidence_name(value: Any) -> str:
    if value is None or value != value:
        return MISSING
    return f"{value:g}" if isinstance(value, float) else str(value)


def _confidence_order(name: str) -> tuple[bool, float, str]:
    try:
        return False, float(name), name
    except ValueError:
        return True, name == MISSING, name


def _by_frequency(counts: Counts) -> list[str]:
    total = sum(counts.values(), Counter[str]())
    return sorted(total, key=lambda name: (-total[name], name))


def _plot(file: str, title: str, caption: str, what: str, counts: Counts, order: list[str]) -> Sheet:
    table = FigureTable(
        [what, *counts], [[name, *(found[name] for found in counts.values())] for name in order]
    )
    sheet = Sheet(file, title, caption, table)
    splits = list(counts)
    across = 2 if len(splits) == 4 else 3
    for start in range(0, len(splits), across):
        group = {split: counts[split] for split in splits[start : start + across]}
        names = [name for name in order if any(found[name] for found in group.values())]
        rest = names[_MOST_LINES - 1 :] if len(names) > _MOST_LINES else []
        names = names[: len(names) - len(rest)]
        measures = [_measure(split, found, names, rest) for split, found in group.items()]
        draw_list(sheet, names + [count_of(len(rest), "other")] * bool(rest), measures, pitch=17)
    return sheet


def _measure(split: str, counts: Mapping[str, int], names: list[str], rest: list[str]) -> Measure:
    values = np.array([counts[name] for name in names] + [sum(counts[name] for name in rest)] * bool(rest))
    colors = [GREY if name == MISSING else BLUE for name in names] + [GREY] * bool(rest)
    return Measure(
        title=split,
        scale=Scale.up_to(values.max()),
        texts=[f"{value:,} · {percent(value / values.sum())}" if value else "" for value in values],
        draw=lambda axes, part: draw_bars(axes, values[part], colors[part]),
    )
