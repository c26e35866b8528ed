"""Calls to the Hub: timeouts, bounded retries, and errors that name the fix."""

import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, errors, get_session, get_token, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from mixprep.errors import DataError, MixprepError
from mixprep.storage.location import Address
from mixprep.storage.retries import ATTEMPTS, StoreError, with_retries

T = TypeVar("T")
TIMEOUT = 120.0
"""Seconds of silence from the Hub, which gives up on a commit after 60."""
LOG_IN = "Run `hf auth login`, or set HF_TOKEN."

# 409 and 412 mean that another commit came first.
_PASSING = {408, 409, 412, 429, 500, 502, 503, 504}


class NotFound(DataError):
    """A repository or a revision that doesn't exist, or is hidden."""


def _hub_error(error: BaseException | None) -> BaseException | None:
    """The client wraps some errors, and reads some error pages as JSON."""
    known = (httpx.HTTPError, errors.OfflineModeIsEnabled, json.JSONDecodeError)
    while error and not isinstance(error, known):
        error = error.__cause__
    return error


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in _PASSING
    return not isinstance(error, errors.OfflineModeIsEnabled)


def _asked_wait(error: BaseException) -> int | None:
    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code not in (429, 503):
        return None
    headers = error.response.headers
    asked = re.search(r"(?:^|\bt=)(\d+)$", headers.get("Retry-After") or headers.get("RateLimit") or "")
    return int(asked[1]) if asked else None


def _summary(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"{error.response.status_code} {error.server_message or error.response.reason_phrase}"
    return "an answer that is not JSON" if isinstance(error, json.JSONDecodeError) else repr(error)


def _explain(error: BaseException, address: Address) -> MixprepError:
    repo = address.repo
    if _may_pass(error):
        passing = StoreError(f"{repo}: {_summary(error)}.")
        passing.retry_after = _asked_wait(error)
        return passing
    if isinstance(error, errors.OfflineModeIsEnabled):
        return MixprepError(f"{address} needs the Hub, and HF_HUB_OFFLINE is set. Unset it.")
    if isinstance(error, errors.GatedRepoError):
        return MixprepError(f"{repo} is gated. Ask for access on its page on the Hub. {LOG_IN}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return NotFound(
            f"the Hub has no dataset {repo} that you can see. Check the name. If private: {LOG_IN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{repo} has no revision {address.revision!r}. Give a branch, a tag or a commit.")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status == 401:
        return MixprepError(f"the Hub doesn't accept your token. {LOG_IN}")
    if status == 403 and re.search("quota|storage limit", _summary(error), re.IGNORECASE):
        return MixprepError(
            f"the Hub has no room for {repo} ({_summary(error)}). Free some of the account's storage, or "
            "raise its quota."
        )
    if status == 403:
        return MixprepError(
            f"your token has no permission for {repo} ({_summary(error)}). Log in with one that has, which "
            "for a push needs write access: `hf auth login`. To propose a change, add --create-pr."
        )
    return MixprepError(f"the Hub refused a request for {repo}: {_summary(error)}")


class _Timeout:
    """Gives the client's session a timeout while any thread makes a call. By itself it has none."""

    def __init__(self) -> None:
        self._guard, self._calls = threading.Lock(), 0
        self._before: Any = None

    def __enter__(self) -> None:
        with self._guard:
            session = get_session()
            if not self._calls:
                self._before = session.timeout
            session.timeout, self._calls = TIMEOUT, self._calls + 1

    def __exit__(self, *error: object) -> None:
        with self._guard:
            self._calls -= 1
            if not self._calls:
                get_session().timeout = self._before


_timeout = _Timeout()
os.register_at_fork(after_in_child=_timeout.__init__)  # type: ignore[misc]


def retrying(action: Callable[[], T], address: Address) -> T:
    """`action()`, which must be safe to repeat."""

    def attempt() -> T:
        try:
            with _timeout:
                return action()
        except MixprepError:
            raise
        except Exception as error:
            if (cause := _hub_error(error)) is None:
                raise
            raise _explain(cause, address) from error

    try:
        return with_retries(attempt)
    except StoreError as error:
        # No StoreError, so that no caller tries all over again.
        raise MixprepError(
            f"the Hub failed {ATTEMPTS} times for {error} Run the command again to go on."
        ) from error


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repo: str
    commit: str

    @staticmethod
    def of(address: Address) -> "Snapshot":
        """A whole commit hash needs no request, so what is cached of it opens offline."""
        if address.revision and re.fullmatch(r"[0-9a-f]{40}", address.revision):
            return Snapshot(address.repo, address.revision)
        return head_of(address)[0]

    @property
    def address(self) -> Address:
        return Address(self.repo, revision=self.commit)

    @cached_property
    def files(self) -> dict[str, RepoFile]:
        def listing() -> dict[str, RepoFile]:
            tree = HfApi().list_repo_tree(
                self.repo, recursive=True, revision=self.commit, repo_type="dataset"
            )
            return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

        return retrying(listing, self.address)

    def download(self, name: str, folder: Path | None = None) -> Path | None:
        """The file in `folder`, or in the Hub client's cache. None if there is no such file."""

        def fetch() -> Path | None:
            try:
                return Path(
                    hf_hub_download(
                        self.repo, name, repo_type="dataset", revision=self.commit, local_dir=folder
                    )
                )
            except errors.RemoteEntryNotFoundError:
                return None

        return retrying(fetch, self.address)

    def read(self, name: str) -> bytes | None:
        path = self.download(name)
        return path.read_bytes() if path else None

    def read_range(self, name: str, start: int, stop: int) -> bytes | None:
        """Bytes `start` up to `stop` of a file. None if there is no such file."""

        def fetch() -> bytes | None:
            url = hf_hub_url(self.repo, name, repo_type="dataset", revision=self.commit)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
            response = get_session().get(url, headers=headers, follow_redirects=True)
            try:
                hf_raise_for_status(response)
            except errors.RemoteEntryNotFoundError:
                return None
            return bytes(response.content if response.status_code == 206 else response.content[start:stop])

        return retrying(fetch, self.address)


def head_of(address: Address) -> tuple[Snapshot, bool]:
    """Where the revision points now, and whether the repository is private."""
    info = retrying(
        lambda: HfApi().dataset_info(address.repo, revision=address.revision, timeout=TIMEOUT), address
    )
    return Snapshot(info.id, str(info.sha)), bool(info.private)


def user_name(address: Address) -> str:
    if get_token() is None:
        raise MixprepError(f"you are not logged in to the Hub, which {address.repo} needs. {LOG_IN}")
    return str(retrying(HfApi().whoami, address)["name"])


def with_owner(address: Address, user: str | None = None) -> Address:
    """A bare name belongs to `user`, by default the one who is logged in."""
    if "/" in address.repo:
        return address
    return replace(address, repo=f"{user or user_name(address)}/{address.repo}")
