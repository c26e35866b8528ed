"""The options that say how input files are read, and how a column's name is matched."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from mixprep.checks import check_choices, check_lists, check_positive
from mixprep.errors import OptionError
from mixprep.findings import Option


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How input files become rows."""

    exclude: tuple[str, ...] = ()
    """Globs for files or folders to pass over, such as `*_raw.jsonl` or `old`."""
    sample_files: float | None = None
    """Read only this share of the files, such as 10%, for a trial. A hash of their names chooses them."""
    format: Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"] = "auto"
    """The inputs' format. By default the content decides, then the extension."""
    token_type: Literal["uint16", "uint32"] | None = None
    """The type of the ids in bare arrays, such as nanoGPT's .bin and OLMo-core's .npy files."""
    encoding: str | None = None
    """The text encoding, such as cp1252. UTF-8, UTF-16 and UTF-32 need no option."""
    delimiter: str | None = None
    """What separates the cells of a CSV file. Default: found from the header."""
    header_line: int | None = None
    """The line of a CSV file that names the columns. Default: found from the first lines."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What makes one row of a plain text file."""
    max_row_bytes: int = 64_000_000
    """A larger row is a bad row."""
    max_depth: int = 100
    """A row of JSON that nests deeper is a bad row."""
    shard_bytes: int | None = None
    """How much input makes one shard. Default: 8 MB, and 24 MB of a file of ids. For other files, a worker
    needs 10 to 30 times as much memory."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "header_line", "max_row_bytes", "max_depth", "shard_bytes")
        check_lists(self, "exclude")
        if self.sample_files is not None and not 0 < self.sample_files <= 1:
            raise OptionError(
                Option("sample_files"),
                f" is {self.sample_files:g}, which is no share of the files. Give one such as 10% or 0.1.",
            )
        check_encoding(self.encoding or "utf-8")
        if self.delimiter is not None and (
            len(self.delimiter.replace("\\t", "\t")) != 1 or self.delimiter in '"\r\n'
        ):
            raise OptionError(f"delimiter is {self.delimiter!r}. Give one character, such as ; or \\t.")

    @property
    def chunk_bytes(self) -> int:
        """`shard_bytes` or its default."""
        return self.shard_bytes or 8_000_000

    @property
    def id_chunk_bytes(self) -> int:
        """The same for files of ids. They don't grow in memory, and a large corpus gains by fewer shards."""
        return self.shard_bytes or 24_000_000


def check_encoding(name: str) -> str:
    try:
        b"a".decode(name, "replace")
    except LookupError:
        raise OptionError(f"there is no encoding {name!r}. Give one such as cp1252 or gb18030.") from None
    return name


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column or role name, less its case and the spaces around it."""
    return name.strip().casefold()


def fold_paths(*paths: str) -> set[str]:
    """The folded names of the columns that these may mean. A dot may be part of a name, or reach into one.

    >>> sorted(fold_paths("Text", "meta.Lang"))
    ['meta', 'meta.lang', 'text']
    """
    return {fold(part) for path in paths for part in (path, path.partition(".")[0])}
