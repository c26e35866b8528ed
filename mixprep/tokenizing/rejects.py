"""Bad rows: the message that stops a run, and the file that lists those skipped."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from mixprep.recipes.base import BadRow
from mixprep.sources.batch import Batch, Unreadable, lookup
from mixprep.sources.pieces import Piece
from mixprep.sources.scanning import Opened


@dataclass(frozen=True)
class Reject:
    file: str
    line: int
    unit: str
    field: str
    reason: str
    excerpt: str

    @staticmethod
    def of(origin: Opened | Piece, row: Unreadable) -> "Reject":
        texts = (
            text.encode("utf-8", "backslashreplace").decode() for text in (row.field, row.cause, row.text)
        )
        return Reject(origin.file.name, row.line, origin.layout.unit, *texts)

    def __str__(self) -> str:
        field = f", field {self.field!r}" if self.field else ""
        return f"{self.file}, {self.unit} {self.line}{field}: {self.reason.removesuffix('.')}."


def explain(batch: Batch, bad: BadRow) -> Unreadable:
    row, cause = batch.rows[bad.position], bad.cause
    if row and bad.field.isidentifier() and bad.field not in row and lookup(row, bad.field) is None:
        cause = (
            f"{cause.removesuffix('.')}. The row has {', '.join(list(row)[:12])}; --columns maps other names"
        )
    excerpt = json.dumps(row, ensure_ascii=False, default=repr)[:2000]
    return Unreadable(int(batch.lines[bad.position]), cause, excerpt, bad.field)


def rejects_file(rejects: Iterable[Reject]) -> bytes:
    return "".join(json.dumps(asdict(reject)) + "\n" for reject in rejects).encode()
