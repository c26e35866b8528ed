"""What every command has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import Console
from tyro.conf import Positional, arg

Result = Mapping[str, Any]
"""What a command returns and `--json` prints. Each library function has a `TypedDict` for its own."""
Dir = Positional[Annotated[str, arg(metavar="DIR")]]
Repo = Positional[Annotated[str, arg(metavar="REPO")]]


@dataclass(frozen=True, kw_only=True)
class Command(ABC):
    """A subclass's fields are its flags. It imports the library inside `run`, so that help is quick."""

    json: bool = False
    """Print the result as one JSON object."""
    debug: bool = False
    """Show the traceback of an error."""

    @abstractmethod
    def run(self) -> Result: ...

    @abstractmethod
    def show(self, result: Result, console: Console) -> None:
        """Prints the result for a person. The console has markup off, so users' text stays text."""
