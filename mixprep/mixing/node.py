"""A value of a config together with its place, so that every error can name both."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NoReturn

from mixprep.errors import OptionError, suggest

_SUFFIXES: dict[str, Fraction | int] = {
    "T": 10**12,
    "B": 10**9,
    "G": 10**9,
    "M": 10**6,
    "K": 10**3,
    "%": Fraction(1, 100),
    "": 1,
}
_NUMBER = re.compile(
    r"([-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3}){2,}|\d+(?:_\d+)*)\.?\d*|\.\d+)(?:E[-+]?\d{1,2})?)\s*([TBGMK%]?)"
)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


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
        return replace(self, value=value)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def fail(self, problem: str) -> NoReturn:
        raise OptionError(": ".join(filter(None, [self.place, self.key, problem])))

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
            key = written.strip().lower().replace("-", "_")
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
        found = len(self.word()) < 100 and _NUMBER.fullmatch(self.word().upper())
        if not found:
            self.refuse("a number, such as 0.3, 30%, 10_000, 1e6 or 2M")
        return Fraction(re.sub("[_,]", "", found[1])) * _SUFFIXES[found[2]]

    def whole(self) -> int:
        if self.number().denominator != 1:
            self.refuse("a whole number")
        return int(self.number())
