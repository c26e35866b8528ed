"""Nodes as the fields of option dataclasses, by their annotations."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from fractions import Fraction
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from mixprep.errors import OptionError, suggest
from mixprep.mixing.node import Node

T = TypeVar("T")


def field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def build(kind: type[T], node: Node, entries: Mapping[str, Node], **ready: Any) -> T:
    """A dataclass from the entries that are its fields. Its own checks are reported at the right place."""
    hints, names = get_type_hints(kind), [name for name in field_names(kind) if name not in ready]
    values = {name: convert(entries[name], hints[name]) for name in names if name in entries} | ready
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is MISSING and field.default_factory is MISSING:
            node.fail(f"the key {field.name!r} is missing.")
    try:
        return kind(**values)
    except OptionError as error:
        # Such messages start with the option's name.
        entries.get(str(error).split()[0], node).fail(str(error))


def convert(node: Node, kind: Any) -> Any:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if origin in (Union, UnionType):
        # Of two types, the first is a number and the second a word.
        return convert(node, parts[-1] if node.word().isalpha() else parts[0])
    if origin is Literal:
        return _choice(node, parts)
    if origin is dict:
        return {key: convert(item, parts[1]) for key, item in node.mapping().items()}
    if origin is tuple:
        if parts[0] is str and isinstance(node.value, dict):
            return tuple(f"{key}={_as_flag_value(item)}" for key, item in node.mapping().items())
        return tuple(convert(item, parts[0]) for item in node.items())
    if isinstance(kind, type) and is_dataclass(kind):
        return build(kind, node, node.entries(field_names(kind)))
    return _scalar(node, kind)


def _as_flag_value(node: Node) -> str:
    return node.value if isinstance(node.value, str) else json.dumps(node.plain())


def _choice(node: Node, choices: list[str]) -> str:
    spellings = {choice.replace("-", "_"): choice for choice in choices}
    if (word := node.word().replace("-", "_")) not in spellings:
        node.fail(f"it can't be {node.plain()!r}. {suggest(node.word(), choices)}")
    return spellings[word]


def _scalar(node: Node, kind: Any) -> Any:
    if kind is Fraction:
        if node.number() < 0:
            node.refuse("0 or more")
        return node.number()
    if kind is float:
        return float(node.number())
    if kind is Any:
        if isinstance(node.value, dict | list):
            node.refuse("text, a number, true, false or null")
        return node.value
    return {bool: node.flag, int: node.whole, str: node.text}[kind]()
