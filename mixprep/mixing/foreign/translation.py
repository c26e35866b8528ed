"""What the translations share."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mixprep.mixing.dataset_info import INFO_FILE
from mixprep.mixing.node import Node
from mixprep.mixing.options import MixOptions
from mixprep.mixing.places import beside, default_name, exists
from mixprep.store.folder import is_url

Keys = dict[str, Any]
_CHAT_COLUMNS = ("messages", "conversations", "conversation")


@dataclass
class Translation:
    base: str
    options: MixOptions
    opened: list[dict[str, Node]] = field(default_factory=list)

    def open(self, node: Node) -> dict[str, Node]:
        """A mapping's entries. Those that the caller doesn't pop are reported as not used."""
        self.opened.append(node.entries())
        return self.opened[-1]

    def unused(self) -> list[str]:
        return [node.key for entries in self.opened for node in entries.values()]

    def locate(self, path: str) -> str:
        """`path` as seen from the config. Other tools start theirs in the working folder."""
        if is_url(self.base) or is_url(path) or exists(beside(self.base, path)):
            return path
        for folder in (Path.cwd(), *Path(self.base).resolve().parents):
            # Further up, only a folder of LLaMA-Factory data is sure to be the one that was meant.
            if exists(str(folder / path)) if folder == Path.cwd() else (folder / path / INFO_FILE).is_file():
                return os.path.relpath(folder / path, Path(self.base).resolve())
        return path

    def columns(self, entries: dict[str, Node], key: str) -> Keys:
        """The keys for a list of columns to keep. With a tokenizer, they choose the recipe if they can."""
        if key not in entries:
            return {}
        names = [item.text() for item in entries[key].items()]
        if not self.options.tokenizer:
            return {"keep_columns": entries.pop(key)}
        if "chosen" in names:
            keys: Keys = {"recipe": "preference"}
        elif chats := [name for name in names if name in _CHAT_COLUMNS]:
            keys = self.one_column(chats[0], chats[0])
        elif len(names) == 1:
            keys = self.one_column(names[0], names[0])
        else:
            return {}
        del entries[key]
        return keys

    def one_column(self, column: str, name: str) -> Keys:
        """The keys for a source that gives only `column`, under `name`."""
        if not self.options.tokenizer:
            return {"keep_columns": [column], "rename": {column: name} if column != name else None}
        recipe, role = ("chat", "messages") if name in _CHAT_COLUMNS else ("text", "text")
        return {"recipe": recipe, "columns": {role: column} if column != role else None}


def required(node: Node, entries: dict[str, Node], key: str) -> Node:
    if key not in entries:
        node.fail(f"the key {key!r} is missing.")
    return entries.pop(key)


def split_of(node: Node | None) -> str | None:
    if node is not None and set(node.text()) & set("[+"):
        node.fail("mixprep takes one whole split. Name it alone, and give the source a share.")
    return None if node is None or node.value is None or node.text() == "train" else node.text()


def finish(sources: Sequence[tuple[Node, Keys]]) -> list[Node]:
    """Each source as a node at its old place, less its empty keys, under a name of its own."""
    names = [_short_name(keys["name"]) for _, keys in sources]
    for key in ("config", "split", "position"):
        counts = Counter(names)
        for number, (_, keys) in enumerate(sources):
            detail = number + 1 if key == "position" else keys.get(key)
            if counts[names[number]] > 1 and detail:
                names[number] += f":{detail.text() if isinstance(detail, Node) else detail}"
    return [
        node.wrap(without_nulls(keys | {"name": name}))
        for name, (node, keys) in zip(names, sources, strict=True)
    ]


def without_nulls(keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}


def _short_name(path: str) -> str:
    """A Hub id as it is, and a path by its last part."""
    plain = path.count("/") <= 1 and not path.startswith((".", "/"))
    return path if plain else default_name(path)
