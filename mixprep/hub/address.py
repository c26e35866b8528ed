"""Names on the Hub: a repository, one of its configs, and a revision."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from mixprep.errors import OptionError

DEFAULT = "default"
URL = "hf://datasets/"

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_ADDRESS = re.compile(rf"({_WORD}(?:/{_WORD})?)(?::([^@]+))?(?:@(.+))?", re.ASCII)
# The default config lies at the top of a repository, and each other in a folder of its name.
_TAKEN = {"data", "index", "tokenizer", "visuals"}


@dataclass(frozen=True)
class Address:
    repo: str
    config: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        config = f":{self.config}" if self.config not in (None, DEFAULT) else ""
        return self.repo + config + (f"@{self.revision}" if self.revision else "")


def parse_address(text: str, config: str | None = None, revision: str | None = None) -> Address:
    """`[hf://datasets/]REPO[:CONFIG][@REVISION]`, whose last two parts may also be given apart."""
    found = _ADDRESS.fullmatch(text.removeprefix(URL).rstrip("/"))
    if not found or re.search(r"--|\.\.", found[1]):
        raise OptionError(
            f"{text!r} can't name a dataset on the Hub. Write OWNER/NAME, and after it :CONFIG or @REVISION "
            "if you need them."
        )
    named = found[3] and unquote(found[3])
    for what, first, second in (("config", found[2], config), ("revision", named, revision)):
        if first and second and first != second:
            raise OptionError(f"the {what} is given twice, as {first!r} and as {second!r}. Give one.")
    return Address(found[1], found[2] or config, named or revision)


def prefix_of(config: str | None) -> str:
    """What the names of a pushed config's files start with."""
    if config in (None, DEFAULT):
        return ""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", config or "", re.ASCII) or config in _TAKEN:
        raise OptionError(
            f"{config!r} can't name a config. Use letters, digits, dashes and underscores, "
            f"and none of: {', '.join(sorted(_TAKEN))}."
        )
    return f"{config}/"
