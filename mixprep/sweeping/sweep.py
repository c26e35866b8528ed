"""`sweep`: many small mixtures of one config's sources, each with other weights.

Each run is what `mix` makes of the config that it stores. The runs differ only in their one stage, so the
sources are tokenized, filtered and cut once for all of them.
"""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from math import floor
from typing import Any

import numpy as np

from mixprep.dataset.commit import DATASET
from mixprep.dataset.manifest import Manifest, read_manifest
from mixprep.dataset.mixture import unit_name
from mixprep.errors import MixprepError, OptionError
from mixprep.findings import Finding, Option, about, collected, note, report, warn, warnings_in
from mixprep.indexing.run import ensure_index, index_differences
from mixprep.mixing.accounting import link_path
from mixprep.mixing.amounts import allot, capacity
from mixprep.mixing.config.keys import MixConfig, show
from mixprep.mixing.config.loading import LoadedConfig, load_config
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import PlanInputs, Supply, cut_supply, plan_mixture, select_supply
from mixprep.mixing.prepared import MixSource
from mixprep.mixing.request import MixRequest
from mixprep.mixing.sources import FoundInputs, PreparedSource, find_all
from mixprep.mixing.staging import about_index, stage_rows
from mixprep.mixing.streams import SourceStream
from mixprep.progress import log, track
from mixprep.records import Json, to_json
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool
from mixprep.storage.build_key import Freshness, freshness, options_of, value_differences
from mixprep.storage.cache import note_dependent
from mixprep.storage.folder import SCRATCH, Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import claim
from mixprep.sweeping.configs import for_runs, with_holdout, with_stage, without_amounts, without_secrets
from mixprep.sweeping.options import SweepOptions
from mixprep.sweeping.record import RECORD, WEIGHTS, SweepRecord, SweptSource, read_record
from mixprep.sweeping.results import SweepResult, SweptRun
from mixprep.sweeping.shares import PARTS, draws, enough_runs
from mixprep.sweeping.tables import listed

_LEAST_ROOM = 1.01
"""The caps must sum to this, or all mixtures are nearly the same."""
_HELD_ROWS, _MOST_HELD = 200, 0.05
_STEPS = 500
_FAR_OFF = 0.02
# A run may well have next to nothing of a source.
_EXPECTED = ("no_row", "source_in_no_step")


def sweep(
    config: PathOrUrl | Mapping[str, Any],
    out: PathOrUrl,
    options: SweepOptions,
    mixing: MixOptions | None = None,
    run: RunOptions | None = None,
) -> SweepResult:
    """Writes an indexed, unmaterialized mixture `out/run-NNN` for each run, and `out/weights.csv`.

    `config` is that of the real mixture. The first run has its shares, and the others have random ones. All
    have the same validation split. Asking for more runs leaves those that are there as they are.

        sweep("mixture.yaml", "swarm", SweepOptions(runs=64, total=200_000_000))["runs"][0]["weights"]
    """
    mixing, run, home = mixing or MixOptions(), run or RunOptions(), Folder.at(out)
    with one_pool(), collected() as findings:
        real = load_config(config, mixing)
        _check_can_sweep(real.config, mixing)
        earlier = _earlier_sweep(home, options, run)
        template, found, inputs, of_sources = _prepare(real, options, mixing, run)
        if not any(_has_validation(source) for source in inputs.sources):
            real = _reloaded(real, with_holdout(real.written, real.config, _holdouts(inputs)), mixing)
            template, found, inputs, of_sources = _prepare(real, options, mixing, run)
        supply = select_supply(template.config, inputs, of_sources, run)

        full_total, sources = _real_shares(real.config, supply)
        _check_sizes(real.config, options.total, full_total, sources)
        count = max(options.runs or enough_runs(len(sources)), earlier.runs if earlier else 0)
        start, caps = np.array([(source.share, source.cap) for source in sources.values()]).T
        all_weights = {
            f"run-{number:03}": dict(zip(sources, weights.tolist(), strict=True))
            for number, weights in enumerate(islice(draws(start, caps, options.seed), count))
        }
        shared = template.written | {"full_total": full_total}
        shared["index"] = shared.get("index") or _default_index(real.config, supply, options.total)
        requests = {
            name: MixRequest(
                _reloaded(real, with_stage(shared, sources, weights, options.total), mixing, options.index),
                found,
            )
            for name, weights in all_weights.items()
        }
        supply = cut_supply(requests["run-000"].config, supply)
        runs = _write_runs(home, requests, all_weights, supply, run)

        record = SweepRecord(
            config=without_secrets(without_amounts(real.written, real.config)),
            base=link_path(Folder.at(real.base).location, home),
            unit=real.config.unit,
            full_total=full_total,
            sources=sources,
            runs=count,
            options=options_of(options, "runs"),
        )
        _write_tables(home, record, all_weights)
        _say_what_matters(record, runs, found)
    return SweepResult(
        path=str(home),
        changed=any(each["changed"] for each in runs),
        unit=record.unit,
        total=options.total,
        full_total=full_total,
        sources={name: {"start": source.share, "cap": source.cap} for name, source in sources.items()},
        runs=runs,
        index=requests["run-000"].loaded.written["index"],
        warnings=warnings_in(findings),
        findings=[finding.summary() for finding in findings],
    )


def _check_can_sweep(config: MixConfig, mixing: MixOptions) -> None:
    if mixing.dry_run or mixing.print_config:
        raise OptionError("dry_run and print_config are options of mix. Leave them out of a sweep.")
    if len(config.stages) > 1:
        raise OptionError(
            "a sweep finds one set of weights, and this config has several stages. Give it only one."
        )
    if config.full_total:
        raise OptionError("this config has full_total, so it is a small stand-in itself. Sweep the real one.")


def _earlier_sweep(home: Folder, options: SweepOptions, run: RunOptions) -> SweepRecord | None:
    if run.overwrite:
        return None
    earlier = read_record(home)
    if earlier is None and home.size(WEIGHTS) is not None:
        raise MixprepError(
            f"{home}/{WEIGHTS} is from no sweep. Add --overwrite to replace it, or choose another folder."
        )
    if earlier and (found := list(value_differences(earlier.options, options_of(options, "runs"), ""))):
        raise MixprepError(
            f"{home} was swept differently: {'; '.join(found)}. Add --overwrite to replace it, or choose "
            "another folder."
        )
    return earlier


def _reloaded(
    real: LoadedConfig, written: Json, mixing: MixOptions, index: Sequence[str] = ()
) -> LoadedConfig:
    """A changed copy of the config, with these KEY=VALUE for its index. Its flags are applied already."""
    changes = tuple(f"index.{text}" for text in index)
    return replace(
        load_config(written, replace(mixing, set=changes, tokenizer=None, task=None)), base=real.base
    )


def _prepare(
    real: LoadedConfig, options: SweepOptions, mixing: MixOptions, run: RunOptions
) -> tuple[LoadedConfig, FoundInputs, PlanInputs, list[Finding]]:
    """The config that the runs share, and its sources. Its weights only say which sources are wanted."""
    main = [source for source in real.config.sources if source.replay is None]
    stage = {"total": options.total, "weights": {s.name: int(not real.config.is_idle(s)) for s in main}}
    template = _reloaded(real, for_runs(real.written, real.config) | {"stages": [stage]}, mixing)
    found = find_all(template.config, real.base, mixing, run)
    with collected() as findings:
        return template, found, found.prepare(run), findings


def _has_validation(source: MixSource) -> bool:
    return bool(source.config.holds_out) or any(part.target == "validation" for part in source.carried)


def _holdouts(inputs: PlanInputs) -> dict[str, float]:
    """For each entry, a share that gives its sources enough validation rows, and takes little from them."""
    rows: dict[str, list[float]] = {}
    for source in inputs.sources:
        members = len(source.member_names) or 1
        rows.setdefault(source.config.entry_name, []).extend([len(source.train.split) / members] * members)
    note(
        "added_holdout",
        f"the config has no validation split, so each source holds out about {_HELD_ROWS} rows, or "
        f"{_MOST_HELD:.0%} if that is less. To choose otherwise, set holdout or holdout_rows.",
    )
    return {name: float(f"{min(_HELD_ROWS / np.median(own), _MOST_HELD):.2g}") for name, own in rows.items()}


def _real_shares(config: MixConfig, supply: Supply) -> tuple[int, dict[str, SweptSource]]:
    """The real mixture's total, and each main source's share and cap in it. One with no share isn't swept."""
    entries, streams = {entry.name: entry for entry in config.sources}, list[SourceStream]()
    for stream in supply.streams:
        keys = replace(entries[stream.config.entry_name], name=stream.name, entry=stream.config.entry)
        keys = replace(keys, max_epochs=max(keys.max_epochs, keys.epochs or keys.max_epochs))
        streams.append(SourceStream(keys, config.seed, stream.candidates))
    with about(in_config=True):
        allotment = allot(config, streams)
    main = [stream for stream in streams if stream.config.replay is None]
    amounts = {stream.name: allotment.requested[stream.name] for stream in main}
    if allotment.short & amounts.keys():
        amounts = {s.name: Fraction(s.amount(allotment.stops[s.name][-1], config.unit)) for s in main}
    whole = sum(amounts.values())
    total = config.total or sum(stage.total for stage in config.stages) or floor(whole)
    return total, {
        stream.name: SweptSource(
            stream.config.entry_name,
            float(amounts[stream.name] / whole),
            min(capacity(stream, config.unit) * PARTS // total, PARTS) / PARTS,
        )
        for stream in main
        if amounts[stream.name]
    }


def _check_sizes(config: MixConfig, total: int, full_total: int, sources: Mapping[str, SweptSource]) -> None:
    real = f"{show(full_total)} {unit_name(config.unit)}"
    if len(sources) < 2:
        raise OptionError("a sweep needs two main sources or more, each with an amount above 0.")
    if total > full_total:
        unit = " To count tokens, give the config unit: tokens." if config.unit == "rows" else ""
        raise OptionError(
            Option("total", show(total)), f" is more than the real mixture's {real}. Give less.{unit}"
        )
    if sum(source.cap for source in sources.values()) < _LEAST_ROOM:
        raise OptionError(
            f"the real mixture of {real} uses up every source, so no other weights are possible. Give the "
            "config a higher max_epochs, or weights and a smaller total."
        )


def _default_index(config: MixConfig, supply: Supply, total: int) -> Json:
    """Steps of a size in the mixture's own unit, so that the runs have about equally many."""
    size = 1 << (max(total // _STEPS, 1).bit_length() - 1)
    if config.unit == "rows":
        return {"batch_size": size}
    longest = max(int(stream.candidates.sizes["tokens"].max(initial=1)) for stream in supply.streams)
    return {"strategy": "bins", "batch_tokens": max(size, 2 * longest)}


def _write_runs(
    home: Folder,
    requests: Mapping[str, MixRequest],
    all_weights: Mapping[str, dict[str, float]],
    supply: Supply,
    run: RunOptions,
) -> list[SweptRun]:
    runs: list[SweptRun] = []
    files: dict[str, bytes] = {}
    first_written: Folder | None = None
    if run.overwrite:
        # If this is cut short, no table may go on describing runs that have been replaced.
        home.remove([name for name in (WEIGHTS, RECORD) if home.size(name) is not None])
    with track("sweep", len(requests), "runs") as advance:
        for name, request in requests.items():
            config, folder = request.config, home / name
            assert config.index
            with collected(shown=False) as findings, about(name), claim(folder.location) as output:
                request.check_output(output)
                state = freshness(output, DATASET, request.key(folder), overwrite=run.overwrite)
                if changed := state is not Freshness.UP_TO_DATE:
                    plan = plan_mixture(config, supply, folder)
                    files = files or plan.files()
                    rows = stage_rows(output, request, plan, files, run, keep=state is Freshness.RELABELLED)
                    rows.publish(rows.stage_index(config.index))
                    first_written = first_written or folder
                    _share_files(files, first_written, folder)
            manifest = read_manifest(folder)
            if index_differences(manifest, folder, config.index):
                with about(name), about_index():
                    changed |= ensure_index(folder.location, config.index)["changed"]
            note_dependent(open_dataset(folder.location).locations, folder)
            if not runs:
                report(*(finding for finding in findings if finding.code not in _EXPECTED))
            runs.append(
                SweptRun(
                    name=name,
                    weights=all_weights[name],
                    shares=_shares_in(manifest, all_weights[name]),
                    changed=changed,
                )
            )
            advance(1)
    return runs


def _share_files(names: Mapping[str, bytes], original: Folder, copy: Folder) -> None:
    """Makes equal files hard links, where that is possible. A tokenizer is often larger than a run."""
    for name in names if original != copy and not copy.remote else ():
        with suppress(OSError):
            os.link(original.path(name), copy.path(name + SCRATCH))
            copy.path(name + SCRATCH).replace(copy.path(name))


def _shares_in(manifest: Manifest, weights: Mapping[str, float]) -> dict[str, float]:
    assert manifest.mixture
    record = manifest.mixture
    taken = {source.name: source.taken[record.unit] for source in record.sources if source.name in weights}
    return {name: amount / sum(taken.values()) for name, amount in taken.items()}


def _write_tables(home: Folder, record: SweepRecord, all_weights: Mapping[str, Mapping[str, float]]) -> None:
    table = io.StringIO()
    rows = ([name, *(f"{weight:.6f}" for weight in own.values())] for name, own in all_weights.items())
    csv.writer(table, lineterminator="\n").writerows([["run", *record.sources], *rows])
    for name, data in ((RECORD, to_json(record)), (WEIGHTS, table.getvalue().encode())):
        if home.read(name) != data:
            home.write(name, [data])


def _say_what_matters(record: SweepRecord, runs: Sequence[SweptRun], found: FoundInputs) -> None:
    # One run is no basis for a fit: it is how a config's own weights are tried.
    if 1 < len(runs) < (enough := enough_runs(len(record.sources))):
        warn(
            "few_runs",
            f"{len(runs)} runs are too few to fit {len(record.sources)} sources well. Give ",
            Option("runs", enough),
            " or more.",
        )
    missed = [
        each["name"]
        for each in runs
        if any(abs(each["shares"][name] - weight) > _FAR_OFF for name, weight in each["weights"].items())
    ]
    if missed:
        warn(
            "missed_weights",
            f"in {listed(missed)}, whole rows leave a share over {_FAR_OFF:.0%} away from its weight. "
            "Give a larger ",
            Option("total"),
            ", or split long rows with max_length.",
            count=len(missed),
        )
    if not all(isinstance(source, PreparedSource) for source in found.sources):
        log.info(f"the runs point into the cache, and need {found.cache} to stay")
