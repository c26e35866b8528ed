"""The held-out rows of each source, for the method `validation`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mixprep.errors import OptionError
from mixprep.hashing import permutation, stream
from mixprep.online.batches import Assembler
from mixprep.online.drawing import Drawer
from mixprep.online.options import OnlineOptions
from mixprep.online.pool import Pool
from mixprep.reading.assembly import Batch


class HeldOut:
    """The same rows at every pass, each once, in batches of the training run's micro-batch size."""

    def __init__(
        self, pool: Pool, sources: list[str], most: int | None, options: OnlineOptions, place: tuple[int, int]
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
        self._drawer = Drawer(pool, "rows", options)
        self._assembler = Assembler(pool, self._drawer.lengths, options, rank, world_size)

    def __iter__(self) -> Iterator[Batch]:
        drawer, progress, step = self._drawer, self._drawer.start(), 0
        while (left := np.array([source.name not in progress.ended for source in drawer.sources])).any():
            step += 1
            draw, progress = drawer.draw(step, left / left.sum(), progress)
            yield self._assembler.batch(draw, 0)
