"""Where something lies: a local path, a URL, or a dataset on the Hub. And how to print that safely."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from mixprep.errors import OptionError, missing_extra

PathOrUrl = str | os.PathLike[str]

DEFAULT = "default"
"""The name of a Hub dataset's main config."""
URL = "hf://datasets/"

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_ADDRESS = re.compile(rf"({_WORD}(?:/{_WORD})?)(?::([^@]+))?(?:@(.+))?", re.ASCII)
# As in the Hub's own URLs, a revision ends at the next slash, except for refs/pr/N and refs/convert/NAME.
_HUB_URL = re.compile(rf"{URL}([^/:@]+(?:/[^/:@]+)?(?::[^/@]+)?(?:@(?:refs/\w+/)?[^/]+)?)/*(.*)", re.DOTALL)
# The default config lies at the top of a repository beside these folders, so no config can have their names.
_RESERVED_CONFIGS = {"data", "index", "tokenizer", "visuals"}

_ANY_URL = re.compile(r"(\b[a-z][a-z0-9+]*://)(\S+)", re.IGNORECASE)
# In abfs://BOX@ACCOUNT.dfs.core.windows.net and its kin, what looks like a user is the container.
_CONTAINER = re.compile(r"(abfss?|wasbs?|az|oci)://[\w.-]+@", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_OUTSIDE_PATH = re.compile(r"([\w.]+=)?((?:/|~[\w.-]*/|file://|(?:\./)*\.\./).*)", re.DOTALL)
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s('"=])(?:file://|~[\w.-]*|\.\.)?/(?:[^/\s:,][^/:,]*/)+""")
# fsspec's way to open one file system through another, as in zip://a.csv::s3://bucket/all.zip.
_CHAIN = re.compile(r"::(?=[/~]|\w+://)")
# Options whose text goes into the rows. It may start with a slash, and still be no path.
_TEXT_OPTIONS = {"query_format", "text_format", "truncate_text", "pad_token", "end_token", "delimiter"}
_TEXT_OPTIONS |= {"system", "prompt_format"}
# Options that hold values of the data, such as the subreddit /r/x. They name no file, but may quote a secret.
_VALUE_OPTIONS = {"where", "template_vars", "role_names", "message_keys"}


@dataclass(frozen=True)
class Address:
    """A dataset on the Hub."""

    repo: str
    config: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        config = f":{self.config}" if self.config not in (None, DEFAULT) else ""
        return self.repo + config + (f"@{self.revision}" if self.revision else "")

    @property
    def url(self) -> str:
        config = f":{self.config}" if self.config not in (None, DEFAULT) else ""
        return URL + self.repo + config + (f"@{quote(self.revision, safe='')}" if self.revision else "")


def parse_address(text: str, config: str | None = None, revision: str | None = None) -> Address:
    """`[hf://datasets/]REPO[:CONFIG][@REVISION]`, whose last two parts may also be given apart."""
    found = _ADDRESS.fullmatch(text.removeprefix(URL).rstrip("/"))
    if not found or re.search(r"--|\.\.", found[1]):
        raise OptionError(
            f"{text!r} can't name a dataset on the Hub. Write OWNER/NAME, and after it :CONFIG or @REVISION "
            "if you need them."
        )
    named = found[3] and unquote(found[3])
    for what, first, second in (("config", found[2], config), ("revision", named, revision)):
        if first and second and first != second:
            raise OptionError(f"the {what} is given twice, as {first!r} and as {second!r}. Give one.")
    return Address(found[1], found[2] or config, named or revision)


def prefix_of(config: str | None) -> str:
    """What the names of a pushed config's files start with."""
    if config in (None, DEFAULT):
        return ""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", config or "", re.ASCII) or config in _RESERVED_CONFIGS:
        raise OptionError(
            f"{config!r} can't name a config. Use letters, digits, dashes and underscores, "
            f"and none of: {', '.join(sorted(_RESERVED_CONFIGS))}."
        )
    return f"{config}/"


@dataclass(frozen=True, repr=False)
class Location:
    """A path or a URL. It prints without credentials, and `text` is what opens it.

    >>> place = Location.of("s3://KEY:ab/cd@bucket/mix")
    >>> place.scheme, str(place.join("../web"))
    ('s3', 's3://bucket/web')
    """

    text: str

    @staticmethod
    def of(value: "PathOrUrl | Location") -> "Location":
        return value if isinstance(value, Location) else Location(os.fsdecode(value).removeprefix("file://"))

    def __str__(self) -> str:
        return without_credentials(self.text)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def scheme(self) -> str:
        """Such as `s3`. It is empty for a local path."""
        scheme, found, _ = self.text.partition("://")
        return scheme if found and scheme.isalnum() else ""

    @property
    def remote(self) -> bool:
        return bool(self.scheme)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def path(self) -> Path:
        """The local path, with `~` expanded."""
        return Path(self.text).expanduser()

    @property
    def hub(self) -> tuple[Address, str] | None:
        """For hf://datasets/REPO[:CONFIG][@REVISION][/PATH], the dataset and PATH, which may be empty."""
        found = _HUB_URL.fullmatch(self.text)
        return (parse_address(found[1]), found[2]) if found else None

    def resolve(self) -> "Location":
        """The one spelling of this place: an absolute path with no links, or a URL with no final slash."""
        return Location(self.text.rstrip("/") if self.remote else str(self.path.resolve()))

    def join(self, other: "PathOrUrl | Location") -> "Location":
        """`other` as seen from this folder. An absolute path or a URL stays as it is."""
        other = Location.of(other)
        if other.remote:
            return other
        if other.text.startswith("~"):
            other = Location(str(other.path))
        if posixpath.isabs(other.text) or self.text == ".":
            return other
        if self.remote:
            return Location(f"{self.scheme}://{posixpath.normpath(posixpath.join(self._rest, other.text))}")
        return Location(posixpath.join(self.text, other.text))

    def relative_to(self, folder: "Location") -> str:
        """The way from `folder` to here, both resolved. From another kind of storage, the whole location."""
        if self.scheme != folder.scheme:
            return self.text
        return posixpath.relpath(f"/{self._rest}", f"/{folder._rest}")

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system of this URL, and the path within it."""
        import fsspec

        try:
            # A cached listing would hide what other processes have written since.
            system, path = fsspec.core.url_to_fs(self.text, use_listings_cache=False)
        except ImportError as error:
            if self.scheme.startswith("s3"):
                raise missing_extra(str(self), "s3") from error
            raise OptionError(f"{self}: {error}") from error
        except ValueError as error:
            raise OptionError(
                f"{self}: {error}. Use a local path or a URL such as s3://bucket/path."
            ) from error
        return system, path

    @property
    def _rest(self) -> str:
        return self.text.removeprefix(f"{self.scheme}://")


def without_credentials(text: str) -> str:
    """`text` with no Hub token, and with no user, password or signed query in any of its URLs.

    >>> without_credentials("test=s3://KEY:ab/cd@bucket/part-?.jsonl")
    'test=s3://bucket/part-?.jsonl'
    """
    if "://" not in text:
        return _HUB_TOKEN.sub("TOKEN", text)
    return "::".join(_HUB_TOKEN.sub("TOKEN", _ANY_URL.sub(_public_url, url)) for url in _CHAIN.split(text))


def _public_url(found: re.Match[str]) -> str:
    scheme, rest = found.groups()
    # On the Hub, an @ comes before a revision. Elsewhere it ends USER or USER:SECRET, and a secret may hold
    # a slash. In HOST:PORT/a@b and BUCKET/a:b@c, it is part of a path.
    if scheme not in ("hf://", "file://") and not _CONTAINER.match(found[0]):
        rest = re.sub(r"^([^/@:]*:(?!\d{1,5}/)[^?]*|[^/]*)@", "", rest)
    # Outside HTTP, a lone question mark is a glob.
    return scheme + re.sub(r"[?#].*" if scheme.startswith("http") else r"\?[\w-]+=.*", "", rest)


def scrub_text(text: str) -> str:
    """`text` for publishing: no credentials, and only the last part of a path outside the working folder."""
    if "://" in text and len(chain := _CHAIN.split(text)) > 1:
        return "::".join(map(scrub_text, chain))
    if found := _OUTSIDE_PATH.fullmatch(text):
        text = (found[1] or "") + (found[2].rstrip("/").rpartition("/")[2].strip("~") or ".")
    return without_credentials(re.sub(r"\bfile://\S*/", "", text))


def scrub_sentence(text: str) -> str:
    """A message for publishing, less the folders of each absolute path in it."""
    return without_credentials(_FOLDERS_IN_TEXT.sub("", text))


def scrub(value: Any) -> Any:
    """A JSON value with `scrub_text` applied throughout, except to what is known to be no path."""
    if isinstance(value, dict):
        return {scrub_text(key): _scrub_entry(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item) for item in value]
    return scrub_text(value) if isinstance(value, str) else value


def _scrub_entry(key: str, value: Any) -> Any:
    if key in _VALUE_OPTIONS:
        return _scrub_values(value)
    return value if _is_text(key, value) else scrub(value)


def _scrub_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {_scrub_values(key): _scrub_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrub_values(item) for item in value]
    if not isinstance(value, str):
        return value
    # In SQL and JSON a URL ends at its closing quote, which must outlive the URL's query.
    return "".join(map(without_credentials, re.split(r"""(['"](?=[\s,:)\]}]|$))""", value)))


def _is_text(option: str, value: Any) -> bool:
    return option in _TEXT_OPTIONS or (option == "chat_template" and bool(re.search(r"\{[{%]", str(value))))
