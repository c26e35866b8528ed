"""`mixprep pull`, and the copies that the readers keep of datasets on the Hub."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from mixprep.dataset.commit import is_up_to_date, publish_dataset
from mixprep.dataset.identity import identity_of, join_content
from mixprep.dataset.index_record import parse_record
from mixprep.dataset.manifest import MANIFEST, REJECTS, Kind, Manifest, Shard, read_manifest
from mixprep.dataset.shards import sha256_of, write_shard
from mixprep.dataset.summary import summarize_manifest
from mixprep.dataset.visuals import MARKER, VISUALS, read_visuals
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.hashing import digest
from mixprep.progress import log, track
from mixprep.remote.mirror import INDEX_MARKER
from mixprep.remote.pushed import COMPANIONS, HASHED, PushedManifest, detach, parse_pushed
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks, worker_count
from mixprep.storage.cache import announce_room, cache_home
from mixprep.storage.folder import Folder
from mixprep.storage.hub import Snapshot, with_owner
from mixprep.storage.location import PathOrUrl, filesystem, is_url, parse_address, prefix_of, scrub_text
from mixprep.storage.output import PART, Output, StagingDir, claim

# For a reader, which has no option for it. A training machine has more cores than the Hub wants connections.
_MOST_WORKERS = 8


class Origin(Protocol):
    @property
    def commit(self) -> str | None: ...

    def read_manifest(self) -> bytes: ...

    def sizes(self) -> dict[str, int]: ...

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        """The files beside the shards, each with its SHA-256 if a record has it."""

    def fetch(self, name: str, scratch: Path) -> Path:
        """The file, somewhere in the folder `scratch`."""


@dataclass(frozen=True)
class HubOrigin:
    snapshot: Snapshot
    prefix: str

    def __str__(self) -> str:
        return f"{self.snapshot.address}/{self.prefix}".rstrip("/")

    @property
    def commit(self) -> str:
        return self.snapshot.commit

    def read_manifest(self) -> bytes:
        if data := self.snapshot.read(self.prefix + MANIFEST):
            return data
        others = [name.split("/")[0] for name in self.snapshot.files if name.split("/")[1:] == [MANIFEST]]
        others += ["default"] * (MANIFEST in self.snapshot.files)
        if others:
            raise OptionError(f"{self} holds no dataset. Name a config, as REPO:CONFIG: {', '.join(others)}.")
        raise DataError(
            f"{self} has no {MANIFEST}, so no push of mixprep's has ended there. "
            "To use a dataset of raw rows, give it to `mixprep tokenize`."
        )

    def sizes(self) -> dict[str, int]:
        files = self.snapshot.files
        return {
            name.removeprefix(self.prefix): files[name].size for name in files if name.startswith(self.prefix)
        }

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        return dict(manifest.files)

    def fetch(self, name: str, scratch: Path) -> Path:
        if path := self.snapshot.download(self.prefix + name, scratch):
            return path
        raise DataError(f"{self}/{name} is missing. Push the dataset again.")


@dataclass(frozen=True)
class FolderOrigin:
    """A prepared dataset, or a copy of a pushed one."""

    folder: Folder
    commit = None

    def __str__(self) -> str:
        return scrub_text(self.folder.location) if self.folder.remote else self.folder.location

    def read_manifest(self) -> bytes:
        if data := self.folder.read(MANIFEST):
            return data
        raise DataError(f"{self} is not a prepared dataset: it has no {MANIFEST}. Check the path.")

    def sizes(self) -> dict[str, int]:
        return self.folder.sizes()

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        hashes: dict[str, str | None] = {}
        for name in self.sizes():
            if INDEX_MARKER.fullmatch(name):
                parent = name.rpartition("/")[0]
                record = parse_record(self.folder.read(name) or b"", f"{self}/{name}")
                hashes |= {f"{parent}/{shard}": sha256 for shard, sha256 in record.files.items()} | {
                    name: None
                }
        if visuals := read_visuals(self.folder / VISUALS):
            hashes |= {f"{VISUALS}/{name}": None for name in [*visuals.files, MARKER]}
        return hashes | manifest.files

    def fetch(self, name: str, scratch: Path) -> Path:
        copy = scratch / "file"
        if self.folder.remote:
            system, path = filesystem((self.folder / name).location)
            system.get_file(path, str(copy))
        elif self.folder.path(name).resolve().is_relative_to(self.folder.path()):
            shutil.copyfile(self.folder.path(name), copy)
        else:
            raise DataError(
                f"{self}/{name} is a link to a file outside its folder. Put the file in its place."
            )
        return copy


def find_origin(source: PathOrUrl, config: str | None, revision: str | None) -> Origin:
    text = str(source)
    # Never by whether a folder of that name exists: the last pull may have made one.
    on_disk = not isinstance(source, str) or text.startswith(("/", ".", "~", "file://"))
    if text.startswith("hf://") or not (is_url(text) or on_disk):
        address = parse_address(text, config, revision)
        prefix = prefix_of(address.config)
        return HubOrigin(Snapshot.of(with_owner(address)), prefix)
    if config or revision:
        raise OptionError("--config-name and --revision are for datasets on the Hub. Leave them out.")
    return FolderOrigin(Folder.at(text))


@dataclass(frozen=True)
class WantedFile:
    name: str
    sha256: str | None
    rows: tuple[str, int, Shard] | None = None
    """For a shard: its split, its position there, and its entry in the manifest."""


@dataclass(frozen=True)
class Fetcher:
    origin: Origin
    kind: Kind
    staging: StagingDir
    scratch: Path

    def __call__(self, wanted: WantedFile) -> list[Shard]:
        """Stores the file, and returns the shards that it gave."""
        task = digest(wanted.name)
        if (shards := self.staging.finished(task, list[Shard])) is not None:
            return shards
        with self.fetched(wanted) as path:
            if wanted.rows and wanted.name.endswith(".parquet"):
                shards = self._unpack(path, *wanted.rows)
                sizes = {shard.file: shard.bytes for shard in shards}
            else:
                shards, sizes = [wanted.rows[2]] if wanted.rows else [], {wanted.name: path.stat().st_size}
                with path.open("rb") as file:
                    self.staging.data.write(wanted.name, iter(lambda: file.read(1 << 22), b""))
        self.staging.commit(task, shards, sizes)
        return shards

    @contextmanager
    def fetched(self, wanted: WantedFile) -> Iterator[Path]:
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            path = self.origin.fetch(wanted.name, Path(folder))
            if wanted.sha256 is not None and sha256_of(path) != wanted.sha256:
                raise self._damaged(wanted.name, "its hash differs from the manifest's")
            yield path

    def _unpack(self, path: Path, split: str, number: int, listed: Shard) -> list[Shard]:
        from mixprep.remote.parquet import decode_parquet

        try:
            shards = [
                write_shard(self.staging.data, split, f"{number:05}-{group:05}", batch, self.kind)
                for group, batch in enumerate(decode_parquet(path))
            ]
        except (pa.ArrowException, KeyError, TypeError) as error:
            raise self._damaged(listed.file, f"it can't be read ({error})") from error
        counts = [
            sum(getattr(shard, key) for shard in shards) for key in ("rows", "tokens", "trained_tokens")
        ]
        if [*counts, join_content(shards)] != [
            listed.rows,
            listed.tokens,
            listed.trained_tokens,
            listed.content,
        ]:
            raise self._damaged(listed.file, "its rows differ from the manifest's")
        return shards

    def _damaged(self, name: str, cause: str) -> MixprepError:
        # Not a DataError, after which the files that have arrived would be cleared.
        return MixprepError(
            f"{self.origin}/{name} is damaged: {cause}. Pull again; if that fails too, upload it again."
        )


def pull(
    source: PathOrUrl,
    out: PathOrUrl,
    run: RunOptions | None = None,
    *,
    revision: str | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """Makes `out` a checked copy of a dataset on the Hub or at a URL, with its indexes and plots."""
    origin, run = find_origin(source, config_name, revision), run or RunOptions()
    if str(origin) == Folder.at(out).location:
        raise OptionError(f"{origin} is both the source and the output. Choose another --out.")
    with claim(out) as output:
        changed = _pull(origin, origin.read_manifest(), output, run, "Choose an --out on a larger disk.")
    summary = summarize_manifest(output.target.location, read_manifest(output.target))
    return summary | {"source": str(origin), "commit": origin.commit, "changed": changed}


def cached_pull(url: str) -> Path:
    """The local copy of hf://datasets/REPO[:CONFIG][@REVISION]. Many processes may ask at once."""
    origin = find_origin(url, None, None)
    data = origin.read_manifest()
    # Named by the manifest, so a commit that only edits the card costs no download.
    root = cache_home() / "datasets" / f"hub-{hashlib.sha256(data).hexdigest()[:24]}"
    if not (root / MANIFEST).exists():
        with claim(root, wait=True) as output:
            run = RunOptions(workers=min(worker_count(RunOptions()), _MOST_WORKERS))
            _pull(origin, data, output, run, "Set MIXPREP_CACHE to a folder on a larger disk.")
    log.info(f"reading {origin} from {root}")
    return root


def _read(origin: Origin, data: bytes) -> PushedManifest:
    """A manifest from elsewhere may name only files of the kinds that a dataset has."""
    manifest = parse_pushed(data, f"{origin}/{MANIFEST}")
    if manifest.links:
        raise DataError(
            f"{origin} holds only an order of rows, whose sources lie outside it. Mix it with "
            "materialize: true, or push it, which writes it out."
        )
    for split, info in manifest.splits.items():
        for name in (shard.file for shard in info.shards):
            if not (HASHED.fullmatch(name) or (name.rpartition("/")[0] == split and PART.search(name))):
                raise DataError(f"{origin}/{MANIFEST} is damaged: {name!r} can't name a shard of {split}.")
    if not manifest.shards or identity_of(manifest.splits) != manifest.identity:
        raise DataError(f"{origin}/{MANIFEST} is damaged: its shards don't add up to its identity.")
    return manifest


def _pull(origin: Origin, data: bytes, output: Output, run: RunOptions, fix: str) -> bool:
    manifest = _read(origin, data)
    hashes = {
        name: sha256
        for name, sha256 in origin.hashes(manifest).items()
        if name.startswith(COMPANIONS) or name == REJECTS
    }
    request = {
        "pulled": {
            "identity": manifest.identity,
            "manifest": hashlib.sha256(data).hexdigest(),
            "files": digest(hashes),
        }
    }
    if is_up_to_date(output, request, overwrite=run.overwrite):
        return False
    large = [WantedFile(name, sha256) for name, sha256 in hashes.items() if HASHED.fullmatch(name)]
    small = [WantedFile(name, sha256) for name, sha256 in hashes.items() if not HASHED.fullmatch(name)]
    rows = [
        WantedFile(shard.file, shard.sha256, (split, number, shard))
        for split, info in manifest.splits.items()
        for number, shard in enumerate(info.shards)
    ]
    sizes = origin.sizes()
    if lost := [wanted.name for wanted in rows + large + small if wanted.name not in sizes]:
        raise DataError(f"{origin}/{lost[0]} is missing. Upload the dataset again.")

    staging = output.begin(digest(request))
    scratch = Path(tempfile.gettempdir()) if staging.records.remote else staging.records.path("download")
    if not output.target.remote:
        needed = sum(sizes[name] for name in hashes) + max(shard.bytes for shard in manifest.shards)
        needed += sum(manifest.prepared_bytes.values()) or sum(shard.bytes for shard in manifest.shards)
        needed -= sum(size for name, size in staging.data.sizes().items() if PART.search(name))
        disk = next(path for path in (output.target.path(), output.target.path().parent) if path.exists())
        announce_room(f"pulling {origin}", max(needed, 0), disk, fix)
    fetcher = Fetcher(origin, manifest.kind, staging, scratch)
    shards = _fetch_all(fetcher, rows + large, sizes, run)
    files = {}
    for wanted in small:
        with fetcher.fetched(wanted) as path:
            files[wanted.name] = path.read_bytes()

    splits = {name: replace(info, shards=shards.get(name, [])) for name, info in manifest.splits.items()}
    plain = Manifest(**{field.name: getattr(manifest, field.name) for field in fields(Manifest)})
    # Indexes and plots come and go, so a dataset's manifest doesn't list them.
    unlisted = {name: files.pop(name) for name in list(files) if name.startswith(("index/", "visuals/"))}
    parts = [wanted.name for wanted in large]
    publish_dataset(
        output, replace(detach(plain), request=request, splits=splits), files, parts=parts, unlisted=unlisted
    )
    return True


def _fetch_all(
    fetcher: Fetcher, files: list[WantedFile], sizes: dict[str, int], run: RunOptions
) -> dict[str, list[Shard]]:
    """The shards of each split."""
    shards: dict[str, list[Shard]] = {}
    with track("pull", sum(sizes[wanted.name] for wanted in files), "bytes") as advance:
        for wanted, made in zip(files, run_tasks(fetcher, files, run), strict=True):
            if wanted.rows:
                shards.setdefault(wanted.rows[0], []).extend(made)
            advance(sizes[wanted.name])
    return shards
