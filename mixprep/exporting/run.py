"""`mixprep export`."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from mixprep.dataset.dataset import Dataset
from mixprep.errors import MixprepError
from mixprep.exporting import megatron
from mixprep.exporting.files import plan_parts, write_parts
from mixprep.exporting.options import SHARD_BYTES, ExportOptions
from mixprep.exporting.tables import PackExport
from mixprep.hashing import digest
from mixprep.progress import log
from mixprep.records import FORMAT_VERSION, from_json, to_json
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import Output, claim, listed_files
from mixprep.storage.up_to_date import refuse_if_different
from mixprep.version import __version__

RECORD = "export.json"


@dataclass(frozen=True)
class ExportedFile:
    split: str
    rows: int
    bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    format_version: int = FORMAT_VERSION
    mixprep_version: str = __version__
    request: dict[str, Any]
    """The dataset's identity, the index's, and the options."""
    files: dict[str, ExportedFile]


def up_to_date(output: Output, request: dict[str, Any]) -> ExportRecord | None:
    """The record if the folder holds this very request, None if it is empty. Anything else is an error."""
    if not (existing := output.existing()):
        return None
    if RECORD not in existing:
        raise MixprepError(
            f"{output.target} is not an export, and holds other files, such as {min(existing)}. "
            "Choose an empty folder, or add --overwrite to write beside them."
        )
    record = from_json(output.target.read(RECORD) or b"", ExportRecord, f"{output.target}/{RECORD}")
    refuse_if_different(output.target, record.request, request)
    sizes = output.target.sizes()
    for name, file in record.files.items():
        if sizes.get(name) != file.bytes:
            raise MixprepError(
                f"{output.target}/{name} is missing or damaged. Add --overwrite to export again."
            )
    return record


def export(
    path: PathOrUrl, out: PathOrUrl, options: ExportOptions | None = None, run: RunOptions | None = None
) -> dict[str, Any]:
    """Writes the rows of a dataset, or the packs of an index, as Parquet, JSON Lines or Megatron."""
    options, run, dataset = options or ExportOptions(), run or RunOptions(), open_dataset(path)
    options = replace(
        options,
        splits=tuple(dict.fromkeys(options.splits or dataset.splits)),
        shard_bytes=options.shard_bytes or SHARD_BYTES[options.format],
    )
    if options.format == "megatron":
        megatron.check_fits(dataset, options.splits, drop_mask=options.drop_mask)
    tokens = {name: dataset.split(name).info.tokens for name in options.splits}
    request = {"dataset": dataset.identity, **asdict(options)}
    if options.index is not None:
        packs = {name: PackExport(dataset, options.index, name) for name in options.splits}
        request["packs"] = {name: table.index.identity for name, table in packs.items()}
        tokens = {name: _packed_tokens(table) for name, table in packs.items()}
    with claim(out) as output:
        old = None if run.overwrite else up_to_date(output, request)
        record = old or _build(dataset, output, options, request, run)
    result = {"path": output.target.location, "format": options.format, "index": options.index}
    splits = {name: _describe(record, name) | {"tokens": tokens[name]} for name in options.splits}
    return result | {"splits": splits, "trl": _trl_settings(dataset, options), "changed": old is None}


def _build(
    dataset: Dataset, output: Output, options: ExportOptions, request: dict[str, Any], run: RunOptions
) -> ExportRecord:
    key = digest(request)
    parts = plan_parts(dataset, options.splits, options, key)
    staging = output.begin(digest([key, [part.borders for part in parts]]))
    written = write_parts(dataset, parts, options, staging, run)
    files = {
        file.file: ExportedFile(split, file.rows, file.bytes, file.sha256)
        for split in written
        for file in written[split]
    }
    record = ExportRecord(request=request, files=files)
    output.publish(files, {RECORD: to_json(record)}, listed_files(output.target, RECORD))
    return record


def _packed_tokens(packs: PackExport) -> int:
    """With a warning where the index's tail makes them differ from the split's."""
    tokens, name = int(packs.tokens().sum()), packs.split.name
    if extra := tokens - packs.split.info.tokens:
        log.warning(
            f"the index {'repeats' if extra > 0 else 'leaves out'} {abs(extra):,} of the "
            f"{packs.split.info.tokens:,} tokens of {name!r} to make whole steps, and so does the export. "
            "Index with --tail keep to export every row once."
        )
    return tokens


def _describe(record: ExportRecord, split: str) -> dict[str, Any]:
    files = {name: file for name, file in record.files.items() if file.split == split}
    return {
        "rows": sum(file.rows for name, file in files.items() if not name.endswith(".idx")),
        "bytes": sum(file.bytes for file in files.values()),
        "files": list(files),
    }


def _trl_settings(dataset: Dataset, options: ExportOptions) -> dict[str, Any] | None:
    """The keywords of SFTConfig or RewardConfig without which TRL would cut rows or lose a pack's borders."""
    if options.format == "megatron" or dataset.manifest.kind == "raw":
        return None
    return {"max_length": None} | ({"packing": False} if options.index else {})
