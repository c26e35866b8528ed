"""From prepared sources to the rows of a mixture. This is arithmetic on lengths and hashes."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixprep.errors import DataError
from mixprep.mixing.accounting import links_of, record_parts, record_sources
from mixprep.mixing.amounts import allot
from mixprep.mixing.arranging import arrange
from mixprep.mixing.config import MixConfig
from mixprep.mixing.contents import Contents, gather_contents
from mixprep.mixing.filtering import Pool, filter_rows
from mixprep.mixing.parts import Source, conform
from mixprep.mixing.supply import Supply
from mixprep.ragged import Array
from mixprep.store.folder import Folder
from mixprep.store.manifest import Link
from mixprep.store.mixture import MixtureRecord, Unit


@dataclass(frozen=True)
class Mixture:
    contents: Contents
    links: list[Link]
    """One for each of `contents.parts`."""
    record: MixtureRecord


def plan_mixture(config: MixConfig, sources: Sequence[Source], out: Folder | None) -> Mixture:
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
    return Mixture(contents, links, record)


def _supply(config: MixConfig, pool: Pool) -> Supply:
    part, sizes = pool.source.train, dict[Unit, Array]()
    if part.split.kind != "raw":
        trained = part.split.info.trained_tokens != part.split.info.tokens
        sizes = {
            "tokens": part.tokens,
            "trained_tokens": part.split.column("trained_length") if trained else part.tokens,
        }
    supply = Supply(pool.source.config, config.seed, pool.usable, sizes)
    if not supply.available[config.unit] and not config.is_idle(supply.config):
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in pool.dropped.items() if count)
        raise DataError(
            f"source {supply.name!r} has nothing to give{f' (rows dropped: {reasons})' if reasons else ''}. "
            "Check its keys, or remove it."
        )
    return supply
