"""Numbers as people read them."""


def percent(share: float, decimals: int = 1) -> str:
    """Only none reads as 0%, and only all as 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.00005:
        return "<0.01%"
    if 0.99995 <= share < 1:
        return ">99.99%"
    return f"{share:.2%}" if share < 0.01 or 0.999 < share < 1 else f"{share:.{decimals}%}"


def compact(value: float, largest: float = 0) -> str:
    """A short form for an axis, such as 12.5k. If the axis' `largest` value has a suffix, 5,000 is 5k."""
    has_suffix = max(abs(value), largest) >= 1e4
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if has_suffix and abs(value) >= size:
            return f"{value / size:.8g}{suffix}"
    return f"{value:,.8g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
