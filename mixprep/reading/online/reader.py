"""`OnlineReader`: steps drawn by weights that the training run may change."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.mixture import MixtureRecord, Unit
from mixprep.errors import OptionError, suggest
from mixprep.indexing.steps import StepShape
from mixprep.reading.batches import BatchBuilder
from mixprep.reading.core import BaseReader
from mixprep.reading.online.metrics import WeightLogger
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.online.planner import OnlineBatches, OnlinePlanner
from mixprep.reading.online.policy_driver import Pending, PolicyDriver
from mixprep.reading.online.sampler import MixtureSampler
from mixprep.reading.online.state import StateKeeper
from mixprep.reading.rank_detection import find_rank
from mixprep.reading.source_rows import Paths, SourceRows, open_sources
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


class OnlineReader(BaseReader):
    """This rank's part of steps that are drawn by the current weights, in the batches that `Reader` yields.

    `path` is a mixture, or a dict of prepared folders by name. `method` is the name of a built-in policy, a
    `Schedule`, or any `Policy`. `options` are the fields of `OnlineOptions` and `PolicyOptions`. Ranks that
    make the same calls agree on every step without talking. Rank 0 adds the weights to the file `history`.

        reader = OnlineReader({"web": "web", "code": "code"}, 64, "exp3")
        for batch in reader:  # It ends only when every source has reached its max_epochs.
            reader.report(batch["step"], {"web": 3.1, "code": 1.4})
    """

    _planner: OnlinePlanner
    batch_size: int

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
        own, for_policy = _sort_options({"batch_size": batch_size, **options})
        self.rank, self.world_size = find_rank(rank, world_size)
        self.batch_size, self.batch_tokens, self.pack_length = batch_size, None, own.pack_length
        self.micro_batches, self.delay = own.micro_batches, own.delay
        self._path, self._options = path, own
        rows = open_sources(path, own.split, own.pack_length)
        self.kind, self.sources, self.pad_id = rows.split.kind.name, list(rows.by_source), rows.pad_id
        if isinstance(own.max_epochs, Mapping):
            check_names(own.max_epochs, self.sources, "max_epochs")

        unit = own.unit or _default_unit(rows, own.pack_length)
        sampler = MixtureSampler(rows, unit, own)
        initial = _starting_weights(weights, method, rows, unit, sampler.totals)
        self.policy = _starting_policy(method, initial, for_policy)
        shape, first_rows = StepShape(batch_size, pack_length=own.pack_length), list(rows.first_rows.values())
        builder = BatchBuilder(rows.split, rows.pad_id, shape, self.sources, own.columns, first_rows)
        batches = OnlineBatches(builder, rows.lengths, own, self.rank, self.world_size)
        self._planner = OnlinePlanner(sampler, PolicyDriver(self.policy, initial, own.bounds), batches)

        settings = {"split": own.split, "seed": own.seed, "unit": unit, "pack_length": own.pack_length}
        self._states = StateKeeper(self._planner, rows.split, settings)
        self._weight_logger = WeightLogger(self._planner, unit, history, is_main=self.rank == 0)
        self._planner.on_step = self._weight_logger.log_step
        self._columns, self._held_out = own.columns, {}
        # A schedule may start with the weight 0 for a source that it brings in later.
        self._shares = (
            _natural_weights(rows, unit, sampler.totals)
            if isinstance(method, Schedule)
            else normalize(initial)
        )

    def report(self, step: int, losses: Mapping[str, float]) -> None:
        """Gives the policy the losses of some sources at `step`. Every rank must report the same."""
        step = check_step(step)
        self._planner.report(step, finite_losses(step, losses, self._planner.now.shares))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Replaces the weights from the next step until the policy's next update. Call it on every rank."""
        if isinstance(self.policy, Schedule):
            raise OptionError("a Schedule decides these weights. Change it, or use method='static'.")
        step = self._planner.begun
        self._planner.add(Pending(step + 1, step, weights=check_weights(weights, self.sources, "weights")))

    @property
    def weights(self) -> Weights:
        """What the next step will be drawn by, unless another report comes first."""
        position = self._planner.peek(self._planner.begun + 1)
        return dict(position.shares) if position else dict.fromkeys(self.sources, 0.0)

    def metrics(self) -> dict[str, float]:
        """`weight/`, `score/`, `share/` and `epochs/` of each source at the last step read, for a logger."""
        return self._weight_logger.metrics()

    def _plan_held_out(self, split: str) -> tuple[SourceRows, IndexOptions]:
        rows = open_sources(self._path, split, self.pack_length)
        if missing := [name for name in self.sources if name not in rows.by_source]:
            raise OptionError(f"{missing[0]!r} has no rows in {split!r}. Mix again with a larger `holdout`.")
        training = IndexOptions(
            strategy="pack" if self.pack_length else "random",
            batch_size=self.batch_size,
            pack_length=self.pack_length,
            seed=self._options.seed,
        )
        return replace(rows, by_source={name: rows.by_source[name] for name in self.sources}), training

    def state_dict(self) -> dict[str, Any]:
        """Cursors, policy and pending reports after the last whole step: JSON, and the same on every rank."""
        return self._states.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, on any world size, and also with other weights or more sources."""
        self._states.load(state)
        self._weight_logger.restart()


def _sort_options(options: Mapping[str, Any]) -> tuple[OnlineOptions, dict[str, Any]]:
    """The reader's own options, and those that are the policy's."""
    own, policy = ([field.name for field in fields(kind)] for kind in (OnlineOptions, PolicyOptions))
    for name in options:
        if name not in own + policy:
            raise OptionError(
                f"there is no option {name!r}. {suggest(name, [*own, *policy, 'weights', 'history'])}"
            )
    others = {name: value for name, value in options.items() if name not in own}
    return OnlineOptions(**{name: value for name, value in options.items() if name in own}), others


def _default_unit(rows: SourceRows, pack_length: int | None) -> Unit:
    if rows.record:
        return rows.record.unit
    return "tokens" if pack_length else "rows"


def _starting_weights(
    given: Mapping[str, float] | None,
    method: str | Policy,
    rows: SourceRows,
    unit: Unit,
    totals: Mapping[str, int],
) -> Weights:
    """As scheduled, given or held by the policy; else the shares of the mixture, or of the folders."""
    if isinstance(method, Schedule):
        if given is not None:
            raise OptionError("a Schedule has its own weights. Leave out `weights`.")
        return check_weights(method.at(1), rows.by_source, "the schedule")
    if rows.record and len(rows.record.stages) > 1:
        raise _has_stages_error(rows.record, rows, unit)
    if given is None and isinstance(method, RulePolicy):
        given = method.weights
    if given is not None:
        return check_weights(given, rows.by_source, "weights")
    return _natural_weights(rows, unit, totals)


def _natural_weights(rows: SourceRows, unit: Unit, totals: Mapping[str, int]) -> Weights:
    """The shares of the mixture, or of the folders."""
    if rows.record and rows.split.name == "train":
        totals = {
            source.name: source.taken[unit] for source in rows.record.sources if source.name in rows.by_source
        }
    return normalize(check_weights(totals, rows.by_source, "the sources' sizes"))


def _has_stages_error(record: MixtureRecord, rows: SourceRows, unit: Unit) -> OptionError:
    shares = [
        {name: round(stage.taken.get(name, {}).get(unit, 0) / total, 3) for name in rows.by_source}
        for stage in record.stages[:2]
        if (total := sum(amounts[unit] for amounts in stage.taken.values()))
    ]
    return OptionError(
        f"{rows.split.home} is a mixture in {len(record.stages)} stages, and drawing by weights would "
        "lose their order. Read it with Reader, or say when each stage starts with a schedule: "
        f"method=mixprep.weighting.Schedule({{1: {shares[0]}, STEP: {shares[-1]}}})."
    )


def _starting_policy(method: str | Policy, weights: Weights, options: Mapping[str, Any]) -> Policy:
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
