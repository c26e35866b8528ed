"""The reader whose mixture a training run steers."""

from collections.abc import Iterator, Mapping
from typing import Any

from mixprep.errors import OptionError
from mixprep.online.batches import Assembler
from mixprep.online.drawing import Drawer
from mixprep.online.feed import OnlineFeed
from mixprep.online.held_out import HeldOut
from mixprep.online.pool import Paths, open_pool
from mixprep.online.saving import Saver
from mixprep.online.starting import sort_options, starting_policy, starting_weights
from mixprep.online.state import Pending
from mixprep.online.steering import Steering
from mixprep.online.stream import Stream
from mixprep.online.telling import Teller
from mixprep.reading.assembly import Batch
from mixprep.reading.ranks import find_rank
from mixprep.store.folder import Location
from mixprep.weighting.policy import Policy
from mixprep.weighting.schedule import Schedule
from mixprep.weighting.weights import Weights, check_names, check_step, check_weights, finite_losses


class OnlineReader:
    """This rank's part of steps that are drawn by the current weights, in the batches that `Reader` yields.

    `path` is a mixture, or a dict of prepared folders by name. `method` is the name of a built-in policy, a
    `Schedule`, or any `Policy`. `options` are the fields of `OnlineOptions` and `PolicyOptions`. Ranks that
    make the same calls agree on every step without talking. Rank 0 adds the weights to the file `history`.
    """

    def __init__(
        self,
        path: Paths,
        batch_size: int,
        method: str | Policy = "static",
        rank: int | None = None,
        world_size: int | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        history: Location | None = None,
        **options: Any,
    ) -> None:
        own, for_policy = sort_options({"batch_size": batch_size, **options})
        self.rank, self.world_size = find_rank(rank, world_size)
        self.batch_size, self.micro_batches, self.delay = batch_size, own.micro_batches, own.delay
        pool = open_pool(path, own.split, own.pack_length)
        self.sources, self.pad_id, self.pack_length = list(pool.rows), pool.pad_id, own.pack_length
        if isinstance(own.max_epochs, Mapping):
            check_names(own.max_epochs, self.sources, "max_epochs")
        unit = own.unit or (pool.record.unit if pool.record else "tokens" if own.pack_length else "rows")
        drawer = Drawer(pool, unit, own)
        initial = starting_weights(weights, method, pool, unit, drawer.totals)
        steering = Steering(starting_policy(method, initial, for_policy), initial, own.bounds)
        self._path, self._options, self._stream = path, own, Stream(drawer, steering)
        settings = {"split": own.split, "seed": own.seed, "unit": unit, "pack_length": own.pack_length}
        self._saver = Saver(self._stream, pool, settings)
        self._teller = Teller(self._stream, unit, history, speaks=self.rank == 0)
        assembler = Assembler(pool, drawer.lengths, own, self.rank, self.world_size)
        self._feed = OnlineFeed(self._stream, assembler, self._teller, own)
        self._held_out: dict[tuple[str, int | None], HeldOut] = {}

    def __iter__(self) -> Iterator[Batch]:
        """Goes on from the state until the caller stops, or until every source has reached its cap."""
        feed = self._feed
        while draw := feed.plan(feed.next_step):
            for micro_batch in range(self.micro_batches):
                if micro_batch and draw is not feed.plan(feed.next_step):
                    break  # The loop's body has loaded a state.
                batch = feed.build(draw, micro_batch)
                feed.hand_over(micro_batch)
                yield batch

    def report(self, step: int, losses: Mapping[str, float]) -> None:
        """Gives the policy the losses of some sources at `step`. Every rank must report the same."""
        step = check_step(step)
        self._stream.report(step, finite_losses(step, losses, self._stream.now.shares), self.delay)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Replaces the weights from the next step until the policy's next update. Call it on every rank."""
        stream = self._stream
        if isinstance(stream.steering.policy, Schedule):
            raise OptionError("a Schedule decides these weights. Change it, or use method='static'.")
        stream.add(
            Pending(stream.begun + 1, stream.begun, weights=check_weights(weights, self.sources, "weights"))
        )

    @property
    def weights(self) -> Weights:
        """What the next step will be drawn by, unless another report comes first."""
        position = self._stream.peek(self._stream.begun + 1)
        return dict(position.shares) if position else dict.fromkeys(self.sources, 0.0)

    def metrics(self) -> dict[str, float]:
        """`weight/`, `score/`, `share/` and `epochs/` of each source at the last step read, for a logger."""
        return self._teller.metrics()

    def held_out(self, split: str = "validation", rows: int | None = None) -> Iterator[Batch]:
        """This rank's batches of a split: all its rows, or the same `rows` of each source at every call."""
        if (split, rows) not in self._held_out:
            pool = open_pool(self._path, split, self.pack_length)
            self._held_out[split, rows] = HeldOut(
                pool, self.sources, rows, self._options, (self.rank, self.world_size)
            )
        return iter(self._held_out[split, rows])

    def state_dict(self) -> dict[str, Any]:
        """Cursors, policy and pending reports after the last whole step: JSON, and the same on every rank."""
        return self._saver.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, on any world size, and also with other weights or more sources."""
        self._saver.load(state)
        self._teller.restart()
