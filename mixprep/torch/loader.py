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
from mixprep.reading.batches import Batch
from mixprep.reading.feeds import AnyReader, feed_of
from mixprep.reading.reader import Reader

Device = torch.device | str | int

# These describe a batch and are read in Python, so on a GPU each use would wait for the device.
_DESCRIBING = ("rows", "lengths", "offsets", "cu_seqlens")

_Ticket = tuple[Any, int]
"""A step's plan, and one of its micro-batches."""
DESCRIBING = {side + key for side in ("", "chosen_", "rejected_") for key in _DESCRIBING}


def to_tensors(batch: Batch) -> Batch:
    """Numeric arrays become tensors, with no copy, and other arrays become lists."""

    def convert(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return torch.from_numpy(value) if value.dtype.kind in "biuf" else value.tolist()

    return {key: convert(value) for key, value in batch.items()}


def to_device(batch: Batch, device: Device) -> Batch:
    moved = (key for key, value in batch.items() if isinstance(value, torch.Tensor) and key not in DESCRIBING)
    return batch | {key: batch[key].to(device, non_blocking=True) for key in moved}


def model_inputs(batch: Batch, side: str | None = None) -> dict[str, Any]:
    """The keywords for a transformers language model. For pairs, `side` is `chosen` or `rejected`.

    Packed rows are kept apart. For that, eager and SDPA attention need `position_ids` with no mask and no
    cache, and FlashAttention needs the borders spelled out if there is more than one pack.
    """
    prefix = f"{side}_" if side else ""
    if f"{prefix}input_ids" not in batch:
        fix = "Give side='chosen' or side='rejected'" if "chosen_input_ids" in batch else "Leave out `side`"
        raise OptionError(f"this batch has no {prefix}input_ids. {fix}.")
    keys = ("input_ids", "attention_mask", "position_ids", "labels")
    inputs: dict[str, Any] = {
        key: torch.as_tensor(batch[prefix + key]) for key in keys if prefix + key in batch
    }
    if "position_ids" not in inputs:
        return inputs
    borders = torch.as_tensor(batch[f"{prefix}cu_seqlens"])
    longest, borders = int(borders.diff().max()), borders.to(inputs["input_ids"].device, non_blocking=True)
    inputs |= {
        "cu_seq_lens_q": borders,
        "cu_seq_lens_k": borders,
        "max_length_q": longest,
        "max_length_k": longest,
    }
    return inputs | {"use_cache": False}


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
