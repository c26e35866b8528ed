"""A reader's batches as tensors, prefetched by the workers of a DataLoader."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from mixprep.errors import OptionError
from mixprep.progress import log
from mixprep.reading.core import BaseReader, planner_of
from mixprep.reading.reader import Reader

Device = torch.device | str | int

TensorBatch = dict[str, Any]
"""The keys of a reader's batch, with tensors for numeric arrays and lists for the others."""

# These describe a batch and are read in Python, so on a GPU each use would wait for the device.
STAY_ON_CPU = {
    side + key
    for side in ("", "chosen_", "rejected_")
    for key in ("rows", "lengths", "offsets", "cu_seqlens")
}

_BatchKey = tuple[Any, int]
"""A step's plan, and the number of one of its micro-batches."""


def to_tensors(batch: Mapping[str, Any]) -> TensorBatch:
    """Numeric arrays become tensors, with no copy, and other arrays become lists."""

    def convert(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return torch.from_numpy(value) if value.dtype.kind in "biuf" else value.tolist()

    return {key: convert(value) for key, value in batch.items()}


def to_device(batch: TensorBatch, device: Device) -> TensorBatch:
    moved = (
        key for key, value in batch.items() if isinstance(value, torch.Tensor) and key not in STAY_ON_CPU
    )
    return batch | {key: batch[key].to(device, non_blocking=True) for key in moved}


class _PlannedBatches(Dataset[TensorBatch]):
    def __init__(self, build: Callable[[Any, int], Mapping[str, Any]]) -> None:
        self._build = build

    def __getitem__(self, key: _BatchKey) -> TensorBatch:
        return to_tensors(self._build(*key))


def _no_collation(batch: Any) -> Any:
    return batch


class Loader:
    """The batches of `reader` as tensors. Its state counts those taken, however many are prefetched.

    Each of `workers` processes keeps `prefetch` batches ready. With `device`, the model's inputs go there.
    `pin_memory` is on by default for CUDA. Other keywords go to `torch.utils.data.DataLoader`. This is no
    subclass of that, so that frameworks, which shard every DataLoader they meet, leave it alone.

        for batch in Loader(Reader("web"), workers=2, device="cuda"):
            model(**model_inputs(batch)).loss.backward()
    """

    def __init__(
        self,
        reader: BaseReader,
        *,
        workers: int = 0,
        prefetch: int = 2,
        device: Device | None = None,
        pin_memory: bool | None = None,
        **keywords: Any,
    ) -> None:
        self.reader, self._planner, self._device = reader, planner_of(reader), device
        if workers < 0 or prefetch < 1:
            raise OptionError(f"workers is {workers} and prefetch is {prefetch}. Give at least 0 and 1.")
        if wrong := sorted(keywords.keys() - {"multiprocessing_context", "timeout", "worker_init_fn"}):
            raise OptionError(
                f"Loader has no option {wrong[0]!r}. It takes workers, prefetch, device, pin_memory, "
                "multiprocessing_context, timeout and worker_init_fn; the reader decides the rest."
            )
        if (reach := self._planner.reach) is not None and workers:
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

    def __iter__(self) -> Iterator[TensorBatch]:
        while self._planner.plan(self._planner.next_step) is not None:
            for batch in self._until_moved():
                yield batch if self._device is None else to_device(batch, self._device)
        # This yields nothing. It lets the reader warn if it is iterated over again after its end.
        yield from map(to_tensors, self.reader)

    def _until_moved(self) -> Iterator[TensorBatch]:
        """Batches from the reader's state on, until it ends or someone else moves it."""
        planner, moves, prefetched = self._planner, self._planner.moves, deque[tuple[int, _BatchKey]]()

        def batch_keys(first: int) -> Iterator[_BatchKey]:
            for step in itertools.count(first):
                if (plan := planner.plan(step)) is None:
                    return
                for micro_batch in range(self.reader.micro_batches):
                    prefetched.append((step, (plan, micro_batch)))
                    yield plan, micro_batch

        batches = _PlannedBatches(planner.build)
        # With a generator of its own, starting the workers takes nothing from the run's random numbers.
        loader = DataLoader(
            batches,
            None,
            sampler=batch_keys(planner.next_step),
            collate_fn=_no_collation,
            generator=torch.Generator(),
            **self._keywords,
        )
        for batch in loader:
            step, (planned, micro_batch) = prefetched.popleft()
            if (plan := planner.plan(step)) is None:
                return
            if plan != planned:
                # Weights set by hand, or a report in the last moment, came after this batch was prefetched.
                batch = batches[plan, micro_batch]
            planner.mark_read(micro_batch)
            expected = planner.next_step
            yield batch
            if (planner.next_step, planner.moves) != (expected, moves):
                return

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)
