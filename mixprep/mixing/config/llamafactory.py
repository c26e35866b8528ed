"""Sources that are named in a LLaMA-Factory `dataset_info.json`."""

import posixpath
from collections.abc import Mapping
from typing import Any

from mixprep.errors import suggest
from mixprep.mixing.config.document import read_document
from mixprep.mixing.config.node import Node
from mixprep.mixing.config.paths import beside
from mixprep.mixing.options import MixOptions
from mixprep.storage.location import URL

INFO_FILE = "dataset_info.json"

# LLaMA-Factory's names, and mixprep's for the same things.
_ROLES = {"prompt": "instruction", "query": "input", "response": "output"}
_ROLES |= {role: role for role in ("history", "system", "tools", "messages", "chosen", "rejected")}
_ROLES |= {role: role for role in ("images", "audios", "videos")}
_ROLES |= {"kto_tag": "label"}
# What LLaMA-Factory reads of an entry that has no `columns`, by its `formatting`.
_USUAL_COLUMNS = {
    "alpaca": ["instruction", "input", "output"],
    "sharegpt": ["conversations"],
    "openai": ["conversations", "messages"],
}
_MESSAGE_KEYS = {"role_tag": "role", "content_tag": "content"}
_SPEAKERS = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system"}
_SPEAKERS |= {"observation_tag": "tool", "function_tag": "function_call"}


class DatasetInfos:
    """Reads each file once, however many sources name it."""

    def __init__(self, base: str, options: MixOptions) -> None:
        self.base, self.options = base, options
        self.files: dict[str, dict[str, Node]] = {}

    def keys_of(self, source: Node, own: Mapping[str, Node]) -> dict[str, Node]:
        """The keys that a source gets from its entry."""
        if "name" not in own:
            source.fail("with dataset_info, give the name of one of its entries.")
        file, name = own["dataset_info"].text(), own["name"].text()
        if not file.endswith(".json"):
            file = posixpath.join(file, INFO_FILE)
        if file not in self.files:
            self.files[file] = read_document(beside(self.base, file), self.options).mapping()
        if name not in self.files[file]:
            own["name"].fail(f"{file} has no entry {name!r}. {suggest(name, self.files[file])}")
        entry = self.files[file][name]
        keys: dict[str, Any] = _location(entry, posixpath.dirname(file)) | {"carry": {}}
        keys["num_samples"] = entry.entries().get("num_samples")
        if "tokenizer" in own:
            keys |= _recipe(entry, own["recipe"].word() if "recipe" in own else None)
        return entry.wrap(keys).entries()


def _location(entry: Node, folder: str) -> dict[str, Any]:
    keys = entry.entries()
    if "hf_hub_url" in keys and "folder" in keys:
        path = f"{URL}{keys['hf_hub_url'].text()}/{keys['folder'].text()}"
        return {"path": path, "split": keys.get("split")}
    if "hf_hub_url" in keys:
        return {"path": keys["hf_hub_url"], "config": keys.get("subset"), "split": keys.get("split")}
    if "file_name" not in keys:
        entry.fail("mixprep reads entries with file_name or hf_hub_url. Download the data and name its file.")
    # LLaMA-Factory trains on every file of a folder, even one with `test` in its name.
    return {"path": "train=" + beside(folder or ".", keys["file_name"].text())}


def _recipe(entry: Node, chosen: str | None) -> dict[str, Any]:
    keys = entry.entries()
    formatting = keys["formatting"].word() if "formatting" in keys else "alpaca"
    if formatting not in _USUAL_COLUMNS:
        keys["formatting"].refuse("alpaca, sharegpt or openai")
    columns = keys["columns"].entries(_ROLES) if "columns" in keys else {}
    only_columns = [column.text() for column in columns.values()] or _USUAL_COLUMNS[formatting]
    if "ranking" in keys and keys["ranking"].flag():
        recipe, only_columns = "preference", list(dict.fromkeys([*only_columns, "chosen", "rejected"]))
    elif "kto_tag" in columns:
        recipe = "unpaired"
    else:
        # An entry that names only a prompt is one for pre-training.
        recipe = "text" if set(columns) == {"prompt"} else "chat"
    if recipe == "text" and chosen:
        # The source says that it has answers, so the entry can't have named all of its columns.
        only_columns = []
    recipe = chosen or recipe
    if recipe != "unpaired" and "kto_tag" in columns:
        columns["kto_tag"].fail(f"recipe {recipe} would train on the answers marked bad. Remove `recipe`.")
    if recipe == "text":
        return {"recipe": recipe, "columns": {"text": columns.get("prompt", "instruction")}}
    tags = keys["tags"].entries([*_MESSAGE_KEYS, *_SPEAKERS]) if "tags" in keys else {}
    return {
        "recipe": recipe,
        "columns": {_ROLES[key]: column for key, column in columns.items()},
        "only_columns": only_columns,
        "message_keys": {ours: tags[tag] for tag, ours in _MESSAGE_KEYS.items() if tag in tags},
        "role_names": {ours: tags[tag] for tag, ours in _SPEAKERS.items() if tag in tags},
    }
