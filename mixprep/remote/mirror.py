"""A local copy of a dataset that lives in an object store."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mixprep.dataset.manifest import MANIFEST, read_manifest
from mixprep.errors import DataError
from mixprep.hashing import digest
from mixprep.progress import track
from mixprep.records import to_json
from mixprep.storage.cache import announce_room, cache_home
from mixprep.storage.download import sha256_of
from mixprep.storage.folder import Folder
from mixprep.storage.location import filesystem
from mixprep.storage.lock import locked

INDEX_MARKER = re.compile(r"index/[^/.][^/]*/index\.json")


def mirror(home: Folder) -> Path:
    """The cached copy of `home` and its indexes, brought up to date. Many processes may ask at once."""
    manifest = read_manifest(home)
    hashes = manifest.files | {shard.file: shard.sha256 for shard in manifest.shards}
    root = cache_home() / "datasets" / digest([home.location, hashes])[:24]
    copy = Folder.at(root)
    with locked(root.with_suffix(".lock"), str(root), wait=True):
        sizes = home.sizes()
        if lost := sorted(set(hashes) - set(sizes)):
            raise DataError(f"{home}/{lost[0]} is missing. Restore it, or build again with --overwrite.")
        markers = {name: home.read(name) or b"" for name in sizes if INDEX_MARKER.fullmatch(name)}
        wanted = {n: sha for n, sha in (_index_files(markers) | hashes).items() if n in sizes}
        present = copy.sizes()
        absent = {name: sha for name, sha in wanted.items() if present.get(name) != sizes[name]}
        # A damaged index is left for its reader to name, so that the dataset opens and can be indexed again.
        if damaged := sorted(_fetch(home, copy, absent, sizes) & set(hashes)):
            raise DataError(
                f"{home}/{damaged[0]} is damaged: its hash is not the manifest's. Build it again."
            )
        copy.remove(name for name in present if INDEX_MARKER.fullmatch(name) and name not in markers)
        for name, data in (markers | {MANIFEST: to_json(manifest)}).items():
            if copy.read(name) != data:
                copy.write(name, [data])
    return root


def _index_files(markers: dict[str, bytes]) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for name, data in markers.items():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            hashes |= {f"{name.rpartition('/')[0]}/{n}": sha for n, sha in json.loads(data)["files"].items()}
    return hashes


def _fetch(home: Folder, copy: Folder, hashes: dict[str, str], sizes: dict[str, int]) -> set[str]:
    """Fetches these files, and returns the names of those that don't have their hash."""
    if not hashes:
        return set()
    needed = sum(sizes[name] for name in hashes)
    announce_room(f"fetching {home}", needed, copy.path(), "Set MIXPREP_CACHE to a folder on a larger disk.")

    def fetch(name: str) -> bool:
        system, path = filesystem((home / name).location)
        scratch = copy.path(f"{name}.part")
        scratch.parent.mkdir(parents=True, exist_ok=True)
        system.get_file(path, str(scratch))
        if sha256_of(scratch) != hashes[name]:
            scratch.unlink()
            return False
        scratch.replace(copy.path(name))
        return True

    damaged = set()
    with track("fetch", needed, "bytes") as advance, ThreadPoolExecutor(8) as pool:
        for name, whole in zip(hashes, pool.map(fetch, hashes), strict=True):
            advance(sizes[name])
            if not whole:
                damaged.add(name)
    return damaged
