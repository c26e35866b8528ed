"""The layout of a pushed dataset, which `push` writes and `pull` reads."""

import re
from dataclasses import dataclass, field

from mixprep.store.manifest import Manifest, from_json, parse_manifest

CARD = "README.md"
REBUILD = "rebuild.sh"
MIXTURE = "mixture.yaml"
COMPANIONS = ("tokenizer/", "index/", "visuals/")
"""The folders that travel with the rows."""
HASHED = re.compile(r"data/[\w.]+-\d{5}-of-\d{5}-[0-9a-f]{12}\.parquet|index/.+-[0-9a-f]{12}\.arrow")
"""The names that change with the content. Such a file can wait in a repository, unseen by any reader."""


@dataclass(frozen=True, kw_only=True)
class PushedManifest(Manifest):
    """Its shards are Parquet files, and its `files` include the indexes and the plots."""

    prepared_bytes: dict[str, int] = field(default_factory=dict)
    """About what each split takes once pulled."""


def parse_pushed(data: bytes, place: str) -> PushedManifest:
    parse_manifest(data, place)
    return from_json(data, PushedManifest, place)
