"""`mixprep pull`, and the copies that the readers keep of datasets on the Hub."""

import hashlib
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mixprep.errors import DataError, OptionError
from mixprep.hashing import digest
from mixprep.hub.fetching import Fetcher, Wanted
from mixprep.hub.origins import Origin, find_origin
from mixprep.hub.pushed import COMPANIONS, HASHED, PushedManifest, parse_pushed
from mixprep.hub.scrubbing import detach
from mixprep.progress import log, track
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks, worker_count
from mixprep.store.build import is_up_to_date, publish_dataset
from mixprep.store.content import identity_of
from mixprep.store.folder import Folder, Location, cache_home
from mixprep.store.manifest import MANIFEST, REJECTS, Manifest, Shard, read_manifest
from mixprep.store.mirror import announce_room
from mixprep.store.output import PART, Output, claim
from mixprep.store.summary import summarize_manifest

# For a reader, which has no option for it. A training machine has more cores than the Hub wants connections.
_MOST_WORKERS = 8


def pull(
    source: Location,
    out: Location,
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
    large = [Wanted(name, sha256) for name, sha256 in hashes.items() if HASHED.fullmatch(name)]
    small = [Wanted(name, sha256) for name, sha256 in hashes.items() if not HASHED.fullmatch(name)]
    rows = [
        Wanted(shard.file, shard.sha256, (split, number, shard))
        for split, info in manifest.splits.items()
        for number, shard in enumerate(info.shards)
    ]
    sizes = origin.sizes()
    if lost := [wanted.name for wanted in rows + large + small if wanted.name not in sizes]:
        raise DataError(f"{origin}/{lost[0]} is missing. Upload the dataset again.")

    area = output.begin(digest(request))
    scratch = Path(tempfile.gettempdir()) if area.records.remote else area.records.path("download")
    if not output.target.remote:
        needed = sum(sizes[name] for name in hashes) + max(shard.bytes for shard in manifest.shards)
        needed += sum(manifest.prepared_bytes.values()) or sum(shard.bytes for shard in manifest.shards)
        needed -= sum(size for name, size in area.data.sizes().items() if PART.search(name))
        disk = next(path for path in (output.target.path(), output.target.path().parent) if path.exists())
        announce_room(f"pulling {origin}", max(needed, 0), disk, fix)
    fetcher = Fetcher(origin, manifest.kind, area, scratch)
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
    fetcher: Fetcher, files: list[Wanted], sizes: dict[str, int], run: RunOptions
) -> dict[str, list[Shard]]:
    """The shards of each split."""
    shards: dict[str, list[Shard]] = {}
    with track("pull", sum(sizes[wanted.name] for wanted in files), "bytes") as advance:
        for wanted, made in zip(files, run_tasks(fetcher, files, run), strict=True):
            if wanted.rows:
                shards.setdefault(wanted.rows[0], []).extend(made)
            advance(sizes[wanted.name])
    return shards
