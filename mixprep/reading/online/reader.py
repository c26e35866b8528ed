"""The reader whose mixture a training run steers."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from mixprep.dataset.mixture import MixtureRecord, Unit
from mixprep.errors import OptionError, suggest
from mixprep.reading.batches import Batch
from mixprep.reading.online.batches import HeldOut, OnlineBatcher
from mixprep.reading.online.metrics import WeightLogger
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.online.policy_driver import PolicyDriver
from mixprep.reading.online.sampler import MixtureSampler, StepPlan
from mixprep.reading.online.sources import Paths, SourceRows, open_pool
from mixprep.reading.online.state import Pending
from mixprep.reading.online.stream import Saver, Stream
from mixprep.reading.ranks import find_rank
from mixprep.storage.location import PathOrUrl
from mixprep.weighting.policy import Policy, PolicyOptions, RulePolicy, make_policy
from mixprep.weighting.schedule import Schedule
from mixprep.weighting.weights import (
    Weights,
    check_names,
    check_step,
    check_weights,
    finite_losses,
    normalize,
)


def sort_options(options: Mapping[str, Any]) -> tuple[OnlineOptions, dict[str, Any]]:
    """The reader's own options, and those that are the policy's."""
    own, policy = ([field.name for field in fields(kind)] for kind in (OnlineOptions, PolicyOptions))
    for name in options:
        if name not in own + policy:
            raise OptionError(
                f"there is no option {name!r}. {suggest(name, [*own, *policy, 'weights', 'history'])}"
            )
    others = {name: value for name, value in options.items() if name not in own}
    return OnlineOptions(**{name: value for name, value in options.items() if name in own}), others


def starting_weights(
    given: Mapping[str, float] | None,
    method: str | Policy,
    pool: SourceRows,
    unit: Unit,
    totals: Mapping[str, int],
) -> Weights:
    """As scheduled, given or held by the policy; else the shares of the mixture, or of the folders."""
    if isinstance(method, Schedule):
        if given is not None:
            raise OptionError("a Schedule has its own weights. Leave out `weights`.")
        return check_weights(method.at(1), pool.rows, "the schedule")
    if pool.record and len(pool.record.stages) > 1:
        raise _staged(pool.record, pool, unit)
    if given is None and isinstance(method, RulePolicy):
        given = method.weights
    if given is not None:
        return check_weights(given, pool.rows, "weights")
    if pool.record and pool.split.name == "train":
        totals = {
            source.name: source.taken[unit] for source in pool.record.sources if source.name in pool.rows
        }
    return normalize(check_weights(totals, pool.rows, "the sources' sizes"))


def _staged(record: MixtureRecord, pool: SourceRows, unit: Unit) -> OptionError:
    shares = [
        {name: round(stage.taken.get(name, {}).get(unit, 0) / total, 3) for name in pool.rows}
        for stage in record.stages[:2]
        if (total := sum(amounts[unit] for amounts in stage.taken.values()))
    ]
    return OptionError(
        f"{pool.split.root} is a mixture in {len(record.stages)} stages, and drawing by weights would "
        "lose their order. Read it with Reader, or say when each stage starts with a schedule: "
        f"method=mixprep.weighting.Schedule({{1: {shares[0]}, STEP: {shares[-1]}}})."
    )


def starting_policy(method: str | Policy, weights: Weights, options: Mapping[str, Any]) -> Policy:
    if isinstance(method, str):
        return make_policy(method, weights, **options)
    if not isinstance(method, Policy):
        raise OptionError(
            f"method is {method!r}. Give a name such as 'exp3', or an object with update(step, losses), "
            "state_dict() and load_state_dict(state)."
        )
    if isinstance(method, RulePolicy) and method.weights != weights:
        method.set_weights(weights)
    if options:
        raise OptionError(f"{min(options)} is an option of the built-in methods. Give it to make_policy().")
    return method


class OnlineFeed:
    """`plan` a step, `build` each of its batches, and `hand_over` each. Only the last moves the state."""

    def __init__(
        self, stream: Stream, batcher: OnlineBatcher, weight_logger: WeightLogger, options: OnlineOptions
    ) -> None:
        self._stream, self._weight_logger, self._last = stream, weight_logger, options.micro_batches - 1
        self.build = batcher.batch
        self.reach: int | None = (options.delay - 1) * options.micro_batches

    @property
    def next_step(self) -> int:
        return self._stream.now.step + 1

    def plan(self, step: int) -> StepPlan | None:
        position = self._stream.peek(step)
        return position.draw if position else None

    def hand_over(self, micro_batch: int) -> None:
        self._stream.begin()
        if micro_batch == self._last:
            before = self._stream.now
            self._weight_logger.finished(before, self._stream.finish())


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
        history: PathOrUrl | None = None,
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
        sampler = MixtureSampler(pool, unit, own)
        initial = starting_weights(weights, method, pool, unit, sampler.totals)
        driver = PolicyDriver(starting_policy(method, initial, for_policy), initial, own.bounds)
        self._path, self._options, self._stream = path, own, Stream(sampler, driver)
        settings = {"split": own.split, "seed": own.seed, "unit": unit, "pack_length": own.pack_length}
        self._saver = Saver(self._stream, pool, settings)
        self._weight_logger = WeightLogger(self._stream, unit, history, speaks=self.rank == 0)
        batcher = OnlineBatcher(pool, sampler.lengths, own, self.rank, self.world_size)
        self._feed = OnlineFeed(self._stream, batcher, self._weight_logger, own)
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
        if isinstance(stream.driver.policy, Schedule):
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
        return self._weight_logger.metrics()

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
        self._weight_logger.restart()
