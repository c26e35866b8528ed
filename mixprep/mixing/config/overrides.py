"""`--set KEY=VALUE`: changes to a config before it is checked, as if they had been typed into the file."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mixprep.errors import OptionError, suggest
from mixprep.mixing.config.document import parse_document, plain_scalar
from mixprep.mixing.config.keys import AMOUNTS
from mixprep.mixing.config.node import Node, key_of
from mixprep.mixing.config.paths import source_name
from mixprep.mixing.options import MixOptions


def apply_overrides(root: Node, options: MixOptions) -> Node:
    """`root` with each of `options.set` applied in turn.

    A key is a path with dots. An item of a list is named by its position, and a source also by its name:
    `stages.0.total=2B`, `sources.web.weight=0.4`. The value `null` removes a key.
    """
    for text in options.set:
        key, equals, value = text.partition("=")
        steps = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
        if not equals or not all(steps):
            raise OptionError(f"--set has {text!r}. Write KEY=VALUE, such as sources.web.weight=0.4.")
        root = _with_value(root, steps, _parse_value(value.strip(), f"--set {key}", options), within="")
    return root


def _parse_value(text: str, place: str, options: MixOptions) -> Node:
    """Only a list, a mapping or quoted text is read as YAML, so SQL needs no second pair of quotes."""
    if text.startswith(("[", "{", '"', "'")):
        return parse_document(text, place, options)
    return Node(plain_scalar(text), place)


def _with_value(node: Node, steps: Sequence[str], value: Node, within: str) -> Node:
    """A copy of `node` in which `steps` lead to `value`. `within` is the key that holds `node`."""
    if not steps:
        return value
    if isinstance(node.value, list) or within == "sources":
        return _with_item(node, steps, value, within)
    if node.value is not None and not isinstance(node.value, dict):
        value.fail(f"{within} has no keys. Set it as a whole.")

    children = dict(node.value or {})
    # The keys of `weights` are sources' names, which may hold dots.
    key, rest = (".".join(steps), []) if within == "weights" else (steps[0], list(steps[1:]))
    if within not in ("weights", "where", "rename", "carry"):
        key = next((written for written in children if key_of(written) == key_of(key)), key)
    if value.value is None and not rest:
        if children.pop(key, None) is None:
            value.fail(f"the config has no {key!r} to remove. {suggest(key, children)}")
        return replace(node, value=children)
    if within == "source" and key_of(key) in AMOUNTS:
        children = {other: item for other, item in children.items() if key_of(other) not in AMOUNTS}
    children[key] = _with_value(children.get(key, Node(None, value.place)), rest, value, key_of(key))
    return replace(node, value=children)


def _with_item(node: Node, steps: Sequence[str], value: Node, within: str) -> Node:
    items = list(node.value) if isinstance(node.value, list) else [] if node.value is None else [node]
    positions = {str(number): number for number in range(len(items))}
    names = list(positions)
    if within == "sources":
        items = [as_source(item) for item in items]
        names = [source_name(item.entries()) for item in items]
        positions |= {name: number for number, name in enumerate(names)}
    # A source's name may hold dots, so the longest match wins.
    length = next((n for n in range(len(steps), 0, -1) if ".".join(steps[:n]) in positions), None)
    if length is None:
        value.fail(f"{within} has no {steps[0]!r}. {suggest(steps[0], names)}")
    number, kind = positions[".".join(steps[:length])], "source" if within == "sources" else "item"
    items[number] = _with_value(items[number], steps[length:], value, kind)
    if items[number].value is None:
        del items[number]
    return replace(node, value=items)


def as_source(node: Node) -> Node:
    """A source may be given by its path alone."""
    return node.wrap({"path": node}) if isinstance(node.value, str) else node
