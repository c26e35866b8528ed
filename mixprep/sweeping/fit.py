"""`fit`: from the weights and losses of many runs to the weights that should give the least loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import yaml
from scipy.stats import rankdata

from mixprep.errors import DataError, MixprepError, OptionError, suggest
from mixprep.findings import Option, collected, note, warn, warnings_in
from mixprep.hashing import random_bits, stream
from mixprep.mixing.config.node import Node
from mixprep.progress import track
from mixprep.ragged import Array
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, one_pool, run_tasks
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.sweeping.choosing import Blend, fit_task
from mixprep.sweeping.configs import moved, with_weights
from mixprep.sweeping.curves import Mixtures
from mixprep.sweeping.options import FitOptions
from mixprep.sweeping.proposal import effects, propose
from mixprep.sweeping.record import RECORD, SweepRecord, read_record
from mixprep.sweeping.results import FitResult, RunFit, SourceFit, TaskFit
from mixprep.sweeping.runs import (
    Runs,
    as_shares,
    check_enough,
    join_tables,
    only_sources,
    usable_runs,
    without_diverged,
)
from mixprep.sweeping.shares import enough_runs
from mixprep.sweeping.tables import RunTable, folder_and_name, listed, read_losses, read_table

_RESAMPLES = 30
_RANGE = 0.1, 0.9
_LEAST_CORRELATION = 0.5
_ONE_IN_A_HUNDRED = 2.33
"""Noise gives a rank correlation of this many standard deviations once in a hundred times."""
_FEW_TASKS = 4
_HEADING = "# Weights proposed by `mixprep fit`.\n"


def fit(
    weights: PathOrUrl,
    losses: PathOrUrl,
    out: PathOrUrl | None = None,
    options: FitOptions | None = None,
    run: RunOptions | None = None,
) -> FitResult:
    """Fits each task's loss to the runs' weights, and proposes the weights with the least mean loss.

    `weights` and `losses` are CSV files whose first column names the run. `losses` may also be a folder of
    runs, each with a `trainer_state.json`. `out` gets the sweep's config with the proposed weights.
    If the fit ranks held-out runs poorly, the result's `weights` is None, or with `out` this is an error.

        fit("swarm/weights.csv", "losses.csv", "best.yaml")["weights"]
    """
    options, run = options or FitOptions(), run or RunOptions()
    with one_pool(), collected() as findings:
        if out:
            _check_replaceable(out, run)
        table = read_table(weights)
        home, sweep = _find_sweep(weights, table, options)
        runs = join_tables(table, read_losses(losses, table.runs), sweep.sources if sweep else ())
        wanted = _assignments(options.tasks, runs.tasks, "tasks") or dict.fromkeys(runs.tasks, 1.0)
        if options.tasks and not any(wanted.values()):
            raise OptionError(Option("tasks"), " gives each task the weight 0. Give one of them more.")
        scores = list(_assignments(options.higher_is_better, runs.tasks, "higher_is_better", numbers=False))
        runs = replace(runs, losses=np.where(np.isin(runs.tasks, scores), -runs.losses, runs.losses))
        runs = usable_runs(runs.keeping_tasks([task for task in runs.tasks if wanted.get(task)]))
        start = _starting_shares(runs, sweep)
        runs = without_diverged(runs, start)
        check_enough(runs)
        runs, start = _without_unused_sources(runs, sweep)
        caps = _caps(runs.sources, sweep, options)
        others = _other_mixtures(options.predict, runs.sources, start) if options.predict else None

        mixtures = Mixtures(runs.shares, start)
        blends, held_out = _fit_tasks(mixtures, runs.losses, run)
        importance = np.array([wanted[task] for task in runs.tasks])
        importance /= importance.sum()
        mean_loss = Blend.of(blends, importance)
        result = _describe(runs, start, caps, blends, held_out, importance, scores)
        if others:
            result["predictions"] = mean_loss(others).tolist()

        if doubt := _reason_for_doubt(result["spearman"], runs):
            warn("poor_fit", doubt)
        else:
            best = propose(mean_loss, start, caps, options.kl, start)
            resampled = _resampled_proposals(
                blends, importance, mixtures, runs.losses, caps, options.kl, best
            )
            _add_proposal(result, best, resampled, mean_loss, mixtures)
        if options.plots:
            from mixprep.sweeping.plots import write_plots

            result["plots"] = write_plots(result, Folder.at(options.plots))
        if out:
            _write_config(out, result, home, sweep)
    result["warnings"] = warnings_in(findings)
    result["findings"] = [finding.summary() for finding in findings]
    return result


def _find_sweep(
    weights: PathOrUrl, table: RunTable, options: FitOptions
) -> tuple[Folder, SweepRecord | None]:
    """A table that only lies in a sweep's folder, and has other sources, has nothing to do with it."""
    home = Folder.at(options.sweep) if options.sweep else folder_and_name(weights)[0]
    sweep = read_record(home)
    if options.sweep and not sweep:
        raise OptionError(f"{home} has no {RECORD}. Give the folder that `mixprep sweep` wrote.")
    return home, sweep if sweep and (options.sweep or sweep.sources.keys() & set(table.columns)) else None


def _assignments(
    texts: Sequence[str], names: Sequence[str], option: str, *, numbers: bool = True
) -> dict[str, float]:
    """The number for each of `names` that a NAME=NUMBER matches. NAME may be a glob, and alone it means 1."""
    found: dict[str, float] = {}
    for text in texts:
        pattern, number = text, 1.0
        if numbers and "=" in text and text not in names:
            pattern, _, value = text.rpartition("=")
            number = float(Node(value, f"{Option(option).as_flag()} {pattern}").number())
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise OptionError(
                Option(option), f" names {pattern!r}, which is not there. {suggest(pattern, names)}"
            )
        found |= dict.fromkeys(matches, number)
    return found


def _starting_shares(runs: Runs, sweep: SweepRecord | None) -> Array:
    if sweep:
        return np.array([sweep.sources[name].share for name in runs.sources])
    return np.asarray(np.maximum(runs.shares.mean(axis=0), 1e-12))


def _without_unused_sources(runs: Runs, sweep: SweepRecord | None) -> tuple[Runs, Array]:
    if not sweep and not (used := runs.shares.any(axis=0)).all():
        names = np.array(runs.sources, object)
        note("unused_sources", f"left out the source(s) {listed(names[~used])}: no run has any of them")
        runs = replace(runs, sources=list(names[used]), shares=runs.shares[:, used])
    return runs, _starting_shares(runs, sweep)


def _caps(sources: Sequence[str], sweep: SweepRecord | None, options: FitOptions) -> Array:
    given = _assignments(options.max_share, sources, "max_share")
    if over := [name for name, share in given.items() if share > 1]:
        raise OptionError(
            Option("max_share"), f" is over 1 for {over[0]!r}. Give a share such as 0.2 or 20%."
        )
    caps = np.array(
        [min(given.get(name, 1), sweep.sources[name].cap if sweep else 1) for name in sources], float
    )
    if caps.sum() < 1 - 1e-9:
        raise OptionError(
            "with ", Option("max_share"), f", the sources can fill only {caps.sum():.1%}. Allow more."
        )
    return caps


def _other_mixtures(path: str, sources: Sequence[str], start: Array) -> Mixtures:
    table = only_sources(read_table(path, sources=sources), sources)
    shares, is_bad = as_shares(table.values, table.place)
    if is_bad.any():
        raise DataError(
            f"{table.place}: the weights of {listed(np.array(table.runs, object)[is_bad])} are negative, or "
            "don't sum to what the others' do. Mend or remove those rows."
        )
    return Mixtures(shares, start)


def _fit_tasks(mixtures: Mixtures, losses: Array, run: RunOptions) -> tuple[list[Blend], Array]:
    """Each task's blend, and the matrix of losses as predicted for held-out runs."""
    tasks, fits = losses.shape[1], []
    with track("fit", tasks, "tasks") as advance:
        run = for_small_job(run) if tasks <= _FEW_TASKS else run
        for found in run_tasks(partial(fit_task, mixtures), losses.T, run):
            fits.append(found)
            advance(1)
    return [blend for blend, _ in fits], np.column_stack([predicted for _, predicted in fits])


def _rank_correlation(predicted: Array, measured: Array) -> float:
    """Spearman's, over the runs that have a value. It is 0 if either side is constant."""
    ranks = [rankdata(values[np.isfinite(measured)]) for values in (predicted, measured)]
    return float(np.corrcoef(ranks)[0, 1]) if all(map(np.ptp, ranks)) else 0.0


def _describe(
    runs: Runs,
    start: Array,
    caps: Array,
    blends: Sequence[Blend],
    held_out: Array,
    importance: Array,
    scores: Sequence[str],
) -> FitResult:
    """The result, so far with no proposal."""
    # A missing loss counts as the task's average on both sides, so that it moves no run's rank by itself.
    averages, is_missing = np.nanmean(runs.losses, axis=0), np.isnan(runs.losses)
    measured, predicted = (np.where(is_missing, averages, each) for each in (runs.losses, held_out))
    tasks = {}
    for at, (task, blend) in enumerate(zip(runs.tasks, blends, strict=True)):
        sign = -1 if task in scores else 1
        tasks[task] = TaskFit(
            model=next(iter(blend.models())),
            blend=blend.models(),
            spearman=_rank_correlation(held_out[:, at], runs.losses[:, at]),
            weight=float(importance[at]),
            higher_is_better=task in scores,
            effects=dict(zip(runs.sources, (sign * effects(blend, start)).tolist(), strict=True)),
            measured=_with_nulls(sign * runs.losses[:, at]),
            predicted=_with_nulls(sign * held_out[:, at]),
        )
    measured, predicted = measured @ importance, predicted @ importance
    mean_effects = effects(Blend.of(blends, importance), start)
    return FitResult(
        weights=None,
        spearman=_rank_correlation(predicted, measured),
        sources={
            name: SourceFit(start=float(share), cap=float(cap), effect=float(effect))
            for name, share, cap, effect in zip(runs.sources, start, caps, mean_effects, strict=True)
        },
        tasks=tasks,
        runs=[
            RunFit(name=name, measured=float(own), predicted=float(expected))
            for name, own, expected in zip(runs.names, measured, predicted, strict=True)
        ],
        left_out=runs.left_out,
    )


def _with_nulls(values: Array) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _reason_for_doubt(correlation: float, runs: Runs) -> str | None:
    count, enough = len(runs.names), enough_runs(len(runs.sources))
    needed = max(_LEAST_CORRELATION, min(_ONE_IN_A_HUNDRED / math.sqrt(count - 1), 0.9))
    if correlation >= needed:
        return None
    return (
        f"no weights are proposed, since the fit can't tell good mixtures from bad: it ranks held-out "
        f"runs with a correlation of {correlation:.2f}, and {count:,} runs need {needed:.2f}. Train more "
        f"runs, such as {max(2 * count, enough):,} in all, or longer ones, so that the weights matter more "
        "than the noise."
    )


def _resampled_proposals(
    blends: Sequence[Blend],
    importance: Array,
    mixtures: Mixtures,
    losses: Array,
    caps: Array,
    kl: float,
    best: Array,
) -> Array:
    """The proposals from runs that are drawn with replacement, as a matrix of [resamples, sources]."""
    proposals = []
    for number in range(_RESAMPLES):
        rows = (random_bits(stream("resample", number), len(losses)) % np.uint64(len(losses))).astype(int)
        refitted = []
        for blend, column in zip(blends, losses.T, strict=True):
            known = rows[np.isfinite(column[rows])]
            refitted.append(blend.refitted(mixtures, column, known) if len(known) else blend)
        proposals.append(propose(Blend.of(refitted, importance), mixtures.start, caps, kl, best))
    return np.array(proposals)


def _add_proposal(result: FitResult, best: Array, resampled: Array, mean_loss: Blend, runs: Mixtures) -> None:
    result["weights"] = dict(zip(result["sources"], best.tolist(), strict=True))
    ranges = np.quantile(resampled, _RANGE, axis=0).T.tolist()
    for source, (low, high) in zip(result["sources"].values(), ranges, strict=True):
        source["low"], source["high"] = low, high
    at_start, proposed = mean_loss(Mixtures(np.array([runs.start, best]), runs.start)).tolist()
    result["expected_loss"] = {"start": at_start, "proposal": proposed}


def _check_replaceable(out: PathOrUrl, run: RunOptions) -> None:
    folder, name = folder_and_name(out)
    if not name or (not folder.remote and folder.path(name).is_dir()):
        raise OptionError(f"{Location.of(out)} is a folder. Give a file for the config, such as best.yaml.")
    if not run.overwrite and not (folder.read(name) or _HEADING.encode()).startswith(_HEADING.encode()):
        raise MixprepError(
            f"{Location.of(out)} exists, and is no earlier proposal. Add --overwrite to replace it, or "
            "choose another file."
        )


def _write_config(out: PathOrUrl, result: FitResult, home: Folder, sweep: SweepRecord | None) -> None:
    (folder, name), weights = folder_and_name(out), result["weights"]
    if weights is None:
        error = MixprepError(
            f"{Location.of(out)} was not written, since the fit is too poor to propose weights."
        )
        error.details = result
        raise error
    config: Mapping[str, object]
    if sweep:
        base = Folder.at(home.place.join(sweep.base))
        config = moved(with_weights(sweep.config, sweep.sources, weights, sweep.full_total), base, folder)
    else:
        note("no_sweep", f"these weights are from no sweep, so add each source's path to {Location.of(out)}")
        config = {"sources": [{"name": source, "weight": weight} for source, weight in weights.items()]}
    text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=110, allow_unicode=True)
    folder.write(name, [(_HEADING + text).encode()])
    result["out"] = str(Location.of(out))
