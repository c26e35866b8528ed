"""A query: a format filled with a row's fields, one of which is cut until the whole fits."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from string import Formatter

import numpy as np

from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError

Fields = Mapping[str, str]

_WORD_END = re.compile(r"[A-Za-z](?= [A-Za-z])")
_JOINS_WORDS = re.compile(r"[A-Za-z][ Ġ▁]")
# WordPiece turns a word of over 100 characters, which may have been as many tokens, into one.
_LEAST_MARGIN = 128


def unescape(text: str) -> str:
    """Turns a typed `\\n` or `\\t` into that character. A doubled backslash keeps LaTeX's `\\times` whole."""
    return re.sub(r"\\(\\?[nt])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)


@dataclass(frozen=True)
class QueryFormat:
    parts: list[tuple[str, str | None]]
    """Literal text, and the field that follows it."""

    @staticmethod
    def parse(text: str, option: str = "query_format") -> "QueryFormat":
        """Unlike `str.format`, this reaches nothing but the fields themselves."""
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise OptionError(f"{option} can't be read: {error}. Write a literal brace twice.") from error
        for _, name, spec, conversion in parsed:
            if name is not None and (spec or conversion or not re.fullmatch(r"[^\W\d][\w -]*", name)):
                raise OptionError(
                    f"{option} has {{{name}...}}. Put only a field's name in braces, as in {{post}}, and "
                    "write a literal brace twice."
                )
        return QueryFormat([(literal, name) for literal, name, _, _ in parsed])

    @staticmethod
    def of_columns(text: str, option: str) -> "QueryFormat":
        """A format as it is typed for an option that makes a text from columns."""
        parsed = QueryFormat.parse(unescape(text), option)
        if not parsed.fields:
            raise OptionError(f"{option} names no column. Put one in braces, as in {{question}}.")
        return parsed

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.parts if name))

    def fill_all(self, columns: Mapping[str, Iterable[str]]) -> list[str]:
        """The query of each row, given the values of each field."""
        pieces = [
            piece
            for text, name in self.parts
            for piece in (repeat(text), columns[name] if name else repeat(""))
        ]
        return list(map("".join, zip(*pieces, strict=False)))

    def before(self, field: str, fields: Fields) -> str:
        """A query's text before the first place of `field`."""
        at = [name for _, name in self.parts].index(field)
        return (
            "".join(text + fields.get(name or "", "") for text, name in self.parts[:at]) + self.parts[at][0]
        )


class QueryTruncator:
    """Gives what the literal loop gives (cut, encode, repeat), but skips the cuts that can't fit."""

    def __init__(self, format: QueryFormat, field: str, separator: str, limit: int, encoder: Encoder) -> None:
        self.format, self.field, self.separator, self.limit = format, field, separator, limit
        self.encoder = encoder

    def cut(self, fields: Fields) -> str | None:
        """The longest cut query that fits, or None if even an empty field is too long."""
        text = fields[self.field]
        stops = self._stops(text, self._too_long_from(self.format.before(self.field, fields), text))
        others: dict[str, Iterable[str]] = {name: repeat(value) for name, value in fields.items()}
        count = 2
        # The token count isn't monotonic in the cut, so each cut is tried, from the longest down.
        while group := list(islice(stops, count)):
            queries = self.format.fill_all(others | {self.field: [text[:stop] for stop in group]})
            fits = np.flatnonzero(
                self.encoder.encode(queries, special=True, sample=False).lengths <= self.limit
            )
            if len(fits):
                return queries[int(fits[0])]
            count = min(2 * count, 64)
        return None

    def _stops(self, text: str, below: int) -> Iterator[int]:
        """The lengths that the literal loop would try, less those of `below` or more."""
        stop = len(text)
        while (found := text.rfind(self.separator, 0, stop)) >= 0:
            stop = found
            if stop < below:
                yield stop
        yield from range(min(stop, below) - 1, -1, -1)

    def _too_long_from(self, head: str, text: str) -> int:
        """A length such that no cut of `text` that long or longer can fit."""

        def count(stop: int) -> int:
            return len(self.encoder.encode([head + text[:stop]], sample=False).values)

        # More text changes only the last tokens, and one token replaces at most as many as it has bytes.
        ceiling = self.limit + self._margin
        high = min(4 * ceiling, len(text))
        while high < len(text) and count(high) <= ceiling:
            high = min(2 * high, len(text))
        if self._splits_at_spaces:
            # Here the tokens before the end of a word are final, so their count only grows.
            ends = [found.end() for found in _WORD_END.finditer(text, 0, high)]
            if (at := bisect_left(ends, self.limit, key=count)) < len(ends):
                return ends[at] + 2
        return bisect_left(range(high), ceiling + 1, key=count)

    @cached_property
    def _margin(self) -> int:
        return max(_LEAST_MARGIN, *map(len, self.encoder.reference_encoder.tokens))

    @cached_property
    def _splits_at_spaces(self) -> bool:
        return not _JOINS_WORDS.search("\0".join(self.encoder.reference_encoder.tokens))
