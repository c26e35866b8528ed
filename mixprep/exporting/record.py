"""`export.json`: what an export holds, and the rule for running it again."""

from dataclasses import dataclass
from typing import Any

from mixprep.errors import MixprepError
from mixprep.store.build import refuse_if_different
from mixprep.store.manifest import FORMAT_VERSION, from_json
from mixprep.store.output import Output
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
