"""The commits that make a repository hold a dataset, each of which leaves it loadable."""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice
from pathlib import Path

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    get_session,
)
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from mixprep.dataset.manifest import KEYS, MANIFEST, Shard, encode_manifest
from mixprep.errors import DataError, MixprepError
from mixprep.inputs.detection import format_by_name
from mixprep.progress import human_bytes, log, track
from mixprep.publishing.bundle import Bundle, Upload
from mixprep.publishing.front_matter import Section, config_names, merge_card, would_load
from mixprep.publishing.options import PushOptions
from mixprep.records import digest
from mixprep.remote.pushed import CARD, COMPANIONS, HASHED, SIDE_FILES, PushedManifest, parse_pushed
from mixprep.storage.hub import NotFound, Snapshot, head_of, retrying, user_name, with_owner
from mixprep.storage.location import DEFAULT, Address, prefix_of
from mixprep.storage.retries import ATTEMPTS

COMMIT_FILES = 100
"""The Hub is slow to answer a larger commit."""
UPLOAD_BYTES = 2_000_000_000
"""About how much is sent between two reports of progress. The files of one group are sent in parallel."""

_XET_STATUSES = {
    401: "It doesn't accept your token: run `hf auth login`.",
    403: "The account's storage quota is used up, or your token may not write there. Check both on the Hub.",
    429: "That is a rate limit, which outlasted the retries. Wait some minutes, and run the command again.",
}

# With no `configs`, `datasets` would load whichever files have arrived.
_UNFINISHED = b"""---
configs:
- config_name: %s
  data_files: unfinished-push/*.parquet
---
"""


class Target:
    """Checks the login, the visibility and the permission, before anything is made or sent."""

    def __init__(self, address: Address, options: PushOptions) -> None:
        self._api, self._options = HfApi(), options
        self.user = user_name(address)
        self.address = with_owner(address, self.user)
        self.private = not options.public
        try:
            self.head(replace(self.address, revision=None))
        except NotFound:
            self._exists = False
            return
        self._exists = True
        if options.public and self.private:
            log.warning(
                f"{self.address.repo} is private, and stays so. Its settings on the Hub can change that"
            )
        if not options.create_pr and not self._is_pull_request:
            repo = self.address.repo
            retrying(lambda: self._api.auth_check(repo, repo_type="dataset", write=True), self.address)

    @property
    def _is_pull_request(self) -> bool:
        return (self.address.revision or "").startswith("refs/pr/")

    def validate(self, card: str) -> None:
        """Has the Hub check the card's metadata, which it would otherwise refuse only after the upload."""

        def ask() -> None:
            # `RepoCard.validate` of huggingface_hub 1 would ask huggingface.co, whatever HF_ENDPOINT says.
            url = f"{self._api.endpoint}/api/validate-yaml"
            response = get_session().post(url, json={"content": card, "repoType": "dataset"})
            if response.status_code == 400:
                reasons = "; ".join(str(error.get("message")) for error in response.json().get("errors", []))
                raise DataError(f"the Hub refuses the card: {reasons}. Check --license.")
            hf_raise_for_status(response)

        retrying(ask, self.address)

    def create(self) -> None:
        """Makes the repository and the branch, where they are new."""
        api, address = self._api, self.address
        if not self._exists:
            retrying(
                lambda: api.create_repo(
                    address.repo, repo_type="dataset", private=self.private, exist_ok=True
                ),
                address,
            )
        try:
            self.head(address)
        except NotFound:
            if not (branch := address.revision) or self._is_pull_request or self._options.create_pr:
                raise
            retrying(
                lambda: api.create_branch(address.repo, branch=branch, repo_type="dataset", exist_ok=True),
                address,
            )

    def head(self, address: Address) -> Snapshot:
        """Asked before every commit, since the Hub ignores `private` for a repository that exists."""
        snapshot, self.private = head_of(address)
        if not self.private and not self._options.public:
            raise MixprepError(
                f"{address.repo} is public, so anyone could read what you push. Add --public, or choose "
                "another name."
            )
        return snapshot

    def pull_request(self, title: str) -> str | None:
        """The revision of the user's open pull request with that title."""

        def find() -> str | None:
            found = self._api.get_repo_discussions(
                self.address.repo,
                author=self.user,
                discussion_type="pull_request",
                discussion_status="open",
                repo_type="dataset",
            )
            return next((each.git_reference for each in found if each.title == title), None)

        return retrying(find, self.address)


@dataclass(frozen=True)
class Commit:
    additions: dict[str, Upload]
    deletions: list[str]


class RepoState:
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
        return bool(file and file.size == shard.bytes and (not file.lfs or file.lfs.sha256 == shard.checksum))

    def check_foreign_data(self, config: str) -> str | None:
        """Refuses a push that would change how somebody else's data loads, unless it replaces that config.

        If it does, the result is a warning.
        """
        repo, configs = self.snapshot.repo, config_names(self.card)
        theirs = [name for name in self._foreign_data() if would_load(self.card, name, except_config=config)]
        if theirs and not configs and config != DEFAULT:
            raise MixprepError(
                f"{repo} holds other data, such as {theirs[0]}, and its card lists no configs. With "
                f"{config!r} listed, `load_dataset` would no longer find that data. Push to another "
                "repository, or list that data under `configs` in README.md."
            )
        if configs and (other_formats := [name for name in theirs if not name.endswith(".parquet")]):
            raise MixprepError(
                f"{repo} has a config of files such as {other_formats[0]}, and `load_dataset` reads "
                "all configs in one format, so Parquet can't stand beside it. Push to another repository."
            )
        # The card that `_stage` writes for a first push lists the config too, with no data behind it.
        was_listed = config in configs and "unfinished-push/" not in self.card
        if not self.manifest and (was_listed or (theirs and not configs)):
            return f"config {config} of {repo} had other data, whose files stay"
        return None

    def _foreign_data(self) -> list[str]:
        """The files in a data format that no push of mixprep's put there, for any config."""
        from datasets.data_files import FILES_TO_IGNORE

        files = self.snapshot.files
        prefixes = [name.removesuffix(MANIFEST) for name in files if posixpath.basename(name) == MANIFEST]
        pushed = (*COMPANIONS, *SIDE_FILES, KEYS, MANIFEST)
        ours = tuple(prefix + name for prefix in prefixes for name in pushed)
        return [
            name
            for name in files
            if format_by_name(name) or name.endswith(".zip")
            if posixpath.basename(name) not in FILES_TO_IGNORE
            if not name.startswith((".", *ours)) and not HASHED.search(name)
        ]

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
    git_object = b"blob %d\0" % upload.size + upload.read()
    return (
        file.blob_id == hashlib.new("sha256" if len(file.blob_id) == 64 else "sha1", git_object).hexdigest()
    )


@contextmanager
def _explaining_xet(address: Address) -> Iterator[None]:
    """hf_xet retries by itself, and then raises an error in which only the text has the HTTP status."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not (found := re.search(r"HTTP status \w+ error \(((\d{3})[^)]*)\)", str(error))):
            raise
        meaning = _XET_STATUSES.get(int(found[2]), "It is failing. Run the command again later, to go on.")
        raise MixprepError(
            f"the Hub's file storage (Xet) answered {found[1]} to an upload for {address.repo}. {meaning}"
        ) from error


class Sender:
    """Reads the head, makes the next commit on top of it, and so on until nothing is left to do.

    A commit may land although it failed, and others may commit too, so only the head is trusted.
    """

    def __init__(
        self, bundle: Bundle, section: Section, target: Target, folder: Path, *, create_pr: bool
    ) -> None:
        self.bundle, self.section, self.target, self.folder = bundle, section, target, folder
        self.address, self.prefix = target.address, prefix_of(section.config)
        self.sent: dict[str, int] = {}
        self.deleted: set[str] = set()
        hashes = [upload.sha256 for upload in bundle.files.values()]
        # A pull request is found again by its title, so that must stand for the content.
        mark = digest([bundle.key, hashes, vars(section), self.address.revision])[:12]
        self._title, self._needs_pr = f"Push config {section.config} with mixprep ({mark})", create_pr
        self._written: tuple[PushedManifest, dict[str, Upload]] | None = None
        self._committed = Counter[str]()

    def run(self) -> str:
        """The commit that holds the dataset."""
        commit = None
        while commit is None:
            commit = retrying(self._step, self.address)
        return commit

    def _step(self) -> str | None:
        """Makes one commit, or returns the head if it holds the dataset."""
        if self._needs_pr:
            self._move_to(self.target.pull_request(self._title))
        state = RepoState(self.target.head(self.address), self.prefix)
        warning = state.check_foreign_data(self.section.config)
        manifest, rows = self._rows(state)
        files = self.bundle.files | rows | {MANIFEST: Upload(encode_manifest(manifest))}
        files = {self.prefix + name: upload for name, upload in files.items()}
        section = replace(self.section, sizes=manifest.prepared_bytes)
        files[CARD] = Upload(merge_card(state.card, section).encode())
        kept = {self.prefix + shard.file for shard in manifest.shards}
        if (commit := state.next_commit(files, kept, self.section.config)) is None:
            return state.snapshot.commit
        if warning and not self.sent:
            log.warning(warning)
        # Noted first, since the commit may land although it fails.
        self.sent |= {name: upload.size for name, upload in commit.additions.items()}
        self.deleted.update(commit.deletions)
        self._move_to(self._send(commit, state.snapshot.commit).pr_revision)
        self._committed.update([*commit.additions, *commit.deletions])
        name, times = self._committed.most_common(1)[0]
        if times >= ATTEMPTS:
            raise MixprepError(
                f"{name} was committed to {self.address.repo} {times} times, and keeps changing there. "
                "Wait for other pushes to end, and run the command again."
            )
        return None

    def _move_to(self, pull_request: str | None) -> None:
        if pull_request:
            self.address, self._needs_pr = replace(self.address, revision=pull_request), False

    def _rows(self, state: RepoState) -> tuple[PushedManifest, dict[str, Upload]]:
        """The manifest and the Parquet files, which aren't written if the repository has them."""
        if same := state.rows_named(self.bundle.key):
            shards = {name: split.shards for name, split in same.splits.items()}
            return self.bundle.describe(shards, same.prepared_bytes), {}
        if self._written is None:
            manifest = self.bundle.write_rows(self.folder)
            self._written = manifest, {s.file: Upload(self.folder / s.file) for s in manifest.shards}
        return self._written

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        """Sends the large files ahead of their commit, in groups, so that there is progress to show."""
        ends = list(accumulate(each.upload_info.size for each in additions))
        with track("upload", max(ends, default=0), "bytes") as advance, _explaining_xet(self.address):
            for _, pairs in groupby(zip(ends, additions, strict=True), lambda pair: pair[0] // UPLOAD_BYTES):
                group = [addition for _, addition in pairs]
                HfApi().preupload_lfs_files(
                    self.address.repo,
                    group,
                    repo_type="dataset",
                    revision=self.address.revision,
                    create_pr=self._needs_pr,
                    free_memory=False,
                )
                advance(sum(each.upload_info.size for each in group))

    def _send(self, commit: Commit, parent: str) -> CommitInfo:
        api, repo, revision = HfApi(), self.address.repo, self.address.revision
        size = human_bytes(sum(upload.size for upload in commit.additions.values()))
        log.info(f"uploading {len(commit.additions)} file(s), {size}")
        additions = [CommitOperationAdd(name, upload.content) for name, upload in commit.additions.items()]
        self._upload(additions)
        # The client would leave these out without a word, and commit a version with holes.
        if ignored := [each.path_in_repo for each in additions if getattr(each, "_should_ignore", False)]:
            raise MixprepError(
                f"the .gitignore of {repo} would leave out {ignored[0]}. Remove that line of it."
            )
        return api.create_commit(
            repo,
            [*additions, *map(CommitOperationDelete, commit.deletions)],
            commit_message=self._title,
            repo_type="dataset",
            revision=revision,
            create_pr=self._needs_pr,
            parent_commit=parent,
        )
