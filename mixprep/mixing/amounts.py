"""How many rows each source gives to each stage.

Amounts are worked out in three steps, in `allot`:

1. Each entry of the config's `sources` gets an amount: its own, or its weight's share of a total.
2. An expanded entry shares that among its sources, by size or by `alpha`.
3. Replay entries get their amounts from the size of the main part.

`divide` does all the sharing, and with `on_short: redistribute` stops each source at its `max_epochs`.
A token amount then becomes the whole rows from the front of the source's stream that fit in it.
All arithmetic is exact, unless `rounding` is `float`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Context
from fractions import Fraction
from math import ceil, floor

from mixprep.dataset.mixture import Unit, unit_name
from mixprep.errors import OptionError, suggest
from mixprep.findings import warn
from mixprep.mixing.config.keys import MixConfig, SourceConfig, Stage, show
from mixprep.mixing.streams import SourceStream

Quotas = dict[str, Fraction]
"""An amount for each source, by name, before rounding."""


@dataclass
class Allotment:
    stops: dict[str, list[int]] = field(default_factory=dict)
    """For each source, the position in its stream at which each stage ends."""
    requested: Quotas = field(default_factory=dict)
    """In the mixture's unit, before any source ran short."""
    short: set[str] = field(default_factory=set)
    """The sources that had less to give than was asked of them."""
    limited_by: str | None = None
    """With no total, the source whose size sets that of the mixture."""


def allot(config: MixConfig, streams: Sequence[SourceStream]) -> Allotment:
    """What each source gives. A source that is too small is an error, unless its `on_short` allows it."""
    by_entry: dict[str, list[SourceStream]] = {}
    for stream in streams:
        by_entry.setdefault(stream.config.entry_name, []).append(stream)
    entries = [_Entry(config, members) for members in by_entry.values()]
    main = [entry for entry in entries if entry.keys.replay is None]

    allotment = Allotment()
    if config.is_weighted:
        _allot_by_weight(config, main, allotment)
    else:
        for entry in main:
            _allot_own_amount(config, entry, allotment)

    main_sizes = [
        sum(s.amount(allotment.stops[s.name][stage], config.unit) for entry in main for s in entry.streams)
        for stage in range(len(config.stages) or 1)
    ]
    if not main_sizes[-1]:
        raise OptionError(_explain_empty_mixture(config, main))
    _allot_replay(config, [entry for entry in entries if entry not in main], main_sizes, allotment)
    return allotment


# Sharing and rounding


def divide(
    total: Fraction | int, weights: Sequence[Fraction], caps: Sequence[int | None] | None = None
) -> list[Fraction]:
    """`min(cap, level * weight)` for each part, at the level where the parts sum to `total`.

    A cap of None is no limit. If every part reaches its cap, they sum to less.
    For example, 100 at weights 1, 1, 2 is 25, 25, 50, and with the first capped at 10 it is 10, 30, 60.
    """
    limits = {part: cap for part, cap in enumerate(caps or ()) if cap is not None and weights[part]}
    capped: dict[int, Fraction] = {}
    rest, open_weight = Fraction(total), sum(weights, Fraction(0))
    # As the level rises, the parts reach their caps in this order.
    for part in sorted(limits, key=lambda part: limits[part] / weights[part]):
        if rest * weights[part] <= limits[part] * open_weight:
            break
        capped[part] = Fraction(limits[part])
        rest, open_weight = rest - limits[part], open_weight - weights[part]
    level = rest / open_weight if open_weight else 0
    return [capped.get(part, level * weight) for part, weight in enumerate(weights)]


def apportion(quotas: Sequence[Fraction], total: int) -> list[int]:
    """Each quota rounded down or up, the largest remainders first, so that they sum to `total`."""
    counts = [floor(quota) for quota in quotas]
    for number in sorted(range(len(quotas)), key=lambda n: counts[n] - quotas[n])[: total - sum(counts)]:
        counts[number] += 1
    return counts


def power(size: int, alpha: Fraction) -> Fraction:
    """`size ** alpha`, and 0 for an empty source. It is worked out in decimal, so all machines agree."""
    if not size:
        return Fraction(0)
    context = Context(prec=20)
    return Fraction(context.power(size, context.divide(alpha.numerator, alpha.denominator)))


def _share_of(config: MixConfig, share: Fraction, amount: int) -> int:
    return int(float(share) * amount) if config.rounding == "float" else floor(share * amount)


def _round(groups: Sequence[Quotas], unit: Unit) -> dict[str, int]:
    """Whole budgets. Tokens round down. Rows keep their sum, over all groups and within each."""
    if unit != "rows":
        return {name: floor(quota) for group in groups for name, quota in group.items()}
    sums = [sum(group.values(), Fraction(0)) for group in groups]
    budgets: dict[str, int] = {}
    for group, total in zip(groups, apportion(sums, floor(sum(sums))), strict=True):
        budgets.update(zip(group, apportion(list(group.values()), total), strict=True))
    return budgets


def capacity(stream: SourceStream, unit: Unit) -> int:
    """The most that `max_epochs` allows."""
    return stream.amount(stream.rows_within(stream.config.max_epochs), unit)


def _remaining(stream: SourceStream, unit: Unit) -> int:
    """The size of one epoch, less the rows that `after` has used up."""
    seen = stream.rows_by_times_seen
    return stream.amount(sum(seen[: ceil(stream.config.max_epochs)]), unit)


@dataclass(frozen=True, eq=False)
class _Entry:
    """The sources that share one amount: a single one, unless the config's entry was expanded."""

    config: MixConfig
    streams: list[SourceStream]

    @property
    def keys(self) -> SourceConfig:
        return self.streams[0].config

    @property
    def alpha(self) -> Fraction | None:
        inherits = self.keys.alpha is None and self.keys.replay is None
        return self.config.alpha if inherits else self.keys.alpha

    @property
    def redistributes(self) -> bool:
        return self.keys.on_short == "redistribute"

    def weights(self, unit: Unit) -> list[Fraction]:
        """Of its sources among each other."""
        if len(self.streams) == 1:
            return [Fraction(1)]
        if self.alpha is not None:
            return [power(stream.available[unit], self.alpha) for stream in self.streams]
        sizes = [Fraction(stream.available[unit]) for stream in self.streams]
        remaining = [Fraction(_remaining(stream, unit)) for stream in self.streams]
        return remaining if any(remaining) and self.keys.replay is None else sizes

    def share(self, amount: Fraction | int, unit: Unit, room: Mapping[str, int] | None = None) -> Quotas:
        """Each source's part of `amount`. If they redistribute, none gets more than its `room`."""
        names = [stream.name for stream in self.streams]
        caps = [room[name] for name in names] if room and self.redistributes else None
        return dict(zip(names, divide(amount, self.weights(unit), caps), strict=True))

    def cap(self, room: Mapping[str, int]) -> int | None:
        """Where other entries start to make up for this one."""
        return sum(room[stream.name] for stream in self.streams) if self.redistributes else None


def _largest_total(shares: Quotas, capacities: Mapping[str, int]) -> tuple[Fraction, str]:
    """The largest amount that can be taken at these shares, and the source that runs out first."""
    limits = {name: capacities[name] / share for name, share in shares.items() if share}
    first = min(limits, key=limits.__getitem__)
    return limits[first], first


# Entries with an amount of their own: none, `fraction`, `epochs`, `rows`, `tokens` or `trained_tokens`


def _allot_own_amount(config: MixConfig, entry: _Entry, allotment: Allotment) -> None:
    key, value = entry.keys.amount
    is_relative = key in ("all", "fraction", "epochs")
    if is_relative and entry.alpha is None:
        _allot_share_of_rows(config, entry, allotment)
        return

    unit: Unit = config.unit if is_relative else key  # type: ignore[assignment]
    capacities = {stream.name: capacity(stream, unit) for stream in entry.streams}
    if key == "all":
        total, allotment.limited_by = _largest_total(entry.share(1, unit), capacities)
    elif key == "fraction":
        total = Fraction(floor(value * sum(_remaining(stream, unit) for stream in entry.streams)))
    elif key == "epochs":
        total = Fraction(floor(value * sum(stream.available[unit] for stream in entry.streams)))
    else:
        total = Fraction(value)

    wanted, granted = entry.share(total, unit), entry.share(total, unit, capacities)
    if sum(granted.values()) < total:
        raise OptionError(
            f"{entry.keys.entry_name!r} is too small for {key} {show(value)}, and no other source shares "
            f"that amount: it has {sum(capacities.values()):,} {unit_name(unit)} and needs "
            f"{floor(total):,}.\n"
            "Ask for less, raise max_epochs, or accept less with on_short: take_all."
        )
    budgets = _round([granted], unit)
    for stream in sorted(entry.streams, key=lambda s: capacities[s.name] / (granted[s.name] or 1)):
        name = stream.name
        if budgets[name] > capacities[name]:
            fitting = value * capacities[name] / granted[name]
            smaller = show(floor(fitting) if key == unit else Fraction(floor(fitting * 1000), 1000))
            asked = f"{show(value)} {unit_name(unit)}" if key == unit else f"{key} {show(value)}"
            asked = f"its share of {asked}" if stream.config.entry else asked
            _report_short(stream, asked, budgets[name], unit, f"Set {key} to {smaller} or less")
        if wanted[name] > capacities[name]:
            allotment.short.add(name)
        rows = min(stream.count_within(budgets[name], unit), stream.rows_within(stream.config.max_epochs))
        allotment.stops[name] = [rows]
        allotment.requested[name] = wanted[name]
        if unit != config.unit:
            asked_rows = stream.count_within(round(wanted[name]), unit)
            allotment.requested[name] = Fraction(stream.amount(asked_rows, config.unit))


def _allot_share_of_rows(config: MixConfig, entry: _Entry, allotment: Allotment) -> None:
    key, value = entry.keys.amount
    sizes = [stream.size if key == "epochs" else _remaining(stream, "rows") for stream in entry.streams]
    total = sum(sizes) if key == "all" else _share_of(config, value, sum(sizes))
    counts = apportion(divide(total, [Fraction(size) for size in sizes]), total)
    for stream, count in zip(entry.streams, counts, strict=True):
        allotment.stops[stream.name] = [count]
        allotment.requested[stream.name] = Fraction(stream.amount(count, config.unit))


# Entries that share a total: `weight`, `alpha` and `stages`


def _allot_by_weight(config: MixConfig, main: Sequence[_Entry], allotment: Allotment) -> None:
    unit, streams = config.unit, [stream for entry in main for stream in entry.streams]
    capacities = {stream.name: capacity(stream, unit) for stream in streams}
    granted = dict.fromkeys(capacities, Fraction(0))
    needed = dict.fromkeys(capacities, 0)
    allotment.requested |= granted
    allotment.stops |= {name: [] for name in capacities}

    for number, stage in enumerate(config.stages or [None], 1):
        weights = _weights(config, main, stage)
        total: Fraction | int | None = stage.total if stage else config.total
        if total is None:
            total, allotment.limited_by = _largest_total(_joined(_quotas(weights, 1, unit)), capacities)
        # Each source goes on from where the stage before has left it.
        starts = {name: stops[-1] if stops else 0 for name, stops in allotment.stops.items()}
        used = {stream.name: stream.amount(starts[stream.name], unit) for stream in streams}
        room = {name: capacities[name] - used[name] for name in capacities}

        wanted, quotas = _joined(_quotas(weights, total, unit)), _quotas(weights, total, unit, room)
        stage_granted = _joined(quotas)
        if (most := sum(stage_granted.values())) < total:
            key = f"the total of stage {number}" if stage else "total"
            raise OptionError(
                f"the sources are too small for {show(total)} {unit_name(unit)}: together they have "
                f"{floor(most):,} to give.\nSet {key} to {show(floor(most))} or less, or raise max_epochs."
            )
        budgets = _round(quotas, unit)
        if config.rounding == "float" and unit == "rows" and allotment.limited_by and _is_plain(main):
            budgets = _float_budgets(streams, capacities)

        for stream in streams:
            name, stop = stream.name, starts[stream.name]
            if budgets[name]:
                reach = stream.count_within(used[name] + budgets[name], unit)
                stop = min(reach, stream.rows_within(stream.config.max_epochs))
            allotment.stops[name].append(stop)
            allotment.requested[name] += wanted[name]
            granted[name] += stage_granted[name]
            needed[name] += budgets[name]
            if stage_granted[name] < wanted[name]:
                allotment.short.add(name)

    short = [
        s for s in streams if needed[s.name] > capacities[s.name] and s.config.on_short != "redistribute"
    ]
    short.sort(key=lambda stream: capacities[stream.name] / granted[stream.name])
    for stream in short:
        fix = _smaller_total(config, capacities[short[0].name] / granted[short[0].name])
        _report_short(stream, _describe_weight(config, stream), needed[stream.name], unit, fix)
        allotment.short.add(stream.name)


def _weights(config: MixConfig, main: Sequence[_Entry], stage: Stage | None) -> dict[_Entry, Fraction]:
    if stage and stage.weights:
        return _stage_weights(config, main, stage)
    if config.alpha is None:
        # The only main entry needs no weight.
        return {entry: Fraction(1) if entry.keys.weight is None else entry.keys.weight for entry in main}
    # `alpha` at the top weighs every source by itself, unless its entry has an alpha of its own.
    entries = []
    for entry in main:
        apart = [_Entry(config, [stream]) for stream in entry.streams]
        entries += apart if entry.keys.alpha is None else [entry]
    return {
        entry: sum((power(s.available[config.unit], config.alpha) for s in entry.streams), Fraction(0))
        for entry in entries
    }


def _stage_weights(config: MixConfig, main: Sequence[_Entry], stage: Stage) -> dict[_Entry, Fraction]:
    """A member that the stage names stands alone, and the others share their entry's weight."""
    weights, known = dict[_Entry, Fraction](), []
    for entry in main:
        name = entry.keys.entry_name
        known += [name, *(stream.name for stream in entry.streams)]
        named = [stream for stream in entry.streams if stream.name in stage.weights]
        weights |= {_Entry(config, [stream]): stage.weights[stream.name] for stream in named}
        if others := [stream for stream in entry.streams if stream.name not in stage.weights]:
            weights[_Entry(config, others)] = stage.weights.get(name, Fraction(0))
        elif entry.keys.entry and stage.weights.get(name):
            raise OptionError(
                f"a stage weighs {name!r}, and also each of its sources. Remove the first weight."
            )
    for name in sorted(stage.weights.keys() - set(known)):
        if stage.weights[name]:
            raise OptionError(f"a stage weighs {name!r}, which is no source. {suggest(name, known)}")
    return weights


def _quotas(
    weights: Mapping[_Entry, Fraction],
    total: Fraction | int,
    unit: Unit,
    room: Mapping[str, int] | None = None,
) -> list[Quotas]:
    """For each entry, its sources' parts of `total`. A short source is made up for within its entry first."""
    caps = [entry.cap(room) for entry in weights] if room else None
    amounts = divide(total, list(weights.values()), caps)
    return [entry.share(amount, unit, room) for entry, amount in zip(weights, amounts, strict=True)]


def _joined(groups: Sequence[Quotas]) -> Quotas:
    return {name: quota for group in groups for name, quota in group.items()}


def _is_plain(main: Sequence[_Entry]) -> bool:
    return all(entry.keys.weight is not None and len(entry.streams) == 1 for entry in main)


def _float_budgets(streams: Sequence[SourceStream], capacities: Mapping[str, int]) -> dict[str, int]:
    """The largest mix as TRL counts it: in floats, each source rounded to the nearest row."""
    given = {stream.name: float(stream.config.weight or 0) for stream in streams}
    weights = {name: weight / sum(given.values()) for name, weight in given.items()}
    total = min(capacities[name] / weight for name, weight in weights.items() if weight)
    return {name: round(weight * total) for name, weight in weights.items()}


# Replay


def _allot_replay(
    config: MixConfig, replay: Sequence[_Entry], main_sizes: Sequence[int], allotment: Allotment
) -> None:
    """`main_sizes` is the size of the main part at the end of each stage. Replay takes one epoch at most."""
    unit, main_size = config.unit, main_sizes[-1]
    room = {stream.name: stream.available[unit] for entry in replay for stream in entry.streams}
    sharing = {entry: Fraction(1) for entry in replay if entry.keys.replay == "shared"}
    budget = _share_of(config, config.replay_total or Fraction(0), main_size)
    # Each job is a set of entries with the amount that they share evenly.
    jobs = [(sharing, budget)] if sharing else []
    for entry in replay:
        if isinstance(entry.keys.replay, Fraction):
            jobs.append(({entry: Fraction(1)}, _share_of(config, entry.keys.replay, main_size)))
        elif entry.keys.replay == "all":
            jobs.append(({entry: Fraction(1)}, sum(room[stream.name] for stream in entry.streams)))

    for weights, total in jobs:
        wanted = _round(_quotas(weights, total, unit), "rows")
        granted = _round(_quotas(weights, total, unit, room), "rows")
        made_up_for = sum(min(granted[name], room[name]) for name in granted) == total
        for stream in (stream for entry in weights for stream in entry.streams):
            name = stream.name
            if wanted[name] > room[name]:
                allotment.short.add(name)
                if not made_up_for:
                    warn(
                        "short_replay",
                        f"{name!r} is too small for its replay of {wanted[name]:,} {unit_name(unit)}. "
                        f"Taking all {room[name]:,} that it has.",
                        source=name,
                    )
            # Each stage gets its share of what there is, so that a small source doesn't run out early.
            taken = min(granted[name], room[name])
            allotment.stops[name] = [
                stream.count_within(taken * end // main_size, unit) for end in main_sizes
            ]
            allotment.requested[name] = Fraction(wanted[name])


# Messages


def _report_short(stream: SourceStream, asked: str, needed: int, unit: Unit, fix: str) -> None:
    """Refuses a source that is too small, or with `on_short: take_all` warns."""
    has, max_epochs = f"{capacity(stream, unit):,}", stream.config.max_epochs
    if len(stream.rows_by_times_seen) > 1:
        has += " left after the earlier run"
    elif max_epochs != 1:
        has += f" in {show(max_epochs)} epochs"
    problem = f"{stream.name!r} is too small for {asked}: it has {has} and needs {needed:,}"
    if stream.config.on_short == "take_all":
        warn("short_source", f"{problem}. Taking all that it has.", source=stream.name)
        return
    enough = ceil(Fraction(needed, stream.available[unit]))
    while stream.amount(stream.rows_within(Fraction(enough)), unit) < needed:
        enough += 1
    last_resort = "accept less with on_short: take_all"
    if stream.config.entry:
        last_resort = "let the others make up for it with on_short: redistribute"
    raise OptionError(
        f"{problem}.\n{fix}, give {stream.config.entry_name!r} max_epochs: {enough}, or {last_resort}."
    )


def _describe_weight(config: MixConfig, stream: SourceStream) -> str:
    total = f"{show(config.total or sum(stage.total for stage in config.stages))} {unit_name(config.unit)}"
    if config.stages:
        return f"its share of the stages' {total}"
    if stream.config.weight is not None and not stream.config.entry:
        return f"weight {show(stream.config.weight)} of {total}"
    return f"its share of {total}"


def _smaller_total(config: MixConfig, share: Fraction) -> str:
    """The fix that shrinks the request to `share` of its size."""
    if config.stages:
        totals = ", ".join(show(floor(stage.total * share)) for stage in config.stages)
        return f"Set the stages' totals to {totals} or less"
    return f"Set total to {show(floor((config.total or 0) * share))} or less"


def _explain_empty_mixture(config: MixConfig, main: Sequence[_Entry]) -> str:
    for stream in (stream for entry in main for stream in entry.streams):
        seen = stream.rows_by_times_seen
        if len(seen) > 1 and not config.is_idle(stream.config) and not capacity(stream, "rows"):
            return (
                f"the earlier run has used all of {stream.name!r}, which leaves the mixture no row. "
                f"Give {stream.config.entry_name!r} max_epochs: {len(seen)} to repeat it, or remove it."
            )
    return "the main sources' amounts all round down to no row. Ask for more."
