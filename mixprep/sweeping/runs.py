"""From the two tables to the runs that a fit can use. All that is left out is named."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.stats import median_abs_deviation

from mixprep.errors import DataError, suggest
from mixprep.findings import note, warn
from mixprep.ragged import Array, Mask
from mixprep.sweeping.choosing import FEWEST_RUNS, fit_task
from mixprep.sweeping.curves import Mixtures
from mixprep.sweeping.tables import RunTable, listed

_ROUNDING = 0.05
"""How far the sum of a run's weights may be from the whole."""
_FAR = 4
"""In standard deviations of the runs' mean losses: from here on, a run may have diverged."""


@dataclass(frozen=True)
class Runs:
    names: list[str]
    sources: list[str]
    shares: Array
    """A matrix of [runs, sources], whose rows sum to 1."""
    tasks: list[str]
    losses: Array
    """A matrix of [runs, tasks]. NaN stands for a missing loss."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by the run's name."""

    def without(self, runs: Mask, reason: str, why: str) -> "Runs":
        if not runs.any():
            return self
        names = np.array(self.names, object)
        warn(reason, f"left out the run(s) {listed(names[runs])}: {why}", count=runs.sum())
        left_out = self.left_out | dict.fromkeys(names[runs], reason)
        return replace(
            self,
            names=list(names[~runs]),
            shares=self.shares[~runs],
            losses=self.losses[~runs],
            left_out=left_out,
        )

    def keeping_tasks(self, tasks: Sequence[str]) -> "Runs":
        return replace(self, tasks=list(tasks), losses=self.losses[:, list(map(self.tasks.index, tasks))])


def join_tables(weights: RunTable, losses: RunTable, sources: Collection[str]) -> Runs:
    """The runs, sorted by name. `sources` are those of the sweep, if there is one."""
    weight_rows, loss_rows = _rows_by_name(weights), _rows_by_name(losses)
    if not (both := sorted(weight_rows.keys() & loss_rows.keys())):
        raise DataError(
            f"no run is in both tables: {weights.place} has {listed(weights.runs[:3])}, and {losses.place} "
            f"has {listed(losses.runs[:3])}. The first column of each must name the runs."
        )
    in_weights, in_losses = [weight_rows[name] for name in both], [loss_rows[name] for name in both]
    # An id, or the weights repeated beside the losses.
    copies = [
        name
        for name in losses.columns
        if name in weights.columns
        and np.array_equal(weights.column(name)[in_weights], losses.column(name)[in_losses], equal_nan=True)
    ]
    losses = losses.without(copies, f"the same as in {weights.place}")
    if sources:
        weights = only_sources(weights, sources)
    else:
        weights = weights.without(_not_weights(weights, copies), "no part of the weights' sum")

    names = sorted(weight_rows.keys() | loss_rows.keys())
    shares, measured = _in_order(weights, weight_rows, names), _in_order(losses, loss_rows, names)
    runs = Runs(names, weights.columns, shares, losses.columns, measured)
    runs = runs.without(_is_empty(shares), "no_weights", f"no weights in {weights.place}")
    shares, is_bad = as_shares(runs.shares, weights.place)
    runs = replace(runs, shares=shares)
    return runs.without(
        is_bad, "bad_weights", "their weights are negative, or don't sum to what the others' do"
    )


def _rows_by_name(table: RunTable) -> dict[str, int]:
    """A run may have several rows if they agree, or if only one has all its values, as after a crash."""
    rows: dict[str, int] = {}
    filled = np.isfinite(table.values)
    for row, name in enumerate(table.runs):
        first = rows.setdefault(name, row)
        if not filled[first].any():
            rows[name] = row
        elif filled[row].any() and not np.array_equal(table.values[row], table.values[first], equal_nan=True):
            raise DataError(f"{table.place} has the run {name!r} twice, with other values. Keep one row.")
    return rows


def _in_order(table: RunTable, rows: dict[str, int], names: Sequence[str]) -> Array:
    padded = np.vstack([table.values, np.full(len(table.columns), np.nan)])
    return padded[[rows.get(name, -1) for name in names]]


def only_sources(table: RunTable, sources: Collection[str]) -> RunTable:
    """The columns of `sources`, in that order. Another column is an error if it is part of the weights."""
    for name in sources:
        if name not in table.columns:
            raise DataError(
                f"{table.place} has no column for the source {name!r}. {suggest(name, table.columns)}"
            )
    known, others = table.keeping(list(sources)), [name for name in table.columns if name not in sources]
    for name in others:
        if _whole_rows(table.keeping([*sources, name]).values, 1e-2) > _whole_rows(known.values, 1e-2):
            raise DataError(f"{table.place} gives weight to {name!r}, which is no source of these runs.")
    return table.without(others, "no source of these runs").keeping(known.columns)


def _is_whole(values: Array, tolerance: float = _ROUNDING) -> Mask:
    """For each row, whether it sums to 1 or to 100."""
    sums = np.nansum(values, axis=1)
    return np.asarray((abs(sums - 1) <= tolerance) | (abs(sums / 100 - 1) <= tolerance))


def _whole_rows(values: Array, tolerance: float = _ROUNDING) -> int:
    return int(_is_whole(values, tolerance).sum())


def _not_weights(table: RunTable, shared: Sequence[str]) -> list[str]:
    """The columns, such as a seed, an id or a total, without which most rows sum to 1 or to 100."""
    values = dict(zip(table.columns, np.nan_to_num(table.values).T, strict=True))
    counts = [name for name, column in values.items() if not (column % 1).any() and column.max() > 1]
    guesses = [[], counts, shared, [name for name in counts if values[name].max() > 100]]
    guesses += [[name] for name in values]
    unlike_weights = {
        name
        for name, column in values.items()
        if column.any() and (name in counts or name in shared or np.ptp(column) < 1e-2)
    }
    # Weights that are rounded to few digits need the second tolerance.
    for tolerance in (1e-6, 1e-2, _ROUNDING):
        for guess in filter(unlike_weights.issuperset, guesses):
            rest = table.keeping([name for name in values if name not in guess])
            if len(rest.columns) > 1 and 10 * _whole_rows(rest.values, tolerance) > 9 * len(table.runs):
                return list(guess)
    return []


def as_shares(weights: Array, place: str) -> tuple[Array, Mask]:
    """Each row divided by its sum, with an empty cell as 0, and the rows that make no sense."""
    weights = np.where(np.isnan(weights), 0, weights)
    sums = weights.sum(axis=1)
    is_bad = (weights < 0).any(axis=1) | ~np.isfinite(sums) | (sums <= 0)
    if 2 * _whole_rows(weights) > len(weights):
        is_bad |= ~_is_whole(weights)
    elif len(weights):
        note("relative_weights", f"{place}: the rows sum to neither 1 nor 100, so each is divided by its sum")
    return np.where(is_bad[:, None], 0, weights) / np.where(is_bad, 1, sums)[:, None], is_bad


def usable_runs(runs: Runs) -> Runs:
    """Without the runs that have no loss, and the tasks and sources about which the others say nothing."""
    losses = np.where(np.isfinite(runs.losses), runs.losses, np.nan)
    varies = np.array([len(set(column[~np.isnan(column)])) > 1 for column in losses.T], bool)
    constant = [task for task, column, own in zip(runs.tasks, losses.T, varies, strict=True) if not own]
    if not varies.any():
        raise DataError(
            "no loss differs from run to run, so there is nothing to fit. Check the table of losses."
        )
    if constant:
        note("constant_tasks", f"left out the task(s) {listed(constant)}: no run differs from another")
    runs = replace(runs, losses=losses).keeping_tasks([task for task in runs.tasks if task not in constant])

    # Scripts write 0 for a run that gave nothing. One task alone may well be 0.
    is_empty = np.isnan(runs.losses) | ((runs.losses == 0) & (len(runs.tasks) > 1))
    runs = runs.without(is_empty.all(axis=1), "no_losses", "they have no loss, or none that is a number")
    check_enough(runs)
    counts = dict(zip(runs.tasks, (~np.isnan(runs.losses)).sum(axis=0), strict=True))
    rare = [task for task, count in counts.items() if count < max(FEWEST_RUNS, max(counts.values()) / 3)]
    if len(rare) == len(counts):
        raise DataError(f"no task has a loss for {FEWEST_RUNS} runs or more. Check the table of losses.")
    if rare:
        warn("rare_tasks", f"left out the task(s) {listed(rare)}: too few runs have them", count=len(rare))
    runs = runs.keeping_tasks([task for task in runs.tasks if task not in rare])
    runs = runs.without(_is_empty(runs.losses), "no_losses", "they have no loss in the other tasks")
    if gaps := [f"{runs.names[run]}: {runs.tasks[task]}" for run, task in np.argwhere(np.isnan(runs.losses))]:
        warn(
            "missing_losses",
            f"these losses are missing, and their tasks are fitted without: {listed(gaps)}",
            count=len(gaps),
        )
    return runs


def check_enough(runs: Runs) -> None:
    if len(runs.sources) < 2:
        raise DataError(
            f"the weights have {len(runs.sources)} source(s). Give a column for each, two or more."
        )
    if len(runs.names) < FEWEST_RUNS:
        raise DataError(
            f"only {len(runs.names)} run(s) can be used, and a fit needs {FEWEST_RUNS} at least. Train more."
        )


def without_diverged(runs: Runs, start: Array) -> Runs:
    """A run has diverged if it is far worse than most in nearly every task, and not for its mixture."""
    excess = runs.losses - np.nanmedian(runs.losses, axis=0)
    spread = median_abs_deviation(runs.losses, axis=0, scale="normal", nan_policy="omit")
    mean = np.nanmean(excess / np.where(spread > 0, spread, np.inf), axis=1)
    distance = (mean - np.median(mean)) / (median_abs_deviation(mean, scale="normal") or np.inf)
    suspects = (distance > _FAR) & ((excess > 0).sum(axis=1) >= 0.9 * np.isfinite(excess).sum(axis=1))
    if not suspects.any():
        return runs
    _, expected = fit_task(Mixtures(runs.shares, start), np.minimum(distance, _FAR))
    # No mixture is this much worse than all the others.
    is_absurd = distance > 10 * np.quantile(np.abs(distance), 0.85)
    diverged = suspects & ((expected < _FAR / 2) | is_absurd)
    return runs.without(
        diverged,
        "diverged",
        "they seem to have diverged, as their losses are far above what their weights explain",
    )


def _is_empty(table: Array) -> Mask:
    """Which rows hold no number."""
    return np.asarray(np.isnan(table).all(axis=1))
