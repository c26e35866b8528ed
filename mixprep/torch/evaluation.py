"""`Trainer.evaluate` on held-out rows, with the loss in all and by source."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithPadding, default_data_collator

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.kinds import KINDS, SEQUENCES
from mixprep.errors import OptionError
from mixprep.progress import log
from mixprep.reading.core import BaseReader, shares_of
from mixprep.reading.reader import Reader
from mixprep.torch.inputs import check_packing_if_possible, reshard
from mixprep.torch.loader import TensorBatch, to_device, to_tensors
from mixprep.torch.losses import SourceLosses, held_out_of
from mixprep.torch.objectives import Objective, Reward, objective_of
from mixprep.torch.trainer import override


@dataclass
class EvaluationPass:
    """What stands in for the evaluation's DataLoader, and adds up its losses."""

    batches: Iterable[TensorBatch]
    objective: Objective
    losses: SourceLosses
    shares: dict[str, float]
    """What each source counts for in the loss in all."""
    pack_length: int | None = None

    def __iter__(self) -> Iterator[TensorBatch]:
        return iter(self.batches)


class ReaderEvaluation:
    """Trainer's own loop still prepares the model, runs the callbacks and logs. This gives it the batches,
    and sums the losses itself: Trainer's mean of the batches' means would depend on the number of ranks.
    """

    def __init__(self, trainer: Any, training_shares: dict[str, float], *, probe: bool) -> None:
        self._trainer, self._training_shares, self._must_probe = trainer, training_shares, probe
        self._running: EvaluationPass | None = None

    def attach(self, reader: BaseReader | None) -> None:
        if reader is not None:
            if not isinstance(reader, BaseReader):
                raise OptionError(f"eval_reader is a {type(reader).__name__}. Give a Reader or OnlineReader.")
            self._read(reader)  # Better to hear now of a missing split than after the first steps.
            self._trainer.eval_dataset = reader
        override(self._trainer, "evaluate", self._evaluate)
        override(self._trainer, "get_eval_dataloader", self._get_eval_dataloader)
        override(self._trainer, "evaluation_loop", self._evaluation_loop)
        override(self._trainer, "prediction_step", self._prediction_step)

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """TRL's trainers would tokenize a reader that they are given, but leave their own dataset alone."""
        given = arguments[0] if arguments else keywords.get("eval_dataset")
        each = given.values() if isinstance(given, dict) else [given]
        if not any(isinstance(rows, BaseReader) for rows in each):
            return original(*arguments, **keywords)
        keywords.pop("eval_dataset", None)
        own, self._trainer.eval_dataset = self._trainer.eval_dataset, given
        try:
            return original(None, *arguments[1:], **keywords)
        finally:
            self._trainer.eval_dataset = own

    def _get_eval_dataloader(self, original: Callable[..., Any], eval_dataset: Any = None) -> Any:
        rows = self._trainer.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(rows, str):
            rows = self._trainer.eval_dataset[rows]
        if isinstance(rows, BaseReader):
            return self._read(rows)
        # Only Trainer's own pass gathers the predictions that compute_metrics needs.
        if self._is_stored_split_without_collator(rows) and not self._trainer.compute_metrics:
            return self._read_stored(rows)
        return original(eval_dataset)

    def _read(self, reader: BaseReader) -> EvaluationPass:
        trainer, args = self._trainer, self._trainer.args
        objective = objective_of(trainer, KINDS[reader.kind], packed=bool(reader.pack_length))
        if not KINDS[reader.kind].has_one_loss and not isinstance(objective, Reward):
            raise OptionError(
                f"rows of the kind {reader.kind} have no one loss to evaluate. Leave out eval_reader, and "
                "give yours for reader.held_out() to SourceLosses."
            )
        place = args.process_index, args.world_size
        if isinstance(reader, Reader):
            reader = reader.for_rank(*place, micro_batches=args.gradient_accumulation_steps)
        elif (reader.rank, reader.world_size) != place:
            raise OptionError(f"open the reader for evaluation with rank={place[0]}, world_size={place[1]}.")
        held_out = held_out_of(reader, per_rank=args.per_device_eval_batch_size)
        losses = SourceLosses(held_out.sources)
        return EvaluationPass(
            map(to_tensors, held_out), objective, losses, shares_of(reader), reader.pack_length
        )

    def _is_stored_split_without_collator(self, rows: Any) -> bool:
        """Whether `datasets` opened prepared sequences, which Trainer's default collators can't pad."""
        collator, columns = self._trainer.data_collator, set(getattr(rows, "column_names", None) or ())
        is_default = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        is_stored = {"input_ids", "trained_length", "row_hash"} <= columns and hasattr(rows, "__len__")
        return is_default and is_stored and "prompt_length" not in columns

    def _read_stored(self, rows: Any) -> EvaluationPass:
        args, is_mixture = self._trainer.args, "source_row" in rows.column_names
        sources = sorted(rows.unique("source")) if is_mixture else [str(rows.split)]
        wanted = {"input_ids", "labels", "source"} if is_mixture else {"input_ids", "labels"}
        rows = rows.select_columns(list(wanted.intersection(rows.column_names))).with_format(None)
        size = args.per_device_eval_batch_size
        # Every rank makes as many forward passes, which a sharded model needs.
        starts = [first + size * args.process_index for first in range(0, len(rows), size * args.world_size)]
        batches = (_pad_stored(rows[start : start + size], sources[0]) for start in starts)
        objective = objective_of(self._trainer, SEQUENCES, packed=False)
        return EvaluationPass(batches, objective, SourceLosses(sources), self._training_shares)

    def _evaluation_loop(
        self, original: Callable[..., Any], dataloader: Any, *others: Any, **keywords: Any
    ) -> Any:
        if not isinstance(dataloader, EvaluationPass):
            return original(dataloader, *others, **keywords)
        if self._trainer.compute_metrics:
            log.warning("compute_metrics is not called on held-out rows of mixprep: they give losses only.")
        self._running = dataloader
        try:
            output = original(dataloader, *others, **keywords)
        finally:
            self._running = None
        reshard(self._trainer.model)
        _let_training_wrap_the_model(self._trainer)
        prefix, sums = keywords.get("metric_key_prefix", "eval"), dataloader.losses.pop_sums()
        if sums:
            output.metrics[f"{prefix}_loss"] = _loss_in_all(sums, dataloader.shares)
        output.metrics.update(
            {f"{prefix}_{name}_loss": total / count for name, (total, count) in sums.items()}
        )
        return output

    def _prediction_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *others: Any, **keywords: Any
    ) -> Any:
        if (running := self._running) is None:
            return original(model, inputs, *others, **keywords)
        if self._must_probe and running.pack_length:
            check_packing_if_possible(model, running.pack_length)
            self._must_probe = False
        batch = to_device(inputs, self._trainer.args.device)
        given = running.objective.evaluation_inputs(batch)
        with torch.no_grad(), self._trainer.compute_loss_context_manager():
            losses = running.objective.losses(batch, model(**given))
        if losses is None:
            raise OptionError("the model gives no logit for each label, so a reader can't evaluate it.")
        running.losses.add(batch, losses)
        return None, None, None


def _loss_in_all(sums: dict[str, tuple[float, float]], shares: dict[str, float]) -> float:
    """The sources' mean losses, weighted as in training and not by how much of each was held out."""
    weights = {name: shares.get(name, 0.0) for name in sums}
    if not any(weights.values()):
        weights = {name: count for name, (_, count) in sums.items()}
    return sum(weights[name] * total / count for name, (total, count) in sums.items()) / sum(weights.values())


def _let_training_wrap_the_model(trainer: Any) -> None:
    """An evaluation before `train()` makes accelerate mark the model as prepared. It would then never wrap
    it for DDP, and each rank would train a model of its own, with no warning.
    """
    if trainer.args.world_size > 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        vars(trainer.model).pop("_is_accelerate_prepared", None)


def _pad_stored(columns: dict[str, list[Any]], source: str) -> TensorBatch:
    """Rows as `datasets` gives them. With none, the batch is a dummy in which nothing is trained."""
    count = len(columns["input_ids"])
    ids = columns["input_ids"] or [[0, 0]]
    labels = columns.get("labels", ids) if count else [[IGNORE, IGNORE]]

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    batch = {"input_ids": padded(ids, 0), "attention_mask": padded([[1] * len(row) for row in ids], 0)}
    batch["labels"] = padded(labels, IGNORE)
    batch["labels"][:, 0] = IGNORE  # Nothing predicts a row's first token.
    return batch | {"sources": columns.get("source", [source] * count)}
