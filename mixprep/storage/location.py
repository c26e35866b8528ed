"""Paths, URLs and names on the Hub, and how to print them without credentials."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mixprep.errors import OptionError, missing_extra

PathOrUrl = str | os.PathLike[str]

DEFAULT = "default"
URL = "hf://datasets/"

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
# The default config lies at the top of a repository, and each other in a folder of its name.
_TAKEN = {"data", "index", "tokenizer", "visuals"}

_LOCAL_PATH = re.compile(r"([\w.]+=)?((?:/|~[\w.-]*/|file://|(?:\./)*\.\./).*)", re.DOTALL)
_URL = re.compile(r"(\b[a-z][a-z0-9+]*://)(\S+)", re.IGNORECASE)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
# Text that goes into the rows. It may start with a slash, and still be no path.
_TEXT_OPTIONS = {"query_format", "truncate_text", "pad_token", "delimiter"}


def is_url(location: PathOrUrl) -> bool:
    scheme, found, _ = str(location).partition("://")
    return bool(found) and scheme.isalnum() and scheme != "file"


def local_path(location: PathOrUrl) -> Path:
    return Path(str(location).removeprefix("file://")).expanduser()


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it."""
    import fsspec

    try:
        # A cached listing would hide what other processes have written since.
        system, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise (
            missing_extra(url, "s3") if url.startswith("s3") else OptionError(f"{url}: {error}")
        ) from error
    except ValueError as error:
        raise OptionError(f"{url}: {error}. Use a local path or a URL such as s3://bucket/path.") from error
    return system, path


_ADDRESS = re.compile(rf"({_WORD}(?:/{_WORD})?)(?::([^@]+))?(?:@(.+))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    repo: str
    config: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        config = f":{self.config}" if self.config not in (None, DEFAULT) else ""
        return self.repo + config + (f"@{self.revision}" if self.revision else "")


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
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", config or "", re.ASCII) or config in _TAKEN:
        raise OptionError(
            f"{config!r} can't name a config. Use letters, digits, dashes and underscores, "
            f"and none of: {', '.join(sorted(_TAKEN))}."
        )
    return f"{config}/"


def _scrub_url(found: re.Match[str]) -> str:
    scheme, rest = found.groups()
    if scheme == "file://":
        return rest.rpartition("/")[2]
    # A secret key may hold a slash. On the Hub, an @ comes before a revision.
    rest = rest if scheme == "hf://" else re.sub(r"^([^/@]*:[^?]*|[^/]*)@", "", rest)
    return scheme + re.sub(r"[?#].*" if scheme.startswith("http") else r"\?[\w-]+=.*", "", rest)


def scrub_text(text: str) -> str:
    """A path from outside the working folder keeps its last part. A URL loses its user and its query."""
    if "://" in text and len(chain := re.split(r"::(?=[/~]|\w+://)", text)) > 1:
        # fsspec's way to open one file system through another.
        return "::".join(map(scrub_text, chain))
    if found := _LOCAL_PATH.fullmatch(text):
        text = (found[1] or "") + (found[2].rstrip("/").rpartition("/")[2].strip("~") or ".")
    return _TOKEN.sub("TOKEN", _URL.sub(_scrub_url, text))


def scrub(value: Any) -> Any:
    """A JSON value with `scrub_text` applied throughout."""
    if isinstance(value, dict):
        return {scrub_text(key): item if key in _TEXT_OPTIONS else scrub(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item) for item in value]
    return scrub_text(value) if isinstance(value, str) else value
