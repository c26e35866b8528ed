"""What an `OnlineReader` saves in a checkpoint, and how it goes on from that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np

from mixprep.dataset import upgrade
from mixprep.dataset.split import Split
from mixprep.errors import DataError
from mixprep.progress import log
from mixprep.reading.online.planner import OnlinePlanner
from mixprep.reading.online.policy_driver import Pending, PolicySnapshot
from mixprep.reading.online.sampler import SamplerProgress
from mixprep.records import FORMAT_VERSION
from mixprep.weighting.policy import from_state, to_state
from mixprep.weighting.weights import check_weights


@dataclass(frozen=True, kw_only=True)
class SourceState:
    identity: str
    """A hash of the source's rows."""
    cursor: Annotated[list[int], msgspec.Meta(min_length=3, max_length=3)]
    credit: float
    drawn: int
    ended: bool
    initial_weight: float
    """As the reader was opened, to tell whether a resumed run asks for other weights."""
    weight: float
    """As the policy last gave it, before bounds and caps."""


@dataclass(frozen=True, kw_only=True)
class OnlineState:
    """torch.distributed.checkpoint loads only the keys that a fresh reader's state has, at any depth. So the
    two values whose keys change from step to step are JSON text.
    """

    format_version: int = FORMAT_VERSION
    step: int
    """How many steps have been read."""
    settings: dict[str, Any]
    """The options that cursors and credits depend on."""
    sources: dict[str, SourceState]
    method: str
    policy: str
    pending: str


class StateKeeper:
    """Turns the planner's position into a state, and back."""

    def __init__(self, planner: OnlinePlanner, split: Split, settings: dict[str, Any]) -> None:
        self._planner, self._split, self._settings = planner, split, settings
        self._sources, self._driver = planner.sampler.sources, planner.driver

    @cached_property
    def _identities(self) -> dict[str, str]:
        hashes = self._split.column("row_hash")
        return {source.name: source.identity(hashes) for source in self._sources}

    def save(self) -> dict[str, Any]:
        step, snapshot, progress = self._planner.now[:3]
        sources = {
            name: SourceState(
                identity=identity,
                cursor=list(progress.cursors[number]),
                credit=float(progress.credits[number]),
                drawn=int(progress.drawn[number]),
                ended=name in progress.ended,
                initial_weight=self._driver.initial[name],
                weight=snapshot.weights[name],
            )
            for number, (name, identity) in enumerate(self._identities.items())
        }
        # A step that is only begun will be read again, and so reported again.
        pending = [item for item in self._planner.pending if item.losses is None or item.step <= step]
        return to_state(
            OnlineState(
                step=step,
                settings=self._settings,
                sources=sources,
                method=self._driver.method,
                policy=json.dumps(snapshot.policy),
                pending=json.dumps(msgspec.to_builtins(pending)),
            )
        )

    def load(self, state: Mapping[str, Any]) -> None:
        saved, policy, pending = _parse(state)
        _check_fit(saved, self._settings, self._identities)
        progress, driver = self._progress(saved), self._driver
        revived = any(source.ended and name not in progress.ended for name, source in saved.sources.items())
        initial = {name: source.initial_weight for name, source in saved.sources.items()}
        if saved.method != driver.method:
            log.warning(f"the state is of the method {saved.method!r}, so {driver.method!r} starts afresh.")
            snapshot, pending = driver.start, []
        elif revived or initial != driver.initial:
            log.warning(
                "the sources, weights or caps differ from the state's: the weights start again as given."
            )
            # A policy that loads a state of other sources keeps its own weights, so reset those first.
            driver.restore(driver.start)
            snapshot = driver.set_weights(PolicySnapshot(driver.initial, policy), driver.initial)
            pending = [item for item in pending if item.weights is None]
        else:
            weights = {name: source.weight for name, source in saved.sources.items()}
            snapshot = PolicySnapshot(check_weights(weights, driver.initial, "the state"), policy)
            driver.restore(snapshot)
        self._planner.restart(saved.step, snapshot, progress, pending)

    def _progress(self, saved: OnlineState) -> SamplerProgress:
        cursors, credits, drawn = [], [], []
        for source in self._sources:
            old = saved.sources.get(source.name)
            cursor = (old.cursor[0], old.cursor[1], old.cursor[2]) if old else (0, 0, 0)
            if not source.holds(cursor):
                raise DataError(
                    f"the state is damaged: {source.name!r} has no item at {cursor}. Use an older one."
                )
            cursors.append(cursor)
            credits.append(old.credit if old else 0.0)
            drawn.append(float(old.drawn) if old else 0.0)
        return self._planner.sampler.progress(cursors, np.array(credits), np.array(drawn))


def _parse(state: Mapping[str, Any]) -> tuple[OnlineState, dict[str, Any], list[Pending]]:
    """A saved state, its policy's state, and its pending reports."""
    what = "the online reader's state"
    saved = from_state(state, OnlineState, what, upgrade.online_state)
    try:
        policy, pending = json.loads(saved.policy), json.loads(saved.pending)
        return saved, msgspec.convert(policy, dict[str, Any]), msgspec.convert(pending, list[Pending])
    except ValueError as error:
        raise DataError(f"{what} is damaged: {error}. Use an older one.") from error


def _check_fit(saved: OnlineState, settings: dict[str, Any], identities: dict[str, str]) -> None:
    """Refuses a state whose cursors would mean other rows here."""
    for name, value in settings.items():
        if saved.settings.get(name) != value:
            raise DataError(
                f"the state was saved with {name}={saved.settings.get(name)!r}, and this reader has "
                f"{name}={value!r}. Open it as the run began."
            )
    for name, source in saved.sources.items():
        if name not in identities:
            raise DataError(
                f"the state has a source {name!r}, which this reader lacks. Keep it, under that name; "
                "to draw no more from it, give it the weight 0."
            )
        if source.identity != identities[name]:
            raise DataError(
                f"the source {name!r} has other rows than when the state was saved: its identity was "
                f"{source.identity} and is {identities[name]}. Restore it, and add new rows as a new source."
            )
