"""Batches as tensors."""

from typing import Any

import numpy as np
import torch

from mixprep.errors import OptionError
from mixprep.reading.assembly import Batch

Device = torch.device | str | int

# These describe a batch and are read in Python, so on a GPU each use would wait for the device.
_DESCRIBING = ("rows", "lengths", "offsets", "cu_seqlens")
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
