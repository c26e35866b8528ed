"""Configs that differ from the user's in their weights: those of a sweep's runs, and the proposal."""

from collections.abc import Callable, Mapping
from math import ceil
from typing import Any

from mixprep.mixing.config.keys import AMOUNTS, MixConfig, show
from mixprep.mixing.config.node import key_of
from mixprep.mixing.config.paths import beside, exists, is_hub_id, split_prefix
from mixprep.records import Json
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, without_credentials
from mixprep.sweeping.record import SweptSource

_PATH_KEYS = (
    "sources",
    "path",
    "tokenizer",
    "chat_template",
    "map",
    "tools",
    "dataset_info",
    "decontaminate",
    "after",
)


def without_amounts(written: Json, config: MixConfig) -> Json:
    """The config less all that decides how much its main sources give. Each source gets its name."""
    entries = []
    for entry, source in zip(written["sources"], config.sources, strict=True):
        if source.replay is None:
            entry = _without(entry, *AMOUNTS, "alpha")
            if (source.epochs or 0) > source.max_epochs:
                entry["max_epochs"] = show(source.epochs or 0)
        entries.append({"name": source.name} | entry)
    rest: Json = _without(written, "sources", "total", "stages", "alpha") | {"unit": config.unit}
    if expect := _without({key_of(key): value for key, value in rest.pop("expect", {}).items()}, "identity"):
        rest["expect"] = expect
    return rest | {"sources": entries}


def for_runs(written: Json, config: MixConfig) -> Json:
    """What the configs of all runs share. `expect` and `test_split_size` are about the real mixture."""
    bare, entries = without_amounts(written, config), []
    for entry, source in zip(bare["sources"], config.sources, strict=True):
        if source.replay is None:
            # The weights are within the caps, but a source that is cut to whole rows may need a bit more.
            entry = entry | {"max_epochs": ceil(max(source.max_epochs, source.epochs or 0)) + 1}
        entries.append(_without(entry, "expect"))
    return _without(bare, "expect", "test_split_size") | {"sources": entries, "materialize": False}


def with_holdout(written: Json, config: MixConfig, shares: Mapping[str, float]) -> Json:
    entries = [
        _without(entry, "holdout_rows") | {"holdout": shares[source.name]} if source.name in shares else entry
        for entry, source in zip(written["sources"], config.sources, strict=True)
    ]
    return written | {"sources": entries}


def with_stage(
    bare: Json, sources: Mapping[str, SweptSource], weights: Mapping[str, float], total: int
) -> Json:
    """`bare`, with one stage of these weights. Only a stage can weigh the sources of an expanded entry."""
    swept = {source.entry for source in sources.values()}
    idle = [
        entry["name"] for entry in bare["sources"] if "replay" not in entry and entry["name"] not in swept
    ]
    return bare | {"stages": [{"total": total, "weights": {**weights, **dict.fromkeys(idle, 0)}}]}


def with_weights(
    bare: Json, sources: Mapping[str, SweptSource], weights: Mapping[str, float], total: int
) -> Json:
    """As `with_stage`, but as a person would write it: each weight in its source, if it can stand there."""
    if any(name != source.entry for name, source in sources.items()):
        return with_stage(bare, sources, weights, total)
    entries = [
        entry if "replay" in entry else entry | {"weight": weights.get(entry["name"], 0)}
        for entry in bare["sources"]
    ]
    return _without(bare, "sources") | {"total": total, "sources": entries}


def _without(keys: Json, *names: str) -> Json:
    return {key: value for key, value in keys.items() if key not in names}


def moved(config: Json, old: Folder, new: Folder) -> Json:
    """The config for a file in the folder `new`, whose paths started in `old`."""
    if old == new:
        return config
    return dict(_with_paths(config, "", lambda path, key: _moved_path(path, key, old.location, new)))


def without_secrets(config: Json) -> Json:
    return dict(_with_paths(config, "", lambda path, _: without_credentials(path)))


def _with_paths(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    """`change` gets each path, with the key that it stands under."""
    if isinstance(value, list):
        return [_with_paths(item, key, change) for item in value]
    if isinstance(value, dict):
        return {
            name: _with_paths(item, key_of(name), change) if key_of(name) in _PATH_KEYS else item
            for name, item in value.items()
        }
    return change(value, key) if isinstance(value, str) else value


def _moved_path(text: str, key: str, base: str, new: Folder) -> str:
    prefix, path = split_prefix(base, text) if key == "path" else ("", text)
    if Location.of(path).remote or path.startswith(("/", "~")):
        return text
    if key in ("tokenizer", "chat_template", "tools"):
        # These may also be a name, or the thing itself.
        is_file = path.startswith(".") or (len(path) < 250 and exists(beside(base, path)))
    else:
        is_file = not is_hub_id(base, path)
    if not is_file:
        return text
    way = Location(beside(base, path)).relative_to(new.place)
    # With ./ in front, it is never taken for a name on the Hub.
    return prefix + (way if way.startswith((".", "/")) or Location(way).remote else f"./{way}")
