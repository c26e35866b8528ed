"""What stands in for the training DataLoader of transformers' Trainer."""

from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from mixprep.errors import DataError
from mixprep.reading.batches import Batch
from mixprep.reading.reader import Reader
from mixprep.torch.loader import DESCRIBING, Loader, model_inputs

_KEY = "mixprep"
"""The reader's entry among the `stateful_callbacks` in a checkpoint's trainer_state.json."""

_NOT_FOR_MODELS = DESCRIBING | {
    "sources",
    "step",
    "step_tokens",
    "epoch",
    "stage",
    "micro_batch",
    "ends_step",
}


class TrainerFeed(TrainerCallback):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self._loader, self._start = loader, loader.state_dict()

    def attach(self, trainer: Any) -> None:
        trainer.pop_callback(TrainerFeed)
        trainer.add_callback(self)
        trainer.get_train_dataloader = lambda: self
        # The state has put the reader in its place, so there is nothing to skip.
        trainer.get_resumed_dataloader = lambda dataloader, num_batches: dataloader

        # No callback runs just before a checkpoint, and any other might still report to an OnlineReader.
        def save_checkpoint(*arguments: Any, **keywords: Any) -> None:
            trainer.state.stateful_callbacks[_KEY] = self._loader.state_dict()
            type(trainer)._save_checkpoint(trainer, *arguments, **keywords)

        trainer._save_checkpoint = save_checkpoint

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            inputs = {key: value for key, value in batch.items() if key not in _NOT_FOR_MODELS}
            yield inputs | model_inputs(batch) if "input_ids" in batch else inputs

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        saved = state.stateful_callbacks.get(_KEY, self._start)
        if saved["step"] != state.global_step:
            opening = (
                f"start_step={state.global_step + 1}"
                if isinstance(self._loader.reader, Reader)
                else "its state"
            )
            raise DataError(
                f"the trainer has done {state.global_step:,} steps and the reader {saved['step']:,}. Resume "
                f"from a checkpoint that was saved with this reader, or open the reader with {opening}."
            )
        self._loader.load_state_dict(saved)
