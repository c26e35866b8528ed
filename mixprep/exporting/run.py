"""`mixprep export`, and its record `export.json`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypedDict

from mixprep.dataset import upgrade
from mixprep.errors import MixprepError
from mixprep.exporting.files import FORMATS, plan_files, stage_folder, write_files
from mixprep.exporting.formats import ExportFormat, TrlSettings
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.tables import PackExport
from mixprep.findings import Option, warn
from mixprep.records import FORMAT_VERSION, digest, from_json, to_json
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.build_key import BuildKey, Freshness, KeyInput, OutputKind, freshness, options_of
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import Output, claim, listed_files
from mixprep.version import __version__

RECORD = "export.json"

_REVISION = 1


@dataclass(frozen=True)
class ExportedFile:
    split: str
    """Empty for a file that holds no split's data."""
    rows: int
    bytes: int
    sha256: str
    stage: int | None = None


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    format_version: int = FORMAT_VERSION
    mixprep_version: str = __version__
    build_key: BuildKey
    files: dict[str, ExportedFile]


class ExportedSplit(TypedDict):
    rows: int
    """Or packs."""
    tokens: int
    bytes: int
    files: list[str]


class ExportedStage(TypedDict):
    stage: int
    rows: int
    files: list[str]
    """Those of `train`."""
    config: str | None


class ExportResult(TypedDict):
    path: str
    format: str
    trainer: str | None
    index: str | None
    splits: dict[str, ExportedSplit]
    config: str | None
    """The lines for the trainer's config. With stages, each stage has its own."""
    stages: list[ExportedStage]
    """Empty unless the mixture has several."""
    trl: TrlSettings | None
    tokenizer: str | None
    """Where the trainer tokenizes the text for itself: the folder of the tokenizer and template to use."""
    changed: bool


def export(
    path: PathOrUrl, out: PathOrUrl, options: ExportOptions | None = None, run: RunOptions | None = None
) -> ExportResult:
    """Writes a dataset's rows, or an index's packs, in another tool's format, and returns the files' names.

    Rows keep their order, and no file holds two stages of a mixture. What the format can't hold, such as a
    mask, is refused. An export that is up to date is left alone.

        print(export("chats", "chats-axolotl", ExportOptions(trainer="axolotl"))["config"])
    """
    options, run, dataset = options or ExportOptions(), run or RunOptions(), open_dataset(path)
    options = replace(
        options,
        splits=tuple(dict.fromkeys(options.splits or dataset.splits)),
        shard_bytes=options.file_limit,
    )
    writer = FORMATS[options.target](dataset, options)
    writer.check()
    tokens = {name: dataset.split(name).info.tokens for name in options.splits}
    inputs = [
        KeyInput("dataset", "", dataset.identity),
        KeyInput("division into stages", "", digest(dataset.manifest.stage_starts)),
        KeyInput("tokenizer", "", digest(dataset.manifest.tokenizer_hashes)),
    ]
    if options.index is not None:
        packs = {name: PackExport(dataset, options.index, name) for name in options.splits}
        inputs += [KeyInput("index of", name, table.index.identity) for name, table in packs.items()]
        tokens = {name: _packed_tokens(table) for name, table in packs.items()}
    key = BuildKey(_REVISION, options_of(options), inputs)
    with claim(out) as output:
        changed = freshness(output, _EXPORT, key, overwrite=run.overwrite) is not Freshness.UP_TO_DATE
        if changed:
            record = _build(writer, output, key, run)
        else:
            record = _read_record(output.target.read(RECORD) or b"", f"{output.target}/{RECORD}")
    return _result(writer, output.target, record, tokens, changed=changed)


def _read_record(data: bytes, place: str) -> ExportRecord:
    return from_json(data, ExportRecord, place, upgrade.export)


def _parse(data: bytes, place: str) -> tuple[BuildKey, dict[str, int]]:
    record = _read_record(data, place)
    return record.build_key, {name: file.bytes for name, file in record.files.items()}


_EXPORT = OutputKind("an export", RECORD, _parse)


def _build(writer: ExportFormat, output: Output, build_key: BuildKey, run: RunOptions) -> ExportRecord:
    dataset, options, key = writer.dataset, writer.options, build_key.digest()
    plans = plan_files(dataset, options.splits, options, key, by_stage=True)
    if options.trainer == "nanogpt" and output.data.location == output.target.location:
        _refuse_to_write_over(output, {f"{plan.stem}.bin" for plan in plans})
    staging = output.begin(digest([key, [plan.borders for plan in plans]]))
    written = {
        file.file: ExportedFile(plan.split, file.rows, file.bytes, file.checksum, plan.stage)
        for plan, files in zip(plans, write_files(dataset, plans, options, staging, run), strict=True)
        for file in files
    }
    small = {}
    for stage in dict.fromkeys(file.stage for file in written.values()):
        folder = stage_folder(options, stage)
        # `datasets` keys its caches by this, so each stage needs its own.
        fingerprint = digest([key, stage])[:32]
        for name, data in writer.small_files(_by_split(written, folder), fingerprint).items():
            small[folder + name] = data
    listed = {
        name: ExportedFile("", 0, len(data), hashlib.sha256(data).hexdigest()) for name, data in small.items()
    }
    record = ExportRecord(build_key=build_key, files=written | listed)
    output.publish(written, small | {RECORD: to_json(record)}, listed_files(output.target, RECORD))
    return record


def _refuse_to_write_over(output: Output, names: set[str]) -> None:
    """Where a folder can't be swapped whole, a file with no hash in its name would be lost at once."""
    if clashes := sorted(names & output.existing()):
        raise MixprepError(
            f"{output.target}/{clashes[0]} can't be replaced safely in an object store, a mount point or the "
            "working folder. Remove it, or choose another folder."
        )


def _stages(files: Mapping[str, ExportedFile]) -> list[int]:
    return sorted({file.stage for file in files.values() if file.stage})


def _by_split(files: Mapping[str, ExportedFile], folder: str) -> dict[str, list[str]]:
    """The names, relative to `folder`, of each split's files in it."""
    found: dict[str, list[str]] = {}
    for name, file in files.items():
        if file.split and name.startswith(folder):
            found.setdefault(file.split, []).append(name.removeprefix(folder))
    return found


def _packed_tokens(packs: PackExport) -> int:
    """With a warning where the index's tail makes them differ from the split's."""
    tokens, name = int(packs.tokens().sum()), packs.split.name
    if extra := tokens - packs.split.info.tokens:
        warn(
            "export_tail",
            f"the index {'repeats' if extra > 0 else 'leaves out'} {abs(extra):,} of the "
            f"{packs.split.info.tokens:,} tokens of {name!r} to make whole steps, and so does the export. "
            "Index with ",
            Option("tail", "keep"),
            " to export every row once.",
            count=abs(extra),
        )
    return tokens


def _result(
    writer: ExportFormat, home: Folder, record: ExportRecord, tokens: Mapping[str, int], *, changed: bool
) -> ExportResult:
    options, stages = writer.options, _stages(record.files)
    folders = (name.rpartition("/")[0] for name in record.files)

    def config(stage: int | None) -> str | None:
        path, folder, first = str(home), stage_folder(options, stage), ""
        if home.remote and not writer.reads_urls:
            path = f"/path/to/{home.path().name}"
            first = f"# {writer.tool} reads only a local folder. Copy {str(home)!r} to {path!r} first.\n"
        files, key = _by_split(record.files, folder), record.build_key.digest()
        lines = writer.config(f"{path}/{folder}".rstrip("/"), files, key)
        return lines and first + lines

    def rows(files: Mapping[str, ExportedFile]) -> int:
        return sum(file.rows for file in files.values())

    def describe_split(split: str) -> ExportedSplit:
        files = {name: file for name, file in record.files.items() if file.split == split}
        copies = 1 if split == "train" else len(_stages(files)) or 1
        size = sum(file.bytes for file in files.values())
        return {"rows": rows(files) // copies, "tokens": tokens[split], "bytes": size, "files": list(files)}

    def describe_stage(stage: int) -> ExportedStage:
        files = {
            name: file for name, file in record.files.items() if (file.split, file.stage) == ("train", stage)
        }
        return {"stage": stage, "rows": rows(files), "files": list(files), "config": config(stage)}

    return {
        "path": str(home),
        "format": writer.name,
        "trainer": options.trainer,
        "index": options.index,
        "splits": {split: describe_split(split) for split in options.splits},
        "config": None if stages else config(None),
        "stages": [describe_stage(stage) for stage in stages],
        "trl": writer.trl_settings(),
        "tokenizer": next((f"{home}/{name}" for name in folders if name.endswith("tokenizer")), None),
        "changed": changed,
    }
