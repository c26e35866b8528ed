"""`mixprep pull`: a checked copy of a dataset on the Hub or at a URL."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mixprep.dataset.commit import DATASET, publish_dataset
from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.identity import hash_in_order
from mixprep.dataset.index_record import RECORD, parse_record
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import KEYS, LEDGER, REJECTS, Manifest, Shard, read_manifest
from mixprep.dataset.shards import KEY_TYPE, ShardRows, write_shard
from mixprep.dataset.summary import Summary, summarize_manifest
from mixprep.dataset.visuals import MARKER, VISUALS, read_visuals
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.progress import track
from mixprep.records import digest
from mixprep.remote.pushed import (
    COMPANIONS,
    HASHED,
    SIDE_FILES,
    PushedManifest,
    detach,
    key_stops,
    pin_commit,
    read_pushed,
)
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
from mixprep.storage.build_key import BuildKey, Freshness, KeyInput, freshness
from mixprep.storage.cache import announce_room
from mixprep.storage.download import download
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl, parse_address, prefix_of
from mixprep.storage.output import PART, Output, StagingDir, claim, unfinished_commit

_REVISION = 1
# A dataset in an object store also has its lists of dropped rows, which a push leaves out.
_SINGLE_FILES = (*SIDE_FILES, REJECTS, LEDGER)


class PullResult(Summary):
    source: str
    commit: str | None
    """Of a dataset on the Hub."""
    changed: bool


def pull(
    source: PathOrUrl,
    out: PathOrUrl,
    run: RunOptions | None = None,
    *,
    revision: str | None = None,
    config_name: str | None = None,
) -> PullResult:
    """Makes `out` a copy of a dataset on the Hub or at a URL, and returns its summary.

    Indexes and plots come with it. Every file is checked against its hash, and the copy appears whole or not
    at all.

        pull("OWNER/sft-mix", "mix")["commit"]
    """
    origin, run = _find_origin(source, config_name, revision), run or RunOptions()
    if origin == Folder.at(out):
        raise OptionError(f"{origin} is both the source and the output. Choose another --out.")
    with claim(out) as output:
        changed = _pull(origin, output, run)
    name, commit = str(origin), None
    if hub := origin.place.hub:
        address = hub[0]
        name, commit = (
            f"{replace(address, config=None)}/{prefix_of(address.config)}".rstrip("/"),
            address.revision,
        )
    summary = summarize_manifest(str(output.target), read_manifest(output.target))
    return {**summary, "source": name, "commit": commit, "changed": changed}


def _find_origin(source: PathOrUrl, config: str | None, revision: str | None) -> Folder:
    place = Location.of(source)
    # Never by whether a folder of that name exists: the last pull may have made one.
    on_disk = not isinstance(source, str) or place.text.startswith(("/", ".", "~")) or place.text != source
    if place.scheme == "hf" or not (place.remote or on_disk):
        return Folder(pin_commit(parse_address(place.text, config, revision)).url)
    if config or revision:
        raise OptionError("--config-name and --revision are for datasets on the Hub. Leave them out.")
    return Folder.at(place)


@dataclass(frozen=True)
class _WantedFile:
    name: str
    checksum: str | None
    rows: tuple[str, int, Shard] | None = None
    """For a shard: its split, its position there, and its entry in the manifest."""
    keys: range | None = None
    """For a pushed shard: where in `KEYS` its document keys lie."""


def _pull(origin: Folder, output: Output, run: RunOptions) -> bool:
    """Whether anything had to be fetched."""
    if not origin.place.hub and unfinished_commit(origin):
        raise DataError(f"the run that wrote {origin} was stopped just before its end. Run it again first.")
    manifest, data = read_pushed(origin)
    hashes = _companions(origin, manifest)
    listed = digest([hashlib.sha256(data).hexdigest(), hashes])
    key = BuildKey(_REVISION, inputs=[KeyInput("pulled dataset", "", listed)])
    if freshness(output, DATASET, key, overwrite=run.overwrite) is Freshness.UP_TO_DATE:
        return False
    large = [_WantedFile(name, sha256) for name, sha256 in hashes.items() if HASHED.fullmatch(name)]
    small = [_WantedFile(name, sha256) for name, sha256 in hashes.items() if not HASHED.fullmatch(name)]
    stops = key_stops(manifest)
    rows = [
        _WantedFile(shard.file, shard.checksum, (split, number, shard), _key_range(shard, stops))
        for split, info in manifest.splits.items()
        for number, shard in enumerate(info.shards)
    ]
    sizes = origin.sizes()
    if lost := [wanted.name for wanted in rows + large + small if wanted.name not in sizes]:
        raise DataError(f"{origin}/{lost[0]} is missing. Upload the dataset again.")

    staging = output.begin(key.digest())
    if not output.target.remote:
        _announce_room(origin, manifest, sum(sizes[name] for name in hashes), output)
    fetcher = _Fetcher(origin, manifest.row_kind, staging)
    shards: dict[str, list[Shard]] = {name: [] for name in manifest.splits}
    with track("pull", sum(sizes[wanted.name] for wanted in rows + large), "bytes") as advance:
        for wanted, made in zip(rows + large, run_tasks(fetcher, rows + large, run), strict=True):
            if wanted.rows:
                shards[wanted.rows[0]] += made
            advance(sizes[wanted.name])
    files = {}
    for wanted in small:
        with fetcher.fetched(wanted) as path:
            files[wanted.name] = path.read_bytes()

    splits = {name: replace(info, shards=shards[name]) for name, info in manifest.splits.items()}
    pulled = replace(detach(manifest.as_plain()), build_key=key, splits=splits)
    # Indexes and plots come and go, so a dataset's manifest doesn't list them.
    unlisted = {name: files.pop(name) for name in list(files) if name.startswith(("index/", f"{VISUALS}/"))}
    publish_dataset(output, pulled, files, parts=[wanted.name for wanted in large], unlisted=unlisted)
    return True


def _key_range(shard: Shard, stops: dict[str, int]) -> range | None:
    return (
        range(stops[shard.file] - shard.rows * KEY_TYPE.itemsize, stops[shard.file]) if shard.keys else None
    )


def _companions(origin: Folder, manifest: Manifest) -> dict[str, str | None]:
    """The files to fetch beside the shards, each with its SHA-256 if a record has it."""
    hashes: dict[str, str | None] = {}
    # A pushed manifest lists its indexes and plots itself.
    if not origin.place.hub:
        for name in DatasetFiles(origin).index_names():
            marker = f"index/{name}/{RECORD}"
            record = parse_record(origin.read(marker) or b"", f"{origin}/{marker}")
            hashes |= {f"index/{name}/{file}": sha256 for file, sha256 in record.files.items()}
            hashes[marker] = None
        if visuals := read_visuals(origin / VISUALS):
            hashes |= {f"{VISUALS}/{name}": None for name in [*visuals.files, MARKER]}
    hashes |= manifest.files
    return {name: hashes[name] for name in hashes if name.startswith(COMPANIONS) or name in _SINGLE_FILES}


def _announce_room(origin: Folder, manifest: PushedManifest, companion_bytes: int, output: Output) -> None:
    sizes = [shard.bytes for shard in manifest.shards]
    # One shard is on the disk twice while it is unpacked.
    needed = companion_bytes + max(sizes) + (sum(manifest.prepared_bytes.values()) or sum(sizes))
    needed -= sum(size for name, size in output.data.sizes().items() if PART.search(name))
    disk = next(path for path in (output.target.path(), output.target.path().parent) if path.exists())
    announce_room(f"pulling {origin}", max(needed, 0), disk, "Choose an --out on a larger disk.")


@dataclass(frozen=True)
class _Fetcher:
    """The job of a worker: stores one file, and returns the shards that it gave."""

    origin: Folder
    kind: RowKind
    staging: StagingDir

    def __call__(self, wanted: _WantedFile) -> list[Shard]:
        task = digest(wanted.name)
        if (shards := self.staging.finished(task, list[Shard])) is not None:
            return shards
        with self.fetched(wanted) as path:
            if wanted.rows and wanted.name.endswith(".parquet"):
                shards = self._unpack(path, *wanted.rows, wanted.keys)
                sizes = {shard.file: shard.bytes for shard in shards}
            else:
                shards, sizes = [wanted.rows[2]] if wanted.rows else [], {wanted.name: path.stat().st_size}
                with path.open("rb") as file:
                    self.staging.data.write(wanted.name, iter(lambda: file.read(1 << 22), b""))
        self.staging.commit(task, shards, sizes)
        return shards

    @contextmanager
    def fetched(self, wanted: _WantedFile) -> Iterator[Path]:
        records = self.staging.records
        scratch = Path(tempfile.gettempdir()) if records.remote else records.path("download")
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                download(self.origin, wanted.name, wanted.checksum, Path(folder, "file"))
                yield Path(folder, "file")
        except DataError as error:
            # After a DataError, the files that have arrived would be cleared.
            raise MixprepError(f"{error} The next pull keeps what has arrived.") from error

    def _unpack(self, path: Path, split: str, number: int, listed: Shard, at: range | None) -> list[Shard]:
        from mixprep.remote.parquet import read_pushed_shard

        keys, shards = None, []
        if at:
            keys = np.frombuffer(self.origin.read_range(KEYS, at.start, at.stop), KEY_TYPE)
            if hash_in_order(keys) != listed.keys:
                raise DataError(f"{self.origin}/{KEYS} is damaged. Push the dataset again.")
        for group, batch in enumerate(read_pushed_shard(path, listed, self.kind, str(self.origin))):
            own, keys = (None, None) if keys is None else np.split(keys, [len(batch)])
            label = f"{number:05}-{group:05}"
            shards.append(write_shard(self.staging.data, split, label, ShardRows(batch, own), self.kind))
        return shards
