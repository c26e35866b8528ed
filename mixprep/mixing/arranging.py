"""From amounts to the rows of the train split, in order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil

import numpy as np

from mixprep.errors import OptionError
from mixprep.mixing.amounts import Allotment, apportion
from mixprep.mixing.config import MixConfig
from mixprep.mixing.order import interleave
from mixprep.mixing.supply import Supply
from mixprep.ragged import Array
from mixprep.store.mixture import StageRecord

_BYTES_PER_ROW = 12


@dataclass(frozen=True)
class Layout:
    """A split's rows: position `i` holds the next unused entry of `rows[part_of[i]]`."""

    part_of: Array
    rows: list[Array]

    @staticmethod
    def end_to_end(rows: Sequence[Array]) -> "Layout":
        parts = np.arange(len(rows), dtype=np.min_scalar_type(len(rows)))
        return Layout(np.repeat(parts, [len(taken) for taken in rows]), list(rows))


@dataclass(frozen=True)
class Arrangement:
    train: Layout
    stages: list[StageRecord]
    test: list[Array]
    """For each source, the rows that `test_split_size` takes."""


def arrange(config: MixConfig, supplies: Sequence[Supply], allotment: Allotment) -> Arrangement:
    borders = [[0, *allotment.stops[supply.name]] for supply in supplies]
    _check_memory(sum(stops[-1] for stops in borders))
    tested = _test_counts(config, supplies, [stops[-1] for stops in borders])
    taken: list[list[Array]] = []  # [stage][source]
    stages: list[StageRecord] = []
    orders, test = [], []
    for stage in range(len(borders[0]) - 1):
        rows = [
            supply.take(*stops[stage : stage + 2]) for supply, stops in zip(supplies, borders, strict=True)
        ]
        test = [own[len(own) - count :] for own, count in zip(rows, tested, strict=True)]
        rows = [own[: len(own) - count] for own, count in zip(rows, tested, strict=True)]
        taken.append(rows)
        orders.append(_order(config, supplies, rows))
        start = stages[-1].stop if stages else 0
        amounts = {supply.name: supply.measure(own) for supply, own in zip(supplies, rows, strict=True)}
        stages.append(StageRecord(start=start, stop=start + len(orders[-1]), taken=amounts))
    return Arrangement(
        Layout(_joined(orders), [_joined(own) for own in zip(*taken, strict=True)]), stages, test
    )


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _order(config: MixConfig, supplies: Sequence[Supply], rows: Sequence[Array]) -> Array:
    if not config.shuffle:
        return Layout.end_to_end(rows).part_of
    sizes = None
    if config.unit != "rows":
        sizes = [supply.sizes[config.unit][own] for supply, own in zip(supplies, rows, strict=True)]
    return interleave([len(own) for own in rows], sizes)


def _check_memory(rows: int) -> None:
    if rows * _BYTES_PER_ROW > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise OptionError(
            f"the mixture would have {rows:,} rows, and their order alone would not fit in this machine's "
            "memory. Check the amounts, or use a larger machine."
        )


def _test_counts(config: MixConfig, supplies: Sequence[Supply], counts: Sequence[int]) -> list[int]:
    size, total = config.test_split_size, sum(counts)
    if not size:
        return [0] * len(counts)
    wanted = int(size) if size >= 1 else ceil((float(size) if config.rounding == "float" else size) * total)
    if wanted >= total:
        raise OptionError(f"test_split_size takes {wanted:,} rows, and the mixture has {total:,}. Give less.")
    for supply, count in zip(supplies, counts, strict=True):
        if max(count, supply.size) > np.count_nonzero(supply.usable):
            raise OptionError(
                f"{supply.name!r} repeats rows, so test_split_size would put some on both sides. "
                "Use holdout, which comes before repeating."
            )
    return apportion([Fraction(wanted * count, total) for count in counts], wanted)
