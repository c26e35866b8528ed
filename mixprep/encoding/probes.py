"""Strings on which encoders tend to differ."""

from collections.abc import Iterable

_PROBES = (
    "",
    " ",
    "Plain words, and a full stop.",
    " two  spaces,   three, and one at the end ",
    "don't I'LL we've\t's \t'd ''' 'Re",
    "\n\nlines\r\n\r\n \n\t\ttabs \x0b\x0c\x85\u2028\xa0\u3000x\n",
    "1 12 123 1234567 3.14159 1,000 ٣٤٥ ½ x²",
    "def f(x):\n        return {'a': [x**2]}  # =====\n\n\n",
    "café cafe\u0301 Ångström \u212b ﬁn İstanbul ǅ ß",
    "番茄の葉 토마토 помидор طماطم टमाटर มะเขือเทศ",
    "🍅 👩\u200d🌾 🇳🇿 \ufe0f \ufffd \ufeff \U0001d54f \U00030000",
    "\x00\x01\x04\x1c\x1f\x7f",
    " a".join(map(chr, range(128))),
    "a" * 300 + " " * 70 + "!" * 70,
)


def probes(added_tokens: Iterable[str]) -> list[str]:
    """The fixed probes, and a sample of the added tokens beside letters and spaces."""
    tokens = list(added_tokens)
    sample = tokens if len(tokens) <= 64 else tokens[:32] + tokens[-32:]
    return [*_PROBES, *(f"{token}a{token} b {token}  c\n{token}{token[:-1]}" for token in sample)]
