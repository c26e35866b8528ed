"""`mixprep push`."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypedDict

from huggingface_hub import constants, get_token

from mixprep.dataset.manifest import MANIFEST
from mixprep.errors import DataError
from mixprep.publishing.bundle import Bundle, Upload
from mixprep.publishing.card import card_section
from mixprep.publishing.commits import Sender, Target
from mixprep.publishing.front_matter import Section, merge_card
from mixprep.publishing.options import PushOptions
from mixprep.records import to_json
from mixprep.remote.opening import open_dataset
from mixprep.remote.pushed import CARD
from mixprep.storage.cache import cache_home
from mixprep.storage.folder import Folder
from mixprep.storage.hub import with_owner
from mixprep.storage.location import DEFAULT, Address, PathOrUrl, parse_address, prefix_of
from mixprep.storage.lock import locked


class PushedFile(TypedDict):
    path: str
    bytes: int | None
    """None in a dry run, for a file that has not been written."""


class PushResult(TypedDict):
    repo: str
    url: str
    config: str
    revision: str
    private: bool
    files: list[PushedFile]
    deleted: list[str]
    commit: str | None
    card: str | None
    """Where a dry run has written the card."""
    dry_run: bool
    changed: bool


def push(path: PathOrUrl, repo: str, options: PushOptions | None = None) -> PushResult:
    """Publishes a prepared dataset with its card, and returns the commit and the files that were sent.

    Readers see the old version or the new one, never a blend. Pushing the same dataset again makes no commit.

        push("prepared", "my-team/web", PushOptions(license="cc-by-4.0"))["commit"]
    """
    options = options or PushOptions()
    address = parse_address(repo, options.config_name, options.revision)
    if options.timestamp:
        address = replace(address, repo=f"{address.repo}-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    prefix_of(address.config)
    dataset = open_dataset(path)
    if options.dry_run:
        return _dry_run(Bundle(dataset, options), address, options)
    target = Target(address, options)
    bundle = Bundle(dataset, options)
    section = card_section(bundle, target.address, options.license)
    _refuse_token(bundle, section)
    target.validate(merge_card("", section))
    target.create()
    folder = cache_home() / "push" / bundle.key
    with locked(folder.with_suffix(".lock"), str(folder), wait=True):
        sender = Sender(bundle, section, target, folder, create_pr=options.create_pr)
        commit = sender.run()
        shutil.rmtree(folder, ignore_errors=True)
    result = _result(sender.address, target.private, sender.sent)
    result.update(
        {"commit": commit, "deleted": sorted(sender.deleted), "changed": bool(sender.sent or sender.deleted)}
    )
    return result


def _refuse_token(bundle: Bundle, section: Section) -> None:
    """A last check, for a token in a place that holds no path, such as a chat template."""
    texts = {name: upload.content for name, upload in bundle.files.items()}
    texts |= {CARD: section.text.encode(), MANIFEST: to_json(bundle.manifest)}
    token = (get_token() or "").encode()
    for name, text in texts.items():
        if len(token) >= 20 and isinstance(text, bytes) and token in text:
            raise DataError(f"{name} would hold your Hub token. Build the dataset again without it.")


def _result(address: Address, private: bool, files: Mapping[str, int | None]) -> PushResult:
    return {
        "repo": address.repo,
        "url": f"{constants.ENDPOINT}/datasets/{address.repo}",
        "config": address.config or DEFAULT,
        "revision": address.revision or "main",
        "private": private,
        "files": [{"path": name, "bytes": size} for name, size in files.items()],
        "deleted": [],
        "commit": None,
        "card": None,
        "dry_run": False,
        "changed": False,
    }


def _dry_run(bundle: Bundle, address: Address, options: PushOptions) -> PushResult:
    """Writes the small files where they can be read. The sizes of the others are not known yet."""
    address = with_owner(address, "YOUR_NAME")
    prefix, card = prefix_of(address.config), merge_card("", card_section(bundle, address, options.license))
    files = {CARD: Upload(card.encode())} | {prefix + name: upload for name, upload in bundle.files.items()}
    folder = Folder.at(cache_home() / "push" / "dry-run" / address.repo)
    folder.remove(folder.sizes())
    for name, upload in files.items():
        if isinstance(upload.content, bytes):
            folder.write(name, [upload.content])
    sizes: dict[str, int | None] = {name: upload.size for name, upload in files.items()}
    sizes |= dict.fromkeys([prefix + MANIFEST, *(f"{prefix}{part.stem}.parquet" for part in bundle.parts)])
    result = _result(address, not options.public, sizes)
    result.update({"card": str(folder.path(CARD)), "dry_run": True})
    return result
