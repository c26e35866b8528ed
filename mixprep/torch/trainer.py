"""A reader as the training data of transformers' Trainer: its batches and its checkpoints."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.kinds import KINDS
from mixprep.errors import DataError, OptionError
from mixprep.findings import Option
from mixprep.reading.core import BaseReader
from mixprep.reading.online.reader import OnlineReader
from mixprep.reading.reader import Reader
from mixprep.torch.inputs import check_packing_if_possible
from mixprep.torch.loader import Loader, TensorBatch
from mixprep.torch.objectives import Reward, objective_of
from mixprep.torch.reporting import LossReporter, learns_from_losses
from mixprep.torch.sampler import last_steps

_KEY = "mixprep"
"""The reader's entry among the `stateful_callbacks` in a checkpoint's trainer_state.json."""


class _Override(partial[Any]):
    pass


def override(trainer: Any, name: str, method: Callable[..., Any]) -> None:
    """Replaces a public method, as a subclass would. `method` gets the original as its first argument."""
    original = getattr(trainer, name)
    if isinstance(original, _Override):  # The trainer was given a reader before.
        original = original.args[0]
    setattr(trainer, name, _Override(method, original))


class ReaderCheckpoint(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Trainer asks this for its state as it writes a checkpoint, after all other callbacks have run."""

    # With restore_callback_states_from_checkpoint, Trainer builds one anew with no arguments.
    def __init__(self, state: Callable[[], dict[str, Any]] = dict) -> None:
        self._state = state

    def state(self) -> dict[str, Any]:
        return self._state()


ReaderCheckpoint.__name__ = _KEY  # Trainer files a callback's state under the name of its class.


@dataclass
class _BatchInTraining:
    batch: TensorBatch
    weight: Any
    """What its loss is multiplied by, if anything."""
    is_weighted: bool = False
    """False if a `training_step` of the user's has worked out a loss without `compute_loss`."""


class TrainerFeed(TrainerCallback):  # type: ignore[misc]
    """Both the trainer's training loader, and the callback that keeps the reader in step with the trainer."""

    def __init__(
        self, trainer: Any, loader: Loader, *, probe: bool, report_losses: bool, even_tokens: bool
    ) -> None:
        self._trainer, self._loader, self._probe = trainer, loader, probe
        self._reader = reader = loader.reader
        self._start = self._before_step = reader.state_dict()
        self._objective = objective_of(trainer, KINDS[reader.kind], packed=bool(reader.pack_length))
        if isinstance(self._objective, Reward):
            _check_equal_batches(reader)
        self._report_losses = report_losses
        self._even_tokens = even_tokens and KINDS[reader.kind].has_one_loss
        self._reporter: LossReporter | None = None
        # Trainer takes all the batches of a step before it trains on the first.
        self._untrained: list[TensorBatch] = []
        self._step = 0
        self._training: _BatchInTraining | None = None

    def attach(self) -> None:
        trainer = self._trainer
        trainer.pop_callback(TrainerFeed)
        trainer.add_callback(self)
        override(trainer, "train", self._train)
        override(trainer, "get_train_dataloader", self._get_train_dataloader)
        override(trainer, "training_step", self._training_step)
        override(trainer, "compute_loss", self._compute_loss)
        override(trainer, "log", self._log)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._before_step = self._reader.state_dict()
        for batch in self._loader:
            self._step = batch["step"]
            self._untrained.append(batch)
            yield self._objective.inputs(batch)
            # Trainer asks for more only when it has trained on the whole step.
            if batch["ends_step"]:
                self._before_step = self._reader.state_dict()

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._reader.steps_done != state.global_step:
            self._catch_up(state)
        self._untrained.clear()
        self._reporter = None
        if (
            self._report_losses
            and isinstance(self._reader, OnlineReader)
            and learns_from_losses(self._reader)
        ):
            self._reporter = LossReporter(self._reader, self._objective)
        state.stateful_callbacks[_KEY] = self._reader.state_dict()
        self._trainer.pop_callback(ReaderCheckpoint)
        self._trainer.add_callback(ReaderCheckpoint(self._checkpoint_state))
        if self._probe and self._reader.pack_length:
            check_packing_if_possible(self._trainer.model, self._reader.pack_length)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # Not in on_step_end: a checkpoint on SIGTERM is written there, ahead of this callback.
        if self._reporter:
            self._reporter.end_step(self._step, self._trainer.model)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # Having skipped no batch, a resumed Trainer would count its epoch from 0 again.
        steps = (
            len(self) // self._reader.micro_batches if isinstance(self._reader, Reader) else state.max_steps
        )
        state.epoch = state.global_step / steps

    def _get_train_dataloader(self, original: Callable[..., Any]) -> "TrainerFeed":
        # Loading its state puts the reader in its place, so Trainer must not skip batches as well.
        self._trainer.args.ignore_data_skip = True
        return self

    def _train(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        # Before Trainer plans its schedule by the loader's length, which a state's skipped steps shorten.
        folder = arguments[0] if arguments else keywords.get("resume_from_checkpoint")
        if folder is True:
            folder = get_last_checkpoint(self._trainer.args.output_dir)
        state = TrainerState()
        if folder and (path := Path(folder, TRAINER_STATE_NAME)).is_file():
            state = TrainerState.load_from_json(path)
        self._loader.load_state_dict(state.stateful_callbacks.get(_KEY) or self._start)
        ignore_data_skip = self._trainer.args.ignore_data_skip
        try:
            return original(*arguments, **keywords)
        finally:
            # Another trainer may share these arguments.
            self._trainer.args.ignore_data_skip = ignore_data_skip

    def _catch_up(self, state: TrainerState) -> None:
        """For a checkpoint that `_train` was not told of, as when a subclass's `train` finds its own."""
        reader, global_step = self._reader, state.global_step
        self._loader.load_state_dict(state.stateful_callbacks.get(_KEY) or self._start)
        if reader.steps_done != global_step:
            opening = f"start_step={global_step + 1}" if isinstance(reader, Reader) else "its state"
            raise DataError(
                f"the trainer has done {global_step:,} steps and the reader {reader.steps_done:,}. "
                f"Resume from a checkpoint that was saved with this reader, or open it with {opening}."
            )

    def _checkpoint_state(self) -> dict[str, Any]:
        # A checkpoint on SIGTERM can come after the next step's batches were taken.
        is_ahead = self._reader.steps_done > self._trainer.state.global_step
        return self._before_step if is_ahead else self._reader.state_dict()

    def _training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        if not self._untrained:
            return original(model, inputs, num_items_in_batch)
        batch = self._untrained.pop(0)
        weight = self._weight_of(batch, num_items_in_batch) if self._even_tokens else None
        self._training = training = _BatchInTraining(batch, weight)
        try:
            loss = original(model, inputs, num_items_in_batch)
        finally:
            self._training = None
        # What is returned is only logged, so it goes back to being a mean per token.
        return loss * (batch["loss_tokens"] / max(batch["step_tokens"], 1)) if training.is_weighted else loss

    def _weight_of(self, batch: TensorBatch, counted: Any) -> Any:
        """What turns Trainer's mean into the sum of the tokens' losses, divided by `loss_tokens`."""
        args = self._trainer.args
        if counted is None or getattr(self._trainer, "loss_is_scaled_for_ga", None) is False:
            # The loss takes no count, so Trainer averages the means of all ranks' micro-batches.
            counted = (batch["labels"] != IGNORE).sum().item() * args.world_size * self._reader.micro_batches
        elif not args.average_tokens_across_devices:
            counted = counted * args.world_size
        return counted / batch["loss_tokens"]

    def _compute_loss(self, original: Callable[..., Any], model: Any, *others: Any, **keywords: Any) -> Any:
        if (training := self._training) is None:
            return original(model, *others, **keywords)
        if self._reporter:
            # Asking with return_outputs would cost some trainers a second forward pass.
            outputs: list[Any] = []
            with self._trainer.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
                result = original(model, *others, **keywords)
            self._reporter.add(training.batch, outputs[0] if outputs else None)
        else:
            result = original(model, *others, **keywords)
        if training.weight is None:
            return result
        training.is_weighted = True
        return (
            (result[0] * training.weight, *result[1:])
            if isinstance(result, tuple)
            else result * training.weight
        )

    def _log(
        self, original: Callable[..., Any], logs: dict[str, float], *others: Any, **keywords: Any
    ) -> Any:
        if "loss" in logs and isinstance(self._reader, OnlineReader):
            losses = self._reporter.latest if self._reporter else {}
            logs |= self._reader.metrics() | {f"loss/{name}": loss for name, loss in losses.items()}
        return original(logs, *others, **keywords)


def _check_equal_batches(reader: BaseReader) -> None:
    """RewardTrainer gathers every rank's rewards, which hangs unless all ranks have as many rows."""
    if reader.world_size == 1:
        return
    uneven = reader.batch_size is None
    if isinstance(reader, Reader):
        # A stage's steps are all of one size, but for its last.
        for step in [
            *(start for start in reader.stage_starts[0] if start <= reader.steps),
            *last_steps(reader),
        ]:
            for micro_batch in range(reader.micro_batches):
                sizes = {len(reader.rows(step, micro_batch, rank=rank)) for rank in range(reader.world_size)}
                uneven |= len(sizes) > 1
    if uneven:
        raise OptionError(
            "RewardTrainer needs as many pairs on each process. Index with ",
            Option("batch_size"),
            ", and with ",
            Option("tail", "drop"),
            " or repeat.",
        )
