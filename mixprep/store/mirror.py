"""A local copy of a dataset that lives in an object store."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mixprep.errors import DataError, MixprepError
from mixprep.hashing import digest
from mixprep.progress import human_bytes, log, track
from mixprep.store.folder import Folder, cache_home, filesystem
from mixprep.store.lock import locked
from mixprep.store.manifest import MANIFEST, read_manifest, to_json
from mixprep.store.shards import sha256_of


def mirror(home: Folder) -> Path:
    """The cached copy of `home` and its indexes, brought up to date. Many processes may ask at once."""
    manifest = read_manifest(home)
    hashes = manifest.files | {shard.file: shard.sha256 for shard in manifest.shards}
    root = cache_home() / "datasets" / digest([home.location, hashes])[:24]
    copy = Folder.at(root)
    with locked(root.with_suffix(".lock"), str(root), wait=True):
        sizes = home.sizes()
        markers = {MANIFEST: to_json(manifest)}
        for name in sizes:
            parent, _, file = name.rpartition("/")
            if name.startswith("index/") and name.count("/") == 2 and file == "index.json":
                markers[name] = home.read(name) or b"{}"
                hashes |= {f"{parent}/{n}": h for n, h in json.loads(markers[name]).get("files", {}).items()}
        if lost := sorted(set(hashes) - set(sizes)):
            raise DataError(f"{home}/{lost[0]} is missing. Restore it, or build again with --overwrite.")
        present = copy.sizes()
        _fetch(
            home, copy, {name: sha for name, sha in hashes.items() if present.get(name) != sizes[name]}, sizes
        )
        for name, data in markers.items():
            if copy.read(name) != data:
                copy.write(name, [data])
    return root


def announce_room(what: str, needed: int, folder: Path, fix: str) -> None:
    """Says how much disk `what` takes, and refuses if there is too little."""
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    message = f"{what} takes {human_bytes(needed)} of disk in {folder} ({human_bytes(free)} free)"
    if needed > free:
        raise MixprepError(f"{message}. {fix}")
    # A warning, so that a training script with no logging set up shows it too.
    log.warning(message)


def _fetch(home: Folder, copy: Folder, hashes: dict[str, str], sizes: dict[str, int]) -> None:
    if not hashes:
        return
    needed = sum(sizes[name] for name in hashes)
    announce_room(f"fetching {home}", needed, copy.path(), "Set MIXPREP_CACHE to a folder on a larger disk.")

    def fetch(name: str) -> int:
        system, path = filesystem((home / name).location)
        scratch = copy.path(f"{name}.part")
        scratch.parent.mkdir(parents=True, exist_ok=True)
        system.get_file(path, str(scratch))
        if sha256_of(scratch) != hashes[name]:
            scratch.unlink()
            raise DataError(
                f"{home}/{name} is damaged: its hash differs from the manifest's. Build it again."
            )
        scratch.replace(copy.path(name))
        return sizes[name]

    with track("fetch", needed, "bytes") as advance, ThreadPoolExecutor(8) as pool:
        for size in pool.map(fetch, hashes):
            advance(size)
