"""From prepared sources to the rows of a mixture. This is arithmetic on lengths and hashes."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixprep.dataset.manifest import Link
from mixprep.dataset.mixture import MixtureRecord, Unit
from mixprep.errors import DataError
from mixprep.mixing.accounting import links_of, record_parts, record_sources
from mixprep.mixing.amounts import SourceStream, allot
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.order import arrange
from mixprep.mixing.prepared import MixSource, conform
from mixprep.mixing.selection import RowSelection, filter_rows
from mixprep.mixing.writing import Contents, gather_contents
from mixprep.ragged import Array
from mixprep.storage.folder import Folder


@dataclass(frozen=True)
class MixturePlan:
    contents: Contents
    links: list[Link]
    """One for each of `contents.parts`."""
    record: MixtureRecord


def plan_mixture(config: MixConfig, sources: Sequence[MixSource], out: Folder | None) -> MixturePlan:
    pools = filter_rows(config, conform(config, sources))
    supplies = [_supply(config, pool) for pool in pools]
    allotment = allot(config, supplies)
    arrangement = arrange(config, supplies, allotment)
    contents = gather_contents(pools, arrangement)
    links = links_of(contents, out)
    record = MixtureRecord(
        unit=config.unit,
        seed=config.seed,
        shuffle=config.shuffle,
        sources=record_sources(config, pools, supplies, allotment, arrangement),
        stages=arrangement.stages,
        limited_by=allotment.limited_by,
        parts=record_parts(contents, links),
    )
    return MixturePlan(contents, links, record)


def _supply(config: MixConfig, pool: RowSelection) -> SourceStream:
    part, sizes = pool.source.train, dict[Unit, Array]()
    if part.split.kind != "raw":
        trained = part.split.info.trained_tokens != part.split.info.tokens
        sizes = {
            "tokens": part.tokens,
            "trained_tokens": part.split.column("trained_length") if trained else part.tokens,
        }
    supply = SourceStream(pool.source.config, config.seed, pool.usable, sizes)
    if not supply.available[config.unit] and not config.is_idle(supply.config):
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in pool.dropped.items() if count)
        raise DataError(
            f"source {supply.name!r} has nothing to give{f' (rows dropped: {reasons})' if reasons else ''}. "
            "Check its keys, or remove it."
        )
    return supply
