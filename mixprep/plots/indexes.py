"""`index_NAME.png`: what an index's steps hold, and what they waste."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import Split
from mixprep.indexing.statistics import IndexSummary, Loads, summarize_index
from mixprep.indexing.stored import Index, SplitIndex, usable_indexes
from mixprep.inspecting.lengths import Bins, choose_bins
from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.charts import Panel, Scale, add_panels, bin_borders, bin_scale, draw_histogram
from mixprep.plots.figure import BLUE, GREY, NumberTable, Plot
from mixprep.ragged import Array, offsets_of

_SHARE_BORDERS = np.linspace(0, 1, 51)


def index_plots(dataset: Dataset, world_size: int | None) -> Iterator[Plot]:
    for index in usable_indexes(dataset):
        yield _draw(dataset, index, world_size)


def _draw(dataset: Dataset, index: Index, world_size: int | None) -> Plot:
    summary, measured = summarize_index(dataset, index, world_size)
    options, ranks = index.options, summary["world_size"]
    split = "train" if "train" in summary["splits"] else next(iter(summary["splits"]))
    steps = index.split(split)
    ours, random = measured[split]
    caption = f"Strategy {options.strategy}, {index.describe_step()} a step, on {count_of(ranks, 'rank')}."
    caption += f" The first epoch of {split} is drawn."
    if dataset.kind.is_paired:
        figures = "Pack fill" if options.pack_length else "Length"
        caption += f" {figures}, padding and idle time count a pair as its longer side."
    if summary["splits"][split]["sampled"]:
        caption += " Padding and idle time come from a sample of its steps."
    plot = Plot(f"index_{index.name}.png", f"Index “{index.name}”", caption, _table(summary))
    loads = {BLUE: ours}
    if options.strategy != "random" and not options.pack_length:
        loads = {GREY: random} | loads
        plot.legend(["this index", "random order"], [BLUE, GREY])
    if options.pack_length:
        contents = _pack_panels(steps)
    else:
        contents = [_bins_panel(steps), _tokens_panel(steps, dataset.split(split))]
    add_panels(plot, [*contents, _waste_panel("padding", loads), _waste_panel("idle", loads)], 2)
    return plot


def _table(summary: IndexSummary) -> NumberTable:
    header = [
        "split",
        "steps",
        "rows",
        "dropped",
        "repeated",
        "padding",
        "if random",
        "idle",
        "if random",
        "pack fill",
    ]
    rows = [
        [
            *(name, split["steps"], split["rows"], split["dropped_rows"], split["repeated_rows"]),
            percent(split["padding"]),
            percent(split["random"]["padding"]) if split["fill"] is None else "",
            percent(split["idle"]),
            percent(split["random"]["idle"]) if split["fill"] is None else "",
            "" if split["fill"] is None else percent(split["fill"]),
        ]
        for name, split in summary["splits"].items()
    ]
    return NumberTable(header, rows)


def _histogram(title: str, headline: str, subtitle: str, x_label: str, bins: Bins, values: Array) -> Panel:
    counts = bins.count(values)
    return Panel(
        title=title,
        headline=headline,
        subtitle=subtitle,
        x=bin_scale(bins),
        y=Scale.up_to(counts.max()),
        x_label=f"{x_label}, on a log scale" if bins.log else x_label,
        draw=lambda axes: draw_histogram(axes, bin_borders(bins), counts, BLUE),
    )


def _counts(title: str, subtitle: str, x_label: str, values: Array) -> Panel:
    low, median, high = int(values.min()), int(np.median(values)), int(values.max())
    bins = choose_bins(low, median, high, 40)
    return _histogram(title, f"median {median:,}", subtitle, x_label, bins, values)


def _tokens_panel(steps: SplitIndex, split: Split) -> Panel:
    # The index's own lengths won't do: they are those of a pair's longer side.
    sizes = split.token_counts()
    tokens = np.concatenate([run.totals(sizes[run["rows"]]) for run in steps.runs(epoch=1)])
    x_label = "tokens of both sides" if split.kind.is_paired else "tokens"
    return _counts("tokens per step", "steps, by their tokens without padding", x_label, tokens)


def _bins_panel(steps: SplitIndex) -> Panel:
    lengths = np.concatenate([run["lengths"] for run in steps.runs(epoch=1)])
    size = steps.options.bin_size or 1
    low, high = int(lengths.min()) // size, int(lengths.max()) // size
    if steps.options.strategy != "bins":
        return _counts("row lengths", "rows, by their tokens", "tokens", lengths)
    bars = Bins(np.arange(low - 1, high + 1))
    subtitle = (
        f"a bar for each bin of {size:,} lengths" if size > 1 else "each length is a bin, and has a bar"
    )
    if high - low > 150:
        bars = choose_bins(low, int(np.median(lengths)) // size, high, 60)
        subtitle = "rows, by their tokens; a bar adds up neighbouring bins"
    # From the numbers of bins to tokens: bin `n` ends just before `(n + 1) * size`.
    edges = (bars.edges + 1) * size - 1
    if bars.log:
        edges[0] = lengths.min() - 1
    headline = f"{count_of(len(np.unique(lengths // size)), 'bin')} in use"
    return _histogram("rows per bin", headline, subtitle, "tokens", Bins(edges, bars.log), lengths)


def _pack_panels(steps: SplitIndex) -> list[Panel]:
    sizes = [shape.pack_length or 1 for shape in steps.shapes]
    runs = [
        (run.units()[0], offsets_of(run["lengths"]), sizes[stage - 1])
        for stage, run, _ in steps.staged_runs(epoch=1)
    ]
    rows = np.concatenate([np.diff(firsts) for firsts, _, _ in runs])
    fill = np.concatenate([np.diff(ends[firsts]) / size for firsts, ends, size in runs])
    slots = f"{sizes[0]:,} slots" if len(set(sizes)) == 1 else "slots"
    # Good packing differs from very good in the last percent, and the last packs of a run may be near empty.
    low = max(start for start in (0, 0.5, 0.8, 0.9, 0.95) if start <= np.percentile(fill, 2))
    borders, below = low + (1 - low) * _SHARE_BORDERS, int((fill < low).sum())
    counts = np.histogram(np.clip(fill, low, borders[-1]), borders)[0]
    counts_of_epoch = steps.record.epochs[0].counts
    panel = Panel(
        title="pack fill",
        headline=percent(counts_of_epoch["tokens"] / counts_of_epoch["pack_slots"]),
        subtitle=f"packs, by the share of their {slots} that hold tokens",
        x=Scale(low, 1, "share"),
        y=Scale.up_to(counts.max()),
        x_label=f"filled; the first bar has the {count_of(below, 'pack')} below {low:.0%}"
        if below
        else "filled",
        draw=lambda axes: draw_histogram(axes, borders, counts, BLUE),
    )
    return [panel, _counts("rows per pack", "packs, by the rows or pieces in them", "rows", rows)]


def _waste_panel(what: str, loads: dict[str, Loads]) -> Panel:
    """`loads` is by colour. The orders may differ in their number of steps, so these are drawn as shares."""
    shares = {}
    for color, load in loads.items():
        room = load.slots.sum(axis=1) if what == "padding" else load.tokens.max(axis=1) * load.tokens.shape[1]
        wasted = 1 - load.tokens.sum(axis=1) / np.maximum(room, 1)
        shares[color] = np.histogram(wasted, _SHARE_BORDERS)[0] / max(len(wasted), 1)

    def draw(axes: Axes) -> None:
        for color, values in shares.items():
            draw_histogram(axes, _SHARE_BORDERS, values, color, seam=0 if color == GREY else 0.15)

    totals = [percent(getattr(load, what)) for load in reversed(loads.values())]
    return Panel(
        title="padding" if what == "padding" else "rank imbalance",
        headline=", in random order ".join(totals),
        subtitle="steps, by the share of "
        + ("slots that are padding" if what == "padding" else "time that ranks wait"),
        x=Scale(0, 1, "share"),
        y=Scale.up_to(max(values.max() for values in shares.values()), "share"),
        x_label="padding" if what == "padding" else "idle: 1 - mean / most tokens on a rank",
        draw=draw,
    )
