"""A reader's batches as tensors, prefetched by the workers of a DataLoader."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from mixprep.errors import OptionError
from mixprep.progress import log
from mixprep.reading.assembly import Batch
from mixprep.reading.reader import Reader
from mixprep.torch.feeds import AnyReader, feed_of
from mixprep.torch.tensors import Device, to_device, to_tensors

_Ticket = tuple[Any, int]
"""A step's plan, and one of its micro-batches."""


class _Batches(Dataset[Batch]):
    def __init__(self, build: Callable[[Any, int], Batch]) -> None:
        self._build = build

    def __getitem__(self, ticket: _Ticket) -> Batch:
        return to_tensors(self._build(*ticket))


def _as_it_is(batch: Any) -> Any:
    return batch


class Loader:
    """The batches of `reader`, whose state moves as they are taken, however many are prefetched.

    Each of `workers` processes keeps `prefetch` batches ready. With `device`, the model's inputs go there.
    `pin_memory` is on by default for CUDA. Other keywords go to `torch.utils.data.DataLoader`. This is no
    subclass of that, so that frameworks, which shard every DataLoader they meet, leave it alone.
    """

    def __init__(
        self,
        reader: AnyReader,
        *,
        workers: int = 0,
        prefetch: int = 2,
        device: Device | None = None,
        pin_memory: bool | None = None,
        **keywords: Any,
    ) -> None:
        self.reader, self._feed, self._device, self._loads = reader, feed_of(reader), device, 0
        if workers < 0 or prefetch < 1:
            raise OptionError(f"workers is {workers} and prefetch is {prefetch}. Give at least 0 and 1.")
        if wrong := sorted(keywords.keys() - {"multiprocessing_context", "timeout", "worker_init_fn"}):
            raise OptionError(
                f"Loader has no option {wrong[0]!r}. It takes workers, prefetch, device, pin_memory, "
                "multiprocessing_context, timeout and worker_init_fn; the reader decides the rest."
            )
        if (reach := self._feed.reach) is not None and workers:
            if workers > reach:
                log.warning(
                    f"the reader's delay lets {reach} batches be prefetched, so {reach} of the {workers} "
                    f"workers start. For all, open it with delay={1 - (-workers // reader.micro_batches)}."
                )
            workers, prefetch = min(workers, reach), max(min(prefetch, reach // workers), 1)
        if pin_memory is None:
            pin_memory = device is not None and torch.device(device).type == "cuda"
        self._keywords: dict[str, Any] = {"pin_memory": pin_memory}
        if workers:
            self._keywords |= {"num_workers": workers, "prefetch_factor": prefetch, **keywords}

    def __len__(self) -> int:
        if not isinstance(self.reader, Reader):
            raise TypeError("an OnlineReader has no length")
        return len(self.reader)

    def __iter__(self) -> Iterator[Batch]:
        while self._feed.plan(self._feed.next_step) is not None:
            for batch in self._until_moved():
                yield batch if self._device is None else to_device(batch, self._device)
        # Nothing is left, but a reader warns if it is iterated over again.
        yield from self.reader

    def _until_moved(self) -> Iterator[Batch]:
        """Batches from the reader's state on, until it ends or someone else moves it."""
        feed, loads, issued = self._feed, self._loads, deque[tuple[int, _Ticket]]()

        def tickets(first: int) -> Iterator[_Ticket]:
            for step in itertools.count(first):
                if (plan := feed.plan(step)) is None:
                    return
                for micro_batch in range(self.reader.micro_batches):
                    issued.append((step, (plan, micro_batch)))
                    yield plan, micro_batch

        batches = _Batches(feed.build)
        # With a generator of its own, starting the workers takes nothing from the run's random numbers.
        loader = DataLoader(
            batches,
            None,
            sampler=tickets(feed.next_step),
            collate_fn=_as_it_is,
            generator=torch.Generator(),
            **self._keywords,
        )
        for batch in loader:
            step, (planned, micro_batch) = issued.popleft()
            if (plan := feed.plan(step)) is None:
                return
            if plan != planned:
                # Weights set by hand, or a report in the last moment, came after this batch was prefetched.
                batch = batches[plan, micro_batch]
            feed.hand_over(micro_batch)
            expected = feed.next_step
            yield batch
            if (feed.next_step, self._loads) != (expected, loads):
                return

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)
        self._loads += 1
