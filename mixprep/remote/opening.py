"""Opening a prepared dataset by its path or URL."""

from dataclasses import replace
from pathlib import Path

from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.files import DatasetFiles, JoinedFiles
from mixprep.dataset.identity import identity_of
from mixprep.dataset.manifest import MANIFEST, Manifest, read_manifest
from mixprep.dataset.provenance import Link
from mixprep.dataset.split import StoredSplit
from mixprep.dataset.summary import Summary, summarize, summarize_manifest
from mixprep.dataset.views import LinkedSplit
from mixprep.errors import DataError, OptionError
from mixprep.quantities import parse_bytes
from mixprep.storage.cache import cache_home, note_dependent
from mixprep.storage.fetched import CacheBudget
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl, parse_address
from mixprep.storage.output import Output, is_unfinished, unfinished_commit
from mixprep.storage.retries import with_retries


def open_dataset(
    location: PathOrUrl, *, cache_limit: int | str | None = None, cache: Path | None = None
) -> Dataset:
    """The dataset at a path, at a URL, or at hf://datasets/REPO[:CONFIG][@REVISION].

    A local one has every shard present at its full size. Of a remote one only the manifest is fetched now,
    and each shard when it is needed: into `cache`, which then holds at most `cache_limit`, such as "50GB".
    """
    limit = None if cache_limit is None else parse_bytes(cache_limit, "cache_limit")
    return _open(Location.of(location), CacheBudget(cache or cache_home() / "datasets", limit))


def open_tokenized(path: PathOrUrl, *, cache_limit: int | str | None = None) -> tuple[Dataset, int]:
    """A dataset to train on, and its pad id. Unless there is a limit, the cache must have room for it."""
    dataset = open_dataset(path, cache_limit=cache_limit)
    if dataset.manifest.tokenizer is None:
        raise OptionError(f"{dataset.home} holds raw rows, with no tokens. Mix it again with a tokenizer.")
    fix = 'Give the Reader a cache_limit such as "50GB", or set MIXPREP_CACHE to a folder on a larger disk.'
    dataset.files.announce_fetch(dataset.manifest.shards, fix)
    return dataset, dataset.manifest.tokenizer.pad_id


def open_staged(output: Output, manifest: Manifest) -> Dataset:
    """The dataset whose shards are staged in `output`, so that it can be indexed before it is published."""
    manifest = replace(manifest, identity=manifest.identity or identity_of(manifest.splits))
    budget = CacheBudget(cache_home() / "datasets")
    return _assemble(_files_in(output.data, manifest, budget), manifest, output.target, budget)


def is_prepared(location: PathOrUrl) -> bool:
    """Whether a path or URL holds a prepared or pushed dataset, rather than raw rows or nothing."""
    place = Location.of(location)
    if place.is_http or (place.remote and "*" in place.text):
        return False
    if place.scheme == "hf":
        return bool(place.hub and not place.hub[1] and Folder.at(place).read(MANIFEST))
    return Folder.at(place).size(MANIFEST) is not None


def is_raw(location: PathOrUrl) -> bool:
    """Whether it is neither a prepared dataset nor the start of one."""
    place = Location.of(location)
    may_be_output = place.scheme != "hf" and not place.is_http and "*" not in place.text
    return not (is_prepared(location) or (may_be_output and is_unfinished(Folder.at(place))))


def summarize_output(folder: Folder) -> Summary:
    """Of what a command wrote. A remote dataset gets no percentiles, which take a request for each shard."""
    if folder.remote:
        return summarize_manifest(str(folder), read_manifest(folder))
    return summarize(open_dataset(folder.location))


def _open(place: Location, budget: CacheBudget) -> Dataset:
    files, manifest = open_files(place, budget)
    for shard in manifest.shards:
        files.check_size(shard)
    return _assemble(files, manifest, files.home, budget)


def open_files(place: Location, budget: CacheBudget) -> tuple[DatasetFiles, Manifest]:
    """A dataset's files and its manifest. No shard is looked at, and no link is followed."""
    files, manifest = _open_own_files(place, budget)
    if manifest.members:
        places = (Location(link_location(files.home, member)) for member in manifest.members)
        files = JoinedFiles(files, [_member_files(each, manifest, budget) for each in places])
    return files, manifest


def _member_files(place: Location, whole: Manifest, budget: CacheBudget) -> DatasetFiles:
    """A member needs no manifest, since that of the whole lists its shards with their hashes."""
    if place.scheme == "hf":
        return _open_own_files(place, budget)[0]
    return _files_in(Folder(place.text), whole, budget)


def _files_in(folder: Folder, manifest: Manifest, budget: CacheBudget) -> DatasetFiles:
    if not folder.remote:
        return DatasetFiles(folder)
    from mixprep.remote.streaming import RemoteFiles

    return RemoteFiles(folder, manifest.row_kind, budget)


def _open_own_files(place: Location, budget: CacheBudget) -> tuple[DatasetFiles, Manifest]:
    if not place.remote:
        home = Folder.at(place)
        return DatasetFiles(home, unfinished_commit(home)), _read_prepared(home)

    from mixprep.remote.pushed import pin_commit, read_pushed
    from mixprep.remote.streaming import PushedFiles, RemoteFiles, with_local_sizes

    if place.scheme == "hf":
        home = Folder(pin_commit(parse_address(place.text)).url)
        pushed, _ = read_pushed(home)
        return PushedFiles(home, pushed, budget), with_local_sizes(pushed)
    home = Folder.at(place)
    manifest, commit = with_retries(lambda: (_read_prepared(home), unfinished_commit(home)))
    return RemoteFiles(home, manifest.row_kind, budget, commit), manifest


def _read_prepared(home: Folder) -> Manifest:
    manifest = read_manifest(home)
    if any(shard.file.endswith(".parquet") for shard in manifest.shards):
        raise DataError(
            f"{home} is a copy of a pushed dataset. Convert it with `mixprep pull {home} --out DIR`."
        )
    return manifest


def _assemble(files: DatasetFiles, manifest: Manifest, home: Folder, budget: CacheBudget) -> Dataset:
    """`home` is the folder from which the links of an unmaterialized mixture start."""
    filled = {name: info for name, info in manifest.splits.items() if info.shards}
    splits: dict[str, StoredSplit]
    if manifest.links and manifest.tokenizer:
        # Many sources may be subsets of one dataset, which is opened once.
        opened: dict[str, Dataset] = {}
        for link in manifest.links:
            if link.path not in opened:
                opened[link.path] = _follow(home, link, budget)
        parts, size = (
            [opened[link.path].split(link.split) for link in manifest.links],
            manifest.tokenizer.size,
        )
        splits = {
            name: LinkedSplit(files, name, filled[name], manifest.row_kind, parts, size) for name in filled
        }
    else:
        splits = {name: StoredSplit(files, name, filled[name], manifest.row_kind) for name in filled}
    return Dataset(files, manifest, splits)


def _follow(home: Folder, link: Link, budget: CacheBudget) -> Dataset:
    place = Location.of(link_location(home, link))
    if home.remote and not place.remote:
        raise DataError(f"{home} points to the local path {place}. Mix again with materialize: true.")
    try:
        source = _open(place, budget)
    except DataError as error:
        raise DataError(
            f"{home} holds only an order of rows, and needs its source {link.source!r}: {error}"
        ) from error
    except RecursionError:
        raise DataError(f"{home} is among its own sources. Mix again with --overwrite.") from None
    if source.identity != link.identity:
        raise DataError(
            f"source {link.source!r} at {place} has changed since {home} was mixed: its identity was "
            f"{link.identity} and is {source.identity}. Restore it, or mix again with --overwrite."
        )
    # Also here, for a mixture that was moved.
    note_dependent(source.locations, home)
    return source
