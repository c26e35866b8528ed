"""Readers under accelerate and under transformers' Trainer, with nothing sharded or skipped twice."""

from typing import Any

from mixprep.errors import OptionError
from mixprep.reading.feeds import AnyReader, check_reader
from mixprep.reading.reader import Reader
from mixprep.torch.loader import Loader


def feed_accelerator(
    accelerator: Any, reader: AnyReader, per_device_batch_size: int, **options: Any
) -> Loader:
    """A `Loader` for this process, which `accelerator.save_state` and `load_state` save and resume.

    Each step comes as `gradient_accumulation_steps` batches, on the accelerator's device. `options` go to
    the loader.
    """
    placed = _place(reader, accelerator, per_device_batch_size, accelerator.gradient_accumulation_steps)
    loader = Loader(placed, **{"device": accelerator.device} | options)
    accelerator.register_for_checkpointing(loader)
    return loader


def feed_trainer(trainer: Any, reader: AnyReader) -> None:
    """Makes `trainer` train on the steps of `reader`, and keep its state in the checkpoints."""
    from mixprep.torch.trainer import TrainerFeed

    args = trainer.args
    if args.n_gpu > 1 or args.auto_find_batch_size:
        raise OptionError(
            "the reader decides each device's batch. Turn auto_find_batch_size off, and launch one process "
            "for each GPU, as torchrun does."
        )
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
    TrainerFeed(loader).attach(trainer)


def _place(reader: AnyReader, accelerator: Any, per_device: int, accumulation: int) -> AnyReader:
    """The reader for this process, if the framework's global batch is the reader's."""
    check_reader(reader)
    rank, world_size = accelerator.process_index, accelerator.num_processes
    if (layout := accelerator.parallelism_config) and layout.non_data_parallel_size > 1:
        raise OptionError(
            "with tensor, context or sequence parallelism, several processes need the same rows. Open the "
            "reader with the data-parallel rank and world_size, and iterate over a Loader yourself."
        )
    if (asked := per_device * accumulation * world_size) != reader.batch_size:
        fitting, rest = divmod(reader.batch_size, accumulation * world_size)
        fix = "Change these" if rest else f"Set the batch of a device to {fitting}"
        raise OptionError(
            f"the global batch is {asked} ({per_device} a device, times {accumulation} accumulation steps, "
            f"times {world_size} processes), and the reader's is {reader.batch_size}. {fix}, or give the "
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


def _check_duration(reader: AnyReader, args: Any) -> None:
    if not isinstance(reader, Reader):
        if args.max_steps <= 0:
            raise OptionError("an OnlineReader has no end. Set max_steps.")
    elif args.max_steps > reader.steps:
        raise OptionError(
            f"max_steps is {args.max_steps:,}, and the index has {reader.steps:,} steps. "
            "Lower it, or index again with more --epochs."
        )
    elif args.max_steps <= 0 and args.num_train_epochs > 1:
        raise OptionError(
            f"num_train_epochs is {args.num_train_epochs:g}, but the index holds the epochs, each in its own "
            "order. Set num_train_epochs=1, and choose their number with `mixprep index --epochs`."
        )
