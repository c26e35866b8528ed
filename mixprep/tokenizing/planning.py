"""Settles what a run will do, from the options and the first rows of its inputs."""

import json
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from mixprep.dataset.manifest import Kind
from mixprep.encoding.encoder import Encoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.encoding.spec import TokenizerSpec, template_in
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.where import LENGTHS, RowFilter, Where
from mixprep.inputs.decoding import decode_text
from mixprep.inputs.files import InputFile
from mixprep.inputs.options import fold
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows, ReadSettings
from mixprep.inputs.scanning import OpenedInput, ScannedInput, open_input, scan
from mixprep.progress import log
from mixprep.recipes.accounting import is_always_reviewed
from mixprep.recipes.base import Recipe
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.registry import ALL_ROLES, RECIPES, choose_recipe
from mixprep.records import digest, to_json
from mixprep.running.options import RunOptions
from mixprep.storage.location import Location
from mixprep.storage.up_to_date import Request, settings_of
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import Reject
from mixprep.tokenizing.row_function import RowFunction

# Raise it when a cached source must be built again, though its request is the same.
_CACHE_VERSION = 2

_PEEK_BYTES = 1 << 16
_PEEK_FILES = 20
_USUAL_COMPRESSION = 4

# The request has the identities of the tokenizer and of the row function, which stand for these.
_NOT_IN_REQUEST = ("tokenizer", "chat_template", "fix_mistral_regex", "trust_remote_code", "map")
_DEFAULTS = TokenizeOptions(tokenizer="")


@dataclass(frozen=True)
class TokenizeSetup:
    """All that a worker needs to turn a chunk into rows."""

    options: TokenizeOptions
    """With `auto` resolved."""
    spec: TokenizerSpec | None
    """None stores the rows as they are."""
    roles: dict[str, str]
    """The column for each role that the user has mapped."""
    where: RowFilter
    row_function: RowFunction | None
    reading: ReadSettings


@dataclass(frozen=True, eq=False)
class TokenizePlan:
    setup: TokenizeSetup
    inputs: list[ScannedInput]
    typed: list[str]
    """The inputs as a user would give them."""
    where: Where

    @property
    def options(self) -> TokenizeOptions:
        return self.setup.options

    @property
    def spec(self) -> TokenizerSpec | None:
        return self.setup.spec

    @property
    def kind(self) -> Kind:
        return RECIPES[self.options.recipe].kind if self.spec else "raw"

    @cached_property
    def request(self) -> Request:
        """All that decides the output."""
        options, spec = self.options, self.spec
        request: Request = {"command": "tokenize", "tokenizer": spec.info.identity if spec else None}
        request |= settings_of(options, *_NOT_IN_REQUEST)
        if spec and RECIPES[options.recipe].revision != 1:
            request["recipe_revision"] = RECIPES[options.recipe].revision
        if self.where:
            request["where"] = json.loads(to_json(self.where))
        if self.setup.row_function:
            request["map"] = self.setup.row_function.identity
        for number, scanned in enumerate(self.inputs, 1):
            request[f"input {number}"] = f"{scanned.file.split}, {scanned.layout.format}, {scanned.hash}"
        return request

    @property
    def file_names(self) -> dict[str, str]:
        """The inputs' names by their hashes, for messages about the request."""
        return {scanned.hash: scanned.file.name for scanned in self.inputs}

    @property
    def unpacked_bytes(self) -> int:
        """About how many bytes of text the inputs hold."""
        return sum(
            each.size
            * (_USUAL_COMPRESSION if each.layout.compression or each.layout.format == "parquet" else 1)
            for each in self.inputs
        )

    @property
    def cache_key(self) -> str:
        """The name of this plan's output in a cache."""
        return digest([self.request, _CACHE_VERSION])[:32]


def make_plan(
    files: Sequence[InputFile],
    options: TokenizeOptions,
    run: RunOptions,
    *,
    where: Where | None = None,
    raw: bool = False,
    typed: Sequence[str] = (),
    optional: Collection[str] = (),
) -> TokenizePlan:
    """Chooses the recipe, checks the options against it, and hashes the inputs. Nothing is written.

    `where` takes the place of `options.where`, and may be a mapping. `raw` stores rows with no recipe.
    The options named in `optional` are dropped, not refused, where they don't suit the input.
    """
    where = where or options.where or {}
    with ExitStack() as spools:
        setup, opened = set_up(files, options, spools, where=where, raw=raw, optional=optional)
        names = list(typed) or [f"{file.split}={file.name}" for file in files]
        plan = TokenizePlan(setup, scan(opened, options.shard_bytes, run), names, where)
        weakref.finalize(plan, spools.pop_all().close)
    return plan


def set_up(
    files: Sequence[InputFile],
    options: TokenizeOptions,
    spools: ExitStack,
    *,
    where: Where,
    raw: bool = False,
    optional: Collection[str] = (),
) -> tuple[TokenizeSetup, list[OpenedInput]]:
    """The part of `make_plan` that reads only the first rows. The inputs last as long as `spools`."""
    if raw and options.min_length and "min_length" not in optional:
        raise OptionError("min_length counts tokens, so it needs a tokenizer.")
    if raw:
        options = replace(options, min_length=None)
    row_filter = RowFilter(where)
    row_function = RowFunction.load(options.map) if options.map else None
    kept = frozenset(map(fold, options.keep_columns))
    known = ALL_ROLES | kept | set(map(fold, _mapped_roles(options).values()))
    inputs = [open_input(file, options, known, spools) for file in files]
    _note_layouts(inputs, options)
    samples = _first_rows(inputs, options, row_function)
    seen = list(dict.fromkeys(name for batch in samples.values() for name in (*batch.names, *batch.skipped)))
    _warn_of_absent_columns(seen, options, row_filter, raw)
    spec, roles, used, keeps_all = None, {}, [], True
    if not raw:
        if "columns" in optional:
            options = _with_roles(options, _present(_mapped_roles(options), seen))
        if options.recipe == "auto":
            options = replace(options, recipe=_choose_recipe(samples, options))
        recipe = _make_recipe(options, optional)
        assert isinstance(recipe.options, TokenizeOptions)
        options, spec, keeps_all = recipe.options, recipe.encoder.spec, recipe.keeps_input
        roles = _roles_of(recipe, options, strict="columns" not in optional)
        options = _with_roles(options, roles) if "columns" in optional else options
        used = ["split", *(roles.get(role, role) for role in recipe.reads())]
        used += filter(is_always_reviewed, seen)
    used += [name for path in row_filter.names for name in (path, path.removeprefix("original_"))]
    looked_at = frozenset(fold(part) for name in used for part in (name, name.partition(".")[0]))
    stored = kept or (None if keeps_all else frozenset())
    reading = _reading(options, None if row_function else looked_at, stored)
    reading = replace(reading, reviews_text=not raw and "messages" in RECIPES[options.recipe].roles)
    return TokenizeSetup(options, spec, roles, row_filter, row_function, reading), inputs


def _reading(
    options: TokenizeOptions, used: frozenset[str] | None = None, stored: frozenset[str] | None = frozenset()
) -> ReadSettings:
    return ReadSettings(options, options.on_error == "skip", options.max_errors, used, stored)


def _note_layouts(inputs: Sequence[OpenedInput], options: TokenizeOptions) -> None:
    for opened in inputs:
        name, dialect = opened.file.name, opened.layout.dialect
        if dialect and dialect.line > 1 and not options.header_line:
            log.info(f"{name}: the header is on line {dialect.line}")
        if dialect and dialect.spaced:
            log.info(f"{name}: the space after each {dialect.delimiter!r} is left out; --delimiter keeps it")
    texts = [opened.file.name for opened in inputs if opened.layout.format == "text"]
    if texts and options.text_rows == "line":
        log.info(f"{texts[0]}: each line is a row. For wrapped prose, give --text-rows paragraph or file.")


def first_batches(
    opened: OpenedInput, reading: ReadSettings, row_function: RowFunction | None = None
) -> Iterator[RawRows]:
    """The input's rows from its start, in small batches."""
    reading = replace(reading, options=replace(reading.options, shard_bytes=_PEEK_BYTES))
    for chunk, _ in Piece(opened.file, opened.layout, opened.size).chunks(reading):
        batch = chunk.parse(reading)
        yield row_function(batch).batch if row_function else batch


def for_recipe(batch: RawRows, options: TokenizeOptions) -> RawRows:
    """The batch less the columns that `ignore_columns` and `only_columns` hide from the recipe."""
    hidden = set(map(fold, options.ignore_columns))
    if options.only_columns:
        named = (*options.only_columns, *batch.roles.values())
        shown = {fold(part) for name in named for part in (name, name.partition(".")[0])}
        hidden |= set(map(fold, (*batch.names, *batch.skipped))) - shown
    return batch.without(hidden) if hidden else batch


def _first_rows(
    inputs: Sequence[OpenedInput], options: TokenizeOptions, row_function: RowFunction | None
) -> dict[str, RawRows]:
    """The first rows of the first inputs that have any, by input."""
    samples: dict[str, RawRows] = {}
    reading, first_bad, bad = _reading(options), None, 0
    for opened in inputs:
        for batch in first_batches(opened, reading, row_function):
            if batch.unreadable and not first_bad:
                first_bad = Reject.of(opened, batch.unreadable[0])
            if batch.rows:
                samples[opened.file.name] = batch
                break
            if first_bad and options.on_error == "fail":
                raise DataError(str(first_bad))
            bad += len(batch.unreadable)
            reading.stop_if_hopeless(bad, sum(map(len, samples.values())), first_bad)
        if len(samples) == _PEEK_FILES:
            break
    # Parquet is unpacked a page at a time, and Arrow's pool would keep the memory of a huge one.
    pa.default_memory_pool().release_unused()
    if first_bad and not samples:
        raise DataError(str(first_bad))
    if not samples:
        fix = "Check that it is the right file"
        fix += f", and that {row_function.name}() returns the rows to keep" if row_function else ""
        raise DataError(f"{inputs[0].file.name} has no rows. {fix}.")
    return samples


def _warn_of_absent_columns(seen: list[str], options: TokenizeOptions, where: RowFilter, raw: bool) -> None:
    """At once, since only the end of a long run can tell that no row has such a column."""
    clashes = [] if raw else [name for name in seen if fold(name) in LENGTHS]
    visible = [*seen, *(f"original_{name}" for name in clashes), *(() if raw else LENGTHS)]
    absent = [name for name in options.keep_columns if fold(name) not in map(fold, seen)]
    for name in (*absent, *where.missing(visible)):
        log.warning(f"the first rows have no column {name!r}. {suggest(name, seen)}")
    for name in clashes:
        if where.is_sql and fold(name) in map(fold, where.names):
            log.warning(f"in where, {name} counts tokens. The input's own column is original_{name}.")


def _mapped_roles(options: TokenizeOptions) -> dict[str, str]:
    return {fold(role): name.strip() for role, _, name in (entry.partition("=") for entry in options.columns)}


def _with_roles(options: TokenizeOptions, roles: Mapping[str, str]) -> TokenizeOptions:
    return replace(options, columns=tuple(f"{role}={name}" for role, name in roles.items()))


def _present(roles: Mapping[str, str], seen: Sequence[str]) -> dict[str, str]:
    names = set(map(fold, seen))
    return {role: name for role, name in roles.items() if names & {fold(name), fold(name.partition(".")[0])}}


def _roles_of(recipe: Recipe, options: TokenizeOptions, *, strict: bool) -> dict[str, str]:
    """The mapped roles, spelled as the recipe spells them. If `strict`, one that it lacks is an error."""
    mapped = _mapped_roles(options)
    unknown = sorted(set(mapped) - set(map(fold, recipe.reads())))
    if unknown and strict:
        raise OptionError(
            f"recipe {options.recipe} has no role {unknown[0]!r}. {suggest(unknown[0], recipe.reads())}"
        )
    return {role: mapped[fold(role)] for role in recipe.reads() if fold(role) in mapped}


def _choose_recipe(samples: Mapping[str, RawRows], options: TokenizeOptions) -> Any:
    chosen: dict[str, str] = {}
    for name, batch in samples.items():
        recipe = choose_recipe(for_recipe(replace(batch, roles=_mapped_roles(options)), options), options)
        if recipe is None:
            raise DataError(
                f"{name}: no recipe fits the columns {', '.join(batch.names[:20])}. Name their roles, as in "
                "--columns text=NAME or --columns prompt=NAME completion=NAME, or reshape them with --map. "
                "For prompts with no answer to train, give --recipe prompt."
            )
        chosen.setdefault(recipe, name)
    (recipe, name), *others = chosen.items()
    if others:
        raise OptionError(
            f"{name} needs recipe {recipe}, and {others[0][1]} needs {others[0][0]}. Give --recipe, or make "
            "them two sources of a mixture."
        )
    log.info(f"recipe {recipe}, chosen by the first rows")
    if recipe == "prompt":
        log.info(
            "these rows have no answer, so they are read as prompts for RL, and nothing in them is trained. "
            "If a column holds answers, add --columns completion=NAME."
        )
    return recipe


def _make_recipe(options: TokenizeOptions, optional: Collection[str]) -> Recipe:
    """The recipe, whose `options` lack those of `optional` that it doesn't take."""
    recipe, given = RECIPES[options.recipe], settings_of(options)
    for name in (field.name for field in fields(RecipeOptions)):
        if name in recipe.option_names or name not in given:
            continue
        if name not in optional:
            users = " and ".join(key for key, other in RECIPES.items() if name in other.option_names)
            raise OptionError(f"{name} is for {users}, not for recipe {options.recipe}. Leave it out.")
        options = _reset(options, name)
    encoder = Encoder(_load_tokenizer(options), fast=False)
    try:
        return recipe(options, encoder)
    except OptionError:
        # A recipe may take an option and not all its values: text has no turns to drop.
        doubtful = set(optional) & set(given) & {"overlong", "train_on"}
        if not doubtful:
            raise
        for name in doubtful:
            options = _reset(options, name)
        return recipe(options, encoder)


def _reset(options: TokenizeOptions, name: str) -> TokenizeOptions:
    return replace(options, **{name: getattr(_DEFAULTS, name)})


def _load_tokenizer(options: TokenizeOptions) -> TokenizerSpec:
    adds_pad_token = RECIPES[options.recipe].adds_pad_token
    if adds_pad_token and not options.pad_token.strip():
        raise OptionError("pad_token is empty. Give one such as [PAD].")
    return load_tokenizer(
        options.tokenizer,
        trust_remote_code=options.trust_remote_code,
        fix_mistral_regex=options.fix_mistral_regex,
        pad_token=options.pad_token if adds_pad_token else None,
        chat_template=_read_template(options.chat_template),
    )


def _read_template(place: str | None) -> str | None:
    """The template in a file, or given as text. None leaves the tokenizer's own, and "" stands for none."""
    if place is None:
        return None
    if place.lower() in ("none", ""):
        return ""
    if "{{" in place or "{%" in place:
        return place
    try:
        text = decode_text(Location.of(place).path.read_bytes(), place)
    except OSError as error:
        raise OptionError(
            f"chat_template {place[:200]}: {error.strerror}. Give a Jinja file, or `none`."
        ) from error
    if not text.strip():
        raise OptionError(f"chat_template {place} is empty. Give a Jinja file, or `none`.")
    return template_in(text)
