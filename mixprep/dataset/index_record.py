"""`index.json`: what an index holds and how it was made."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from mixprep.dataset import upgrade
from mixprep.dataset.index_options import IndexOptions, StageShape, Tail
from mixprep.errors import DataError, OptionError
from mixprep.findings import Finding
from mixprep.records import FORMAT_VERSION, from_json
from mixprep.storage.build_key import BuildKey
from mixprep.storage.folder import check_inside
from mixprep.version import __version__

RECORD = "index.json"


@dataclass(frozen=True)
class IndexShard:
    file: str
    steps: int
    bytes: int
    sha256: str

    @property
    def checksum(self) -> str:
        return self.sha256


class EpochCounts(TypedDict):
    tokens: int
    step_tokens: int
    """The labels that are trained on."""
    rows: int
    """Those that are in the steps whole."""
    dropped_rows: int
    dropped_tokens: int
    repeated_rows: int
    packs: NotRequired[int]
    pack_slots: NotRequired[int]
    """The tokens that those packs have room for."""
    split_rows: NotRequired[int]


@dataclass(frozen=True)
class Epoch:
    shards: list[IndexShard]
    stages: list[int]
    """How many steps each stage has. A split with no stages is one stage."""
    counts: EpochCounts
    stage_tokens: list[int]
    """The sum of `step_tokens` over each stage. Empty where only the shards tell: see `upgrade.index`."""
    bytes_in_use: int
    """The most bytes of the split's shards that lie between their first and their last use at one step."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(shard.steps for shard in self.shards)

    @property
    def adds_up(self) -> bool:
        tokens = self.stage_tokens
        return 0 < self.steps == sum(self.stages) and (
            not tokens or (len(tokens), sum(tokens)) == (len(self.stages), self.counts["step_tokens"])
        )


@dataclass(frozen=True)
class SplitRecord:
    identity: str
    """A hash of the steps, which saved states hold. An index that only adds epochs has the same."""
    tail: Tail
    epochs: list[Epoch]
    sources: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class IndexRecord:
    format_version: int = FORMAT_VERSION
    mixprep_version: str = __version__
    dataset: str
    """The identity of the dataset."""
    build_key: BuildKey
    stage_shapes: list[StageShape]
    """For each stage of `train`. Empty for a dataset that is no mixture."""
    splits: dict[str, SplitRecord]
    files: dict[str, str]
    """The SHA-256 of every shard, by name."""

    @property
    def findings(self) -> list[Finding]:
        return [found for split in self.splits.values() for epoch in split.epochs for found in epoch.findings]

    @property
    def shards(self) -> list[IndexShard]:
        return [shard for split in self.splits.values() for epoch in split.epochs for shard in epoch.shards]


def parse_record(data: bytes, place: str) -> IndexRecord:
    record = from_json(data, IndexRecord, place, upgrade.index)
    try:
        options = IndexOptions(**record.build_key.options)
        for name in [*record.files, *(shard.file for shard in record.shards)]:
            check_inside(name)
        for name, split in record.splits.items():
            stages = len(options.by_stage(record.stage_shapes, name))
            if not split.epochs or not all(
                each.adds_up and len(each.stages) == stages for each in split.epochs
            ):
                raise DataError(f"the steps of {name!r} don't add up.")
    except (OptionError, DataError, TypeError) as error:
        raise DataError(f"{place} is damaged: {error} Index again with --overwrite.") from error
    return record
