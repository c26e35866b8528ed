"""Plots of preference pairs: answer lengths, contradicting labels, and the policies that were compared."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from mixprep.arrow_types import from_arrow
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import Split
from mixprep.inspecting.lengths import choose_bins
from mixprep.inspecting.numbers import count_of, percent
from mixprep.inspecting.pairs import PairFigures, measure_pairs
from mixprep.plots.charts import (
    FEW,
    Measure,
    Panel,
    Scale,
    add_list,
    add_panels,
    bin_borders,
    bin_scale,
    draw_bars,
)
from mixprep.plots.figure import BLUE, GREY, INK, MUTED, PALE, RED, NumberTable, Plot

MISSING = "missing"
_MOST_LINES = 2 * FEW
_POLICY_COLUMNS = ("response0_policy", "response1_policy", "policies")
_AGREEMENT = {
    "once": "occur once",
    "agree": "repeated, labels agree",
    "disagree": "repeated, labels disagree",
}
_COLORS = {MISSING: GREY, _AGREEMENT["disagree"]: RED}
_DENSITY = LinearSegmentedColormap.from_list("density", [PALE, BLUE, INK])


def pair_plots(dataset: Dataset) -> Iterator[Plot]:
    if not dataset.kind.is_paired:
        return
    figures = {name: measure_pairs(split) for name, split in dataset.splits.items()}
    yield _answer_lengths(figures)
    if any(each.repeated.any() for each in figures.values()):
        counts = pd.DataFrame({name: each.agreement for name, each in figures.items()}).rename(_AGREEMENT)
        caption = "Rows with the same prompt and the same two answers, in either order, count as one pair."
        yield _count_plot("repeated_pairs.png", "Repeated pairs", caption, counts.rename_axis("pairs that"))
    comparisons = {
        name: _comparisons(split)
        for name, split in dataset.splits.items()
        if set(_POLICY_COLUMNS) <= set(split.schema.names)
    }
    if comparisons:
        yield from _comparison_plots(pd.concat(comparisons, names=["split", "row"]).reset_index())


def _answer_lengths(figures: Mapping[str, PairFigures]) -> Plot:
    rows, panels = [], []
    for name, each in figures.items():
        difference = each.chosen_length - each.rejected_length
        longer, equal, shorter = (
            percent(found.mean()) for found in (difference > 0, difference == 0, difference < 0)
        )
        medians = [int(np.median(lengths)) for lengths in (each.chosen_length, each.rejected_length)]
        rows.append([name, *medians, longer, equal, shorter])
        panels.append(_length_panel(name, each, f"chosen is longer in {longer}"))
    header = ["split", "median chosen", "median rejected", "chosen is longer", "equal", "chosen is shorter"]
    caption = (
        "Pairs by the tokens of their answers; darker is more. Above the line, the chosen one is longer. "
        "If most pairs lie on one side, a model can learn to judge by length."
    )
    plot = Plot("pair_lengths.png", "Chosen against rejected length", caption, NumberTable(header, rows))
    add_panels(plot, panels, 2, height=220)
    return plot


def _length_panel(split: str, figures: PairFigures, headline: str) -> Panel:
    both = np.concatenate([figures.chosen_length, figures.rejected_length])
    bins = choose_bins(int(both.min()), int(np.median(both)), int(both.max()), 40)
    borders, scale = bin_borders(bins), bin_scale(bins)
    counts = np.histogram2d(figures.chosen_length, figures.rejected_length, [bins.edges + 0.5] * 2)[0]

    def draw(axes: Axes) -> None:
        axes.pcolormesh(borders, borders, np.where(counts > 0, counts, np.nan), cmap=_DENSITY)
        axes.plot([scale.low, scale.high], [scale.low, scale.high], color=RED, linewidth=0.8, dashes=(3, 2))
        axes.set_ylabel("tokens of the chosen answer")

    return Panel(
        title=split,
        headline=headline,
        subtitle=count_of(len(figures.chosen_length), "pair") + (", on log scales" if bins.log else ""),
        x=scale,
        y=scale,
        x_label="tokens of the rejected answer",
        draw=draw,
    )


def _comparisons(split: Split) -> pd.DataFrame:
    """What the recipe `comparisons` stored beside the tokens, with None where a column was not kept."""
    wanted = [*_POLICY_COLUMNS, "choice", "extra"]
    stored = [name for name in wanted if name in split.schema.names]
    batches = [{name: from_arrow(batch[name]) for name in stored} for batch in split.batches(stored)]
    table = pd.concat([pd.DataFrame(batch, dtype=object) for batch in batches]).reindex(columns=wanted)
    table[list(_POLICY_COLUMNS)] = table[list(_POLICY_COLUMNS)].fillna(MISSING)
    return table.assign(confidence=table.pop("extra").map(_confidence))


def _confidence(extra: Any) -> str:
    value = extra.get("confidence") if isinstance(extra, dict) else None
    if value is None or value != value:
        return MISSING
    return f"{value:g}" if isinstance(value, float) else str(value)


def _comparison_plots(table: pd.DataFrame) -> Iterator[Plot]:
    confidences = _counts(table, "confidence").sort_index(
        key=lambda names: pd.to_numeric(names, errors="coerce")
    )
    caption = (
        "Comparisons by the labeller's rating, extra.confidence. The scale is signed: "
        "1 to 4 favour response 0, 6 to 9 favour response 1, and the ends are the surest."
    )
    if list(confidences.index) == [MISSING]:
        caption += " The input has no rating, or its column extra was not kept."
    yield _count_plot("confidence.png", "Confidence", caption, confidences)

    responses = pd.concat(
        table.assign(policy=table[f"response{side}_policy"], won=table["choice"] == side) for side in (0, 1)
    ).reset_index(drop=True)
    caption = "Responses by the policy that wrote them. Each comparison has two."
    yield _count_plot("policies.png", "Policies", caption, _counts(responses, "policy"))

    caption = "Comparisons by the two policies that they set against each other."
    yield _count_plot("policy_comparisons.png", "Policy comparisons", caption, _counts(table, "policies"))

    contests = responses[
        responses["choice"].notna() & (responses["response0_policy"] != responses["response1_policy"])
    ]
    if len(contests):
        yield _win_rates(contests)


def _counts(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """A row for each value of `column`, the commonest first, and a column for each split."""
    counts = pd.crosstab(table[column], table["split"])[table["split"].unique()]
    return counts.loc[counts.sum(axis=1).sort_values(ascending=False, kind="stable").index]


def _count_plot(file: str, title: str, caption: str, counts: pd.DataFrame) -> Plot:
    table = NumberTable(
        [counts.index.name, *counts.columns], counts.reset_index(allow_duplicates=True).to_numpy().tolist()
    )
    plot = Plot(file, title, caption, table)
    across = 2 if len(counts.columns) == 4 else 3
    for start in range(0, len(counts.columns), across):
        shown = counts.iloc[:, start : start + across]
        shown = shown[shown.any(axis=1)]
        colors = [_COLORS.get(name, BLUE) for name in shown.index]
        if len(shown) > _MOST_LINES:
            shown, rest = shown[: _MOST_LINES - 1], shown[_MOST_LINES - 1 :]
            shown = pd.concat([shown, rest.sum().to_frame(count_of(len(rest), "other")).T])
            colors = [*colors[: _MOST_LINES - 1], GREY]
        add_list(plot, list(shown.index), [_count_bars(shown[split], colors) for split in shown], pitch=17)
    return plot


def _count_bars(counts: pd.Series, colors: list[str]) -> Measure:
    values = counts.to_numpy()
    return Measure(
        title=str(counts.name),
        scale=Scale.up_to(values.max()),
        texts=[f"{value:,} · {percent(value / values.sum())}" if value else "" for value in values],
        draw=lambda axes, part: draw_bars(axes, values[part], colors[part]),
    )


def _win_rates(contests: pd.DataFrame) -> Plot:
    rates = contests.groupby("policy")["won"].agg(wins="sum", of="size", rate="mean")
    rates = rates.sort_values(["rate", "of"], ascending=False, kind="stable")
    rows = [[policy, wins, of, percent(rate)] for policy, wins, of, rate in rates.itertuples()]
    caption = (
        "How often each policy's response was chosen over that of another policy, in all splits together."
    )
    if len(rates) > _MOST_LINES:
        caption += f" Only the {_MOST_LINES} policies with the most comparisons are drawn."
        rates = rates[rates["of"].rank(method="first", ascending=False) <= _MOST_LINES]
    table = NumberTable(["policy", "won", "comparisons", "win rate"], rows)
    plot = Plot("win_rates.png", "Win rates by policy", caption, table)

    def draw(axes: Axes, part: slice) -> None:
        draw_bars(axes, rates["rate"].to_numpy()[part])
        axes.axvline(0.5, color=MUTED, linewidth=0.6, dashes=(3, 2))

    texts = [f"{percent(rate)} of {of:,}" for of, rate in zip(rates["of"], rates["rate"], strict=True)]
    add_list(
        plot,
        list(rates.index),
        [Measure(title="won", scale=Scale(0, 1, "share"), texts=texts, draw=draw)],
        17,
    )
    return plot
