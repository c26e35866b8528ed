"""`token_len.png`: a histogram for each length column and split."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from mixprep.dataset.kinds import RowKind
from mixprep.inspecting.lengths import Bins, Lengths, choose_bins
from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.charts import Panel, Scale, add_panels, bin_borders, bin_scale, draw_histogram
from mixprep.plots.figure import BLUE, RED, NumberTable, Plot

_STATS = ("min", "p50", "p90", "p95", "p99", "max")


def length_plots(lengths: Sequence[Lengths], kind: RowKind) -> Iterator[Plot]:
    if not lengths:
        return
    header = ["column", "split", "rows", *_STATS, "limit", "rows over"]
    plot = Plot(
        "token_len.png", "Token lengths", _caption(lengths, kind), NumberTable(header, _rows(lengths))
    )
    by_column = [list(group) for _, group in groupby(lengths, lambda one: one.column)]
    splits = max(map(len, by_column))
    across = min(len(lengths), 2) if splits in (1, 2, 4) and len(lengths) != 3 else 3
    rows = [_panels(group, 150 // (across + 1), splits == 1) for group in by_column]
    for panels in [[row[0] for row in rows]] if splits == 1 else rows:
        add_panels(plot, panels, across)
    yield plot


def _caption(lengths: Sequence[Lengths], kind: RowKind) -> str:
    meanings = {
        "length": "the longer side of a pair" if kind.is_paired else "a row as it is stored",
        "trained_length": "both answers" if kind.is_paired else "the tokens that have a label",
    }
    names = {one.column for one in lengths}
    parts = [f"{name} is {meaning}" for name, meaning in meanings.items() if name in names]
    if any(name.endswith("_token_len") for name in names):
        parts.append("a column that ends in _token_len is counted before cutting")
    return f"Rows by their number of tokens: {'; '.join(parts)}."


def _rows(lengths: Sequence[Lengths]) -> list[list[object]]:
    return [
        [one.column, one.split, len(one.values), *(one.stats[name] for name in _STATS)]
        + ([one.limit, one.over] if one.limit else ["", ""])
        for one in lengths
    ]


def _panels(group: Sequence[Lengths], most_bins: int, one_split: bool) -> list[Panel]:
    """Splits with the same limit share their bins, so that they can be compared."""
    bins = {}
    for limit in {one.limit for one in group}:
        alike = [one for one in group if one.limit == limit]
        low, high = min(one.stats["min"] for one in alike), max(one.stats["max"] for one in alike)
        biggest = max(alike, key=lambda one: len(one.values))
        most = min(most_bins, max(12, round(2 * len(biggest.values) ** 0.5)))
        # A limit far past the longest row would squeeze the rows into a corner.
        border = limit if limit and limit <= 2 * high else None
        bins[limit] = choose_bins(low, biggest.stats["p50"], high, most, border)
    # A holdout has no drops of its own, but is taken from the rows that train's limit left.
    any_cut = any(one.overlong for one in group)
    return [_panel(one, bins[one.limit], one_split, any_cut) for one in group]


def _panel(lengths: Lengths, bins: Bins, one_split: bool, any_cut: bool) -> Panel:
    stats, limit = lengths.stats, lengths.limit
    counts, borders = bins.count(lengths.values), bin_borders(bins)
    colors = [RED if limit and edge >= limit else BLUE for edge in bins.edges[:-1]]
    alarms = [_over_limit(lengths)] if lengths.over else []
    if lengths.overlong and not lengths.cut:
        fates, rows_read = _fates(lengths.overlong.fates), count_of(lengths.overlong.rows_read, "row")
        alarms.append(f"Too long when tokenized: {fates}, of {rows_read} read.")
    if lengths.emptied:
        alarms.append(
            f"Dropped with nothing to train within {limit:,} tokens: {count_of(lengths.emptied, 'row')}."
        )
    return Panel(
        title=lengths.column if one_split else lengths.split,
        headline=f"max {stats['max']:,}",
        subtitle=f"rows of {lengths.split}" if one_split else f"rows by {lengths.column}",
        x=bin_scale(bins),
        y=Scale.up_to(counts.max()),
        x_label="tokens, on a log scale" if bins.log else "tokens",
        draw=lambda axes: draw_histogram(axes, borders, counts, colors),
        marks={name: stats[name] for name in ("p50", "p95", "p99")},
        limit=limit + 0.5 if limit and limit <= bins.edges[-1] else None,
        notes=[
            f"{count_of(len(lengths.values), 'row')}, median {stats['p50']:,}, mean {stats['mean']:,.0f}.",
            _upper_percentiles(lengths, any_cut),
            *(
                [f"No row is over the limit of {limit:,}."]
                if limit and not (lengths.over or lengths.emptied)
                else []
            ),
        ],
        alarm=" ".join(alarms),
    )


def _upper_percentiles(lengths: Lengths, any_cut: bool) -> str:
    stats = lengths.stats
    if lengths.column in ("trained_length", "prompt_length"):
        # `max_length` doesn't apply to these, so they suggest no limit.
        return f"95% have at most {stats['p95']:,}, and 99% at most {stats['p99']:,}."
    limits = " / ".join(f"{stats[name]:,}" for name in ("p95", "p99", "max"))
    return f"Limit to keep 95 / 99 / 100%{' of the kept rows' if any_cut else ''}: {limits}."


def _fates(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {fate}" for fate, count in counts.items())


def _over_limit(lengths: Lengths) -> str:
    share, limit = percent(lengths.over / lengths.rows), lengths.limit
    if not lengths.cut:
        return f"Over the limit of {limit:,}: {count_of(lengths.over, 'row')}, {share}."
    return f"Over the limit of {limit:,}: {share} of the rows read ({_fates(lengths.cut)})."
