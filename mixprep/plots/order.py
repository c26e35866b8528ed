"""The values of `order_by` along the run: as the rows are stored, and as each index goes through them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import MixtureRecord, OrderRecord, evenly_spaced
from mixprep.dataset.split import groups
from mixprep.indexing.stored import usable_indexes
from mixprep.inspecting.tracing import first_steps
from mixprep.plots.charts import Panel, Scale, add_panels
from mixprep.plots.figure import BLUE, NumberTable, Plot
from mixprep.ragged import Array, Ints

_MOST_SOURCES = 6


def order_plots(dataset: Dataset, record: MixtureRecord) -> Iterator[Plot]:
    orders = {source.name: source.order for source in record.sources if source.order and source.order.sample}
    if not orders:
        return
    split = dataset.split("train")
    names, codes = split.sources()
    rows = {
        names[code]: at[evenly_spaced(len(orders[names[code]].sample), len(at))]
        for code, at in groups(codes)
        if names[code] in orders
    }
    # For each way through the rows: its unit, the place of each row, and the last place.
    ways: dict[str, tuple[str, Ints, int]] = {"stored order": ("row", np.arange(len(split)), len(split) - 1)}
    for index in usable_indexes(dataset):
        if "train" in index.record.splits:
            steps = first_steps(index.split("train"), len(split))
            last = int(steps[steps <= len(index.split("train"))].max())
            ways[f"index {index.name}"] = ("step", steps, last)
    caption = "The first term of order_by, for rows at even distances. An index shows each row's first step."
    if len(orders) > _MOST_SOURCES:
        caption += f" Only the first {_MOST_SOURCES} sources are drawn."
    table = NumberTable(["source", "order_by", "first row", "last row"], _table_rows(orders))
    plot = Plot("order_along_run.png", "Order along the run", caption, table)
    panels = [
        _panel(name, orders[name], way, unit, places[rows[name]], last)
        for name in list(orders)[:_MOST_SOURCES]
        for way, (unit, places, last) in ways.items()
    ]
    add_panels(plot, panels, min(len(ways), 3))
    yield plot


def _table_rows(orders: Mapping[str, OrderRecord]) -> list[Sequence[str]]:
    def shown(value: float | None) -> str:
        return "-" if value is None else f"{value:.6g}"

    return [[name, own.by, shown(own.sample[0]), shown(own.sample[-1])] for name, own in orders.items()]


def _panel(source: str, order: OrderRecord, way: str, unit: str, places: Array, last: int) -> Panel:
    values = np.array(order.sample, float)
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0, 1)
    room = (high - low) * 0.05 or abs(high) * 0.05 or 1

    def draw(axes: Axes) -> None:
        # A row that the tail has dropped is in no step.
        axes.plot(places[places <= last], values[places <= last], "o", color=BLUE, ms=2.2, mew=0)

    return Panel(
        title=f"{source}, {way}",
        subtitle=order.by if order.has_numbers else f"place in the order of {order.by}",
        x=Scale(-0.02 * last, 1.02 * max(last, 1)),
        y=Scale(low - room, high + room, "real"),
        x_label=unit,
        draw=draw,
    )
