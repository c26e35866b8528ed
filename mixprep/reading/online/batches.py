"""From a step of all ranks, or from the held-out rows, to the batches of one rank."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from mixprep.errors import OptionError
from mixprep.hashing import permutation, stream
from mixprep.indexing.sharding import shares
from mixprep.ragged import Array, Ints
from mixprep.reading.batches import Batch, check_columns, extra_columns, packed_batch, padded_batch
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.online.sampler import MixtureSampler, StepPlan
from mixprep.reading.online.sources import LENGTH, OPENS, ROW, START, SourceRows


@lru_cache(maxsize=1024)
def _seats(start: int, count: int, rank: int, world_size: int) -> Ints:
    """A rank's places among `count` items from `start`, which are dealt back and forth.

    On items sorted by length this evens out the ranks' tokens, at a cost that suits one step at a time.
    A last short round goes on where the micro-batch before left off.
    """
    rounds, seats = np.divmod(np.arange(count), world_size)
    back = (rounds % 2 == 1) & (rounds < count // world_size)
    ranks = (np.where(back, world_size - 1 - seats, seats) + start) % world_size
    return np.flatnonzero(ranks == rank)


class OnlineBatcher:
    """Reads the tokens of a draw. It holds no state of the run, so loader workers can have copies."""

    def __init__(
        self, pool: SourceRows, lengths: Array, options: OnlineOptions, rank: int, world_size: int
    ) -> None:
        self._split, self._pad_id, self._lengths = pool.split, pool.pad_id, lengths
        self._firsts = np.array([pool.firsts[name] for name in pool.rows], np.int64)
        self._names, self._columns = np.array(list(pool.rows)), check_columns(pool.split, options.columns)
        self._options, self._rank, self._world_size = options, rank, world_size

    def batch(self, draw: StepPlan, micro_batch: int) -> Batch:
        entries, sources, pack_length = draw.entries, draw.sources, self._options.pack_length
        if self._world_size > 1 or self._options.micro_batches > 1:
            mine = self._hand(draw, micro_batch)
            entries, sources = entries.take(mine, axis=0), sources.take(mine)
        rows = entries[:, ROW]
        if pack_length:
            layout = {
                "packs": entries[:, OPENS].cumsum(),
                "starts": entries[:, START],
                "lengths": entries[:, LENGTH],
            }
            batch = packed_batch(self._split, rows, self._pad_id, pack_length=pack_length, **layout)
        else:
            batch = padded_batch(self._split, rows, self._pad_id)
        if self._columns:
            batch |= extra_columns(self._split, rows, self._columns, self._pad_id)
        return batch | {
            "rows": rows - self._firsts.take(sources),
            "sources": self._names.take(sources),
            "step": draw.step,
            "step_tokens": draw.tokens,
            "epoch": draw.epoch,
            "stage": 1,
            "micro_batch": micro_batch,
            "ends_step": micro_batch == self._options.micro_batches - 1,
        }

    def _hand(self, draw: StepPlan, micro_batch: int) -> Ints:
        """The positions of this rank's entries."""
        entries, options = draw.entries, self._options
        pack_of = entries[:, OPENS].cumsum() - 1 if options.pack_length else None
        items = len(entries) if pack_of is None else int(pack_of[-1]) + 1
        groups = draw.groups or (
            [items] if options.micro_batches == 1 else shares(items, options.micro_batches).tolist()
        )
        start, count = sum(groups[:micro_batch]), sum(groups[micro_batch : micro_batch + 1])
        seats = _seats(start, count, self._rank, self._world_size)
        if pack_of is not None:
            mine = np.zeros(items, bool)
            mine[start + seats] = True
            return np.flatnonzero(mine[pack_of])
        shortness = -self._lengths.take(entries[:, ROW])
        if options.by_source:
            return start + shortness[start : start + count].argsort(kind="stable")[seats]
        # Rows of similar length share a micro-batch, which saves padding.
        return shortness.argsort(kind="stable")[start + seats]


class HeldOut:
    """The same rows at every pass, each once, in batches of the training run's micro-batch size."""

    def __init__(
        self,
        pool: SourceRows,
        sources: list[str],
        most: int | None,
        options: OnlineOptions,
        place: tuple[int, int],
    ) -> None:
        if most is not None and (type(most) is not int or most < 1):
            raise OptionError(f"rows is {most!r}. Give a whole number, 1 or more.")
        if missing := [name for name in sources if name not in pool.rows]:
            raise OptionError(
                f"{missing[0]!r} has no rows in {pool.split.name!r}. Mix again with a larger `holdout`."
            )
        rank, world_size = place
        size = max(options.batch_size // options.micro_batches, world_size)
        options = replace(options, batch_size=size, micro_batches=1, by_source=False, max_epochs=1)
        sample = {
            name: rows[permutation(stream(options.seed, "held out", name), len(rows))[:most]]
            for name, rows in pool.rows.items()
            if name in sources
        }
        pool = replace(pool, rows=sample)
        self._sampler = MixtureSampler(pool, "rows", options)
        self._batcher = OnlineBatcher(pool, self._sampler.lengths, options, rank, world_size)

    def __iter__(self) -> Iterator[Batch]:
        sampler, progress, step = self._sampler, self._sampler.start(), 0
        while (left := np.array([source.name not in progress.ended for source in sampler.sources])).any():
            step += 1
            draw, progress = sampler.draw(step, left / left.sum(), progress)
            yield self._batcher.batch(draw, 0)
