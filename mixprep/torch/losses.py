"""Each source's mean loss, the same on every rank."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, pad

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.kinds import KINDS
from mixprep.errors import OptionError
from mixprep.reading.core import BaseReader
from mixprep.reading.held_out import HeldOutBatches
from mixprep.reading.reader import Reader
from mixprep.torch.inputs import evaluating, model_inputs, prefers_flat_row
from mixprep.torch.loader import to_device, to_tensors
from mixprep.weighting.weights import check_names

_CHUNK_LOGITS = 1 << 24


def token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of each label, predicted from the position before it.

    It has the shape of `labels`, and is 0 where nothing is trained. The logits of packs may be one flat row.

        loss = token_losses(logits, labels).sum() / batch["loss_tokens"]
    """
    # Shifting the labels, and not the logits, saves a copy of the logits.
    targets = torch.as_tensor(labels, device=logits.device).roll(-1, 1)
    targets[:, -1] = IGNORE
    scores, wanted = logits.flatten(0, 1), targets.flatten()
    if logits.requires_grad:
        losses = _cross_entropy(scores, wanted)
    else:
        # Nothing is kept for a backward pass, so only a chunk of the logits need be copied at a time.
        rows = max(_CHUNK_LOGITS // logits.shape[-1], 1)
        losses = torch.cat(list(map(_cross_entropy, torch.split(scores, rows), torch.split(wanted, rows))))
    return pad(losses.view_as(targets)[:, :-1], (1, 0))


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="none")


class SourceLosses:
    """Adds up losses by source over the batches of a step. `group` is the data-parallel process group.

    Every rank gets the same means, to the last bit, so that they all steer an `OnlineReader` alike.

        losses.add(batch, token_losses(logits, batch["labels"]))
        if batch["ends_step"]:
            reader.report(batch["step"], losses.pop())
    """

    def __init__(self, sources: Iterable[str], group: dist.ProcessGroup | None = None) -> None:
        self._numbers, self._group = {name: number for number, name in enumerate(sources)}, group
        self._sums: torch.Tensor | None = None  # [loss and count, sources]

    def add(self, batch: Mapping[str, Any], losses: torch.Tensor) -> None:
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
        elif "labels" in batch and losses.shape in (shape := batch["labels"].shape, (1, math.prod(shape))):
            counted = torch.as_tensor(batch["labels"], device=losses.device).flatten() != IGNORE
            sources = sources[_row_of_each_position(batch, losses)]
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
        return {name: total / count for name, (total, count) in self.pop_sums().items()}

    def pop_sums(self) -> dict[str, tuple[float, float]]:
        """As `pop`, with each source's summed loss and its number of tokens or rows."""
        sums, self._sums = self._sums, None
        if sums is None:
            return {}
        of_ranks = [sums]
        if dist.is_available() and dist.is_initialized():
            # all_reduce may add in another order on each rank, and the ranks must agree to the last bit.
            of_ranks = [torch.empty_like(sums) for _ in range(dist.get_world_size(self._group))]
            dist.all_gather(of_ranks, sums, group=self._group)
        totals, counts = torch.stack(of_ranks).cpu().cumsum(0)[-1].tolist()
        return {name: (totals[n], counts[n]) for name, n in self._numbers.items() if counts[n]}


def _row_of_each_position(batch: Mapping[str, Any], losses: torch.Tensor) -> torch.Tensor:
    """For each position of the flattened batch, the row that it belongs to or pads."""
    positions = torch.arange(losses.numel(), device=losses.device)
    if "offsets" not in batch:
        return positions // int(batch["labels"].shape[1])
    return torch.searchsorted(torch.as_tensor(batch["offsets"]).to(losses.device), positions, right=True) - 1


def held_out_of(
    reader: BaseReader, split: str | None = None, rows: int | None = None, per_rank: int | None = None
) -> HeldOutBatches:
    """By default `validation`, unless a `Reader` was opened on a split other than `train`."""
    if split is None:
        split = reader.split if isinstance(reader, Reader) and reader.split != "train" else "validation"
    return reader.held_out(split, rows, per_rank=per_rank)


def held_out_losses(
    model: torch.nn.Module,
    reader: BaseReader,
    *,
    split: str | None = None,
    rows: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> dict[str, float]:
    """Each source's loss per token on its held-out rows, or on `rows` of them. Every rank must call it.

    `split` is `validation`, or the split of a `Reader` that was not opened on `train`. Each row counts once
    on any number of ranks. The reader's state and the model's mode stay as they were.

        held_out_losses(model, Reader("mixture"))  # {"chat": 1.92, "web": 2.71}
    """
    if not KINDS[reader.kind].has_one_loss:
        raise OptionError(
            f"rows of the kind {reader.kind} have no one loss. Give yours for reader.held_out() to "
            "SourceLosses."
        )
    held_out, device = held_out_of(reader, split, rows), next(model.parameters()).device
    losses, flat = SourceLosses(held_out.sources, group), prefers_flat_row(model)
    with evaluating(model):
        for arrays in held_out:
            batch = to_device(to_tensors(arrays), device)
            inputs = model_inputs(batch, flat=flat)
            labels = inputs.pop("labels")
            output = model(**inputs)
            losses.add(batch, token_losses(getattr(output, "logits", output), labels))
            del output  # Or its logits would still be held while the next are made.
    return losses.pop()
