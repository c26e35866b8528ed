"""The readers in a PyTorch training run. Nothing else in mixprep needs torch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("mixprep.torch needs PyTorch. Run: pip install torch", name="torch")

from mixprep.torch.frameworks import feed_accelerator, feed_trainer
from mixprep.torch.inputs import check_packing, model_inputs, prefers_flat_row
from mixprep.torch.loader import Loader
from mixprep.torch.losses import SourceLosses, held_out_losses, token_losses
from mixprep.torch.sampler import BatchSampler

__all__ = [
    "BatchSampler",
    "Loader",
    "SourceLosses",
    "check_packing",
    "feed_accelerator",
    "feed_trainer",
    "held_out_losses",
    "model_inputs",
    "prefers_flat_row",
    "token_losses",
]
