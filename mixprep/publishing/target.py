"""The repository and the branch that a push goes to."""

from dataclasses import replace

from huggingface_hub import HfApi

from mixprep.errors import MixprepError
from mixprep.hub.address import Address
from mixprep.hub.client import NotFound, Snapshot, head_of, retrying, user_name, with_owner
from mixprep.progress import log
from mixprep.publishing.options import PushOptions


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
