"""Numbers as people write them, with a unit: counts such as 2M or 30%, sizes such as 50GB, and ages."""

import re
from collections.abc import Mapping
from fractions import Fraction

from mixprep.errors import OptionError

Units = Mapping[str, Fraction | int]
"""What each unit stands for, by its name in lower case."""

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DECIMAL = {prefix: 1000**power for prefix, power in _PREFIXES.items()}
_BINARY = {f"{prefix}i": 1024**power for prefix, power in _PREFIXES.items() if prefix}

COUNTS: Units = _DECIMAL | {"b": 10**9, "%": Fraction(1, 100)}
BYTES: Units = {prefix + end: size for prefix, size in (_DECIMAL | _BINARY).items() for end in ("", "b")}
SECONDS: Units = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "": 86400}

# One comma may be a decimal point, so it takes two to separate thousands.
_QUANTITY = re.compile(
    r"([-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3}){2,}|\d+(?:_\d+)*)\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z%]*)"
)


def parse_quantity(text: str, units: Units) -> Fraction | None:
    """The exact value, or None if `text` is no number with one of these units.

    >>> parse_quantity("29%", COUNTS), parse_quantity("1.5 KiB", BYTES), parse_quantity("2h", BYTES)
    (Fraction(29, 100), Fraction(1536, 1), None)
    """
    found = len(text) < 100 and _QUANTITY.fullmatch(text.strip().lower())
    if not found or found[2] not in units:
        return None
    return Fraction(re.sub("[_,]", "", found[1])) * units[found[2]]


def parse_bytes(size: float | str, option: str) -> int:
    return int(_not_negative(size, BYTES, option, "a size such as 50GB, or a number of bytes"))


def parse_seconds(age: str, option: str) -> float:
    return float(_not_negative(age, SECONDS, option, "a time such as 12h, 30d or 2w"))


def _not_negative(value: float | str, units: Units, option: str, wanted: str) -> Fraction:
    if (found := parse_quantity(str(value), units)) is None or found < 0:
        raise OptionError(f"{option} is {value!r}. Give {wanted}.")
    return found
