"""From prepared sources to the rows of a mixture. Apart from the filters, this is arithmetic on lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from mixprep.dataset.kinds import RowKind
from mixprep.dataset.mixture import UNITS, MixtureRecord, Unit, unit_name
from mixprep.dataset.provenance import Link, Tally
from mixprep.dataset.split import groups
from mixprep.errors import DataError, OptionError
from mixprep.filtering.pass_cache import PassCache
from mixprep.filtering.ranking import Ranking, rank_rows
from mixprep.filtering.texts import TextSplit
from mixprep.findings import Finding, about, collected, warn
from mixprep.indexing.row_table import RowTable, mixture_table
from mixprep.mixing.accounting import Contribution, links_of, make_record, warn_of_surprises
from mixprep.mixing.amounts import allot
from mixprep.mixing.config.keys import Decontaminate, MixConfig, show
from mixprep.mixing.expansion import members_of, refuse_equal_names
from mixprep.mixing.history import EarlierRun
from mixprep.mixing.order import Arrangement, RowOrder, arrange
from mixprep.mixing.prepared import (
    EvaluationInput,
    MixSource,
    MixtureTokenizer,
    SourceSplit,
    choose_tokenizer,
    conform,
)
from mixprep.mixing.selection import RowSelection, filter_rows
from mixprep.mixing.streams import Candidates, SourceStream, gather
from mixprep.mixing.writing import Contents, mixture_files
from mixprep.ragged import Array
from mixprep.running.options import RunOptions
from mixprep.storage.folder import Folder


@dataclass(frozen=True)
class PlanInputs:
    """All that a config names, ready to be read."""

    sources: list[MixSource]
    evaluation_sets: Mapping[Decontaminate, EvaluationInput]
    earlier_run: EarlierRun | None
    cache: Folder


@dataclass(frozen=True)
class Supply:
    """The rows that each source can give. Mixtures that differ only in their stages can share it."""

    selections: list[RowSelection]
    contributions: list[Contribution]
    tokenizer: MixtureTokenizer | None
    earlier_run: EarlierRun | None
    findings: list[Finding]

    @property
    def streams(self) -> list[SourceStream]:
        return [contribution.stream for contribution in self.contributions]


@dataclass(frozen=True)
class MixturePlan:
    supply: Supply
    contents: Contents
    links: list[Link]
    """One for each of `contents.parts`."""
    record: MixtureRecord
    findings: list[Finding]
    """All that there is to say about the rows. The mixture stores it."""

    @property
    def kind(self) -> RowKind:
        return self.contents.parts[0][1].split.kind

    def row_table(self, split: str) -> RowTable:
        """What an index would read of the split, once it was written."""
        numbers = {source.name: number for number, source in enumerate(self.record.sources)}
        of_part = [numbers[source.name] for source, _ in self.contents.parts]
        sources = gather(
            np.array(of_part, np.min_scalar_type(len(numbers))), self.contents.splits[split].part_of
        )
        return mixture_table(
            split, self.kind, self.record, list(numbers), sources, partial(self.column, split)
        )

    def files(self) -> dict[str, bytes]:
        """Those beside the shards. They are the same for every plan from one supply."""
        supply = self.supply
        files = mixture_files(supply.selections, self.contents)
        files |= supply.tokenizer.files if supply.tokenizer else {}
        return files | (supply.earlier_run.files() if supply.earlier_run else {})

    def column(self, split: str, name: str) -> Array:
        """A scalar column, such as `length`, of the split's rows in their order."""
        distinct, position_of = self.contents.distinct
        columns = [part.split.column(name) for _, part in distinct]
        return self.contents.splits[split].values([columns[position] for position in position_of])

    def tally(self, split: str) -> Tally:
        """For the manifest. What became of train's rows is in the record, source by source."""
        carried = [s.carried_tallies[split] for s in self.supply.selections if split in s.carried_tallies]
        rows_carried = sum(
            len(rows)
            for (_, part), rows in zip(self.contents.parts, self.contents.splits[split].rows, strict=False)
            if part.target == split != "train"
        )
        return Tally.sum([*carried, Tally(len(self.contents.splits[split].part_of) - rows_carried)])


def select_supply(
    config: MixConfig, inputs: PlanInputs, of_sources: Sequence[Finding], run: RunOptions
) -> Supply:
    """Runs the filters and the holdout. `of_sources` is what was found while the inputs were prepared."""
    with collected() as findings, about(in_config=True):
        earlier_run, tokenizer = inputs.earlier_run, choose_tokenizer(inputs.sources)
        if earlier_run:
            earlier_run.check_can_recognise(inputs.sources)
        sources = conform(config, inputs.sources)
        selections = filter_rows(config, sources, run, inputs.cache, inputs.evaluation_sets, earlier_run)
        contributions = _contributions(config, selections, earlier_run, PassCache(inputs.cache, run))
    return Supply(selections, contributions, tokenizer, earlier_run, [*of_sources, *findings])


def cut_supply(config: MixConfig, supply: Supply) -> Supply:
    """With `full_total`, each source keeps the share of its rows that the total is of that."""
    if config.full_total is None:
        return supply
    total = config.total or sum(stage.total for stage in config.stages)
    if not 0 < total <= config.full_total:
        raise OptionError(
            f"full_total is {show(config.full_total)}, and is the size of the mixture that this one stands "
            "in for. Give this one a total that is no larger."
        )
    share = Fraction(total, config.full_total)
    cut = [replace(each, stream=each.stream.cut(share, config.unit)) for each in supply.contributions]
    return replace(supply, contributions=cut)


def plan_mixture(config: MixConfig, supply: Supply, out: Folder | None) -> MixturePlan:
    """Which row of which source stands at each place of each split. Nothing is written to `out`."""
    with collected() as findings, about(in_config=True):
        allotment = allot(config, supply.streams)
        arrangement = arrange(config, supply.streams, allotment)
        contents = _gather_contents(supply.contributions, arrangement)
        links = links_of(contents, out)
        record = make_record(config, supply.contributions, allotment, arrangement, contents, links)
        record = replace(record, after=supply.earlier_run.record() if supply.earlier_run else None)
        warn_of_surprises(config, record)
    return MixturePlan(supply, contents, links, record, [*supply.findings, *findings])


def _contributions(
    config: MixConfig, selections: Sequence[RowSelection], earlier_run: EarlierRun | None, cache: PassCache
) -> list[Contribution]:
    """One for each source, with the entries that have `expand_by` expanded."""
    names = [name for selection in selections for name in selection.source.names]
    refuse_equal_names(names)
    contributions, all_names = [], set(names)
    for selection in selections:
        entry = selection.source
        times_seen = earlier_run.times_seen(entry, selection.usable, all_names) if earlier_run else None
        candidates = Candidates(
            usable=selection.usable,
            sizes=_sizes(entry.train),
            keys=entry.train.split.keys() if entry.config.select == "by_content" else None,
            times_seen=times_seen,
            ranking=_ranking(selection, cache),
        )
        subsets = _by_member(entry.train, None, len(entry.member_names)) if entry.member_names else [None]
        own = []
        for member, source in members_of(selection).items():
            stream = SourceStream(source.config, config.seed, replace(candidates, subset=subsets[member]))
            own.append(Contribution(source, selection, stream, member))
        _check_has_rows(config, selection, [contribution.stream for contribution in own])
        if times_seen is not None and (seen := np.count_nonzero(times_seen[selection.held])):
            warn(
                "holdout_was_seen",
                f"{seen:,} of the rows that {entry.name!r} holds out were trained on by the earlier run, so "
                "their loss will be too low. Use the holdout that the earlier mixture had.",
                count=int(seen),
                source=entry.name,
            )
        contributions += own
    return contributions


def _ranking(selection: RowSelection, cache: PassCache) -> Ranking | None:
    source = selection.source
    if not source.config.order_by:
        return None
    with about(source=source.name):
        split = TextSplit(source.name, source.dataset, source.train.split)
        return rank_rows(split, source.config.order_by, selection.usable, cache)


def _sizes(part: SourceSplit) -> dict[Unit, Array]:
    if not part.split.kind.has_tokens:
        return {}
    all_trained = part.split.info.trained_tokens == part.split.info.tokens
    trained = part.tokens if all_trained else part.split.column("trained_length")
    return {"tokens": part.tokens, "trained_tokens": trained}


def _by_member(part: SourceSplit, rows: Array | None, members: int) -> list[Array]:
    """`rows` of a split, or all its rows, divided among the members of its entry."""
    assert part.members is not None
    row_type = np.min_scalar_type(len(part.members))
    divided = [np.empty(0, row_type)] * members
    for member, at in groups(part.members if rows is None else part.members[rows]):
        divided[member] = (at if rows is None else rows[at]).astype(row_type)
    return divided


def _check_has_rows(config: MixConfig, selection: RowSelection, streams: Sequence[SourceStream]) -> None:
    source = selection.source
    if config.is_idle(source.config):
        return
    if any(stream.size for stream in streams):
        for unit in UNITS:
            is_counted = unit in (config.unit, source.config.amount[0])
            if is_counted and not any(stream.available[unit] for stream in streams):
                raise OptionError(
                    f"source {source.name!r} has no {unit_name(unit)}. Count it in another unit."
                )
        return
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in selection.dropped.items() if count)
    raise DataError(
        f"source {source.name!r} has nothing to give{f' (rows dropped: {reasons})' if reasons else ''}. "
        "Check its keys, or remove it."
    )


def _gather_contents(contributions: Sequence[Contribution], arrangement: Arrangement) -> Contents:
    parts = [(contribution.source, contribution.source.train) for contribution in contributions]
    # For each split beside train, its rows by their part's position in `parts`.
    others: dict[str, dict[int, Array]] = {"validation": {}, "test": dict(enumerate(arrangement.test))}
    by_entry: dict[str, list[int]] = {}
    for number, contribution in enumerate(contributions):
        by_entry.setdefault(contribution.selection.source.name, []).append(number)

    for numbers in by_entry.values():
        selection = contributions[numbers[0]].selection
        entry = selection.source
        held = _divide_rows(entry, entry.train, np.flatnonzero(selection.held))
        others["validation"] |= {number: held[contributions[number].member] for number in numbers}
        for part in entry.carried:
            carried = _divide_rows(entry, part, np.flatnonzero(selection.carried[part.split.name]))
            for number in numbers:
                others.setdefault(part.target, {})[len(parts)] = carried[contributions[number].member]
                parts.append((contributions[number].source, part))

    splits, nothing = {"train": arrangement.train}, np.empty(0, np.uint8)
    for name, by_part in others.items():
        if any(len(rows) for rows in by_part.values()):
            splits[name] = RowOrder.end_to_end([by_part.get(number, nothing) for number in range(len(parts))])
    return Contents(parts, splits)


def _divide_rows(entry: MixSource, part: SourceSplit, rows: Array) -> list[Array]:
    return _by_member(part, rows, len(entry.member_names)) if entry.member_names else [rows]
