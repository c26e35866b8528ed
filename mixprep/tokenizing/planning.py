"""Settles what a run will do, from the options and the first rows of its inputs."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any

import msgspec

from mixprep.dataset.manifest import Kind
from mixprep.encoding.encoder import Encoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import DataError, OptionError, suggest
from mixprep.inputs.decoding import decode_text
from mixprep.inputs.files import InputFile
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows, ReadSettings, fold
from mixprep.inputs.scanning import OpenedInput, ScannedInput, open_input, scan
from mixprep.progress import log
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.registry import ALL_ROLES, RECIPES, recipe_for
from mixprep.running.options import RunOptions
from mixprep.storage.location import local_path
from mixprep.tokenizing.drop_checks import Reject
from mixprep.tokenizing.options import TokenizeOptions

Where = Mapping[str, Sequence[Any]]

_PEEK_BYTES = 1 << 16
_PEEK_FILES = 20

# These name files, whose content the tokenizer's identity stands for, or only permit something.
_NOT_IN_REQUEST = ("tokenizer", "chat_template", "trust_remote_code")


@dataclass(frozen=True)
class TokenizeSetup:
    """All that a worker needs to turn a chunk into rows."""

    options: TokenizeOptions
    """With `auto` resolved."""
    spec: TokenizerSpec | None
    """None stores the rows as they are."""
    roles: dict[str, str]
    where: Where
    reading: ReadSettings


def set_up(
    files: Sequence[InputFile], options: TokenizeOptions, where: Where, raw: bool, spools: ExitStack
) -> tuple[TokenizeSetup, list[OpenedInput]]:
    roles = {
        fold(role): name.strip() for role, _, name in (entry.partition("=") for entry in options.columns)
    }
    kept = frozenset(map(fold, options.keep_columns))
    inputs = [
        open_input(file, options, ALL_ROLES | kept | set(map(fold, roles.values())), spools) for file in files
    ]
    for opened in inputs:
        _note_dialect(opened, options)
    columns = _first_columns(inputs, options)
    seen = list(dict.fromkeys(name for names in columns.values() for name in names))
    for name in (*options.keep_columns, *where):
        if fold(name.partition(".")[0]) not in map(fold, seen) and fold(name) not in map(fold, seen):
            log.warning(f"the first rows have no column {name!r}. {suggest(name, seen)}")
    spec, used, keeps_all = None, list(where), True
    if not raw:
        if options.recipe == "auto":
            options = replace(options, recipe=_choose_recipe(columns, roles))
        spec = _tokenizer_for(options)
        recipe = RECIPES[options.recipe](options, Encoder(spec, fast=False))
        for role in sorted(set(roles) - set(map(fold, recipe.reads()))):
            raise OptionError(
                f"recipe {options.recipe} has no role {role!r}. {suggest(role, recipe.reads())}"
            )
        roles = {role: roles[fold(role)] for role in recipe.reads() if fold(role) in roles}
        used, keeps_all = used + [roles.get(role, role) for role in recipe.reads()], recipe.keeps_input
    looked_at = frozenset(fold(part) for name in used for part in (name, name.partition(".")[0]))
    reading = ReadSettings(
        options, options.on_error == "skip", looked_at, kept or (None if keeps_all else frozenset())
    )
    return TokenizeSetup(options, spec, roles, where, reading), inputs


def _note_dialect(opened: OpenedInput, options: TokenizeOptions) -> None:
    name, dialect = opened.file.name, opened.layout.dialect
    if dialect and dialect.line > 1 and not options.header_line:
        log.info(f"{name}: the header is on line {dialect.line}")
    if dialect and dialect.spaced:
        log.info(
            f"{name}: the space after each {dialect.delimiter!r} is not read as text; --delimiter keeps it"
        )


def first_batches(opened: OpenedInput, reading: ReadSettings) -> Iterator[RawRows]:
    """The input's rows from its start, in small batches."""
    reading = replace(reading, options=replace(reading.options, shard_bytes=_PEEK_BYTES))
    for chunk, _ in Piece(opened.file, opened.layout, opened.size).chunks(reading):
        yield chunk.parse(reading)


def _first_columns(inputs: Sequence[OpenedInput], options: TokenizeOptions) -> dict[str, list[str]]:
    """The columns in the first rows of the first inputs that have any, by input."""
    columns: dict[str, list[str]] = {}
    unreadable = None
    for opened in inputs:
        for batch in first_batches(opened, ReadSettings(options, options.on_error == "skip")):
            if batch.unreadable and not unreadable:
                unreadable = Reject.of(opened, batch.unreadable[0])
            if batch.rows:
                columns[opened.file.name] = list(dict.fromkeys(name for row in batch.rows for name in row))
                break
            if unreadable and options.on_error == "fail":
                raise DataError(str(unreadable))
        if len(columns) == _PEEK_FILES:
            break
    if not columns:
        raise DataError(
            str(unreadable or f"{inputs[0].file.name} has no rows. Check that it is the right file.")
        )
    return columns


def _choose_recipe(columns: dict[str, list[str]], roles: dict[str, str]) -> Any:
    chosen: dict[str, str] = {}
    for name, its_columns in columns.items():
        unmapped = set(map(fold, its_columns)) - set(map(fold, roles.values()))
        recipe = recipe_for(set(roles)) or recipe_for(unmapped | set(roles))
        if recipe is None:
            raise DataError(
                f"{name}: no recipe fits the columns {', '.join(its_columns[:20])}. Name their roles, as in "
                "--columns text=NAME or --columns prompt=NAME completion=NAME."
            )
        chosen.setdefault(recipe, name)
    (recipe, name), *others = chosen.items()
    if others:
        raise OptionError(
            f"{name} needs recipe {recipe}, and {others[0][1]} needs {others[0][0]}. Give --recipe, or make "
            "them two sources of a mixture."
        )
    log.info(f"recipe {recipe}, from the columns {', '.join(columns[name][:12])}")
    return recipe


def _tokenizer_for(options: TokenizeOptions) -> TokenizerSpec:
    recipe = RECIPES[options.recipe]
    for field in fields(RecipeOptions):
        if field.name not in recipe.option_names and getattr(options, field.name) != field.default:
            users = " and ".join(name for name, other in RECIPES.items() if field.name in other.option_names)
            raise OptionError(f"{field.name} is for {users}, not for recipe {options.recipe}. Leave it out.")
    if recipe.adds_pad_token and not options.pad_token.strip():
        raise OptionError("pad_token is empty. Give one such as [PAD].")
    return load_tokenizer(
        options.tokenizer,
        trust_remote_code=options.trust_remote_code,
        pad_token=options.pad_token if recipe.adds_pad_token else None,
        chat_template=_read_template(options.chat_template),
    )


def _read_template(place: str | None) -> str | None:
    if place is None or place.lower() == "none":
        return place and ""
    try:
        text = decode_text(local_path(place).read_bytes(), place)
    except OSError as error:
        raise OptionError(
            f"chat_template {place[:200]}: {error.strerror}. Give a Jinja file, or `none`."
        ) from error
    if not text.strip():
        raise OptionError(f"chat_template {place} is empty. Give a Jinja file, or `none`.")
    return text


@dataclass(frozen=True, eq=False)
class TokenizePlan:
    setup: TokenizeSetup
    inputs: list[ScannedInput]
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
) -> TokenizePlan:
    """`where` keeps only the rows that have one of the given values. `raw` stores rows with no recipe."""
    with ExitStack() as spools:
        setup, opened = set_up(files, options, where or {}, raw, spools)
        names = list(typed) or [f"{file.split}={file.name}" for file in files]
        plan = TokenizePlan(setup, scan(opened, options.shard_bytes, run), names)
        weakref.finalize(plan, spools.pop_all().close)
    return plan
