"""Each source's mean loss, the same on every rank."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, pad

from mixprep.dataset.columns import IGNORE
from mixprep.errors import OptionError
from mixprep.reading.batches import Batch
from mixprep.reading.online.reader import OnlineReader
from mixprep.torch.loader import model_inputs, to_device, to_tensors
from mixprep.weighting.weights import check_names


def token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of each label, predicted from the position before it. It is 0 where not trained."""
    # Shifting the labels, and not the logits, saves a copy of the logits.
    targets = torch.as_tensor(labels, device=logits.device).roll(-1, 1)
    targets[:, -1] = IGNORE
    losses = cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORE, reduction="none"
    )
    return pad(losses.view_as(targets)[:, :-1], (1, 0))


class SourceLosses:
    """Adds up losses by source over the batches of a step. `group` is the data-parallel process group."""

    def __init__(self, sources: Iterable[str], group: dist.ProcessGroup | None = None) -> None:
        self._numbers, self._group = {name: number for number, name in enumerate(sources)}, group
        self._sums: torch.Tensor | None = None  # [loss and count, sources]

    def add(self, batch: Batch, losses: torch.Tensor) -> None:
        """`losses` has the shape of the labels, as from `token_losses`, or one loss for each row."""
        names = [str(name) for name in batch["sources"]]
        check_names(names, self._numbers, "the batch")
        losses = losses.detach()
        if self._sums is None:
            exact = torch.float32 if losses.device.type == "mps" else torch.float64
            self._sums = torch.zeros(2, len(self._numbers), dtype=exact, device=losses.device)
        if not names:
            return
        sources = torch.tensor([self._numbers[name] for name in names]).to(losses.device, non_blocking=True)
        if losses.shape == sources.shape:
            counted = torch.ones_like(losses, dtype=torch.bool)
        elif "labels" in batch and losses.shape == tuple(batch["labels"].shape):
            counted = torch.as_tensor(batch["labels"], device=losses.device).flatten() != IGNORE
            sources = sources[_owners(batch, losses)]
        else:
            raise OptionError(
                f"got losses of the shape {tuple(losses.shape)}. Give what token_losses(logits, labels) "
                f"returns, or one loss for each of the batch's {len(names)} rows."
            )
        terms = torch.stack(
            [torch.where(counted, losses.flatten(), 0).to(self._sums), counted.to(self._sums)]
        )
        self._sums.index_add_(1, sources, terms)

    def pop(self) -> dict[str, float]:
        """The means over all ranks since the last call, where there was a loss. Every rank must call it."""
        sums, self._sums = self._sums, None
        if sums is None:
            return {}
        parts = [sums]
        if dist.is_available() and dist.is_initialized():
            # all_reduce may add in another order on each rank, and the ranks must agree to the last bit.
            parts = [torch.empty_like(sums) for _ in range(dist.get_world_size(self._group))]
            dist.all_gather(parts, sums, group=self._group)
        totals, counts = torch.stack(parts).cpu().cumsum(0)[-1].tolist()
        return {name: totals[n] / counts[n] for name, n in self._numbers.items() if counts[n]}


def _owners(batch: Batch, losses: torch.Tensor) -> torch.Tensor:
    """For each position of the flattened batch, the row that it belongs to or pads."""
    positions = torch.arange(losses.numel(), device=losses.device)
    if "offsets" not in batch:
        return positions // losses.shape[1]
    return torch.searchsorted(torch.as_tensor(batch["offsets"]).to(losses.device), positions, right=True) - 1


@torch.no_grad()
def held_out_losses(
    model: torch.nn.Module,
    reader: OnlineReader,
    *,
    split: str = "validation",
    rows: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> dict[str, float]:
    """Each source's loss per token on its held-out rows, or on `rows` of them. Every rank must call it."""
    tracker, device = SourceLosses(reader.sources, group), next(model.parameters()).device
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        for arrays in reader.held_out(split, rows):
            if "labels" not in arrays:
                raise OptionError("pairs have no one loss. Give yours for reader.held_out() to SourceLosses.")
            batch = to_device(to_tensors(arrays), device)
            inputs = model_inputs(batch)
            labels = inputs.pop("labels")
            output = model(**inputs)
            tracker.add(batch, token_losses(getattr(output, "logits", output), labels))
    finally:
        for module, training in modes:
            module.training = training
    return tracker.pop()
