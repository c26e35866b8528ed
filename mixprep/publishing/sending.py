"""Committing until a repository holds a dataset."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from mixprep.errors import DataError, MixprepError
from mixprep.hashing import digest
from mixprep.hub.address import prefix_of
from mixprep.hub.client import ATTEMPTS, retrying
from mixprep.hub.pushed import CARD, PushedManifest
from mixprep.progress import human_bytes, log
from mixprep.publishing.bundle import Bundle
from mixprep.publishing.changes import Commit, Live
from mixprep.publishing.companions import Upload
from mixprep.publishing.front_matter import Section, merge_card
from mixprep.publishing.target import Target
from mixprep.store.manifest import MANIFEST, to_json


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
        while not (commit := retrying(self._step, self.address)):
            pass
        return commit

    def _step(self) -> str | None:
        """Makes one commit, or returns the head if it holds the dataset."""
        if self._needs_pr:
            self._move_to(self.target.pull_request(self._title))
        live = Live(self.target.head(self.address), self.prefix)
        manifest, rows = self._rows(live)
        files = self.bundle.files | rows | {MANIFEST: Upload(to_json(manifest))}
        files = {self.prefix + name: upload for name, upload in files.items()}
        section = replace(self.section, sizes=manifest.prepared_bytes)
        files[CARD] = Upload(merge_card(live.card, section).encode())
        kept = {self.prefix + shard.file for shard in manifest.shards}
        if (commit := live.next_commit(files, kept, self.section.config)) is None:
            return live.snapshot.commit
        if not self.sent and live.has_foreign_config(self.section.config):
            log.warning(
                f"config {self.section.config} of {self.address.repo} had other data, whose files stay"
            )
        # Noted first, since the commit may land although it fails.
        self.sent |= {name: upload.size for name, upload in commit.additions.items()}
        self.deleted.update(commit.deletions)
        self._move_to(self._send(commit, live.snapshot.commit).pr_revision)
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

    def _rows(self, live: Live) -> tuple[PushedManifest, dict[str, Upload]]:
        """The manifest and the Parquet files, which aren't written if the repository has them."""
        if same := live.rows_named(self.bundle.key):
            shards = {name: split.shards for name, split in same.splits.items()}
            return self.bundle.describe(shards, same.prepared_bytes), {}
        if self._written is None:
            manifest = self.bundle.write_rows(self.folder)
            self._written = manifest, {s.file: Upload(self.folder / s.file) for s in manifest.shards}
        return self._written

    def _send(self, commit: Commit, parent: str) -> CommitInfo:
        api, repo, revision = HfApi(), self.address.repo, self.address.revision
        size = human_bytes(sum(upload.size for upload in commit.additions.values()))
        log.info(f"uploading {len(commit.additions)} file(s), {size}")
        additions = [CommitOperationAdd(name, upload.content) for name, upload in commit.additions.items()]
        api.preupload_lfs_files(
            repo,
            additions,
            repo_type="dataset",
            revision=revision,
            create_pr=self._needs_pr,
            free_memory=False,
        )
        # The client would leave these out without a word, and commit a version with holes.
        if ignored := [each.path_in_repo for each in additions if getattr(each, "_should_ignore", False)]:
            raise MixprepError(
                f"the .gitignore of {repo} would leave out {ignored[0]}. Remove that line of it."
            )
        try:
            return api.create_commit(
                repo,
                [*additions, *map(CommitOperationDelete, commit.deletions)],
                commit_message=self._title,
                repo_type="dataset",
                revision=revision,
                create_pr=self._needs_pr,
                parent_commit=parent,
            )
        except ValueError as error:
            if str(error).startswith("Invalid metadata"):
                raise DataError(f"the Hub refuses the card. Check --license. {error}") from None
            raise
