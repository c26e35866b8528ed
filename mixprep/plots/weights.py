"""`weights.png`: the history of an online run."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from mixprep.dataset.mixture import unit_name
from mixprep.inspecting.numbers import percent
from mixprep.plots.charts import Panel, Scale, Series, add_panels
from mixprep.plots.figure import NumberTable, Plot
from mixprep.ragged import Array
from mixprep.weighting.history import Entry

_MOST_POINTS = 600


def weights_plot(history: Sequence[Entry]) -> Plot:
    names = list(dict.fromkeys(name for entry in history for name in entry.weights))
    last, unit = history[-1], unit_name(history[-1].unit)
    # Each point stands for a run of entries, or a long history would be a smear.
    run = -(-len(history) // _MOST_POINTS)
    steps = np.array([entry.step for entry in history[::run]])
    weights = _means([entry.weights for entry in history], names, run)
    losses = _means([entry.losses for entry in history], names, run)
    drawn = _means([_as_shares(entry.drawn) for entry in history], names, run)

    caption = "How the training run steered its mixture."
    if run > 1:
        caption += f" Each point is the mean of {run:,} entries."
    plot = Plot("weights.png", "Weights during training", caption, _table(history, names))
    series = Series.of(names, np.nansum(weights, axis=1))
    series.add_legend(plot)
    across = Scale(steps[0] - 1, max(last.step, steps[0] + 1))

    def panel(title: str, subtitle: str, values: Array, scale: Scale, style: str = "default") -> Panel:
        return Panel(
            title=title,
            subtitle=subtitle,
            x=across,
            y=scale,
            x_label="step",
            draw=lambda axes: series.draw_lines(axes, steps, values, style),
        )

    scale = Scale.up_to(np.nanmax(weights), "share")
    add_panels(plot, [panel("weight", f"the share of {unit} asked for", weights, scale, "steps-post")], 1)
    below = []
    if np.isfinite(drawn).any():
        scale = Scale.up_to(np.nanmax(drawn), "share")
        below.append(panel("drawn", f"the share of {unit} since the start", drawn, scale))
    if np.isfinite(losses).any():
        scale, subtitle = _loss_scale(losses[np.isfinite(losses)])
        below.append(panel("loss", subtitle, losses, scale))
    if below:
        add_panels(plot, below, len(below))
    return plot


def _as_shares(amounts: Mapping[str, int]) -> dict[str, float]:
    total = sum(amounts.values())
    return {name: amount / total for name, amount in amounts.items() if total}


def _means(entries: Sequence[Mapping[str, float]], names: Sequence[str], run: int) -> Array:
    """The mean of each `run` entries, as a matrix of [sources, points], with NaN for no value."""
    table = pd.DataFrame(list(entries), columns=list(names), dtype=float)
    return np.asarray(table.groupby(np.arange(len(table)) // run).mean().T)


def _loss_scale(losses: Array) -> tuple[Scale, str]:
    low, usual = min(losses.min(), 0), 3 * abs(np.percentile(losses, 95))
    if usual and losses.max() > usual:
        high = abs(losses[losses <= usual].max()) * 1.2 or usual
        return Scale(low, high, "real"), "as reported; spikes run off the top"
    return Scale(low, max(losses.max(), 0) * 1.04 or 1, "real"), "as reported"


def _table(history: Sequence[Entry], names: Sequence[str]) -> NumberTable:
    first, last = history[0], history[-1]
    drawn = _as_shares(last.drawn)
    epochs = {name: f"{value:,.2f}" for name, value in last.epochs.items()}
    shares = first.weights, last.weights, drawn
    rows = [
        [name, *(percent(found.get(name, 0)) for found in shares), epochs.get(name, "")] for name in names
    ]
    return NumberTable(
        ["source", f"weight at step {first.step:,}", f"at step {last.step:,}", "drawn", "epochs"], rows
    )
