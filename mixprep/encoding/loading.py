"""Finds a tokenizer's files and describes it, from the cache if they have been seen before."""

import sys
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import lru_cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import MANIFEST
from mixprep.encoding.spec import TokenizerRequest, TokenizerSpec
from mixprep.errors import OptionError
from mixprep.records import digest
from mixprep.running.tasks import command_key
from mixprep.storage.cache import cache_home
from mixprep.storage.checksums import sha256_of
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location
from mixprep.version import __version__

_FILES = [
    *("*token*.json", "config.json", "*vocab*", "merges.txt", "tekken.json", "*.model", "*.model.v*"),
    *("*.tiktoken", "*.spm", "*.codes", "chat_template.*", "additional_chat_templates/*"),
]
_REVISION = 5
"""Raise it when `describe` gives another result for the same files."""


def stored_tokenizer(dataset: Dataset) -> Any | None:
    """A `tokenizers.Tokenizer`, or None if the dataset has no tokenizer.json."""
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(data) if (data := dataset.tokenizer_json()) else None


def load_tokenizer(
    name: str,
    *,
    trust_remote_code: bool = False,
    pad_token: str | None = None,
    chat_template: str | None = None,
    fix_mistral_regex: bool = False,
) -> TokenizerSpec:
    """The tokenizer that AutoTokenizer loads for a Hub name, NAME@REVISION, a folder or a prepared dataset.

    `chat_template` is the text of a template to use in place of the tokenizer's, or empty for none.
    While the files stay as they are, calling again gives the same object at once.
    """
    folder, repository = _locate(name, trust_remote_code)
    request = TokenizerRequest(name, str(folder), repository, pad_token, trust_remote_code, fix_mistral_regex)
    stamps = tuple(_stamp(path) for path in _files_in(folder, [*_FILES, "*.py"]).values())
    return _with_template(request, stamps, chat_template)


def _stamp(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=16)
def _with_template(request: TokenizerRequest, stamps: object, template: str | None) -> TokenizerSpec:
    spec = _load(request, stamps)
    return spec if template is None else spec.with_template(template)


@lru_cache(maxsize=4)
def _load(request: TokenizerRequest, stamps: object) -> TokenizerSpec:
    """`stamps` changes with the files, and serves only to tell calls apart."""
    if request.trust_remote_code:
        # Remote code can come from other repositories, so its files don't show whether it has changed.
        return _describe(request)
    cache, entry = Folder.at(cache_home() / "tokenizers"), _cache_entry(request)
    with suppress(msgspec.DecodeError, OSError):
        spec = msgspec.msgpack.decode(cache.read(entry) or b"", type=TokenizerSpec)
        return replace(spec, info=replace(spec.info, name=request.name))
    if "transformers" in sys.modules:
        spec = _describe(request)
    else:
        # In a process of its own, transformers gives its memory back, and can be kept from importing torch.
        from mixprep.running.pool import call_apart

        spec = call_apart(_describe, (request,), without="torch")
    with suppress(OSError):
        cache.write(entry, [msgspec.msgpack.encode(spec)])
    return spec


def _describe(request: TokenizerRequest) -> TokenizerSpec:
    from mixprep.encoding.hf_tokenizer import describe

    return describe(request)


def _files_in(folder: Path, patterns: list[str]) -> dict[str, Path]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    named = {path.relative_to(folder).as_posix(): path for path in sorted(paths) if path.is_file()}
    return {name: path for name, path in named.items() if any(fnmatch(name, pattern) for pattern in patterns)}


def _cache_entry(request: TokenizerRequest) -> str:
    hashes = {name: sha256_of(path) for name, path in _files_in(Path(request.folder), _FILES).items()}
    versions = [_REVISION, __version__, version("transformers"), version("tokenizers")]
    # With mistral-common, transformers reads a tekken.json in place of the tokenizer.json.
    reads_tekken = "tekken.json" in hashes and find_spec("mistral_common") is not None
    choices = [request.repository, request.pad_token, request.fix_mistral_regex, reads_tekken]
    return f"{digest([hashes, choices, versions])}.msgpack"


def _locate(name: str, trust_remote_code: bool) -> tuple[Path, str | None]:
    """The tokenizer's folder, and its repository if it is on the Hub."""
    path = Location.of(name).path
    if not name.strip():
        raise OptionError("no tokenizer is given. Name one on the Hub, or give its folder.")
    if path.is_dir():
        return (path / "tokenizer" if (path / MANIFEST).exists() else path), None
    if (
        path.exists()
        or name.startswith(("/", ".", "~"))
        or name.count("/") > 1 + name.partition("@")[2].count("/")
    ):
        raise OptionError(
            f"tokenizer {name} is not a folder. Give the folder that holds tokenizer_config.json."
        )
    return _download(name, trust_remote_code, command_key()), name.partition("@")[0]


@lru_cache(maxsize=16)
def _download(name: str, trust_remote_code: bool, command: object) -> Path:
    """A command asks the Hub once, so that all its sources get the same revision."""
    repository, _, revision = name.partition("@")
    try:
        return _snapshot(repository, revision or None, [*_FILES, "*.py"] if trust_remote_code else _FILES)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        doubtful = "the name and the revision" if revision else "the name"
        raise OptionError(
            f"tokenizer {name} is no folder here, and can't be fetched from the Hub ({cause}). "
            f"Check {doubtful}; for a gated model, run `hf auth login`."
        ) from error


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from tqdm import tqdm

    class NoBar(tqdm):  # type: ignore[misc]
        """The client would draw a bar at every call, even for files that it has cached."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    snapshot = partial(snapshot_download, repository, allow_patterns=patterns, tqdm_class=NoBar)
    try:
        return Path(snapshot(revision=revision))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(answer, HfHubHTTPError) or answer.response.status_code != 404:
            raise
    # A mirror may name another commit than the one whose files it holds. AutoTokenizer works there, since
    # it takes the commit from this file. With no network, asking first would retry for 23 s.
    try:
        config = hf_hub_download(repository, "tokenizer_config.json", revision=revision, tqdm_class=NoBar)
    except LocalEntryNotFoundError:
        # Its text blames the connection, though the server has answered.
        raise answer from None
    return Path(snapshot(revision=Path(config).parent.name))
