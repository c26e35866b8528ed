"""Opening a prepared dataset by its path or URL."""

from typing import Any

import numpy as np

from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.manifest import Link, read_manifest
from mixprep.dataset.shards import check_size
from mixprep.dataset.split import Split
from mixprep.dataset.summary import summarize, summarize_manifest
from mixprep.dataset.views import LinkedSplit
from mixprep.errors import DataError, OptionError
from mixprep.remote.mirror import mirror
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl, is_url


def open_dataset(location: PathOrUrl) -> Dataset:
    """The dataset at a path or URL, with every shard present at its full size."""
    home = Folder.at(location)
    if home.location.startswith("hf://"):
        raise OptionError(f"{home} is on the Hub. Fetch it first with `mixprep pull`.")
    root = mirror(home) if home.remote else home.path()
    manifest = read_manifest(Folder.at(root))
    if any(shard.file.endswith(".parquet") for shard in manifest.shards):
        raise DataError(
            f"{home} is a copy of a pushed dataset. Convert it with `mixprep pull {home} --out DIR`."
        )
    for shard in manifest.shards:
        check_size(root / shard.file, shard.bytes)
    filled = {name: info for name, info in manifest.splits.items() if info.shards}
    splits: dict[str, Split]
    if manifest.links and manifest.tokenizer:
        parts, size = [_follow(home, link) for link in manifest.links], manifest.tokenizer.size
        splits = {name: LinkedSplit(root, name, filled[name], manifest.kind, parts, size) for name in filled}
    else:
        splits = {name: Split(root, name, filled[name], manifest.kind) for name in filled}
    return Dataset(home, root, manifest, splits)


def _follow(home: Folder, link: Link) -> Split:
    location = link_location(home, link)
    if home.remote and not is_url(location):
        raise DataError(f"{home} points to the local path {location}. Mix again with materialize: true.")
    try:
        source = open_dataset(location)
    except DataError as error:
        raise DataError(
            f"{home} holds only an order of rows, and needs its source {link.source!r}: {error}"
        ) from error
    except RecursionError:
        raise DataError(f"{home} is among its own sources. Mix again with --overwrite.") from None
    if source.identity != link.identity:
        raise DataError(
            f"source {link.source!r} at {location} has changed since {home} was mixed: its identity was "
            f"{link.identity} and is {source.identity}. Restore it, or mix again with --overwrite."
        )
    return source.split(link.split)


def open_tokenized(path: PathOrUrl) -> tuple[Dataset, int]:
    """The dataset at a path, a URL or hf://datasets/REPO[@REVISION], and its pad id."""
    if str(path).startswith("hf://"):
        from mixprep.remote.pull import cached_pull

        path = cached_pull(str(path))
    dataset = open_dataset(path)
    if dataset.manifest.tokenizer is None:
        raise OptionError(f"{dataset.home} holds raw rows, with no tokens. Mix it again with a tokenizer.")
    # glibc keeps freed memory up to the largest block it has seen freed. Without this, it may give each
    # batch's pages back to the kernel, and faulting them in again takes as long as filling them.
    np.empty(30 << 20, np.uint8)
    return dataset, dataset.manifest.tokenizer.pad_id


def summarize_output(folder: Folder) -> dict[str, Any]:
    """Of what a command wrote. A remote dataset gets no percentiles, which would mean fetching it."""
    if folder.remote:
        return summarize_manifest(folder.location, read_manifest(folder))
    return summarize(open_dataset(folder.location))
