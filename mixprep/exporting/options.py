"""The options of `export`."""

from dataclasses import dataclass
from typing import Literal

from mixprep.checks import check_choices, check_lists, check_positive
from mixprep.errors import OptionError

Format = Literal["parquet", "jsonl", "megatron"]
TrainerName = Literal["axolotl", "llamafactory", "verl", "nanogpt", "olmo"]

SHARD_BYTES = dict.fromkeys(("parquet", "jsonl", "axolotl", "llamafactory", "verl"), 500_000_000)
SHARD_BYTES |= dict.fromkeys(("megatron", "olmo"), 4_000_000_000)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    trainer: TrainerName | None = None
    """Write the files that this trainer reads, and give the lines for its config. The flag is --for."""
    format: Format = "parquet"
    """Parquet, JSON Lines, or Megatron's .bin and .idx."""
    index: str | None = None
    """Write the packs of this index, with seq_lengths, in place of the rows."""
    splits: tuple[str, ...] = ()
    """The splits to write. Default: all."""
    columns: tuple[str, ...] = ()
    """parquet, jsonl: the columns to write. Default: all."""
    ground_truth: str | None = None
    """verl: the column with the right answer. Default: reward_model, ground_truth, answer or solution."""
    drop_mask: bool = False
    """megatron, nanogpt: write masked rows although the format has no mask. Every token is then trained."""
    inexact_text: bool = False
    """parquet, jsonl, verl: write kept text although the trainer would make other tokens from it."""
    shard_bytes: int | None = None
    """How much of the dataset goes into one file. Default: 500 MB, and 4 GB for megatron and olmo."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "shard_bytes")
        check_lists(self, "splits", "columns")
        if self.trainer and (self.format != "parquet" or self.index or self.columns):
            raise OptionError(
                f"--for {self.trainer} chooses the format and the columns, and that trainer makes its own "
                "batches. Leave out --format, --columns and --index."
            )
        if self.format == "megatron" and (self.index or self.columns):
            raise OptionError(
                "Megatron's files hold only ids, which it packs for itself. Leave out --index and --columns."
            )
        if self.drop_mask and self.target not in ("megatron", "nanogpt"):
            raise OptionError(
                "--drop-mask is for --format megatron and --for nanogpt. Leave it out, or choose --columns."
            )
        if self.inexact_text and self.target not in ("parquet", "jsonl", "verl"):
            raise OptionError("--inexact-text is for the exports that hold text. Leave it out.")
        if self.ground_truth and self.trainer != "verl":
            raise OptionError("--ground-truth is for --for verl. Leave it out.")
        if self.shard_bytes and self.trainer == "nanogpt":
            raise OptionError("nanoGPT reads one file for each split. Leave out --shard-bytes.")

    @property
    def target(self) -> str:
        """The trainer, or else the format."""
        return self.trainer or self.format

    @property
    def file_limit(self) -> int | None:
        """`shard_bytes` or its default. None is one file for each split."""
        return self.shard_bytes or SHARD_BYTES.get(self.target)
