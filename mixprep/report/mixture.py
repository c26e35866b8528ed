"""Plots of what a mixture took from each source: shares and epochs."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from mixprep.inspecting.numbers import percent
from mixprep.report.lists import FEW, MOST, Measure, draw_bars, draw_list, largest
from mixprep.report.scales import Scale
from mixprep.report.sheet import BLUE, INK, MUTED, PALE, PALETTE, Sheet, Table
from mixprep.store.mixture import UNITS, MixtureRecord, SourceRecord, Unit, unit_name


def mixture_plots(record: MixtureRecord, raw: bool) -> Iterator[Sheet]:
    sizes = [max(source.requested_share, source.shares[record.unit]) for source in record.sources]
    drawn = [record.sources[at] for at in largest(sizes, MOST)]
    note = f" Only the {MOST} largest sources are drawn." if len(drawn) < len(sizes) else ""
    yield _shares(record, drawn, ("rows",) if raw else UNITS, note)
    yield _epochs(record, drawn, note)


def _shares(record: MixtureRecord, drawn: Sequence[SourceRecord], units: Sequence[Unit], note: str) -> Sheet:
    header = ["source", "role", "amount", f"requested, of {unit_name(record.unit)}"]
    header += [title for unit in units for title in (unit_name(unit), "share")]
    rows = []
    for source in record.sources:
        taken = [cell for unit in units for cell in (f"{source.taken[unit]:,}", percent(source.shares[unit]))]
        rows.append([source.name, source.role, source.amount, percent(source.requested_share), *taken])
    caption = f"Each source's share of the train split. The config asks in {unit_name(record.unit)}.{note}"
    sheet = Sheet("shares.png", "Requested and achieved shares", caption, Table(header, rows))
    others = [unit for unit in units if unit != record.unit] if len(drawn) <= FEW else []
    keys = {"requested": INK, "achieved": BLUE} | ({"achieved, in another unit": PALE} if others else {})
    sheet.legend(list(keys), list(keys.values()))
    highest = max(max(s.requested_share, *(s.shares[unit] for unit in [record.unit, *others])) for s in drawn)
    scale = Scale.up_to(highest, "share")
    measures = [_share_measure(drawn, unit, unit == record.unit, scale) for unit in [record.unit, *others]]
    draw_list(sheet, [source.name for source in drawn], measures)
    return sheet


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
    return percent(achieved) + f", not {percent(requested)}" * bool(missed)


def _epochs(record: MixtureRecord, drawn: Sequence[SourceRecord], note: str) -> Sheet:
    rows = [
        [source.name, source.available["rows"], source.taken["rows"], _times(source.epochs)]
        for source in record.sources
    ]
    caption = f"How many times the train split goes through each source. Past 1, rows repeat.{note}"
    table = Table(["source", "rows available", "rows taken", "epochs"], rows)
    sheet = Sheet("epochs.png", "Epochs by source", caption, table)
    epochs = np.array([source.epochs for source in drawn])
    if epochs.max() > 1:
        sheet.legend(["first time", "repeated"], [BLUE, PALETTE[1]])

    def draw(axes: Axes, part: slice) -> None:
        draw_bars(axes, epochs[part], PALETTE[1])
        draw_bars(axes, np.minimum(epochs[part], 1))
        axes.axvline(1, color=MUTED, linewidth=0.6, dashes=(3, 2))

    scale = Scale.up_to(max(epochs.max(), 1), "real")
    measure = Measure(title="epochs", scale=scale, texts=[_times(value) for value in epochs], draw=draw)
    draw_list(sheet, [source.name for source in drawn], [measure])
    return sheet


def _times(epochs: float) -> str:
    return f"{epochs:.2g}" if 0 < epochs < 0.01 else f"{epochs:,.2f}"
