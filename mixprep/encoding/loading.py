"""Finds a tokenizer's files and describes it, from the cache if they have been seen before."""

import sys
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import MANIFEST
from mixprep.dataset.shards import sha256_of
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.hashing import digest
from mixprep.running.pool import call_apart
from mixprep.storage.cache import cache_home
from mixprep.storage.folder import Folder
from mixprep.storage.location import local_path
from mixprep.version import __version__

_FILES = [
    *("*token*.json", "config.json", "*vocab*", "merges.txt", "tekken.json", "*.model", "*.model.v*"),
    *("*.tiktoken", "*.spm", "*.codes", "chat_template.*", "additional_chat_templates/*"),
]


def stored_tokenizer(dataset: Dataset) -> Any | None:
    """A `tokenizers.Tokenizer`, or None if the dataset has no tokenizer.json."""
    from tokenizers import Tokenizer

    path = dataset.root / "tokenizer" / "tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.is_file() else None


def load_tokenizer(
    name: str,
    *,
    trust_remote_code: bool = False,
    pad_token: str | None = None,
    chat_template: str | None = None,
) -> TokenizerSpec:
    """`chat_template` is the text of a template to use in place of the tokenizer's, or empty for none."""
    folder = _locate(name, trust_remote_code)
    cache, entry = Folder.at(cache_home() / "tokenizers"), _cache_entry(folder, pad_token)
    spec = None
    # Remote code can come from other repositories, so its files don't show whether it has changed.
    if not trust_remote_code:
        with suppress(msgspec.DecodeError, OSError):
            spec = msgspec.msgpack.decode(cache.read(entry) or b"", type=TokenizerSpec)
    if spec is None:
        # In a process of its own, transformers gives its memory back, and can be kept from importing torch.
        arguments = (folder, name, pad_token, trust_remote_code)
        spec = (
            _describe(*arguments)
            if "transformers" in sys.modules or trust_remote_code
            else call_apart(_describe, arguments, without="torch")
        )
        if not trust_remote_code:
            with suppress(OSError):
                cache.write(entry, [msgspec.msgpack.encode(spec)])
    spec = replace(spec, info=replace(spec.info, name=name))
    return spec if chat_template is None else spec.with_template(chat_template)


def _describe(*arguments: Any) -> TokenizerSpec:
    from mixprep.encoding.hf_tokenizer import describe

    return describe(*arguments)


def _cache_entry(folder: Path, pad_token: str | None) -> str:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    names = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    hashes = {name: sha256_of(path) for name, path in names.items() if any(fnmatch(name, p) for p in _FILES)}
    versions = [__version__, version("transformers"), version("tokenizers")]
    return f"{digest([hashes, pad_token, versions])}.msgpack"


def _locate(name: str, trust_remote_code: bool) -> Path:
    path = local_path(name)
    if not name.strip():
        raise OptionError("no tokenizer is given. Name one on the Hub, or give its folder.")
    if path.is_dir():
        return path / "tokenizer" if (path / MANIFEST).exists() else path
    if (
        path.exists()
        or name.startswith(("/", ".", "~"))
        or name.count("/") > 1 + name.partition("@")[2].count("/")
    ):
        raise OptionError(
            f"tokenizer {name} is not a folder. Give the folder that holds tokenizer_config.json."
        )

    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    patterns = [*_FILES, "*.py"] if trust_remote_code else _FILES
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise OptionError(
            f"tokenizer {name} is no folder here, and can't be fetched from the Hub ({cause}). "
            "Check the name; for a gated model, run `hf auth login`."
        ) from error
