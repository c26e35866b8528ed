"""Pictures of a fit: the proposal, the held-out runs, and each source's effect on each task."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from os.path import commonprefix

import numpy as np
from matplotlib.axes import Axes

from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.charts import (
    FEW,
    MOST,
    Measure,
    Panel,
    Scale,
    add_list,
    add_panels,
    draw_bars,
    draw_boxes,
    largest,
)
from mixprep.plots.figure import BLUE, GREY, INK, PALE, RED, NumberTable, Plot, plot_style
from mixprep.plots.report import Picture, render_page
from mixprep.plots.run import write_report
from mixprep.ragged import Array
from mixprep.storage.folder import Folder
from mixprep.sweeping.proposal import EFFECT_STEP
from mixprep.sweeping.results import FitResult

_MOST_TASKS = 23
_MOST_EFFECTS = 11
_MEAN = "mean loss"


def fit_plots(result: FitResult) -> list[Plot]:
    proposal = [_proposal_plot(result, result["weights"])] if result["weights"] else []
    return [*proposal, _held_out_plot(result), _effects_plot(result)]


def write_plots(result: FitResult, folder: Folder) -> list[str]:
    """Returns the files' paths."""
    with plot_style():
        pictures = [Picture.of(plot) for plot in fit_plots(result)]
    totals = {name: f"{len(result[name]):,}" for name in ("runs", "sources", "tasks")}
    totals["rank correlation on held-out runs"] = f"{result['spearman']:.2f}"
    left_out = NumberTable(["run", "reason"], list(result["left_out"].items()))
    page = render_page(
        pictures,
        "A fit of loss to weights",
        totals=totals,
        tables={"Left out": left_out} if left_out.rows else {},
    )
    files, _ = write_report(folder, pictures, page)
    return [f"{folder}/{name}" for name in files]


def _proposal_plot(result: FitResult, weights: dict[str, float]) -> Plot:
    rows = [
        (name, source["start"], weights[name], source["low"], source["high"], source["cap"])
        for name, source in result["sources"].items()
    ]
    header = ["source", "start", "proposal", "resampled, from", "to", "cap"]
    plot = Plot(
        "proposal.png",
        "The proposed weights",
        "Each black line spans four in five of the proposals that come from resampling the runs. Where it is "
        "long, the runs don't settle that source's share.",
        NumberTable(header, [[name, *map(percent, shares)] for name, *shares in rows]),
    )
    rows = [rows[at] for at in largest([max(row[1:3]) for row in rows], MOST)]
    start, proposal, low, high, caps = np.array([row[1:] for row in rows]).T
    scale = Scale.up_to(max(start.max(), proposal.max(), high.max()), "share")
    capped = (caps < 1) & (caps <= scale.high)

    def draw(axes: Axes, part: slice) -> None:
        lines = np.arange(len(start[part]))
        draw_boxes(axes, np.zeros(1), start[part], lines - 0.38, lines - 0.1, GREY)
        draw_boxes(axes, np.zeros(1), proposal[part], lines - 0.06, lines + 0.38, PALE)
        axes.hlines(lines + 0.16, low[part], high[part], color=INK, linewidth=1.2)
        at = lines[capped[part]]
        axes.vlines(caps[part][at], at - 0.42, at + 0.42, color=RED, linewidth=1.4)

    shown = 3 if capped.any() else 2
    plot.legend(["start", "proposal", "cap"][:shown], [GREY, PALE, RED][:shown])
    texts = [f"{percent(old)} → {percent(new)}" for old, new in zip(start, proposal, strict=True)]
    add_list(
        plot, [row[0] for row in rows], [Measure(title="share", scale=scale, texts=texts, draw=draw)], 24
    )
    return plot


def _shown_tasks(result: FitResult, most: int) -> tuple[list[str], str]:
    """The tasks that move the mean loss most, and a sentence if there are others."""
    names, tasks = list(result["tasks"]), result["tasks"].values()
    sizes = [task["weight"] * float(np.nanstd(np.array(task["measured"], float))) for task in tasks]
    rest = f" These are the {most} of {len(names):,} tasks that move the mean loss most."
    # A single task is the mean loss.
    return [names[at] for at in largest(sizes, most)] if names[1:] else [], rest if names[most:] else ""


def _titles(names: Collection[str]) -> dict[str, str]:
    """Each name less the words with which all of them start and end, since a panel's title is short.

    >>> list(_titles(["eval/pile_arxiv_loss", "eval/pile_arc_easy_loss"]).values())
    ['arxiv', 'arc_easy']
    """
    words = [re.split(r"([_/. -])", name) for name in names]
    # Words and separators alternate, so an even count keeps whole words.
    start, end = (len(commonprefix([own[::way][:-1] for own in words])) // 2 * 2 for way in (1, -1))  # noqa: RUF071
    titles = ["".join(own[start : len(own) - end]) for own in words]
    return dict(zip(names, titles if all(titles) else names, strict=True))


def _held_out_plot(result: FitResult) -> Plot:
    names, rest = _shown_tasks(result, _MOST_TASKS)
    rows = [[name, task["model"], f"{task['spearman']:.3f}"] for name, task in result["tasks"].items()]
    plot = Plot(
        "held_out.png",
        "Predicted against measured",
        f"A dot for each of {count_of(len(result['runs']), 'run')}. Its height is what a fit that did not "
        f"see it predicts, so a good fit puts it on the diagonal. The number is the rank correlation.{rest}",
        NumberTable(["task", "model", "rank correlation"], [[_MEAN, "", f"{result['spearman']:.3f}"], *rows]),
    )
    measured, predicted = zip(*((run["measured"], run["predicted"]) for run in result["runs"]), strict=True)
    panels = [_scatter(_MEAN, "all tasks", result["spearman"], measured, predicted)]
    titles = _titles(result["tasks"])
    for name in names:
        task = result["tasks"][name]
        panels.append(
            _scatter(titles[name], task["model"], task["spearman"], task["measured"], task["predicted"])
        )
    add_panels(plot, panels, 2 if len(panels) in (1, 2, 4) else 3, 150)
    return plot


def _scatter(
    title: str,
    subtitle: str,
    spearman: float,
    measured: Sequence[float | None],
    predicted: Sequence[float | None],
) -> Panel:
    points = np.array([measured, predicted], float)
    low, high = np.nanmin(points), np.nanmax(points)
    scale = Scale(low - (high - low) / 20, high + (high - low) / 20, "real")

    def draw(axes: Axes) -> None:
        axes.plot([low, high], [low, high], color=GREY, linewidth=0.8)
        axes.scatter(points[0], points[1], s=9, color=BLUE, alpha=0.75, linewidths=0, zorder=3)

    return Panel(
        title=title,
        headline=f"{spearman:.2f}",
        subtitle=subtitle,
        x=scale,
        y=scale,
        x_label="measured",
        draw=draw,
    )


def _effects_plot(result: FitResult) -> Plot:
    (names, rest), sources = _shown_tasks(result, _MOST_EFFECTS), list(result["sources"])
    mean = np.array([source["effect"] for source in result["sources"].values()])
    effects = {name: np.array(list(task["effects"].values())) for name, task in result["tasks"].items()}
    rows = zip(sources, np.array([mean, *effects.values()]).T, strict=True)
    shown = largest(np.abs(mean), FEW)
    if len(shown) < len(sources):
        rest += f" Of {len(sources):,} sources, the {FEW} with the largest effect are drawn."
    plot = Plot(
        "effects.png",
        "Each source's effect on each task",
        f"How a task's value changes if the source takes over {EFFECT_STEP:.0%} of the starting "
        f"mixture.{rest}",
        NumberTable(["source", _MEAN, *effects], [[name, *(f"{x:+.3g}" for x in own)] for name, own in rows]),
    )
    plot.legend(["better", "worse"], [BLUE, RED])
    measures = [_effect(_MEAN, mean[shown], higher_is_better=False)]
    titles = _titles(result["tasks"])
    measures += [
        _effect(titles[n], effects[n][shown], higher_is_better=result["tasks"][n]["higher_is_better"])
        for n in names
    ]
    across = 2 if len(measures) % 3 == 1 else 3
    for first in range(0, len(measures), across):
        add_list(plot, [sources[at] for at in shown], measures[first : first + across], 14)
    return plot


def _effect(title: str, changes: Array, *, higher_is_better: bool) -> Measure:
    colors = np.where((changes > 0) == higher_is_better, BLUE, RED).tolist()
    reach = 1.04 * np.abs(changes).max() or 1
    texts = [f"{change:+.2g}" for change in changes]
    return Measure(
        title=title,
        scale=Scale(-reach, reach, "real"),
        texts=texts,
        draw=partial(_draw_changes, changes, colors),
    )


def _draw_changes(changes: Array, colors: list[str], axes: Axes, part: slice) -> None:
    draw_bars(axes, changes[part], colors[part])
