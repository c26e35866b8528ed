"""The record of a planned mixture, and the warnings that a record calls for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from mixprep.dataset.mixture import (
    UNITS,
    Amounts,
    Deviation,
    MixtureRecord,
    OrderRecord,
    PartRecord,
    SourceRecord,
    Unit,
    evenly_spaced,
    unit_name,
)
from mixprep.dataset.provenance import Link, Tally
from mixprep.findings import Option, warn
from mixprep.mixing.amounts import Allotment
from mixprep.mixing.config.keys import MixConfig, SourceConfig, Stage, show
from mixprep.mixing.order import Arrangement
from mixprep.mixing.prepared import MixSource, SourceSplit
from mixprep.mixing.selection import RowSelection
from mixprep.mixing.streams import SourceStream
from mixprep.mixing.writing import Contents
from mixprep.ragged import Array
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location

# A source has missed its amount if it is off by this share of it.
_NOTICEABLE_MISS = Fraction(1, 100)
# Two shares of a source differ widely if one is this many times the other, and by this much.
_WIDE_RATIO, _WIDE_GAP = 2, 0.1
# The rows whose value of `order_by` is recorded, for the plot.
_SAMPLED_OF_A_SOURCE, _SAMPLED_IN_ALL = 200, 2000


@dataclass(frozen=True)
class Contribution:
    """One source of the mixture, with the rows that it can give."""

    source: MixSource
    selection: RowSelection
    """With `expand_by`, that of the whole entry."""
    stream: SourceStream
    member: int
    """Its position in the entry's `member_names`, or 0 if the entry has none."""


def link_path(location: str, out: Folder | None) -> str:
    """How a mixture in `out` points to the dataset at `location`."""
    return location if out is None else Location(location).relative_to(out.place)


def links_of(contents: Contents, out: Folder | None) -> list[Link]:
    return [
        Link(s.name, link_path(s.dataset.home.location, out), s.dataset.identity, part.split.name)
        for s, part in contents.parts
    ]


def make_record(
    config: MixConfig,
    contributions: Sequence[Contribution],
    allotment: Allotment,
    arrangement: Arrangement,
    contents: Contents,
    links: Sequence[Link],
) -> MixtureRecord:
    names = [contribution.source.name for contribution in contributions]
    taken = [_total(stage.taken[name] for stage in arrangement.stages) for name in names]
    whole, all_requested = _total(taken), sum(allotment.requested.values())
    held_out = contents.splits.get("validation")
    longest_unsplittable = _longest_unsplittable(contents)
    expanded = {c.selection.source.name: c.selection for c in contributions if c.source.member_names}
    member_tallies = {name: tally for s in expanded.values() for name, tally in _member_tallies(s).items()}
    sources = []
    for number, contribution in enumerate(contributions):
        source, stream, own = contribution.source, contribution.stream, taken[number]
        requested, times_seen = allotment.requested[source.name], stream.rows_by_times_seen
        record = SourceRecord(
            name=source.name,
            entry=source.config.entry,
            role="main" if source.config.replay is None else "replay",
            amount=_describe_amount(config, source.config),
            requested=round(requested),
            requested_share=float(requested / all_requested),
            available=stream.available,
            taken=own,
            shares={unit: own[unit] / (whole[unit] or 1) for unit in UNITS},
            deviation=_deviation(config, allotment, source.name, own[config.unit]),
            epochs=own["rows"] / (stream.size or 1),
            held_out=len(arrangement.test[number]) + (len(held_out.rows[number]) if held_out else 0),
            tally=member_tallies.get(source.name, Tally()),
            recipe=next(iter(source.recipes)) if len(source.recipes) == 1 else None,
            inputs=source.inputs,
            license=source.config.license,
            longest_unsplittable=longest_unsplittable.get(source.name),
            seen_rows=stream.size - times_seen[0],
            first_passes=[rows for rows in times_seen if rows] if config.after else [],
            order=_order_record(stream, arrangement.train.rows[number], len(names)),
        )
        sources.append(record if source.member_names else _with_input(record, contribution.selection))
    return MixtureRecord(
        unit=config.unit,
        seed=config.seed,
        shuffle=config.shuffle,
        sources=sources,
        expanded=[
            _with_input(_sum_members(name, sources), selection) for name, selection in expanded.items()
        ],
        stages=arrangement.stages,
        limited_by=allotment.limited_by,
        splits={name: _split_amounts(contents, name) for name in contents.splits if name != "train"},
        parts={
            name: [
                PartRecord(link, len(rows))
                for link, rows in zip(links, order.rows, strict=False)
                if len(rows)
            ]
            for name, order in contents.splits.items()
        },
    )


def _order_record(stream: SourceStream, rows: Array, sources: int) -> OrderRecord | None:
    if (ranking := stream.candidates.ranking) is None:
        return None
    count = min(len(rows), _SAMPLED_OF_A_SOURCE, max(_SAMPLED_IN_ALL // sources, 2))
    values = (ranking.ranks if ranking.numbers is None else ranking.numbers)[
        rows[evenly_spaced(count, len(rows))]
    ]
    sample = [float(value) if np.isfinite(value) else None for value in values]
    return OrderRecord(
        str(stream.config.order_by), stream.config.keeps_order, sample, ranking.numbers is not None
    )


def _total(amounts: Iterable[Amounts]) -> Amounts:
    listed = list(amounts)
    return {unit: sum(amount[unit] for amount in listed) for unit in UNITS}


def _describe_amount(config: MixConfig, source: SourceConfig) -> str:
    key, value = source.amount
    alpha = config.alpha if source.alpha is None and source.replay is None else source.alpha
    if config.stages and key == "all":
        weights = (s.weight_of(source.name, source.entry) if s.weights else "auto" for s in config.stages)
        amount = "weights " + ", ".join(map(show, weights))
        if all(source.name in stage.weights for stage in config.stages):
            return amount
    elif value is not None:
        amount = f"{key} {show(value)}"
    elif alpha is not None:
        return f"alpha {show(alpha)}"
    else:
        return "by size" if config.total else "all"
    return f"part of {amount}" if source.entry and value != "all" else amount


def _deviation(config: MixConfig, allotment: Allotment, name: str, taken: int) -> Deviation | None:
    requested = allotment.requested[name]
    if name in allotment.short:
        return "ran_out"
    if config.test_split_size or abs(taken - requested) <= _NOTICEABLE_MISS * requested:
        return None
    return "makes_up" if allotment.short and taken >= requested + 1 else "whole_rows"


def _with_input(record: SourceRecord, selection: RowSelection) -> SourceRecord:
    """`record`, with what became of the source's input."""
    manifest = selection.source.dataset.manifest
    unread = manifest.columns.unread
    if inner := manifest.mixture:
        unread = inner.unread_columns()
    return replace(
        record,
        tally=selection.tally,
        contaminated=selection.contaminated,
        unread_columns=unread,
    )


def _member_tallies(selection: RowSelection) -> dict[str, Tally]:
    """For each source of an entry with `expand_by`, its stored rows and those that the filters dropped."""
    members, names = selection.source.members, selection.source.member_names
    assert members is not None
    drops = {
        reason: np.bincount(members[rows], minlength=len(names)) for reason, rows in selection.drops.items()
    }
    rows = np.bincount(members, minlength=len(names))
    return {
        name: Tally(int(rows[number]), {reason: int(n[number]) for reason, n in drops.items() if n[number]})
        for number, name in enumerate(names)
    }


def _sum_members(entry: str, sources: Sequence[SourceRecord]) -> SourceRecord:
    members = [source for source in sources if source.entry == entry]
    available, taken = _total(m.available for m in members), _total(m.taken for m in members)
    return replace(
        members[0],
        name=entry,
        entry=None,
        amount=members[0].amount.removeprefix("part of "),
        requested=sum(member.requested for member in members),
        requested_share=sum(member.requested_share for member in members),
        available=available,
        taken=taken,
        shares={unit: sum(member.shares[unit] for member in members) for unit in UNITS},
        deviation=None,
        epochs=taken["rows"] / (available["rows"] or 1),
        held_out=sum(member.held_out for member in members),
        seen_rows=sum(member.seen_rows for member in members),
        first_passes=[],
        order=None,
    )


def _split_amounts(contents: Contents, split: str) -> dict[str, Amounts]:
    amounts: dict[str, list[Amounts]] = {}
    trained_lengths: dict[int, Array] = {}
    for (source, part), rows in zip(contents.parts, contents.splits[split].rows, strict=True):
        if len(rows):
            own: Amounts = {"rows": len(rows), "tokens": 0, "trained_tokens": 0}
            if part.split.kind.has_tokens:
                # The members of an expanded entry share one part.
                if id(part) not in trained_lengths:
                    trained_lengths = {id(part): part.split.column("trained_length")}
                own["tokens"] = int(part.tokens[rows].sum(dtype=np.int64))
                own["trained_tokens"] = int(trained_lengths[id(part)][rows].sum(dtype=np.int64))
            amounts.setdefault(source.name, []).append(own)
    return {name: _total(own) for name, own in amounts.items()}


def _longest_unsplittable(contents: Contents) -> dict[str, int]:
    """For the sources that are mixtures, whose rows may be both plain text, which a pack may cut, and not."""
    longest: dict[str, int] = {}
    for number, (source, part) in enumerate(contents.parts):
        if part.split.kind.has_one_loss and (inner := source.dataset.manifest.mixture):
            lengths = _unsplittable_lengths(inner, part)
            for order in contents.splits.values():
                if number < len(order.rows):
                    own = int(lengths[order.rows[number]].max(initial=0))
                    longest[source.name] = max(longest.get(source.name, 0), own)
    return longest


def _unsplittable_lengths(record: MixtureRecord, part: SourceSplit) -> Array:
    """The length of each row of a mixture, or 0 for plain text."""
    names, sources = part.split.sources()
    limits = {s.name: 0 if s.recipe == "text" else s.longest_unsplittable for s in record.sources}
    longest = [np.iinfo(np.int32).max if limits.get(name) is None else limits[name] for name in names]
    return np.asarray(np.minimum(part.tokens, np.array(longest, np.int32)[sources]))


def warn_of_surprises(config: MixConfig, record: MixtureRecord) -> None:
    """Warns of amounts that come to no row, and of shares that differ widely between units."""
    entries = {source.name: source for source in config.sources}
    for source in record.sources:
        entry = replace(entries[source.entry or source.name], name=source.name, entry=source.entry)
        empty_stages = [
            number
            for number, (asked, got) in enumerate(zip(config.stages, record.stages, strict=False), 1)
            if asked.weight_of(source.name, source.entry) and not got.taken[source.name]["rows"]
        ]
        if empty_stages or (not source.taken["rows"] and not config.is_idle(entry)):
            where = f" in stage {', '.join(map(str, empty_stages))}" if empty_stages else ""
            shares = [_stage_share(config.stages[number - 1], source, record) for number in empty_stages]
            why = _why_no_row(source, shares or [source.requested], record.unit)
            warn("no_row", f"{source.name!r} gives no row{where}: {why}.", source=source.name)
    if _asks_for_shares(config):
        _warn_of_wide_shares(record)


def _stage_share(stage: Stage, source: SourceRecord, record: MixtureRecord) -> int:
    """What a stage with weights asks of the source. The record has only the sum over all stages."""
    amount = stage.total * stage.weight_of(source.name, source.entry) / sum(stage.weights.values())
    if source.entry and source.name not in stage.weights:
        # A source has the same part of its entry in every stage.
        whole = sum(other.requested for other in record.sources if other.entry == source.entry)
        amount *= Fraction(source.requested, whole or 1)
    return int(amount)


def _why_no_row(source: SourceRecord, shares: Sequence[int], unit: Unit) -> str:
    """`shares` is what was asked of it, in `unit`, by each stage that got no row."""
    if not source.available["rows"]:
        return "it has none to train on"
    if source.seen_rows == source.available["rows"]:
        return "the earlier run has used them all, and a higher max_epochs would repeat them"
    if source.deviation == "ran_out":
        return "it has run out, and a higher max_epochs would repeat it"
    share = max(shares)
    if unit == "rows" or not share:
        return "its share comes to less than one row. Ask for more of it"
    most = "at most " if len(set(shares)) > 1 else ""
    split = f", or split its rows with a max_length of {min(shares) or share} or less"
    return (
        f"its share comes to {most}{share:,} {unit_name(unit)}, which is less than its next row. "
        f"Ask for more of it{split if source.recipe == 'text' else ''}"
    )


def _asks_for_shares(config: MixConfig) -> bool:
    """Whether any amount depends on `unit`."""
    return config.is_weighted or any(
        source.alpha is not None or source.replay not in (None, "all") for source in config.sources
    )


def _warn_of_wide_shares(record: MixtureRecord) -> None:
    """The loss counts trained tokens, so shares that were asked for in another unit may mislead."""

    def gap(source: SourceRecord) -> float:
        low, high = sorted((source.shares[record.unit], source.shares["trained_tokens"]))
        return high - low if low and high >= _WIDE_RATIO * low else 0

    source = max(record.sources, key=gap)
    if gap(source) >= _WIDE_GAP:
        warn(
            "wide_shares",
            f"{source.name!r} is {source.shares[record.unit]:.1%} of the {record.unit} but "
            f"{source.shares['trained_tokens']:.1%} of the trained tokens, which the loss counts. "
            "To ask for shares of those, set ",
            Option("unit", "trained_tokens"),
            ".",
            source=source.name,
        )
