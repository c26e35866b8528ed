"""The record of a mixture, the warnings that it calls for, and `expect`."""

import os
from collections.abc import Sequence
from fractions import Fraction

from mixprep.dataset.manifest import Link, Tally
from mixprep.dataset.mixture import UNITS, Amounts, MixtureRecord, PartRecord, SourceRecord
from mixprep.errors import DataError
from mixprep.mixing.amounts import Allotment, SourceStream
from mixprep.mixing.config.keys import Expect, MixConfig, show
from mixprep.mixing.order import Arrangement
from mixprep.mixing.selection import RowSelection
from mixprep.mixing.writing import Contents
from mixprep.progress import log
from mixprep.storage.folder import Folder

# Shares by rows and by trained tokens differ widely if one is this many times the other, and by this much.
_WIDE_RATIO, _WIDE_GAP = 2, 0.1


def link_path(location: str, out: Folder | None) -> str:
    """How a mixture in `out` points to the dataset at `location`."""
    if out is None or location.rpartition("://")[0] != out.location.rpartition("://")[0]:
        return location
    return os.path.relpath(f"/{location.rpartition('://')[2]}", f"/{out.location.rpartition('://')[2]}")


def links_of(contents: Contents, out: Folder | None) -> list[Link]:
    return [
        Link(s.name, link_path(s.dataset.home.location, out), s.dataset.identity, part.split.name)
        for s, part in contents.parts
    ]


def _total(amounts: Sequence[Amounts]) -> Amounts:
    return {unit: sum(amount[unit] for amount in amounts) for unit in UNITS}


def _tally(pool: RowSelection) -> Tally:
    info, manifest = pool.source.train.split.info, pool.source.dataset.manifest
    return Tally.sum([Tally(info.rows) if manifest.command == "mix" else info.tally, Tally(0, pool.dropped)])


def _amount(config: MixConfig, supply: SourceStream) -> str:
    key, value = supply.config.amount
    if config.stages and key == "all":
        return "weights " + ", ".join(show(stage.weights.get(supply.name, 0)) for stage in config.stages)
    return key if value is None else f"{key} {show(value)}"


def record_sources(
    config: MixConfig,
    pools: Sequence[RowSelection],
    supplies: Sequence[SourceStream],
    allotment: Allotment,
    done: Arrangement,
) -> list[SourceRecord]:
    taken = [_total([stage.taken[supply.name] for stage in done.stages]) for supply in supplies]
    whole, asked, records = _total(taken), sum(allotment.requested.values()), []
    for pool, supply, own, test in zip(pools, supplies, taken, done.test, strict=True):
        manifest, requested = pool.source.dataset.manifest, allotment.requested[supply.name]
        record = SourceRecord(
            name=supply.name,
            role="main" if supply.config.replay is None else "replay",
            amount=_amount(config, supply),
            requested=round(requested),
            requested_share=float(requested / asked),
            available=supply.available,
            taken=own,
            shares={unit: own[unit] / (whole[unit] or 1) for unit in UNITS},
            epochs=own["rows"] / (supply.size or 1),
            held_out=int(pool.held.sum()) + len(test),
            tally=_tally(pool),
            recipe=manifest.options.get("recipe") if manifest.tokenizer else None,
            inputs=pool.source.inputs,
            license=supply.config.license,
        )
        records.append(record)
    return records


def record_parts(contents: Contents, links: Sequence[Link]) -> dict[str, list[PartRecord]]:
    return {
        name: [
            PartRecord(link, len(rows)) for link, rows in zip(links, layout.rows, strict=False) if len(rows)
        ]
        for name, layout in contents.splits.items()
    }


def warn_of_surprises(config: MixConfig, record: MixtureRecord) -> None:
    asked_for = {source.name: source for source in config.sources}
    for source in record.sources:
        own = asked_for[source.name]
        if own.holdout and not own.holdout_by and (split := source.tally.counts.get("split_documents")):
            log.warning(
                f"{source.name!r} has {split:,} documents in several rows, which holdout may put on both "
                "sides. To keep each together, set holdout_by to a column that names the document."
            )
        empty = [
            str(number)
            for number, (asked, got) in enumerate(zip(config.stages, record.stages, strict=False), 1)
            if asked.weights.get(source.name) and not got.taken[source.name]["rows"]
        ]
        if empty or (not source.taken["rows"] and not config.is_idle(own)):
            where = f" in stage {', '.join(empty)}" if empty else ""
            log.warning(f"{source.name!r} gives no row{where}: {source.amount} comes to less than one.")
    _warn_of_wide_shares(record)


def _warn_of_wide_shares(record: MixtureRecord) -> None:
    def gap(source: SourceRecord) -> float:
        low, high = sorted((source.shares["rows"], source.shares["trained_tokens"]))
        return high - low if low and high >= _WIDE_RATIO * low else 0

    if gap(source := max(record.sources, key=gap)) >= _WIDE_GAP:
        advice = (
            ""
            if record.unit == "trained_tokens"
            else " To ask for shares of those, set unit: trained_tokens."
        )
        log.warning(
            f"{source.name!r} is {source.shares['rows']:.1%} of the rows but "
            f"{source.shares['trained_tokens']:.1%} of the trained tokens, which the loss counts.{advice}"
        )


def check_expectations(config: MixConfig, record: MixtureRecord) -> None:
    expected = {source.name: source.expect for source in config.sources}
    faults = [f"{s.name!r} {fault}" for s in record.sources for fault in _faults(s, expected[s.name])]
    if faults:
        raise DataError("the data is not as `expect` says:\n" + "\n".join(f"  {fault}" for fault in faults))


def _faults(source: SourceRecord, expect: Expect) -> list[str]:
    faults, rows = [], source.available["rows"]
    if expect.min_rows is not None and rows < expect.min_rows:
        faults.append(f"has {rows:,} rows to train on, and min_rows is {expect.min_rows:,}")
    # Rows that `where` leaves out were never wanted.
    dropped = {reason: count for reason, count in source.tally.dropped.items() if reason != "where"}
    read, lost = source.tally.rows_read - source.tally.dropped.get("where", 0), sum(dropped.values())
    if expect.max_dropped is not None and lost > expect.max_dropped * read:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in dropped.items())
        faults.append(
            f"lost {lost:,} of {read:,} rows ({lost / read:.2%}: {reasons}), "
            f"and max_dropped is {show(expect.max_dropped)}"
        )
    share = Fraction(source.available["trained_tokens"], source.available["tokens"] or 1)
    if expect.min_trained_share is not None and share < expect.min_trained_share:
        faults.append(
            f"trains on {float(share):.2%} of its tokens, "
            f"and min_trained_share is {show(expect.min_trained_share)}"
        )
    return faults
