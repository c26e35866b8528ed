"""Taking local paths and credentials out of what is uploaded."""

import json
import re
from dataclasses import replace
from typing import Any

import msgspec

from mixprep.store.manifest import Manifest
from mixprep.store.mixture import read_record

_LOCAL_PATH = re.compile(r"([\w.]+=)?((?:/|~[\w.-]*/|file://|(?:\./)*\.\./).*)", re.DOTALL)
_URL = re.compile(r"(\b[a-z][a-z0-9+]*://)(\S+)", re.IGNORECASE)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
# Text that goes into the rows. It may start with a slash, and still be no path.
_TEXT_OPTIONS = {"query_format", "truncate_text", "pad_token", "delimiter"}
_TOKENIZER_CONFIGS = ("tokenizer/tokenizer_config.json", "tokenizer/config.json")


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


def detach(manifest: Manifest) -> Manifest:
    """The manifest with nothing that leads to another folder or holds a credential."""
    mixture = None
    if record := read_record(manifest):
        parts = {
            split: [replace(part, link=replace(part.link, path="sources-not-included")) for part in parts]
            for split, parts in record.parts.items()
        }
        mixture = scrub(msgspec.to_builtins(replace(record, parts=parts)))
    tokenizer = manifest.tokenizer
    return replace(
        manifest,
        request={},
        links=[],
        options=scrub(manifest.options),
        mixture=mixture,
        inputs=[replace(each, name=scrub_text(each.name)) for each in manifest.inputs],
        tokenizer=tokenizer and replace(tokenizer, name=scrub_text(tokenizer.name)),
    )


def scrub_tokenizer_file(name: str, data: bytes) -> bytes:
    """Less the settings in which transformers notes where it loaded from. Tokens such as `/` stay."""
    if name not in _TOKENIZER_CONFIGS:
        return data
    config = json.loads(data)
    kept = {
        key: value
        for key, value in config.items()
        if key not in ("token", "use_auth_token")
        and (key.endswith(("_token", "_tokens", "_decoder", "template")) or scrub(value) == value)
    }
    return data if kept == config else json.dumps(kept, indent=2, ensure_ascii=False).encode() + b"\n"
