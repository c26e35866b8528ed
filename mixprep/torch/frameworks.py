"""Readers under accelerate and under transformers' Trainer, with nothing sharded or skipped twice."""

from typing import Any, Literal

from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.reading.core import BaseReader, planner_of, shares_of
from mixprep.reading.reader import Reader
from mixprep.torch.loader import Loader

_DEEPSPEED_BATCH = "train_micro_batch_size_per_gpu"


def feed_accelerator(
    accelerator: Any, reader: BaseReader, per_device_batch_size: int, **options: Any
) -> Loader:
    """A `Loader` for this process, which `accelerator.save_state` and `load_state` save and resume.

    Each step comes as `gradient_accumulation_steps` batches, on the accelerator's device. A global batch
    that differs from the reader's is refused. `options` go to the loader. With DeepSpeed, call this before
    `accelerator.prepare`: it fills in a micro-batch size of `auto`.

        for batch in feed_accelerator(accelerator, Reader("web"), per_device_batch_size=2):
            ...
    """
    placed = _place(reader, accelerator, per_device_batch_size, accelerator.gradient_accumulation_steps)
    deepspeed = _deepspeed_config(accelerator)
    if deepspeed.get(_DEEPSPEED_BATCH) == "auto":
        # accelerate would take it from a prepared DataLoader, and there is none.
        deepspeed[_DEEPSPEED_BATCH] = per_device_batch_size
    loader = Loader(placed, **{"device": accelerator.device} | options)
    accelerator.register_for_checkpointing(loader)
    return loader


def feed_trainer(
    trainer: Any,
    reader: BaseReader,
    *,
    eval_reader: BaseReader | None = None,
    probe: bool = True,
    report_losses: bool = True,
    divide_by: Literal["loss_tokens", "step_tokens"] = "loss_tokens",
) -> None:
    """Makes `trainer` train on the steps of `reader`, and keep the reader's state in its checkpoints.

    A resumed run goes on with the very next step, on any number of processes. Evaluation covers the held-out
    rows of `eval_reader`, and logs `eval_loss` and `eval_SOURCE_loss`. With packs, `check_packing` runs
    before the first step, unless `probe` is off. An `OnlineReader` is told each step's losses by source,
    until you call its `report` yourself, unless `report_losses` is off.

    A step's summed loss is divided by `loss_tokens`, so that every token weighs the same. With
    `divide_by="step_tokens"`, every step does. The logged loss is a mean per token either way.

        feed_trainer(trainer, Reader("mixture"), eval_reader=Reader("mixture", split="validation"))
        trainer.train()
    """
    from mixprep.torch.evaluation import ReaderEvaluation
    from mixprep.torch.trainer import TrainerFeed

    if divide_by not in ("loss_tokens", "step_tokens"):
        raise OptionError(f"divide_by is {divide_by!r}. Give 'loss_tokens' or 'step_tokens'.")
    args = trainer.args
    if args.n_gpu > 1 or args.auto_find_batch_size:
        raise OptionError(
            "the reader decides each device's batch. Turn auto_find_batch_size off, and launch one process "
            "for each GPU, as torchrun does."
        )
    if trainer.get_tp_size() > 1:
        raise _needs_shared_rows()
    placed = _place(
        reader, trainer.accelerator, args.per_device_train_batch_size, args.gradient_accumulation_steps
    )
    _check_duration(placed, args)
    loader = Loader(
        placed,
        workers=args.dataloader_num_workers,
        prefetch=args.dataloader_prefetch_factor or 2,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
    )
    TrainerFeed(
        trainer, loader, probe=probe, report_losses=report_losses, even_tokens=divide_by == "loss_tokens"
    ).attach()
    ReaderEvaluation(trainer, shares_of(reader), probe=probe).attach(eval_reader)


def _deepspeed_config(accelerator: Any) -> dict[str, Any]:
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    return plugin.deepspeed_config if plugin else {}


def _needs_shared_rows() -> OptionError:
    return OptionError(
        "with tensor, context or sequence parallelism, several processes need the same rows. Open the "
        "reader with the data-parallel rank and world_size, and iterate over a Loader yourself."
    )


def _check_data_parallel(accelerator: Any) -> None:
    layout, deepspeed = accelerator.parallelism_config, _deepspeed_config(accelerator)
    group_sizes = [
        layout.non_data_parallel_size if layout else 1,
        deepspeed.get("tensor_parallel", {}).get("autotp_size", 1),
        deepspeed.get("sequence_parallel_size", 1),
    ]
    if max(group_sizes) > 1:
        raise _needs_shared_rows()


def _place(reader: BaseReader, accelerator: Any, per_device: int, accumulation: int) -> BaseReader:
    """The reader for this process, if the framework's global batch is the reader's."""
    planner_of(reader)  # Refuses what is no reader.
    _check_data_parallel(accelerator)
    rank, world_size = accelerator.process_index, accelerator.num_processes
    asked = per_device * accumulation * world_size
    # Steps with a budget in tokens have no one number of rows.
    if reader.batch_size is not None and asked != reader.batch_size:
        fitting, rest = divmod(reader.batch_size, accumulation * world_size)
        fix = "Change these" if rest else f"Set the batch of a device to {fitting}"
        varies = isinstance(reader, Reader) and len(set(reader.batch_sizes)) > 1
        raise OptionError(
            f"the global batch is {asked} ({per_device} a device, times {accumulation} accumulation steps, "
            f"times {world_size} processes), and the reader's {'largest ' if varies else ''}is "
            f"{reader.batch_size}. {fix}, or give the "
            f"{'index' if isinstance(reader, Reader) else 'reader'} a batch size of {asked}."
        )
    if (reader.rank, reader.world_size, reader.micro_batches) == (rank, world_size, accumulation):
        return reader
    if isinstance(reader, Reader):
        return reader.for_rank(rank, world_size, micro_batches=accumulation)
    raise OptionError(
        f"this OnlineReader has rank={reader.rank}, world_size={reader.world_size} and micro_batches="
        f"{reader.micro_batches}. This process needs {rank}, {world_size} and {accumulation}: use those."
    )


def _check_duration(reader: BaseReader, args: Any) -> None:
    if not isinstance(reader, Reader):
        if args.max_steps <= 0:
            raise OptionError("an OnlineReader has no end. Set max_steps.")
        return
    steps = len(reader) // reader.micro_batches
    if args.max_steps > steps:
        skipped = " that are not skipped" if steps < reader.steps else ""
        raise OptionError(
            f"max_steps is {args.max_steps:,}, and the index has {steps:,} steps{skipped}. "
            "Lower it, or index again with more ",
            Option("epochs"),
            ".",
        )
    if args.max_steps <= 0 and args.num_train_epochs > 1:
        raise OptionError(
            f"num_train_epochs is {args.num_train_epochs:g}, but the index holds the epochs, each in its own "
            "order. Set num_train_epochs=1, and choose their number with the index's ",
            Option("epochs"),
            ".",
        )
