"""Plots of a mixture by source: shares, epochs, drops, lengths, and shares along the run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import UNITS, MixtureRecord, SourceRecord, Unit, unit_name
from mixprep.dataset.split import Split, groups
from mixprep.dataset.summary import percentiles
from mixprep.indexing.stored import Index, usable_indexes
from mixprep.indexing.usage import source_amounts
from mixprep.inspecting.lengths import Bins, choose_bins
from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.charts import (
    FEW,
    MOST,
    Measure,
    Panel,
    Scale,
    Series,
    add_list,
    add_panels,
    bin_borders,
    bin_scale,
    draw_bars,
    draw_boxes,
    largest,
)
from mixprep.plots.figure import BLUE, GREY, INK, MUTED, PALE, PALETTE, SMALL, NumberTable, Plot
from mixprep.plots.labels import width_of
from mixprep.ragged import Array, Ints

_STATS = ("min", "p50", "p90", "p99", "max")
_MOST_WINDOWS = 100
_FATE_COLORS = {"taken": BLUE, "not needed": PALE, "held out": GREY}


def mixture_plots(record: MixtureRecord, raw: bool) -> Iterator[Plot]:
    sizes = [max(source.requested_share, source.shares[record.unit]) for source in record.sources]
    drawn = [record.sources[at] for at in largest(sizes, MOST)]
    note = f" Only the {MOST} largest sources are drawn." if len(drawn) < len(sizes) else ""
    yield _shares(record, drawn, ("rows",) if raw else UNITS, note)
    yield _epochs(record, drawn, note)
    yield _rows_read(record)


def _shares(record: MixtureRecord, drawn: Sequence[SourceRecord], units: Sequence[Unit], note: str) -> Plot:
    header = ["source", "role", "amount", f"requested, of {unit_name(record.unit)}"]
    header += [title for unit in units for title in (unit_name(unit), "share")]
    rows = []
    for source in record.sources:
        taken = [cell for unit in units for cell in (f"{source.taken[unit]:,}", percent(source.shares[unit]))]
        rows.append([source.name, source.role, source.amount, percent(source.requested_share), *taken])
    caption = f"Each source's share of the train split. The config asks in {unit_name(record.unit)}.{note}"
    if len(record.sources) == 1:
        caption = "The mixture has only one source, so amounts are drawn in place of shares."
    plot = Plot("shares.png", "Requested and achieved shares", caption, NumberTable(header, rows))
    if len(record.sources) == 1:
        add_list(
            plot, ["available", "requested", "taken"], [_amounts_measure(record.sources[0], record.unit)]
        )
        return plot
    others = [unit for unit in units if unit != record.unit] if len(drawn) <= FEW else []
    keys = {"requested": INK, "achieved": BLUE} | ({"achieved, in another unit": PALE} if others else {})
    plot.legend(list(keys), list(keys.values()))
    highest = max(max(s.requested_share, *(s.shares[unit] for unit in [record.unit, *others])) for s in drawn)
    scale = Scale.up_to(highest, "share")
    measures = [_share_measure(drawn, unit, unit == record.unit, scale) for unit in [record.unit, *others]]
    add_list(plot, [source.name for source in drawn], measures)
    return plot


def _amounts_measure(source: SourceRecord, unit: Unit) -> Measure:
    amounts = [source.available[unit], source.requested, source.taken[unit]]
    return Measure(
        title=unit_name(unit),
        scale=Scale.up_to(max(amounts)),
        texts=[f"{amount:,}" for amount in amounts],
        draw=lambda axes, _: draw_bars(axes, np.array(amounts), [PALE, INK, BLUE]),
    )


def _share_measure(sources: Sequence[SourceRecord], unit: Unit, asked: bool, scale: Scale) -> Measure:
    achieved = np.array([source.shares[unit] for source in sources])
    requested = np.array([source.requested_share for source in sources])

    def draw(axes: Axes, part: slice) -> None:
        draw_bars(axes, achieved[part], BLUE if asked else PALE)
        if asked:
            lines = np.arange(len(requested[part]))
            axes.vlines(requested[part], lines - 0.46, lines + 0.46, color=INK, linewidth=1.5)

    texts = [_against(got, wanted if asked else got) for got, wanted in zip(achieved, requested, strict=True)]
    return Measure(title=unit_name(unit), scale=scale, texts=texts, draw=draw)


def _against(achieved: float, requested: float) -> str:
    missed = abs(achieved - requested) > requested / 50 and percent(achieved) != percent(requested)
    return f"{percent(achieved)}, not {percent(requested)}" if missed else percent(achieved)


def _epochs(record: MixtureRecord, drawn: Sequence[SourceRecord], note: str) -> Plot:
    rows = [
        [source.name, source.available["rows"], source.taken["rows"], _times(source.epochs)]
        for source in record.sources
    ]
    caption = f"How many times the train split goes through each source. Past 1, rows repeat.{note}"
    table = NumberTable(["source", "rows available", "rows taken", "epochs"], rows)
    plot = Plot("epochs.png", "Epochs by source", caption, table)
    epochs = np.array([source.epochs for source in drawn])
    if epochs.max() > 1:
        plot.legend(["first time", "repeated"], [BLUE, PALETTE[1]])

    def draw(axes: Axes, part: slice) -> None:
        draw_bars(axes, epochs[part], PALETTE[1])
        draw_bars(axes, np.minimum(epochs[part], 1))
        axes.axvline(1, color=MUTED, linewidth=0.6, dashes=(3, 2))

    scale = Scale.up_to(max(epochs.max(), 1), "real")
    measure = Measure(title="epochs", scale=scale, texts=[_times(value) for value in epochs], draw=draw)
    add_list(plot, [source.name for source in drawn], [measure])
    return plot


def _fates(source: SourceRecord) -> dict[str, int]:
    """What became of a source's rows. One that was taken several times counts once."""
    taken = min(source.taken["rows"], source.available["rows"])
    fates = {"taken": taken, "not needed": source.available["rows"] - taken, "held out": source.held_out}
    return fates | {reason.replace("_", " "): count for reason, count in source.tally.dropped.items()}


def _rows_read(record: MixtureRecord) -> Plot:
    sources = record.as_read()
    counts = pd.DataFrame([_fates(source) for source in sources]).fillna(0).astype(int)
    counts = counts.loc[:, counts.any()]
    rows = [
        [each.name, each.tally.rows_read, *row]
        for each, row in zip(sources, counts.to_numpy().tolist(), strict=True)
    ]
    caption = (
        "What became of each source's rows, as shares of them all: taken, left over, or dropped for a reason."
    )
    if counts.sum(axis=1).tolist() != [each.tally.rows_read for each in sources]:
        caption += " A document that became several rows counts as several."
    table = NumberTable(["source", "rows read", *counts.columns], rows)
    plot = Plot("rows_read.png", "From rows read to rows taken", caption, table)
    drop_colors = cycle(PALETTE[1:])
    colors = [_FATE_COLORS.get(fate) or next(drop_colors) for fate in counts.columns]
    plot.legend(list(counts.columns), colors)

    drawn = largest(counts.sum(axis=1).to_numpy(), MOST)
    totals = counts.sum(axis=1).to_numpy()[drawn]
    ends = counts.to_numpy()[drawn].cumsum(axis=1) / np.maximum(totals, 1)[:, None]

    def draw(axes: Axes, part: slice) -> None:
        # Each bar starts at zero, so the longer ones are drawn first.
        for fate in reversed(range(len(colors))):
            draw_bars(axes, ends[part, fate], colors[fate])

    texts = [
        f"{taken:,} of {total:,}"
        for taken, total in zip(counts["taken"].to_numpy()[drawn], totals, strict=True)
    ]
    measure = Measure(title="rows", scale=Scale(0, 1, "share"), texts=texts, draw=draw)
    add_list(plot, [sources[at].name for at in drawn], [measure])
    return plot


def _times(epochs: float) -> str:
    return f"{epochs:.2g}" if 0 < epochs < 0.01 else f"{epochs:,.2f}"


def source_plots(dataset: Dataset, record: MixtureRecord) -> Iterator[Plot]:
    order = [source.name for source in record.sources]
    if dataset.kind.has_tokens:
        splits = {name: _lengths_by_source(split) for name, split in dataset.splits.items()}
        yield _lengths(splits, order, "a pair's longer side" if dataset.kind.is_paired else "a row")
    if "train" in dataset.splits:
        yield _along_the_run(dataset, record)


def _lengths_by_source(split: Split) -> dict[str, Array]:
    (names, codes), lengths = split.sources(), split.column("length")
    return {names[code]: lengths[rows] for code, rows in groups(codes)}


def _lengths(splits: Mapping[str, Mapping[str, Array]], order: Sequence[str], measured: str) -> Plot:
    stats = {split: {name: percentiles(found[name]) for name in found} for split, found in splits.items()}
    rows = [
        [name, split, len(found[name]), *map(stats[split][name].get, _STATS)]
        for split, found in splits.items()
        for name in order
        if name in found
    ]
    names = [name for name in order if any(name in found for found in splits.values())]
    sizes = [sum(len(found.get(name, ())) for found in splits.values()) for name in names]
    names = [names[at] for at in largest(sizes, MOST)]
    drawn = list(splits) if len(names) <= FEW else list(splits)[:1]
    every = np.concatenate([values for split in drawn for values in splits[split].values()])
    typical = min(int(np.median(values)) for split in drawn for values in splits[split].values())
    bins = choose_bins(int(every.min()), typical, int(every.max()), 70 if len(names) <= FEW else 30)
    caption = f"Tokens in {measured}, as a histogram for each source, scaled to its own peak."
    caption += " The line is the median." if len(names) <= FEW else " The number and the line are the median."
    if bins.log:
        caption += " The axis has a log scale."
    if len(names) < len(sizes):
        caption += f" Only the {MOST} largest sources are drawn."
    table = NumberTable(["source", "split", "rows", *_STATS], rows)
    plot = Plot("source_len.png", "Lengths by source", caption, table)
    measures = [_length_measure(split, splits[split], stats[split], names, bins) for split in drawn]
    room = max(width_of(text, SMALL) for measure in measures for text in measure.texts) + 2
    for measure in measures:
        add_list(plot, names, [replace(measure, text_room=room)], pitch=42 if len(names) <= 12 else 28)
    return plot


def _length_measure(
    split: str,
    found: Mapping[str, Array],
    stats: Mapping[str, Mapping[str, float]],
    names: Sequence[str],
    bins: Bins,
) -> Measure:
    borders = bin_borders(bins)

    def draw(axes: Axes, part: slice) -> None:
        for line, name in enumerate(names[part]):
            if name in found:
                counts, floor = bins.count(found[name]), np.array([line + 0.42])
                heights = np.where(counts > 0, np.maximum(counts / counts.max(), 0.05), 0)
                draw_boxes(axes, borders[:-1], borders[1:], floor, floor - 0.8 * heights, BLUE)
                axes.plot([stats[name]["p50"]] * 2, [line - 0.42, line + 0.42], color=INK, linewidth=0.9)

    pattern = "median {p50:,} · max {max:,}" if len(names) <= FEW else "{p50:,}"
    texts = [pattern.format(**stats[name]) if name in stats else "no rows" for name in names]
    return Measure(title=split, scale=bin_scale(bins), texts=texts, draw=draw)


def _windows(stage_borders: Sequence[int], size: float) -> Ints:
    """The borders of windows of about `size` rows or steps, none of which crosses a stage's border."""
    cuts = [
        np.linspace(start, stop, max(round((stop - start) / max(size, 1)), 1) + 1)
        for start, stop in pairwise(stage_borders)
    ]
    return np.unique(np.rint(np.concatenate(cuts)).astype(np.int64))


@dataclass(frozen=True)
class _Order:
    """The train split as it is stored, or as an index goes through it."""

    title: str
    unit: Literal["row", "step"]
    stage_borders: list[int]
    borders: Ints
    """Of the windows. Like those of the stages, they count from 0."""
    shares: pd.DataFrame
    """[windows, sources]"""
    extremes: pd.DataFrame
    """Each source's lowest and highest share: of a window if stored, and else of a single step."""


def _stored_order(split: Split, record: MixtureRecord) -> _Order:
    stage_borders = [*(stage.start for stage in record.stages), len(split)]
    # Shares take about 100 rows to show.
    borders = _windows(stage_borders, max(len(split) / _MOST_WINDOWS, min(len(split) / 10, 100)))
    names, codes = split.sources()
    sizes = None
    if record.unit != "rows":
        sizes = split.token_counts() if record.unit == "tokens" else split.column("trained_length")
    windows = [
        np.bincount(codes[start:stop], None if sizes is None else sizes[start:stop], len(names))
        for start, stop in pairwise(borders)
    ]
    shares = _as_shares(np.array(windows), names)
    return _Order("stored order", "row", stage_borders, borders, shares, shares.agg(["min", "max"]))


def _index_order(dataset: Dataset, index: Index, windows: int) -> _Order:
    """A single step has too few rows for shares to show, so steps are added up in about `windows` runs."""
    names, amounts = source_amounts(dataset, index)
    stage_borders = [*(step - 1 for step in index.split("train").stage_starts[0]), len(amounts)]
    borders = _windows(stage_borders, len(amounts) / windows)
    shares = _as_shares(np.add.reduceat(amounts, borders[:-1]), names)
    extremes = _as_shares(amounts, names).agg(["min", "max"])
    return _Order(f"index {index.name}", "step", stage_borders, borders, shares, extremes)


def _as_shares(amounts: Array, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1), columns=list(names))


def _bands(sources: Sequence[SourceRecord]) -> dict[str, list[str]]:
    """The sources in each band of the chart. If colours run out, those of one config entry share a band."""
    entries: dict[str, list[str]] = {}
    for source in sources:
        entries.setdefault(source.entry or source.name, []).append(source.name)
    if len(sources) <= len(PALETTE) or len(entries) == 1:
        return {source.name: [source.name] for source in sources}
    return {
        f"{entry} ({len(names):,} sources)" if len(names) > 1 else names[0]: names
        for entry, names in entries.items()
    }


def _order_panel(order: _Order, bands: Mapping[str, list[str]], series: Series) -> Panel:
    values = np.array([order.shares[names].sum(axis=1) for names in bands.values()])
    size = round(order.borders[-1] / len(order.shares))
    subtitle = f"in windows of about {count_of(size, order.unit)}"
    shift = 0.0
    if order.unit == "step":
        subtitle = f"the first epoch, {subtitle if size > 1 else 'step by step'}"
        # Steps count from 1, and each is drawn around its number.
        shift = 0.5
    borders = order.borders + shift
    return Panel(
        title=order.title,
        subtitle=subtitle,
        x=Scale(borders[0], borders[-1]),
        y=Scale(0, 1, "share"),
        x_label=order.unit,
        draw=lambda axes: series.draw_stack(axes, borders, values),
        marks={f"stage {number}": start + shift for number, start in enumerate(order.stage_borders[1:-1], 2)},
        every_line=True,
    )


def _along_the_run(dataset: Dataset, record: MixtureRecord) -> Plot:
    """The stored order, and the steps of each index, which differ from it if they group rows."""
    stored = _stored_order(dataset.splits["train"], record)
    indexed = [
        _index_order(dataset, index, len(stored.shares))
        for index in usable_indexes(dataset)
        if "train" in index.record.splits
    ]
    orders = [stored, *indexed]
    sources = [source for source in record.sources if source.name in stored.shares.columns]
    header = ["source", "lowest share", "highest share"]
    header += [f"{end} share of a step, {order.title}" for order in indexed for end in ("lowest", "highest")]
    rows = [
        [source.name, *(percent(share) for order in orders for share in order.extremes[source.name])]
        for source in sources
    ]
    caption = (
        f"Each source's share of {unit_name(record.unit)}, from the start of the train split to its end."
    )
    if len(sources) == 1:
        caption = "All rows of the train split come from one source, so there are no shares to draw."
    plot = Plot("shares_along_run.png", "Shares along the run", caption, NumberTable(header, rows))
    if len(sources) == 1:
        # The file is still written, since scripts may look for it.
        return plot
    bands = _bands(sources)
    sizes = np.array([stored.shares[names].to_numpy().sum() for names in bands.values()])
    series = Series.of(list(bands), sizes)
    series.add_legend(plot)
    add_panels(plot, [_order_panel(order, bands, series) for order in orders], 1, 130 if indexed else 190)
    return plot
