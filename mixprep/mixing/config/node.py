"""A value of a config together with its place, and its conversion to an option's type."""

import json
import os
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from fractions import Fraction
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from mixprep.errors import OptionError, suggest
from mixprep.findings import Word, about, worded
from mixprep.quantities import COUNTS, parse_quantity

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    value: Any
    """A scalar, a list of nodes, or a dict of them."""
    place: str
    """The file, and the line if there is one."""
    key: str = ""
    """The way to it from the top, such as `sources[1].weight`."""

    def wrap(self, value: Any) -> "Node":
        """Plain Python data as a node at this place. Nodes within it keep their own places."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Mapping):
            value = {str(key): Node(None, self.place).wrap(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            value = [Node(None, self.place).wrap(item) for item in value]
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif hasattr(value, "tolist"):
            # NumPy's numbers and arrays.
            return self.wrap(value.tolist())
        return replace(self, value=value)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def fail(self, *problem: Word) -> NoReturn:
        with about(in_config=True):
            raise OptionError(*(f"{part}: " for part in (self.place, self.key) if part), *problem)

    def refuse(self, wanted: str) -> NoReturn:
        kinds = {dict: "a mapping", list: "a list", type(None): "nothing"}
        self.fail(f"found {kinds.get(type(self.value)) or repr(self.value)[:80]}. Give {wanted}.")

    def _child(self, child: "Node", step: str) -> "Node":
        return child if child.key else replace(child, key=(self.key + step).removeprefix("."))

    def mapping(self) -> dict[str, "Node"]:
        """A mapping whose keys are the user's own words."""
        if not isinstance(self.value, dict):
            self.refuse("a mapping, such as {key: value}")
        return {key: self._child(item, f".{key}") for key, item in self.value.items()}

    def entries(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """A mapping of option names, in any case and with `-` for `_`. A null counts as left out."""
        found: dict[str, Node] = {}
        for written, item in self.mapping().items():
            key = key_of(written)
            if known is not None and key not in known:
                replace(item, key=self.key).fail(f"there is no key {written!r}. {suggest(key, known)}")
            if key in found:
                item.fail(f"{key!r} is given twice. Keep one.")
            found[key] = item
        return {key: item for key, item in found.items() if item.value is not None}

    def items(self) -> list["Node"]:
        """A list. One scalar stands for a list of one."""
        if isinstance(self.value, dict):
            self.refuse("a list, such as [a, b]")
        if not isinstance(self.value, list):
            return [self]
        return [self._child(item, f"[{number}]") for number, item in enumerate(self.value)]

    def text(self) -> str:
        if isinstance(self.value, bool) or not isinstance(self.value, str | int | float):
            self.refuse("text, in quotes if need be")
        return str(self.value)

    def word(self) -> str:
        """A scalar, as it compares with a keyword."""
        text = "" if isinstance(self.value, dict | list) else str(self.value)
        return unicodedata.normalize("NFKC", text).strip().lower()

    def flag(self) -> bool:
        if self.word() not in _FLAGS:
            self.refuse("true or false")
        return _FLAGS[self.word()]

    def number(self) -> Fraction:
        """The exact value of a decimal such as 0.29, 2M, 1e6, 10_000 or 30%."""
        if (found := parse_quantity(self.word(), COUNTS)) is None:
            self.refuse("a number, such as 0.3, 30%, 10_000, 1e6 or 2M")
        return found

    def whole(self) -> int:
        if self.number().denominator != 1:
            self.refuse("a whole number")
        return int(self.number())


def key_of(written: str) -> str:
    """The option that a key names, whatever its case, and with `-` for `_`."""
    return written.strip().lower().replace("-", "_")


def field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


# A config may have thousands of sources.
_type_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def build(kind: type[T], node: Node, entries: Mapping[str, Node], **ready: Any) -> T:
    """A dataclass from the entries that are its fields. Its own checks are reported at the right place."""
    hints, names = _type_hints(kind), [name for name in field_names(kind) if name not in ready]
    values = {name: convert(entries[name], hints[name]) for name in names if name in entries} | ready
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is MISSING and field.default_factory is MISSING:
            node.fail(f"the key {field.name!r} is missing.")
    try:
        return kind(**values)
    except OptionError as error:
        # Most such messages start with the option's name.
        words = error.finding.words
        entries.get(worded(words, in_config=True).split()[0], node).fail(*words)


def convert(node: Node, kind: Any) -> Any:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if origin in (Union, UnionType):
        return convert(node, _alternative(node, parts))
    if origin is Literal:
        return _choice(node, parts)
    if origin is dict:
        return {key: convert(item, parts[1]) for key, item in node.mapping().items()}
    if origin is tuple:
        if parts[0] is str and isinstance(node.value, dict):
            return tuple(f"{key}={_as_flag_value(item)}" for key, item in node.mapping().items())
        return tuple(convert(item, parts[0]) for item in node.items())
    if isinstance(kind, type) and is_dataclass(kind):
        if isinstance(node.value, str) and "path" in field_names(kind):
            node = node.wrap({"path": node})
        return build(kind, node, node.entries(field_names(kind)))
    return _scalar(node, kind)


def _alternative(node: Node, kinds: list[Any]) -> Any:
    """The type of a union that `node` is written as.

    A union lists a flag, a number or text first, and a keyword or a mapping last.
    """
    first, last = kinds[0], kinds[-1]
    if get_origin(last) is dict:
        return last if isinstance(node.value, dict) else first
    if first is bool and node.word() in _FLAGS:
        return first
    return last if node.word().isalpha() else first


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
