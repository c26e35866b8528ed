"""The commands and the config that build a dataset again."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import yaml

from mixprep.hub.address import URL
from mixprep.hub.pushed import MIXTURE, REBUILD
from mixprep.indexing.options import IndexOptions
from mixprep.indexing.stored import Index
from mixprep.store.manifest import Input, Manifest
from mixprep.tokenizing.options import TokenizeOptions

_OUT = "prepared"


def hub_commits(inputs: Iterable[Input]) -> dict[str, str]:
    """The commit that was read of each Hub dataset."""
    return {
        "/".join(each.name.removeprefix(URL).split("/")[:2]): each.revision
        for each in inputs
        if each.revision and each.name.startswith(URL)
    }


def _pin(entry: str, commits: Mapping[str, str]) -> str:
    found = re.fullmatch(r"((?:[\w.]+=)?([\w.-]+/[\w.-]+)(?::[^@]+)?)(?:@.+)?", entry)
    return f"{found[1]}@{commits[found[2]]}" if found and found[2] in commits else entry


def _flags(kind: Any, values: Mapping[str, Any]) -> list[str]:
    """Those of the options in `values` that differ from the defaults."""
    words = []
    for field in fields(kind):
        value, flag = values.get(field.name), "--" + field.name.replace("_", "-")
        if value is None or value == [] or value == field.default:
            continue
        if isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        elif str(value).startswith("-"):
            words.append(f"{flag}={value}")
        else:
            words += [flag] if value is True else [flag, str(value)]
    return words


def rebuild_files(manifest: Manifest, indexes: Sequence[Index]) -> dict[str, str]:
    """A script, and a mixture's config. Hub inputs are pinned to the commits that were read."""
    files, options = {}, manifest.options
    if manifest.command == "mix":
        files[MIXTURE] = yaml.safe_dump(options, sort_keys=False, allow_unicode=True)
        commands = [["mix", MIXTURE, "--out", _OUT]]
    else:
        inputs = [_pin(entry, hub_commits(manifest.inputs)) for entry in options.get("inputs", [])]
        commands = [["tokenize", *inputs, "--out", _OUT, *_flags(TokenizeOptions, options)]]
    for index in indexes:
        flags = _flags(IndexOptions, index.record.options | {"name": index.name})
        # A mixture's config may have made another index of that name.
        commands.append(["index", _OUT, *flags, *(["--overwrite"] if options.get("index") else [])])
    return files | {REBUILD: "".join(shlex.join(["mixprep", *command]) + "\n" for command in commands)}
