"""What must change in a repository for it to hold a dataset, cut into commits that are each safe."""

from dataclasses import dataclass
from itertools import islice

from huggingface_hub import RepoFile
from huggingface_hub.utils.sha import git_hash

from mixprep.errors import MixprepError
from mixprep.hub.client import Snapshot
from mixprep.hub.pushed import CARD, HASHED, PushedManifest, parse_pushed
from mixprep.publishing.companions import Upload
from mixprep.publishing.front_matter import config_names, would_load
from mixprep.store.manifest import MANIFEST, Shard

COMMIT_FILES = 100
"""The Hub is slow to answer a larger commit."""

# With no `configs`, `datasets` would load whichever files have arrived.
_UNFINISHED = b"""---
configs:
- config_name: %s
  data_files: unfinished-push/*.parquet
---
"""


@dataclass(frozen=True)
class Commit:
    additions: dict[str, Upload]
    deletions: list[str]


class Live:
    """What a repository holds of one config, whose files start with `prefix`."""

    def __init__(self, snapshot: Snapshot, prefix: str) -> None:
        self.snapshot, self.prefix = snapshot, prefix
        self.card = (self._read(CARD) or b"").decode()
        data = self._read(prefix + MANIFEST)
        self.manifest = parse_pushed(data, f"{snapshot.repo}/{prefix}{MANIFEST}") if data else None
        listed = (
            [MANIFEST, *self.manifest.files, *(s.file for s in self.manifest.shards)] if self.manifest else []
        )
        self._in_use = {prefix + name for name in listed}
        self._ours = {name for name in snapshot.files if name in self._in_use or self._is_hashed(name)}

    def _read(self, name: str) -> bytes | None:
        return self.snapshot.read(name) if name in self.snapshot.files else None

    def _is_hashed(self, name: str) -> bool:
        return name.startswith(self.prefix) and bool(HASHED.fullmatch(name.removeprefix(self.prefix)))

    def _has_shard(self, shard: Shard) -> bool:
        file = self.snapshot.files.get(self.prefix + shard.file)
        return bool(file and file.size == shard.bytes and (not file.lfs or file.lfs.sha256 == shard.sha256))

    def has_foreign_config(self, config: str) -> bool:
        """Whether the card gives that name to data that mixprep didn't push."""
        return not self.manifest and config in config_names(self.card) and "unfinished-push/" not in self.card

    def rows_named(self, key: str) -> PushedManifest | None:
        """The manifest, if its Parquet files are all there and have that key."""
        shards = self.manifest.shards if self.manifest else []
        whole = all(shard.file.endswith(f"-{key}.parquet") and self._has_shard(shard) for shard in shards)
        return self.manifest if shards and whole else None

    def next_commit(self, files: dict[str, Upload], kept: set[str], config: str) -> Commit | None:
        """One step towards holding `files` and `kept`, and no other file of ours. None if it does.

        Files that no reader sees yet go first, then all that switches versions at once, then stale files.
        """
        present = self.snapshot.files
        additions = {name: upload for name, upload in files.items() if not _same(present.get(name), upload)}
        if taken := sorted(additions.keys() & present.keys() - self._ours - {CARD}):
            raise MixprepError(
                f"{self.snapshot.repo} has a file {taken[0]} that mixprep didn't push, and it would be "
                "replaced. Remove it, or push with another --config-name."
            )
        stale = sorted(self._ours - files.keys() - kept)
        if len(additions) > COMMIT_FILES and (early := self._stage(additions, config)):
            return Commit(early, [])
        # Hashed names are still known for ours once the manifest that lists them is gone.
        late = [name for name in stale if self._is_hashed(name)][COMMIT_FILES:]
        deletions = sorted(set(stale) - set(late))
        return Commit(additions, deletions) if additions or deletions else None

    def _stage(self, additions: dict[str, Upload], config: str) -> dict[str, Upload]:
        card, staged = self.card, {}
        if all(name.startswith(".") for name in self.snapshot.files):
            staged[CARD] = Upload(_UNFINISHED % f"'{config}'".encode())
            card = staged[CARD].read().decode()
        waiting = [name for name in additions if self._is_hashed(name) and name not in self._in_use]
        names = list(islice(waiting, COMMIT_FILES))
        if not names or any(would_load(card, name) for name in names):
            return {}
        return staged | {name: additions[name] for name in names}


def _same(file: RepoFile | None, upload: Upload) -> bool:
    if file is None or file.size != upload.size:
        return False
    if file.lfs:
        return file.lfs.sha256 == upload.sha256
    return file.blob_id == git_hash(upload.read(), "sha256" if len(file.blob_id) == 64 else "sha1")
