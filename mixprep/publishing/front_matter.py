"""Putting one config's part into a card, and keeping everything else in it."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import yaml

from mixprep.errors import DataError
from mixprep.storage.location import DEFAULT

Metadata = dict[str, Any]

_FRONT = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$\n?", re.DOTALL | re.MULTILINE)
_SIZES = ["1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T"]


@dataclass(frozen=True)
class Section:
    """What a card says about one config."""

    config: str
    text: str
    patterns: dict[str, str]
    """Of each split's files."""
    rows: dict[str, int]
    sizes: dict[str, int]
    features: list[Metadata] | None
    sources: list[str]
    license: str | None


def split_card(card: str) -> tuple[Metadata, str]:
    """The metadata, and the text after it."""
    if not (found := _FRONT.match(card)):
        return {}, card
    try:
        metadata = yaml.safe_load(found[1]) or {}
        if not isinstance(metadata, dict):
            raise yaml.YAMLError("it is not a mapping")
    except yaml.YAMLError as error:
        raise DataError(f"the metadata of the repository's README.md is broken: {error}\nMend it.") from error
    return metadata, card[found.end() :]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _name(entry: Any) -> Any:
    return entry.get("config_name", DEFAULT) if isinstance(entry, dict) else None


def _put(entries: Any, entry: Metadata) -> list[Any]:
    return list(({_name(old): old for old in _listed(entries)} | {_name(entry): entry}).values())


def config_names(card: str) -> list[str]:
    return [_name(config) for config in _listed(split_card(card)[0].get("configs"))]


def would_load(card: str, name: str, *, except_config: str | None = None) -> bool:
    """Whether `datasets` might take the file `name` for data. With no `configs`, it guesses."""
    listed = _listed(split_card(card)[0].get("configs"))
    configs = [config for config in listed if _name(config) != except_config]
    if not listed or not all(
        isinstance(c, dict) and "data_files" in c and "data_dir" not in c for c in configs
    ):
        return True
    entries = [entry for config in configs for entry in _listed(config["data_files"])]
    patterns = [
        p for entry in entries for p in _listed(entry.get("path") if isinstance(entry, dict) else entry)
    ]
    return any(fnmatchcase(name, str(pattern).removeprefix("./").replace("**/", "*")) for pattern in patterns)


def _size_category(rows: int) -> str:
    step = len(str(rows)) - 4
    if step < 0:
        return "n<1K"
    return f"{_SIZES[step]}<n<{_SIZES[step + 1]}" if step + 1 < len(_SIZES) else "n>1T"


def _merge_metadata(old: Metadata, section: Section) -> Metadata:
    files = [{"split": split, "path": pattern} for split, pattern in section.patterns.items()]
    before: Metadata = next((c for c in _listed(old.get("configs")) if _name(c) == section.config), {})
    chosen = {"default": True} if before.get("default") else {}
    configs = _put(old.get("configs"), {"config_name": section.config, "data_files": files, **chosen})
    if len(configs) == 2 and not before and DEFAULT not in map(_name, configs):
        # `load_dataset` needed no name for a lone config, and must still find it without one.
        configs[0] = configs[0] | {"default": True}
    splits = [
        {"name": name, "num_bytes": section.sizes.get(name, 0), "num_examples": rows}
        for name, rows in section.rows.items()
    ]
    features = {"features": section.features} if section.features else {}
    infos = _put(old.get("dataset_info"), {"config_name": section.config, **features, "splits": splits})
    rows = sum(split.get("num_examples", 0) for info in infos for split in _listed(info.get("splits")))
    new = old | ({"license": section.license} if section.license else {})
    for key, values in (("tags", ["mixprep"]), ("source_datasets", section.sources)):
        if values:
            new[key] = list(dict.fromkeys([*_listed(old.get(key)), *values]))
    return new | {"size_categories": [_size_category(rows)], "configs": configs, "dataset_info": infos}


def _merge_text(body: str, section: Section) -> str:
    begin, end = (f"<!-- mixprep:{mark} {section.config} -->" for mark in ("begin", "end"))
    note = "<!-- Each push writes this block again. Text outside it is kept. -->"
    # Users' text can't forge a mark.
    block = f"{begin}\n{note}\n\n{section.text.replace('<!-- mixprep:', '<!-- mixprep :').strip()}\n\n{end}"
    before, found, rest = body.partition(begin)
    if not found:
        return f"{body}\n{block}\n"
    if end not in rest:
        raise DataError(
            f"the repository's README.md has {begin} but no {end}. Put it back where the block ends."
        )
    return before + block + rest.partition(end)[2]


def merge_card(card: str, section: Section) -> str:
    """`card` with the section's metadata, and its text between the marks of its config."""
    old, old_body = split_card(card)
    new, body = _merge_metadata(old, section), _merge_text(old_body, section)
    # A source that only the block's earlier version linked to is a source no more.
    sources = _listed(new.get("source_datasets"))
    if gone := [name for name in sources if f"/{name})" in old_body and f"/{name})" not in body]:
        new["source_datasets"] = [name for name in sources if name not in gone]
    if new == old:
        return card.removesuffix(old_body) + body
    return f"---\n{yaml.safe_dump(new, sort_keys=False, allow_unicode=True)}---\n{body}"
