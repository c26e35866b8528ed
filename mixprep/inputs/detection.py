"""What a file holds. Its content decides; its name only settles what the content leaves open."""

import codecs
import json
import re
from collections.abc import Set
from dataclasses import dataclass
from typing import IO

from mixprep.errors import DataError
from mixprep.findings import Option
from mixprep.inputs.decoding import as_utf8
from mixprep.inputs.files import InputFile, compression_of, is_file, open_raw, unpacked
from mixprep.inputs.formats.delimited import Dialect, check_has_header, find_dialect
from mixprep.inputs.formats.id_arrays import MEGATRON_MARK, IdLayout, array_layout, index_of, megatron_layout
from mixprep.inputs.options import ReadOptions

_HEAD_BYTES = 1 << 17
_EXTENSIONS = {"ndjson": "jsonl", "pq": "parquet", "feather": "arrow", "txt": "text", "md": "text"} | {
    name: name for name in ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "text")
}
_FOREIGN = {b"PK\x03\x04": "a ZIP archive or a spreadsheet", b"%PDF-": "a PDF", b"\x80\x04\x95": "a pickle"}


@dataclass(frozen=True)
class FileLayout:
    format: str
    """jsonl, json, csv, text, parquet, arrow, megatron, or ids for a bare array."""
    compression: str | None = None
    encoding: str = "utf-8"
    returns_end_lines: bool = False
    """Whether its lines end with a carriage return alone."""
    dialect: Dialect | None = None
    ids: IdLayout | None = None

    @property
    def unit(self) -> str:
        """What a row's place in the file is counted in."""
        return {"parquet": "row", "arrow": "row", "megatron": "row", "ids": "token"}.get(self.format, "line")

    @property
    def has_plain_lines(self) -> bool:
        """Whether its lines can be found, and counted, in any range of its bytes."""
        return self in (FileLayout("jsonl"), FileLayout("text"))


def without_compression(name: str) -> str:
    return re.sub(r"(?i)\.(gz|gzip|zst|zstd|bz2|xz)$", "", name)


def format_by_name(name: str) -> str | None:
    found = re.search(r"\.(\w+)$", without_compression(name).lower())
    return _EXTENSIONS.get(found[1]) if found else None


def detect(file: InputFile, options: ReadOptions, known_columns: Set[str]) -> FileLayout:
    """`known_columns` are lower-case names that would mark a line as the header of a table."""
    with open_raw(file.location) as raw:
        # First, since ids can spell any other format's mark.
        if options.format == "auto" and (layout := _id_layout(raw, file, options.token_type)):
            return layout
        compression = compression_of(raw.peek(16))
        head = unpacked(raw, compression, file.name).read(512)
        if binary := _binary_format(head, file.name, options.format):
            return FileLayout(binary, compression)
        encoding: str = json.detect_encoding(head)
        # A byte-order mark outranks what the user says.
        has_mark = encoding in ("utf-8-sig", "utf-16", "utf-32")
        if (stated := options.encoding or file.encoding) and not has_mark:
            encoding = codecs.lookup(stated).name
        encoding = encoding.removesuffix("-sig")
        raw.seek(0)
        data = as_utf8(unpacked(raw, compression, file.name), encoding, False, file.name).read(_HEAD_BYTES)
    text = data.decode("utf-8", "replace").removeprefix("\ufeff")
    named = format_by_name(file.name) if options.format == "auto" else options.format
    kind: str = options.format
    if kind == "auto":
        kind = "csv" if file.delimiter else _text_format(text, named, known_columns)
    if kind in ("csv", "tsv"):
        delimiter = options.delimiter or ("\t" if options.format == "tsv" else file.delimiter)
        dialect = find_dialect(text, known_columns, delimiter, options.header_line, tabs=named == "tsv")
        if not options.header_line:
            check_has_header(text, dialect, file.name)
        return FileLayout("csv", compression, encoding, dialect=dialect)
    if options.format == "auto" and kind == "text" and text.count("\0") > 4 + len(text) // 100:
        raise DataError(
            f"{file.name} is not text, Parquet or Arrow. If it is text, give ",
            Option("format"),
            " or ",
            Option("encoding"),
            ".",
        )
    return FileLayout(kind, compression, encoding, returns_end_lines="\r" in text[:-1] and "\n" not in text)


def is_array(name: str) -> bool:
    return name.endswith((".bin", ".npy"))


def _id_layout(raw: IO[bytes], file: InputFile, token_type: str | None) -> FileLayout | None:
    """Ids have no look of their own, so here the name decides."""
    if file.location.endswith(".bin") and is_file(index_of(file.location)):
        return FileLayout("megatron", ids=megatron_layout(raw, file.location, file.name, token_type))
    if file.name != (plain := without_compression(file.name)) and is_array(plain):
        raise DataError(f"{file.name} is compressed, and ids are read in place. Unpack it.")
    if file.name.endswith(".idx") or not (
        is_array(file.name) or (token_type and not format_by_name(file.name))
    ):
        return None
    return FileLayout("ids", ids=array_layout(raw, file.name, token_type))


def _binary_format(head: bytes, name: str, stated: str) -> str | None:
    if stated != "auto":
        return stated if stated in ("parquet", "arrow") else None
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    foreign = "a tar archive" if head[257:262] == b"ustar" else None
    if what := next((what for mark, what in _FOREIGN.items() if head.startswith(mark)), foreign):
        raise DataError(f"{name} is {what}. Unpack it, or save its rows as JSON Lines, CSV or Parquet.")
    if head.startswith(MEGATRON_MARK):
        raise DataError(
            f"{name} is Megatron's index. Put NAME.idx and NAME.bin in one folder, and give either."
        )
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return None


def _text_format(text: str, named: str | None, known_columns: Set[str]) -> str:
    start = text.lstrip()
    lines = [line for line in re.split(r"[\r\n]+", start, maxsplit=20)[:20] if line.strip()]
    named_json = named in ("json", "jsonl")
    if re.match(r'\[\s*(\{\s*["}]|\]\s*$)', start):
        return "json"
    if re.match(r'\{\s*"', start):
        # An object that goes on past its first line is JSON that was printed with indents.
        spans_lines = len(lines) > 1 and not lines[0].rstrip().endswith("}") and not lines[1].startswith("{")
        return "json" if spans_lines else "jsonl"
    if named_json and any(line.startswith("{") for line in lines):
        return "jsonl"
    if named in ("csv", "tsv"):
        return "csv"
    dialect = find_dialect(text, known_columns)
    if dialect.known and len(dialect.names) > 1 and dialect.line == 1 and dialect.regular:
        return "csv"
    if named_json:
        return "json" if start.startswith("[") else "jsonl"
    return named if named in ("parquet", "arrow") and text else "text"
