"""What a Trainer learns from a batch: the inputs that it takes, and the loss of each token or pair."""

import sys
from typing import Any, Protocol

import torch
from torch.nn.functional import logsigmoid, pad

from mixprep.dataset.kinds import RowKind
from mixprep.errors import OptionError
from mixprep.reading.batches import Batch
from mixprep.torch.inputs import model_inputs, prefers_flat_row
from mixprep.torch.loader import STAY_ON_CPU, TensorBatch
from mixprep.torch.losses import token_losses

_NOT_FOR_MODELS = STAY_ON_CPU | Batch.__required_keys__

# These of TRL's trainers start from text, whatever columns their dataset has.
_TOKENIZING = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")


class Objective(Protocol):
    def inputs(self, batch: TensorBatch) -> dict[str, Any]:
        """What the trainer's `compute_loss` gets."""

    def evaluation_inputs(self, batch: TensorBatch) -> dict[str, Any]:
        """What the model gets, so that it gives what `losses` needs and no more."""

    def losses(self, batch: TensorBatch, output: Any) -> torch.Tensor | None:
        """What `SourceLosses.add` takes, if the model's output for those inputs tells it."""


def _for_models(batch: TensorBatch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _NOT_FOR_MODELS}


class NextToken:
    """A language model's loss. Pairs pass through with both sides, for a `compute_loss` of the user's."""

    def __init__(self, model: Any, *, has_fused_head: bool) -> None:
        self._flat, self._has_fused_head = prefers_flat_row(model), has_fused_head

    def inputs(self, batch: TensorBatch) -> dict[str, Any]:
        columns = _for_models(batch)
        return columns | model_inputs(batch, flat=self._flat) if "input_ids" in batch else columns

    def evaluation_inputs(self, batch: TensorBatch) -> dict[str, Any]:
        inputs = self.inputs(batch)
        if self._has_fused_head:
            return inputs | {"fused_lm_head": True}
        # With labels, the model would copy all logits for a loss of its own.
        return {key: value for key, value in inputs.items() if key != "labels"}

    def losses(self, batch: TensorBatch, output: Any) -> torch.Tensor | None:
        if "labels" not in batch:
            return None
        # TRL's SFTTrainer never builds the logits, and gives each label's log-probability.
        if (log_probs := getattr(output, "log_probs", None)) is not None:
            losses = pad(-log_probs, (1, 0))
            return losses if losses.numel() == batch["labels"].numel() else None
        logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
        # A fused loss such as Liger's gives no logits, and prompt tuning gives more than there are labels.
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1].numel() != batch["labels"].numel():
            return None
        return token_losses(logits, batch["labels"])


class Reward:
    """The loss of TRL's RewardTrainer, which takes the chosen rows and then the rejected ones.

    With `with_sides`, the arrays of both sides come too, for a `compute_loss` of the user's.
    """

    def __init__(self, model: Any, *, with_sides: bool) -> None:
        self._with_sides = with_sides
        # Trainer may still change the pad id, as training begins.
        self._config = model.config.get_text_config()

    def inputs(self, batch: TensorBatch) -> dict[str, Any]:
        pad_id, size = self._config.pad_token_id, self._config.vocab_size
        if pad_id >= size:
            raise OptionError(
                f"the pad token has id {pad_id}, and the model has only {size} embeddings. "
                "Call model.resize_token_embeddings(len(tokenizer)) before you make the trainer."
            )
        sides = [model_inputs(batch, side, pad_id=pad_id) for side in ("chosen", "rejected")]
        inputs = {key: torch.cat([side[key] for side in sides]) for key in ("input_ids", "attention_mask")}
        if "margin" in batch and len(batch["margin"]):
            inputs["margin"] = batch["margin"].float()
        return _for_models(batch) | inputs if self._with_sides else inputs

    evaluation_inputs = inputs

    def losses(self, batch: TensorBatch, output: Any) -> torch.Tensor | None:
        # A `compute_loss` of the user's may run the model on one side at a time.
        if len(getattr(output, "logits", ())) != 2 * len(batch["chosen_input_ids"]):
            return None
        chosen, rejected = output.logits.squeeze(-1).float().chunk(2)
        margins = batch["margin"].to(chosen) if "margin" in batch else 0
        return -logsigmoid(chosen - rejected - margins)


def objective_of(trainer: Any, kind: RowKind, *, packed: bool) -> Objective:
    """Refuses a trainer that would fail on such rows, or learn something else from them."""
    classes = [each.__name__ for each in type(trainer).__mro__]
    has_stock_loss = type(trainer).compute_loss.__module__.partition(".")[0] in ("transformers", "trl")
    if has_stock_loss and any(name in _TOKENIZING for name in classes):
        raise OptionError(
            f"{classes[0]} tokenizes for itself, so it can't take a reader. Tokenize with --keep-text, and "
            "give it load_from_disk(FOLDER)['train'] as its train_dataset."
        )
    if "RewardTrainer" in classes:
        if kind.is_paired and not packed:
            return Reward(trainer.model, with_sides=not has_stock_loss)
        if has_stock_loss:
            raise OptionError("RewardTrainer takes padded pairs. Index a dataset of pairs, without packs.")
    if kind.not_for_next_token and has_stock_loss:
        raise OptionError(
            f"the reader's rows are of the kind {kind.name}, on which {classes[0]}'s loss "
            f"{kind.not_for_next_token}. Override compute_loss, or give the folder to TRL's {kind.trainer}."
        )
    # Newer versions of SFTTrainer teach the model to score labels without ever holding all its logits.
    is_fused = "SFTTrainer" in classes and hasattr(
        sys.modules.get("trl.trainer.sft_trainer"), "add_fused_lm_head"
    )
    return NextToken(trainer.model, has_fused_head=is_fused)
