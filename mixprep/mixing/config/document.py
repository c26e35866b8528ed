"""YAML and JSON files as nodes.

PyYAML parses, but its own loader would retype text (`no`, `020`), let a repeated key win silently,
and put no limit on aliases.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import yaml

from mixprep.errors import DataError, OptionError
from mixprep.inputs.decoding import decode_text
from mixprep.mixing.config.node import Node
from mixprep.mixing.options import MixOptions
from mixprep.storage.location import Location

_BYTES_PER_VALUE = 64
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


def read_document(given: str, options: MixOptions) -> Node:
    """The file at a path or URL. Each node knows its line, for errors."""
    location = Location.of(given)
    limit = options.max_config_values * _BYTES_PER_VALUE
    try:
        with _open(location) as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise OptionError(
                f"{location} is too large for a config. If it is one, raise --max-config-values."
            )
        text = decode_text(data, str(location))
    except OSError as error:
        raise OptionError(f"can't read {location}: {error.strerror or 'no such file'}.") from error
    except DataError as error:
        raise OptionError(str(error)) from error
    return parse_document(text.rstrip("\x1a"), str(location), options)


def _open(location: Location) -> Any:
    if not location.remote:
        return location.path.open("rb")
    system, path = location.filesystem()
    return system.open(path, "rb")


def parse_document(text: str, name: str, options: MixOptions) -> Node:
    if re.match(r"(\s*+//[^\r\n]*+)*+\s*[{\[]", text):
        text = _json_as_yaml(text)
    # Text pasted from a web page has no-break spaces in its indentation and after its keys.
    text = re.sub(r"(?m)^[ \xa0-]*(\w+:\xa0+)?", lambda found: found[0].replace("\xa0", " "), text)
    try:
        composer = _Composer(yaml.parse(text, yaml.SafeLoader), name, options)
        documents = [composer.compose(event, 0) for event in composer.starts()]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{name}, line {mark.line + 1}, column {mark.column + 1}" if mark else name
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise OptionError(f"{place}: this is not valid YAML or JSON: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise OptionError(f"{name} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from error
    documents = [document for document in documents if document.value is not None]
    if len(documents) != 1:
        raise OptionError(f"{name} holds {len(documents) or 'no'} configs. Give a file with one.")
    return documents[0]


def _json_as_yaml(text: str) -> str:
    """JSON may hold tabs, `//` lines, and characters in strings that YAML forbids or takes for breaks."""
    text = re.sub(r"(?m)^[ \t]*//[^\r\n]*", "", text)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda c: json.dumps(c[0])[1:-1], text.replace("\t", " "))


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag:
        # Joins the halves of an escaped surrogate pair.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return plain_scalar(text)


def plain_scalar(text: str) -> Any:
    """The value of text that has no quotes around it."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for kind in (int, float):
        # Only where nothing is lost, since `1.10` may be a name.
        with suppress(ValueError):
            if str(kind(text)) == text and text[-1].isdigit():
                return kind(text)
    return text


class _Composer:
    def __init__(self, events: Iterator[Any], name: str, options: MixOptions) -> None:
        self.events, self.name, self.options = events, name, options
        self.values = self.deepest = 0
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        """Each anchor's node, with its number of values and its height."""

    def starts(self) -> Iterator[Any]:
        """The first event of each node up to the end of the present list, mapping or file."""
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            if isinstance(event, yaml.NodeEvent):
                yield event

    def compose(self, event: Any, depth: int) -> Node:
        node = Node(None, f"{self.name}, line {event.start_mark.line + 1}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                node.fail(f"the alias *{event.anchor} has no finished anchor before it.")
            target, values, height = self.anchors[event.anchor]
            self._count(node, values, depth + height)
            return target
        if event.tag and not re.fullmatch(r"!|tag:yaml.org,2002:(str|int|float|bool|seq|map)", event.tag):
            node.fail(f"the tag {event.tag} has no meaning here. Remove it.")
        values, deepest, self.deepest = self.values, self.deepest, 0
        self._count(node, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = replace(node, value=_scalar(event))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(node, value=[self.compose(start, depth + 1) for start in self.starts()])
        else:
            node = replace(node, value=self._mapping(depth + 1))
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - values, self.deepest - depth
        self.deepest = max(self.deepest, deepest)
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for start in self.starts():
            key = self.compose(start, depth)
            name = start.value if isinstance(start, yaml.ScalarEvent) and not start.style else key.text()
            if name in own:
                key.fail(f"the key {name!r} is given twice, first at {own[name].place}. Keep one.")
            own[name] = replace(self.compose(next(self.events), depth), place=key.place)
        if (merged := own.pop("<<", None)) is not None:
            for base in [merged] if isinstance(merged.value, dict) else merged.items():
                if not isinstance(base.value, dict):
                    base.refuse("a mapping after <<")
                own = base.value | own
        return own

    def _count(self, node: Node, values: int, depth: int) -> None:
        self.values, self.deepest = self.values + values, max(self.deepest, depth)
        if self.values > (most := self.options.max_config_values):
            node.fail(f"with its aliases expanded, this has over {most:,} values. Raise --max-config-values.")
        if depth > (most := self.options.max_config_depth):
            node.fail(f"this nests over {most} deep. Raise --max-config-depth if it must.")
