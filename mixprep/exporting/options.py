from dataclasses import dataclass
from typing import Literal

from mixprep.checks import check_choices, check_lists, check_positive
from mixprep.errors import OptionError

Format = Literal["parquet", "jsonl", "megatron"]
SHARD_BYTES = {"parquet": 500_000_000, "jsonl": 500_000_000, "megatron": 4_000_000_000}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    format: Format = "parquet"
    """Parquet, JSON Lines, or Megatron's .bin and .idx."""
    index: str | None = None
    """Write the packs of this index, with seq_lengths, in place of the rows."""
    splits: tuple[str, ...] = ()
    """The splits to write. Default: all."""
    columns: tuple[str, ...] = ()
    """parquet, jsonl: the columns to write. Default: all."""
    drop_mask: bool = False
    """megatron: write masked rows although the format has no mask, so that every token is trained."""
    shard_bytes: int | None = None
    """How much of the dataset goes into one file. Default: 500 MB, and 4 GB for megatron."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "shard_bytes")
        check_lists(self, "splits", "columns")
        if self.format == "megatron" and (self.index or self.columns):
            raise OptionError(
                "Megatron's files hold only ids, which it packs for itself. Leave out --index and --columns."
            )
        if self.drop_mask and self.format != "megatron":
            raise OptionError("--drop-mask is for --format megatron. Leave it out, or choose --columns.")
