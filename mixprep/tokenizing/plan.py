"""A run, settled and with its inputs hashed, but not yet started."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any

import msgspec

from mixprep.encoding.spec import TokenizerSpec
from mixprep.recipes.registry import RECIPES
from mixprep.running.options import RunOptions
from mixprep.sources.files import InputFile
from mixprep.sources.scanning import Scanned, scan
from mixprep.store.manifest import Kind
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.setup import Setup, Where, set_up

# These name files, whose content the tokenizer's identity stands for, or only permit something.
_NOT_IN_REQUEST = ("tokenizer", "chat_template", "trust_remote_code")


@dataclass(frozen=True, eq=False)
class Plan:
    setup: Setup
    inputs: list[Scanned]
    typed: list[str]
    """The inputs as a user would give them."""

    @property
    def options(self) -> TokenizeOptions:
        return self.setup.options

    @property
    def spec(self) -> TokenizerSpec | None:
        return self.setup.spec

    @property
    def kind(self) -> Kind:
        return RECIPES[self.options.recipe].kind if self.spec else "raw"

    @property
    def request(self) -> dict[str, Any]:
        """Leaves out options at their default, so that a new option outdates no dataset."""
        options, spec = self.options, self.spec
        request: dict[str, Any] = {"command": "tokenize", "tokenizer": spec.info.identity if spec else None}
        for field in fields(options):
            if field.name not in _NOT_IN_REQUEST and getattr(options, field.name) != field.default:
                request[field.name] = getattr(options, field.name)
        if self.setup.where:
            request["where"] = dict(self.setup.where)
        for number, scanned in enumerate(self.inputs, 1):
            request[f"input {number}"] = f"{scanned.file.split}, {scanned.layout.format}, {scanned.hash}"
        return dict(msgspec.json.decode(msgspec.json.encode(request)))


def make_plan(
    files: Sequence[InputFile],
    options: TokenizeOptions,
    run: RunOptions,
    *,
    where: Where | None = None,
    raw: bool = False,
    typed: Sequence[str] = (),
) -> Plan:
    """`where` keeps only the rows that have one of the given values. `raw` stores rows with no recipe."""
    with ExitStack() as spools:
        setup, opened = set_up(files, options, where or {}, raw, spools)
        names = list(typed) or [f"{file.split}={file.name}" for file in files]
        plan = Plan(setup, scan(opened, options.shard_bytes, run), names)
        weakref.finalize(plan, spools.pop_all().close)
    return plan
