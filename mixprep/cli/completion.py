import contextlib
import io
from dataclasses import dataclass
from typing import Literal

import tyro
from rich.console import Console

from mixprep.cli.command import Command, Result
from mixprep.cli.main import COMMANDS, command_class, tyro_config


@dataclass(frozen=True, kw_only=True)
class CompletionCommand(Command):
    """Print a script for shell completion. Load it with: source <(mixprep completion bash)"""

    shell: tyro.conf.Positional[Literal["bash", "zsh"]]

    def run(self) -> Result:
        commands = {name: command_class(name) for name in COMMANDS}
        arguments = ["--tyro-write-completion", self.shell, "-"]
        with contextlib.redirect_stdout(io.StringIO()) as script, contextlib.suppress(SystemExit):
            tyro.extras.subcommand_cli_from_dict(
                commands, prog="mixprep", args=arguments, config=tyro_config()
            )
        return {"script": script.getvalue()}

    def show(self, result: Result, console: Console) -> None:
        print(result["script"])
