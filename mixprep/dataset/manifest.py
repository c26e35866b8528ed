"""`mixprep.json`: what a prepared dataset holds and how it was made."""

import json
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import msgspec

from mixprep.dataset import upgrade
from mixprep.dataset.kinds import KINDS, KindName, RowKind
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.provenance import Input, Link, Tally
from mixprep.errors import DataError, OptionError
from mixprep.findings import Finding, warnings_in
from mixprep.records import FORMAT_VERSION, digest, from_json, to_json
from mixprep.storage.build_key import BuildKey
from mixprep.storage.folder import Folder, check_inside
from mixprep.version import __version__

MANIFEST = "mixprep.json"
REJECTS = "rejects.jsonl"
LEDGER = "dropped.arrow"
TOKENIZER_JSON = "tokenizer/tokenizer.json"
KEYS = "keys.bin"
"""In a pushed dataset, whose Parquet files can't hold them: the document keys of all shards, end to end."""

# `datasets` reserves "all"; the others are folders and files beside the splits.
_RESERVED = {"all", "index", "tokenizer", "visuals", MANIFEST, "dataset_dict.json", REJECTS, LEDGER}


@dataclass(frozen=True)
class Shard:
    file: str
    rows: int
    bytes: int
    checksum: str
    """That of the file: see `checksums.py`."""
    content: str
    """A hash of the rows, which joins with those of the neighbouring shards: see `identity.py`."""
    tokens: int = 0
    trained_tokens: int = 0
    input: int | None = None
    """The position in `Manifest.inputs` of the file that the rows came from."""
    trained_starts: int | None = None
    """The rows that are only partly trained, and whose first token is. None if there are no labels."""
    keys: str = ""
    """A hash of the document keys that it stores. Without any, the rows' own hashes are their keys."""
    member: int | None = None
    """The position in `Manifest.members` of the folder that holds it, if the dataset's own does not."""


@dataclass(frozen=True)
class SplitInfo:
    shards: list[Shard]
    tally: Tally

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def trained_tokens(self) -> int:
        return sum(shard.trained_tokens for shard in self.shards)


@dataclass(frozen=True)
class TokenizerInfo:
    name: str
    identity: str
    """A hash of all that decides the ids: pipeline, special tokens and chat template."""
    vocabulary: str
    """A hash of the tokens and their ids, less a pad token that mixprep added."""
    size: int
    """The highest id plus one, added tokens included."""
    pad_id: int
    """What batches are padded with: the original pad id, else EOS, else 0."""
    eos_id: int | None = None
    bos_id: int | None = None
    pipeline: str | None = None
    """A hash of how text becomes ids, whatever the chat template and the pad token."""


@dataclass(frozen=True)
class ColumnUse:
    """What became of the input's columns, and of the keys of its messages."""

    read: dict[str, str] = field(default_factory=dict)
    """The column that played each role."""
    unread: list[str] = field(default_factory=list)
    """The others. A key within a column is written as in `messages.loss`."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    mixprep_version: str = __version__
    command: Literal["tokenize", "mix"]
    kind: KindName
    identity: str = ""
    build_key: BuildKey
    """What it was made from."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options or the config as a user would write them to build this again."""
    tokenizer: TokenizerInfo | None = None
    encoder: str | None = None
    inputs: list[Input] = field(default_factory=list)
    columns: ColumnUse = ColumnUse()
    """Empty for a mixture, whose record has those of each source, and for raw rows."""
    findings: list[Finding] = field(default_factory=list)
    """What the build said about the rows, so that a run which finds it up to date can say so again."""
    mixture: MixtureRecord | None = None
    links: list[Link] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    """For a source in the cache: the parts, or prepared datasets, whose shards it lists as its own."""
    splits: dict[str, SplitInfo]
    """A split whose rows were all dropped is listed with its tally and no shard."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of every file but the shards, by name."""

    @property
    def stage_starts(self) -> list[int]:
        """The first train row of each stage."""
        return [stage.start for stage in self.mixture.stages] if self.mixture else [0]

    @property
    def tokenizer_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file of the tokenizer, by name."""
        return {name: sha256 for name, sha256 in self.files.items() if name.startswith("tokenizer/")}

    @property
    def row_kind(self) -> RowKind:
        return KINDS[self.kind]

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]


def check_split_name(name: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*", name) or name.lower() in _RESERVED:
        raise OptionError(
            f"{name!r} can't name a split. Use letters, digits and underscores, "
            "and none of: all, index, tokenizer, visuals."
        )
    return name


def encode_manifest(manifest: Manifest) -> bytes:
    """The manifest's file. It ends with `checksum`, a hash of all its other keys."""
    content = json.loads(json.dumps(msgspec.to_builtins(manifest)))
    # For whoever reads the file without mixprep.
    content["warnings"] = warnings_in(manifest.findings)
    return to_json(content | {"checksum": digest(content)})


def matches_checksum(data: bytes, kind: type[Manifest] = Manifest) -> bool:
    """Whether a manifest that parses as `kind` is as it was written. Older ones have no checksum."""
    content = json.loads(data)
    if "checksum" not in content:
        # A key that is unknown may be the checksum's own, damaged.
        known = {"warnings", *(each.name for each in fields(kind))}
        return content["format_version"] == 1 and set(upgrade.manifest(content)) <= known
    stated = content.pop("checksum")
    return bool(stated == digest(content))


def parse_manifest(data: bytes, place: str) -> Manifest:
    manifest = from_json(data, Manifest, place, upgrade.manifest)
    try:
        for name in manifest.splits:
            check_split_name(name)
        for name in [*manifest.files, *(shard.file for shard in manifest.shards)]:
            check_inside(name)
    except (OptionError, DataError) as error:
        raise DataError(f"{place} is damaged: {error}") from error
    return manifest


def read_manifest(folder: Folder) -> Manifest:
    data = folder.read(MANIFEST)
    if data is None:
        raise DataError(
            f"{folder} is not a prepared dataset: it has no {MANIFEST}. Make one with `mixprep tokenize` or "
            "`mixprep mix`; if such a run was stopped, run it again."
        )
    return parse_manifest(data, f"{folder}/{MANIFEST}")
