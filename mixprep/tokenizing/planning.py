"""Settles what a run will do, from the options and the first rows of its inputs."""

import json
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from importlib import import_module
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from mixprep.dataset.kinds import RAW, RowKind
from mixprep.dataset.provenance import Input
from mixprep.encoding.encoder import Encoder, fast_encoder_repays, load_engines
from mixprep.encoding.loading import load_tokenizer
from mixprep.encoding.spec import TokenizerSpec, template_in
from mixprep.errors import DataError, OptionError, raise_together, suggest
from mixprep.filtering.repetition import REPETITION
from mixprep.filtering.where import LENGTHS, RowFilter, Where, beside_lengths, measures
from mixprep.findings import Option, note, warn
from mixprep.inputs.decoding import decode_text
from mixprep.inputs.files import InputFile
from mixprep.inputs.options import fold, fold_paths
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows, ReadSettings
from mixprep.inputs.scanning import OpenedInput, ScannedInput, known_scan, open_inputs, scan
from mixprep.recipes.accounting import is_always_reviewed
from mixprep.recipes.base import Recipe
from mixprep.recipes.chat.given import GivenPrompt
from mixprep.recipes.options import PromptOptions, RecipeOptions
from mixprep.recipes.registry import ALL_ROLES, RECIPES, choose_recipe
from mixprep.recipes.tokens import TokensRecipe
from mixprep.records import digest, to_json
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, load_for_workers
from mixprep.storage.build_key import BuildKey, KeyInput, options_of
from mixprep.storage.location import Location
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import Reject
from mixprep.tokenizing.row_function import RowFunction

_REVISION = 1
"""Raise it when the same files and options give other rows, in a way that no recipe's revision covers."""
_PEEK_BYTES = 1 << 16
_PEEK_FILES = 20
_USUAL_COMPRESSION = 4
_SMALL_INPUT_BYTES, _FEW_REMOTE_FILES = 2_000_000, 50

# The key has the content of the tokenizer and of the row function, which stands for these.
_NAMING_OPTIONS = ("tokenizer", "chat_template", "fix_mistral_regex", "trust_remote_code", "map")
# These only choose among files or tokens, or judge the run, so they are no part of a part's key.
_CHOOSING_OPTIONS = ("exclude", "sample_files", "min_length", "max_errors")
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
    measures: tuple[str, ...]
    """The names in `where` that need a row's tokens."""
    row_function: RowFunction | None
    reading: ReadSettings

    @property
    def kind(self) -> RowKind:
        return RECIPES[self.options.recipe].kind if self.spec else RAW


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
    def kind(self) -> RowKind:
        return self.setup.kind

    @cached_property
    def key(self) -> BuildKey:
        """That of the dataset."""
        spec, labels = self.spec, options_of(self.options)
        labels = {name: labels[name] for name in _NAMING_OPTIONS} | {"inputs": self.typed}
        labels["revisions"] = sorted({each.file.revision for each in self.inputs if each.file.revision})
        if spec:
            labels["tokenizer files"] = {name: xxh3_128_hexdigest(data) for name, data in spec.files.items()}
        return self._key([self._file_input(each) for each in self.inputs], labels)

    @cached_property
    def part_keys(self) -> list[str]:
        """That of each input's part."""
        shared = self.shared_key
        return [digest([shared, self._file_input(each).fingerprint()])[:32] for each in self.inputs]

    @cached_property
    def shared_key(self) -> str:
        """What the keys of all parts have in common."""
        # The path of a function that has raised is among the reasons of the rows that were skipped.
        skips = self.options.on_error == "skip" and self.options.map
        return digest([self._key([], {}, *_CHOOSING_OPTIONS).rows_digest(), skips or None])

    def _key(self, files: list[KeyInput], labels: dict[str, Any], *left_out: str) -> BuildKey:
        options, function, inputs = self.options, self.setup.row_function, []
        if self.spec:
            inputs.append(KeyInput("tokenizer", "", self.spec.info.identity))
            inputs.append(KeyInput("recipe", options.recipe, str(RECIPES[options.recipe].revision)))
        if function:
            inputs.append(KeyInput("function of map", "", function.identity))
        if REPETITION in self.setup.measures and REPETITION in map(fold, self.setup.where.names):
            # The first rows of the inputs decide whether it is this, or a column of theirs.
            inputs.append(KeyInput("measure", REPETITION, ""))
        settings = options_of(options, *_NAMING_OPTIONS, *left_out)
        settings["where"] = json.loads(to_json(self.where or None))
        return BuildKey(_REVISION, settings, inputs + files, labels)

    @staticmethod
    def _file_input(scanned: ScannedInput) -> KeyInput:
        """A file's name may decide its split and how it is read, so those are part of its content."""
        content = digest([scanned.hash, scanned.file.split, msgspec.to_builtins(scanned.layout)])
        return KeyInput("file", scanned.file.name, content[:32])

    @property
    def recorded_inputs(self) -> list[Input]:
        return [
            Input(s.file.name, s.file.split, s.size, s.hash, s.layout.unit, s.file.revision)
            for s in self.inputs
        ]

    @property
    def unpacked_bytes(self) -> int:
        return _unpacked_bytes(self.inputs)


def _unpacked_bytes(inputs: Sequence[OpenedInput]) -> int:
    """About how many bytes of text the inputs hold."""
    return sum(
        each.size * (_USUAL_COMPRESSION if each.layout.compression or each.layout.format == "parquet" else 1)
        for each in inputs
    )


def suited_to(inputs: Sequence[OpenedInput], run: RunOptions) -> RunOptions:
    """With no pool, if these inputs are done before one would have started."""
    in_stores = sum(Location.of(each.file.location).remote for each in inputs)
    is_small = _unpacked_bytes(inputs) < _SMALL_INPUT_BYTES and in_stores < _FEW_REMOTE_FILES
    return for_small_job(run) if is_small else run


def load_encoder(
    options: TokenizeOptions, spec: TokenizerSpec | None, text_bytes: int, run: RunOptions
) -> bool:
    """Starts to load the workers' encoder for this much text, and returns whether that is the fast one."""
    fast = options.encoder == "auto" and (spec is None or fast_encoder_repays(spec, text_bytes))
    if spec and RECIPES[options.recipe].encodes:
        load_for_workers(partial(load_engines, spec, fast), run)
    return fast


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
        setup, opened = set_up(files, options, spools, where=where, raw=raw, optional=optional, run=run)
        names = list(typed) or [f"{file.split}={file.name}" for file in files]
        plan = TokenizePlan(setup, scan(opened, options.chunk_bytes, run), names, where)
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
    run: RunOptions | None = None,
) -> tuple[TokenizeSetup, list[OpenedInput]]:
    """The part of `make_plan` that reads only the first rows. The inputs last as long as `spools`."""
    row_filter = RowFilter(where)
    row_function = RowFunction.load(options.map) if options.map else None
    samples, inputs = sample_inputs(files, options, spools, row_function)
    # An input that no run has seen will need workers, which can get ready while the rest is planned.
    is_new = not known_scan(max(inputs, key=attrgetter("size")), options.chunk_bytes)
    run = suited_to(inputs, run) if run and is_new else RunOptions(workers=1)
    load_for_workers(partial(import_module, "mixprep.tokenizing.tasks"), run)

    _warn_of_absent_columns(_columns_in(samples), options, row_filter, raw)
    spec = None
    if not raw:
        options = with_recipe(samples, options, optional)
        spec = _load_tokenizer(options)
        load_encoder(options, spec, _unpacked_bytes(inputs), run)
    setup = settle(samples, options, spec, row_filter, row_function, optional)
    _check_arrays(inputs, setup.reading, optional)
    return setup, inputs


def sample_inputs(
    files: Sequence[InputFile],
    options: TokenizeOptions,
    spools: ExitStack,
    row_function: RowFunction | None = None,
    *,
    most_copied: int | None = None,
) -> tuple[dict[str, RawRows], list[OpenedInput]]:
    """The first rows of the first inputs that have any, by name; and all inputs, with the damage found."""
    known = ALL_ROLES | set(map(fold, (*options.keep_columns, *_mapped_roles(options).values())))
    inputs = open_inputs(files, options, known, spools, most_copied)
    _note_layouts(inputs, options)
    return _first_rows(inputs, options, row_function)


def _columns_in(samples: Mapping[str, RawRows]) -> list[str]:
    return list(dict.fromkeys(name for batch in samples.values() for name in (*batch.names, *batch.skipped)))


def with_recipe(
    samples: Mapping[str, RawRows], options: TokenizeOptions, optional: Collection[str] = ()
) -> TokenizeOptions:
    """The options with `auto` resolved by `samples`, and less those of `optional` that don't suit them."""
    seen = _columns_in(samples)
    if "columns" in optional:
        options = _with_roles(options, _present(_mapped_roles(options), seen))
    options = _with_named_columns(options, seen, optional)
    if options.recipe == "auto":
        options = replace(options, recipe=_choose_recipe(samples, options))
    values, defaults = options_of(options), options_of(_DEFAULTS)
    for name in (field.name for field in fields(RecipeOptions)):
        if name in RECIPES[options.recipe].option_names or values[name] == defaults[name]:
            continue
        if name not in optional:
            users = " and ".join(key for key, other in RECIPES.items() if name in other.option_names)
            raise OptionError(f"{name} is for {users}, not for recipe {options.recipe}. Leave it out.")
        options = _reset(options, name)
    if options.tools_file is not None:
        # The text takes the place of the path, so that it is in the build key, and reaches every worker.
        options = replace(options, tools=_read_file("tools", options.tools_file, "a JSON file"))
    return options


def settle(
    samples: Mapping[str, RawRows],
    options: TokenizeOptions,
    spec: TokenizerSpec | None,
    row_filter: RowFilter,
    row_function: RowFunction | None = None,
    optional: Collection[str] = (),
) -> TokenizeSetup:
    """Tries the recipe on `samples`, and chooses the columns to read. With no `spec`, rows stay raw."""
    seen, recipe, roles, used = _columns_in(samples), None, {}, []
    if spec:
        recipe = _make_recipe(options, spec, optional)
        assert isinstance(recipe.options, TokenizeOptions)
        options = recipe.options
        roles = _roles_of(recipe, options, strict="columns" not in optional)
        first = for_recipe(replace(next(iter(samples.values())), roles=roles), options)
        recipe.check_first_rows(first)
        settled = recipe.settled_roles(first)
        roles |= settled
        options = _with_roles(options, roles) if "columns" in optional or settled else options
        used = ["split", *(roles.get(role, role) for role in recipe.reads())]
        used += filter(is_always_reviewed, seen)
    measured = measures(recipe.kind if recipe else RAW, seen)
    used += [name for path in row_filter.names for name in (path, path.removeprefix("original_"))]
    looked_at = frozenset(fold_paths(*used))
    keeps_all = recipe is None or recipe.keeps_input
    stored = frozenset(map(fold, options.keep_columns)) or (None if keeps_all else frozenset())
    reading = _reading(options, None if row_function else looked_at, stored)
    reading = replace(reading, reviews_text=recipe is not None and "messages" in recipe.roles)
    reading = replace(reading, vocabulary=recipe.vocabulary if isinstance(recipe, TokensRecipe) else None)
    return TokenizeSetup(options, spec, roles, row_filter, measured, row_function, reading)


def _check_arrays(inputs: Sequence[OpenedInput], reading: ReadSettings, optional: Collection[str]) -> None:
    arrays = [each.file.name for each in inputs if each.layout.ids]
    if arrays and not reading.vocabulary:
        raise OptionError(
            f"{arrays[0]} holds ids, which need the ",
            Option("tokenizer"),
            " that made them, and ",
            Option("recipe", "tokens"),
            ".",
        )
    if reading.options.token_type and not arrays and "token_type" not in optional:
        raise OptionError(
            Option("token_type"),
            f" is for arrays of ids, and {inputs[0].file.name} is none. Name the arrays, or leave it out.",
        )


def _reading(
    options: TokenizeOptions, used: frozenset[str] | None = None, stored: frozenset[str] | None = frozenset()
) -> ReadSettings:
    return ReadSettings(options, options.on_error == "skip", options.max_errors, used, stored)


def _note_layouts(inputs: Sequence[OpenedInput], options: TokenizeOptions) -> None:
    for opened in inputs:
        name, dialect = opened.file.name, opened.layout.dialect
        if dialect and dialect.line > 1 and not options.header_line:
            note("header_line", f"{name}: the header is on line {dialect.line}")
        if dialect and dialect.spaced:
            note(
                "spaced_cells",
                f"{name}: the space after each {dialect.delimiter!r} is left out; ",
                Option("delimiter"),
                " keeps it",
            )
    texts = [opened.file.name for opened in inputs if opened.layout.format == "text" and not opened.damage]
    if texts and options.text_rows == "line":
        note(
            "row_per_line",
            f"{texts[0]}: each line is a row. For wrapped prose, give ",
            Option("text_rows", "paragraph"),
            " or file.",
        )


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
        shown = fold_paths(*options.only_columns, *batch.roles.values())
        hidden |= set(map(fold, (*batch.names, *batch.skipped))) - shown
    return batch.without(hidden) if hidden else batch


def _first_rows(
    inputs: Sequence[OpenedInput], options: TokenizeOptions, row_function: RowFunction | None
) -> tuple[dict[str, RawRows], list[OpenedInput]]:
    samples: dict[str, RawRows] = {}
    reading, first_bad, bad, inputs = _reading(options), None, 0, list(inputs)
    for number, opened in enumerate(inputs):
        try:
            for batch in () if opened.damage else first_batches(opened, reading, row_function):
                unreadable = Reject.of(opened, batch.unreadable[0]) if batch.unreadable else None
                first_bad = first_bad or unreadable
                if batch.rows:
                    samples[opened.file.name] = batch
                    break
                if unreadable and options.on_error == "fail":
                    raise DataError(*unreadable.words)
                bad += len(batch.unreadable)
                reading.stop_if_hopeless(
                    bad, sum(map(len, samples.values())), first_bad.words if first_bad else ()
                )
        except DataError as error:
            inputs[number] = replace(opened, damage=error)
        if len(samples) == _PEEK_FILES:
            break
    # Parquet is unpacked a page at a time, and Arrow's pool would keep the memory of a huge one.
    pa.default_memory_pool().release_unused()
    if not samples:
        raise_together([opened.damage for opened in inputs if opened.damage], "files")
        if first_bad:
            raise DataError(*first_bad.words)
        fix = "Check that it is the right file"
        fix += f", and that {row_function.name}() returns the rows to keep" if row_function else ""
        raise DataError(f"{inputs[0].file.name} has no rows. {fix}.")
    return samples, inputs


def _warn_of_absent_columns(seen: list[str], options: TokenizeOptions, where: RowFilter, raw: bool) -> None:
    """At once, since only the end of a long run can tell that no row has such a column."""
    clashes = [] if raw else [name for name in seen if fold(name) in LENGTHS]
    visible = [*seen, *map(beside_lengths, clashes), *(() if raw else (*LENGTHS, REPETITION))]
    absent = [name for name in options.keep_columns if fold(name) not in map(fold, seen)]
    for name in (*absent, *where.missing(visible)):
        warn("absent_column", f"the first rows have no column {name!r}. {suggest(name, seen)}")
    for name in clashes:
        if where.is_sql and fold(name) in map(fold, where.names):
            warn(
                "length_column", f"in where, {name} counts tokens. The input's own column is original_{name}."
            )


def _mapped_roles(options: TokenizeOptions) -> dict[str, str]:
    return {fold(role): name.strip() for role, _, name in (entry.partition("=") for entry in options.columns)}


def _with_roles(options: TokenizeOptions, roles: Mapping[str, str]) -> TokenizeOptions:
    return replace(options, columns=tuple(f"{role}={name}" for role, name in roles.items()))


def _present(roles: Mapping[str, str], seen: Sequence[str]) -> dict[str, str]:
    names = set(map(fold, seen))
    return {role: name for role, name in roles.items() if names & fold_paths(name)}


def _with_named_columns(
    options: TokenizeOptions, seen: Sequence[str], optional: Collection[str]
) -> TokenizeOptions:
    """Refuses an option that names a column which the first rows lack, or leaves it out if it is optional."""
    named = {"prompt_format": GivenPrompt(PromptOptions(prompt_format=options.prompt_format)).fields}
    named["candidates"] = [options.candidates] if options.candidates else []
    for option, names in named.items():
        columns = {name: _mapped_roles(options).get(fold(name), name) for name in names}
        absent = [column for name, column in columns.items() if name not in _present(columns, seen)]
        if absent and option not in optional:
            hint = suggest(absent[0], seen)
            raise OptionError(
                Option(option), f" names {absent[0]!r}, and the first rows have no such column. {hint}"
            )
        options = _reset(options, option) if absent else options
    for name in {"score", "min_margin"}.intersection(optional) if options.candidates is None else ():
        options = _reset(options, name)
    return options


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
                f"{name}: no recipe fits the columns {', '.join(batch.names[:20])}. Name their roles, as in ",
                Option("columns", ("text=NAME",)),
                " or ",
                Option("columns", ("prompt=NAME", "completion=NAME")),
                ", or reshape them with ",
                Option("map"),
                ". For prompts with no answer to train, give ",
                Option("recipe", "prompt"),
                ".",
            )
        chosen.setdefault(recipe, name)
    (recipe, name), *others = chosen.items()
    if others:
        raise OptionError(
            f"{name} needs recipe {recipe}, and {others[0][1]} needs {others[0][0]}. Give ",
            Option("recipe"),
            ", or make them two sources of a mixture.",
        )
    note("recipe", f"recipe {recipe}, chosen by the first rows")
    if recipe == "prompt":
        note(
            "read_as_prompts",
            "these rows have no answer, so they are read as prompts for RL, and nothing in them is trained. "
            "If a column holds answers, add ",
            Option("columns", ("completion=NAME",)),
            ".",
        )
    return recipe


def _make_recipe(options: TokenizeOptions, spec: TokenizerSpec, optional: Collection[str]) -> Recipe:
    """The recipe, whose `options` lack those of `optional` whose values it can't take."""
    recipe, encoder = RECIPES[options.recipe], Encoder(spec, fast=False)
    try:
        return recipe(options, encoder)
    except OptionError:
        # A recipe may take an option and not all its values: text has no turns to drop.
        milder = reduce(_reset, {"overlong", "train_on"}.intersection(optional), options)
        if milder == options:
            raise
        return recipe(milder, encoder)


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
        chat_template=_read_template(options),
    )


def _read_template(options: TokenizeOptions) -> str | None:
    """The template in a file, or given as text. None leaves the tokenizer's own, and "" stands for none."""
    if options.template_file:
        return template_in(_read_file("chat_template", options.template_file, "a Jinja file, or `none`"))
    given = options.chat_template
    return "" if given and given.lower() == "none" else given


def _read_file(option: str, place: str, wanted: str) -> str:
    try:
        text = decode_text(Location.of(place).path.read_bytes(), place)
    except OSError as error:
        raise OptionError(f"{option} {place[:200]}: {error.strerror}. Give {wanted}.") from error
    if not text.strip():
        raise OptionError(f"{option} {place} is empty. Give {wanted}.")
    return text
