"""A pushed dataset's manifest and tokenizer files, with no local path or credential in them."""

import json
import re
from dataclasses import dataclass, field, replace

import msgspec

from mixprep.dataset.manifest import Manifest, parse_manifest
from mixprep.dataset.mixture import read_record
from mixprep.records import from_json
from mixprep.storage.location import scrub, scrub_text

CARD = "README.md"
REBUILD = "rebuild.sh"
MIXTURE = "mixture.yaml"
COMPANIONS = ("tokenizer/", "index/", "visuals/")
"""The folders that travel with the rows."""
HASHED = re.compile(r"data/[\w.]+-\d{5}-of-\d{5}-[0-9a-f]{12}\.parquet|index/.+-[0-9a-f]{12}\.arrow")
"""The names that change with the content. Such a file can wait in a repository, unseen by any reader."""
_TOKENIZER_CONFIGS = ("tokenizer/tokenizer_config.json", "tokenizer/config.json")


@dataclass(frozen=True, kw_only=True)
class PushedManifest(Manifest):
    """Its shards are Parquet files, and its `files` include the indexes and the plots."""

    prepared_bytes: dict[str, int] = field(default_factory=dict)
    """About what each split takes once pulled."""


def parse_pushed(data: bytes, place: str) -> PushedManifest:
    parse_manifest(data, place)
    return from_json(data, PushedManifest, place)


def detach(manifest: Manifest) -> Manifest:
    """The manifest with nothing that leads to another folder or holds a credential."""
    mixture = None
    if record := read_record(manifest):
        parts = {
            split: [replace(part, link=replace(part.link, path="sources-not-included")) for part in parts]
            for split, parts in record.parts.items()
        }
        mixture = scrub(msgspec.to_builtins(replace(record, parts=parts)))
    tokenizer = manifest.tokenizer
    return replace(
        manifest,
        request={},
        links=[],
        options=scrub(manifest.options),
        mixture=mixture,
        inputs=[replace(each, name=scrub_text(each.name)) for each in manifest.inputs],
        tokenizer=tokenizer and replace(tokenizer, name=scrub_text(tokenizer.name)),
    )


def scrub_tokenizer_file(name: str, data: bytes) -> bytes:
    """Less the settings in which transformers notes where it loaded from. Tokens such as `/` stay."""
    if name not in _TOKENIZER_CONFIGS:
        return data
    config = json.loads(data)
    kept = {
        key: value
        for key, value in config.items()
        if key not in ("token", "use_auth_token")
        and (key.endswith(("_token", "_tokens", "_decoder", "template")) or scrub(value) == value)
    }
    return data if kept == config else json.dumps(kept, indent=2, ensure_ascii=False).encode() + b"\n"
