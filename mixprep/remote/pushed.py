"""A dataset as it is pushed: its manifest, which holds no local path or credential, and reading that back."""

import json
import re
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate

import msgspec

from mixprep.dataset import upgrade
from mixprep.dataset.identity import identity_of
from mixprep.dataset.manifest import MANIFEST, Manifest, parse_manifest
from mixprep.dataset.mixture import SEEN, MixtureRecord
from mixprep.dataset.origins import ORIGINS
from mixprep.dataset.shards import KEY_TYPE
from mixprep.errors import DataError, OptionError
from mixprep.findings import Finding, Option, Word
from mixprep.records import from_json
from mixprep.storage.build_key import BuildKey
from mixprep.storage.folder import Folder
from mixprep.storage.location import DEFAULT, Address, prefix_of, scrub, scrub_sentence, scrub_text
from mixprep.storage.output import PART

CARD = "README.md"
REBUILD = "rebuild.sh"
MIXTURE = "mixture.yaml"
COMPANIONS = ("tokenizer/", "index/", "visuals/")
"""The folders that travel with the rows."""
SIDE_FILES = (SEEN, ORIGINS)
"""The single files that travel with them. They hold only numbers, so they give away no path."""
HASHED = re.compile(r"data/(\d+/)?[\w.]+-\d{5}-of-\d{5}-[0-9a-f]{12}\.parquet|index/.+-[0-9a-f]{12}\.arrow")
"""The names that change with the content. Such a file can wait in a repository, unseen by any reader."""
_TOKENIZER_CONFIGS = ("tokenizer/tokenizer_config.json", "tokenizer/config.json")


@dataclass(frozen=True, kw_only=True)
class PushedManifest(Manifest):
    """Its shards are Parquet files, and its `files` include the indexes and the plots."""

    prepared_bytes: dict[str, int] = field(default_factory=dict)
    """About what each split takes once pulled."""

    def as_plain(self) -> Manifest:
        return Manifest(**{each.name: getattr(self, each.name) for each in fields(Manifest)})


def key_stops(manifest: Manifest) -> dict[str, int]:
    """For each shard of a pushed dataset, the offset in `KEYS` at which its keys end."""
    stops = accumulate(shard.rows * KEY_TYPE.itemsize for shard in manifest.shards)
    return {shard.file: stop for shard, stop in zip(manifest.shards, stops, strict=True)}


def parse_pushed(data: bytes, place: str) -> PushedManifest:
    parse_manifest(data, place)
    return from_json(data, PushedManifest, place, upgrade.manifest)


def pin_commit(address: Address) -> Address:
    """The address with an owner, and with the commit that its revision points to now."""
    from mixprep.storage.hub import Snapshot, with_owner

    prefix_of(address.config)
    snapshot = Snapshot.of(with_owner(address))
    return Address(snapshot.repo, address.config, snapshot.commit)


def read_pushed(home: Folder) -> tuple[PushedManifest, bytes]:
    """The manifest of a dataset from elsewhere, and its file. It may name only files that a dataset has."""
    if not (data := home.read(MANIFEST)):
        raise _no_manifest(home)
    manifest = parse_pushed(data, f"{home}/{MANIFEST}")
    if manifest.links or manifest.members:
        raise DataError(
            f"{home} holds only an order of rows, whose sources lie outside it. Mix it with "
            "materialize: true, or push it, which writes it out."
        )
    for split, info in manifest.splits.items():
        for name in (shard.file for shard in info.shards):
            if not (HASHED.fullmatch(name) or (name.rpartition("/")[0] == split and PART.search(name))):
                raise DataError(f"{home}/{MANIFEST} is damaged: {name!r} can't name a shard of {split}.")
    if not manifest.shards or identity_of(manifest.splits) != manifest.identity:
        raise DataError(f"{home}/{MANIFEST} is damaged: its shards don't add up to its identity.")
    return manifest, data


def _no_manifest(home: Folder) -> Exception:
    if not (hub := home.place.hub):
        return DataError(f"{home} is not a prepared dataset: it has no {MANIFEST}. Check the path.")
    names = Folder(replace(hub[0], config=None).url).sizes()
    configs = [name.split("/")[0] for name in names if name.split("/")[1:] == [MANIFEST]]
    if MANIFEST in names:
        configs.append(DEFAULT)
    if configs:
        return OptionError(f"{home} holds no dataset. Name a config, as REPO:CONFIG: {', '.join(configs)}.")
    return DataError(
        f"{home} has no {MANIFEST}, so no push of mixprep's has ended there. "
        "To use a dataset of raw rows, give it to `mixprep tokenize`."
    )


def detach(manifest: Manifest) -> Manifest:
    """The manifest with nothing that leads to another folder or holds a credential."""
    mixture = None
    if record := manifest.mixture:
        parts = {
            split: [replace(part, link=replace(part.link, path="sources-not-included")) for part in parts]
            for split, parts in record.parts.items()
        }
        mixture = msgspec.convert(scrub(msgspec.to_builtins(replace(record, parts=parts))), MixtureRecord)
    tokenizer = manifest.tokenizer
    return replace(
        manifest,
        build_key=BuildKey(0),
        links=[],
        options=scrub(manifest.options),
        mixture=mixture,
        findings=[scrub_finding(finding) for finding in manifest.findings],
        inputs=[replace(each, name=scrub_text(each.name)) for each in manifest.inputs],
        tokenizer=tokenizer and replace(tokenizer, name=scrub_text(tokenizer.name)),
    )


def scrub_finding(finding: Finding) -> Finding:
    def scrubbed(word: Word) -> Word:
        if isinstance(word, str):
            return scrub_sentence(word)
        return msgspec.convert(
            {"name": word.name, "value": scrub({word.name: word.value})[word.name]}, Option
        )

    return replace(
        finding,
        words=tuple(map(scrubbed, finding.words)),
        place=finding.place and scrub_sentence(finding.place),
        subjects=tuple(map(scrub_sentence, finding.subjects)),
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
