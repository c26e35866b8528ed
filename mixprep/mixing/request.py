"""What a mixture's manifest says about how it was asked for."""

from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from fractions import Fraction
from typing import Any

import msgspec

from mixprep.mixing.accounting import link_path
from mixprep.mixing.config import MixConfig
from mixprep.mixing.loading import Loaded
from mixprep.mixing.origins import Origin, Prepared
from mixprep.store.folder import Folder


def _settings(options: Any, *left_out: str) -> dict[str, Any]:
    """The fields that differ from their defaults, so that a new key leaves old mixtures up to date."""
    given = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in left_out and getattr(options, field.name) != _default(field)
    }
    plain: dict[str, Any] = msgspec.to_builtins(given, enc_hook=_number)
    return plain


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)


def make_request(config: MixConfig, origins: Sequence[Origin], out: Folder) -> dict[str, Any]:
    """All that decides the output. Sources are given by content, so they may move."""
    sources = {}
    for origin in origins:
        settings = _settings(origin.config, "name", "path", "config", "revision", "expect", "tokenize")
        if not config.materialize:
            settings["link"] = link_path(origin.home, out)
        sources[origin.config.name] = settings | {"data": origin.request}
    top = _settings(config, "sources", "tokenizer", "index") | {"seed": config.seed, "unit": config.unit}
    return top | {"sources": sources, "source_order": list(sources)}


def rebuilding_config(loaded: Loaded, origins: Sequence[Origin]) -> dict[str, Any]:
    """The config in mixprep's form, with each Hub source pinned to the commit that was read."""
    commits = {
        origin.config.name: {file.revision for file in origin.files}
        for origin in origins
        if not isinstance(origin, Prepared)
    }
    entries = []
    for source, entry in zip(loaded.config.sources, loaded.written["sources"], strict=True):
        found = list(commits.get(source.name, ()))
        entries.append(entry | {"revision": found[0]} if len(found) == 1 and found[0] else entry)
    return loaded.written | {"sources": entries}
