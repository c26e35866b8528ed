"""A stream's position to and from its state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mixprep.errors import DataError
from mixprep.online.drawing import Progress
from mixprep.online.pool import Pool
from mixprep.online.state import OnlineState, SourceState, check_fit
from mixprep.online.steering import Course
from mixprep.online.stream import Stream
from mixprep.progress import log
from mixprep.weighting.stored import from_state, to_state
from mixprep.weighting.weights import check_weights


class Saver:
    def __init__(self, stream: Stream, pool: Pool, settings: dict[str, Any]) -> None:
        self._stream, self._pool, self._settings = stream, pool, settings
        self._sources, self._steering = stream.drawer.sources, stream.steering

    @cached_property
    def _identities(self) -> dict[str, str]:
        hashes = self._pool.split.column("row_hash")
        return {source.name: source.identity(hashes) for source in self._sources}

    def save(self) -> dict[str, Any]:
        step, course, progress = self._stream.now[:3]
        sources = {
            name: SourceState(
                identity=identity,
                cursor=list(progress.cursors[number]),
                credit=float(progress.credits[number]),
                drawn=int(progress.drawn[number]),
                ended=name in progress.ended,
                initial_weight=self._steering.initial[name],
                weight=course.weights[name],
            )
            for number, (name, identity) in enumerate(self._identities.items())
        }
        # A step that is only begun will be read again, and so reported again.
        pending = [item for item in self._stream.pending if item.losses is None or item.step <= step]
        return to_state(
            OnlineState(
                step=step,
                settings=self._settings,
                sources=sources,
                method=self._steering.method,
                policy=course.policy,
                pending=pending,
            )
        )

    def load(self, state: Mapping[str, Any]) -> None:
        saved = from_state(state, OnlineState, "the online reader's state")
        check_fit(saved, self._settings, self._identities)
        progress, steering = self._progress(saved), self._steering
        revived = any(source.ended and name not in progress.ended for name, source in saved.sources.items())
        initial = {name: source.initial_weight for name, source in saved.sources.items()}
        if saved.method != steering.method:
            log.warning(f"the state is of the method {saved.method!r}, so {steering.method!r} starts afresh.")
            course, pending = steering.start, []
        elif revived or initial != steering.initial:
            log.warning(
                "the sources, weights or caps differ from the state's: the weights start again as given."
            )
            # From the start, since a policy that finds other sources in a state keeps its own weights.
            steering.hold(steering.start)
            course = steering.set_weights(Course(steering.initial, saved.policy), steering.initial)
            pending = [item for item in saved.pending if item.weights is None]
        else:
            weights = {name: source.weight for name, source in saved.sources.items()}
            course = Course(check_weights(weights, steering.initial, "the state"), saved.policy)
            steering.hold(course)
            pending = saved.pending
        self._stream.restart(saved.step, course, progress, pending)

    def _progress(self, saved: OnlineState) -> Progress:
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
        return self._stream.drawer.progress(cursors, np.array(credits), np.array(drawn))
