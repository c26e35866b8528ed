"""`inspect` of raw input: what a sample of it holds, and the `tokenize` command that reads it.

Each command has been tried on the sample by the code that `tokenize` runs, with a stand-in tokenizer.
"""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import TypedDict

from mixprep.dataset.manifest import ColumnUse
from mixprep.dataset.provenance import Tally, describe_drops
from mixprep.dataset.summary import ColumnsSummary
from mixprep.encoding.spec import TokenizerSpec
from mixprep.encoding.stand_in import stand_in_tokenizer
from mixprep.errors import MixprepError, raise_together
from mixprep.filtering.where import RowFilter
from mixprep.findings import Finding, Option, Words, collected, report, warnings_in, worded
from mixprep.inputs.choosing import Exclusions
from mixprep.inputs.files import InputFile
from mixprep.inputs.finding import find_inputs, with_members
from mixprep.inputs.options import ReadOptions
from mixprep.inputs.rows import RawRows, ReadSettings
from mixprep.inputs.scanning import OpenedInput
from mixprep.inspecting.guesses import (
    Columns,
    Options,
    candidate_guesses,
    columns_of,
    form_guesses,
    role_guesses,
    type_of,
)
from mixprep.recipes.accounting import mapping
from mixprep.recipes.forms import COLUMNS
from mixprep.recipes.registry import RECIPES
from mixprep.storage.location import without_credentials
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.drop_checks import EXPECTED_DROPS, findings_of_rows_read, has_too_many_bad_rows
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import column_use
from mixprep.tokenizing.planning import first_batches, sample_inputs, settle, with_recipe

_MOST_FILES = 8
_LEAST_BATCHES = 4
"""Of about 64 KB each. Every file that is opened gives at least one."""
_MOST_COPIED_BYTES = 4_000_000
_EXAMPLES, _MOST_CHARACTERS = 2, 300
_MOST_SUGGESTIONS = 4

# These say nothing about the rows, since they may not hold for the user's tokenizer.
_ABOUT_THE_TOKENIZER = ("other_tokenizer", "unread_variable", "lost_text", "lost_reasoning")
# With these on most rows, a run would succeed and train on the wrong thing.
_WRONG_ROWS: dict[str, Words] = {
    "templated_text": (
        " If they are your tokenizer's own, give ",
        Option("chat_template", "none"),
        " instead.",
    ),
    "json_source": (),
    "no_question": (),
}
# The advice to follow. Whether a flag means "train" or "don't" is for the user to say.
_ADVISED_OPTIONS = ("recipe", "columns", "message_keys")
_USERS_CHOICES = ("weight=", "message_loss_mask=", "label=")


class SampledFile(TypedDict):
    name: str
    split: str
    format: str


class SampledColumn(TypedDict):
    type: str
    rows: int
    """Those of the sample in which it is not empty."""


class Suggestion(TypedDict):
    command: str
    """TOKENIZER in it stands for the user's."""
    options: Options
    """The same as keys of a source, or as keywords of `TokenizeOptions`."""
    rows_kept: int
    dropped: dict[str, int]
    columns: ColumnsSummary
    kept_columns: list[str]
    """The unread columns that are stored all the same."""


class FirstLook(TypedDict):
    path: str
    files: int
    sampled_files: list[SampledFile]
    rows_sampled: int
    columns: dict[str, SampledColumn]
    examples: list[dict[str, str]]
    """The first rows, with each value as JSON that is cut short."""
    suggestions: list[Suggestion]
    """The best first."""
    command: str | None
    """That of the best."""
    reason: str | None
    """Why there is none."""


@dataclass(frozen=True)
class _Trial:
    """What some options make of the sample."""

    options: Options
    failure: Words = ()
    """Why they don't fit, or nothing if they do."""
    tally: Tally = field(default_factory=Tally)
    use: ColumnUse = field(default_factory=ColumnUse)
    findings: Sequence[Finding] = ()

    def improves_on(self, other: "_Trial") -> bool:
        """Advice that only puts one column in the place of another is no improvement."""
        if self.failure or other.failure:
            return not self.failure
        loses_no_more = sum(self.tally.dropped.values()) <= sum(other.tally.dropped.values())
        return loses_no_more and set(self.use.unread) < set(other.use.unread)


@dataclass(frozen=True)
class _Sample:
    options: TokenizeOptions
    first_rows: dict[str, RawRows]
    """Those by which `tokenize` chooses the recipe."""
    batches: list[tuple[OpenedInput, RawRows]]
    tokenizer: TokenizerSpec

    def trial(self, given: Options) -> _Trial:
        try:
            with collected(shown=False) as notes:
                options = with_recipe(self.first_rows, replace(self.options, **given))
                setup = settle(self.first_rows, options, self.tokenizer, RowFilter({}))
            convert = Converter(setup, fast=False)
            outcomes = [each.outcome for origin, batch in self.batches for each in convert(batch, origin)]
        except MixprepError as error:
            return _Trial(given, error.finding.words)
        tally = Tally.sum(outcome.tally for outcome in outcomes)
        findings = [*notes, *findings_of_rows_read(setup, outcomes)]
        findings = [each for each in findings if each.code not in ("recipe", *_ABOUT_THE_TOKENIZER)]
        tried = {"recipe": setup.options.recipe} | {name: value for name, value in given.items() if value}
        bad = tally.dropped.get("bad_row", 0)
        if first := next((each.first_reject for each in outcomes if each.first_reject), None):
            words = (f"{bad:,} of the {tally.rows_read:,} rows are bad. The first: ", *first.words)
            findings.append(Finding("bad_rows", words, count=bad))
            tried["on_error"] = "skip"
        failure = _failure(tally, findings, setup.options.recipe)
        return _Trial(tried, failure, tally, column_use(outcomes, setup.where), findings)

    def advised(self, trial: _Trial) -> _Trial:
        """The trial after taking such advice from the recipe's own warnings as makes it read more."""
        for finding in trial.findings:
            advice = _advice(finding.words)
            for options in filter(None, (self._as_format(advice, trial), advice)):
                if (other := self.trial(_joined(trial.options, options))).improves_on(trial):
                    return self.advised(other)
        return trial

    def _as_format(self, advice: Sequence[Option], trial: _Trial) -> list[Option]:
        """A `context` goes after the question. One that the file has before it is meant to come first."""
        question = next(
            (trial.use.read[role] for role in COLUMNS["question"] if role in trial.use.read), None
        )
        names = self.batches[0][1].names
        before = names[: names.index(question)] if question in names else []
        context = next((name for name in before if mapping("context", name) in advice), None)
        return [Option("prompt_format", f"{{{context}}}\\n{{{question}}}")] if context else []


def first_look(path: str, reading: ReadOptions) -> FirstLook:
    """Only the starts of a few files are read, so its time doesn't depend on the input's size."""
    files = find_inputs([path], splits=(), exclude=reading.exclude)
    # An archive on the Hub has only been listed so far.
    chosen = _spread(with_members(_spread(files), Exclusions(reading.exclude)))
    sample = _read_sample(chosen, TokenizeOptions(tokenizer="", on_error="skip", **vars(reading)))
    rows = [row for _, batch in sample.batches for row in batch.rows]
    columns = columns_of(rows)
    trials = _trials(sample, columns)
    fitting = _distinct([trial for trial in trials if not trial.failure])[:_MOST_SUGGESTIONS]
    report(*(fitting[0].findings if fitting else ()))
    unusual = {name: value for name, value in vars(reading).items() if value != getattr(ReadOptions(), name)}
    suggestions = [_suggestion(path, trial, unusual) for trial in fitting]
    opened = {each.file.name: each for each, _ in sample.batches}.values()
    return FirstLook(
        path=without_credentials(path),
        files=max(len(files), len(chosen)),
        sampled_files=[
            SampledFile(name=each.file.name, split=each.file.split, format=each.layout.format)
            for each in opened
        ],
        rows_sampled=sum(len(batch) + len(batch.unreadable) for _, batch in sample.batches),
        columns={name: {"type": type_of(values), "rows": len(values)} for name, values in columns.items()},
        examples=[{name: _shortened(value) for name, value in row.items()} for row in rows[:_EXAMPLES]],
        suggestions=suggestions,
        command=suggestions[0]["command"] if suggestions else None,
        reason=None if suggestions else _reason(trials),
    )


def _trials(sample: _Sample, columns: Columns) -> list[_Trial]:
    """The best first. If none fits, the first is the one with no options."""
    plain = sample.trial({})
    trials = [plain, *map(sample.trial, (*candidate_guesses(columns), *form_guesses(columns)))]
    # Where a recipe that trains answers knows the columns, other roles could only get around its refusals.
    if plain.options.get("recipe") in (None, "prompt", "text"):
        guessed = map(sample.trial, role_guesses(columns))
        trials += [trial for trial in guessed if plain.failure or trial.improves_on(plain)]
    trials = list(map(sample.advised, trials))
    # Of prompts that come with scored answers, the answers are what is meant to be trained.
    if plain.options.get("recipe") == "prompt":
        trials.sort(key=lambda trial: "candidates" not in trial.options or bool(trial.failure))
    return sorted(
        [*trials, plain], key=lambda trial: 0 if trial.failure else len(warnings_in(trial.findings))
    )


def _reason(trials: Sequence[_Trial]) -> str:
    plain, *guessed = trials
    nearest = next((trial for trial in guessed if trial.tally.rows_read), None)
    if plain.tally.rows_read or nearest is None:
        return worded(plain.failure)
    flags = shlex.join(_flags({name: value for name, value in nearest.options.items() if name != "on_error"}))
    return f"{worded(plain.failure)}\n{flags} was tried too. {worded(nearest.failure)}"


def _spread(files: Sequence[InputFile]) -> list[InputFile]:
    """Some from the first to the last. Splits follow each other, so the last is likely of another."""
    positions = (n * (len(files) - 1) // (_MOST_FILES - 1) for n in range(_MOST_FILES))
    return [files[position] for position in dict.fromkeys(positions)]


def _read_sample(files: Sequence[InputFile], options: TokenizeOptions) -> _Sample:
    reading, count = ReadSettings(options, skip_bad=True), max(_LEAST_BATCHES // len(files), 1)
    with ExitStack() as spools:
        first_rows, inputs = sample_inputs(files, options, spools, most_copied=_MOST_COPIED_BYTES)
        raise_together([each.damage for each in inputs if each.damage], "files")
        batches = [(each, batch) for each in inputs for batch in islice(first_batches(each, reading), count)]
    return _Sample(options, first_rows, batches, stand_in_tokenizer(options.pad_token))


def _failure(tally: Tally, findings: Sequence[Finding], recipe: str) -> Words:
    start, kept = f"With recipe {recipe}, ", tally.rows_kept
    for finding in findings:
        if finding.code in _WRONG_ROWS and 2 * (finding.count or 0) > tally.rows_read:
            cause = f"{start}most rows would be wrong, such as {finding.place}: "
            return (cause, *finding.words, *_WRONG_ROWS[finding.code])
        if finding.code == "bad_rows" and (
            not kept or has_too_many_bad_rows(tally, TokenizeOptions.max_errors)
        ):
            return (start, *finding.words)
    if not kept or kept < sum(
        count for reason, count in tally.dropped.items() if reason not in EXPECTED_DROPS
    ):
        reasons = describe_drops(tally.dropped)
        return (f"{start}most of the {tally.rows_read:,} rows would be dropped ({reasons}).",)
    return ()


def _advice(words: Words) -> list[Option]:
    """The options that a message starts by offering, as far as they leave nothing for the user to fill in."""

    def is_settled(option: Option) -> bool:
        values = option.value if isinstance(option.value, tuple) else (str(option.value),)
        is_open = any(each.endswith(("=NAME", "=KEY")) or each.startswith(_USERS_CHOICES) for each in values)
        return option.name in _ADVISED_OPTIONS and option.value is not None and not is_open

    return list(takewhile(is_settled, (word for word in words if isinstance(word, Option))))


def _joined(options: Options, advice: Sequence[Option]) -> Options:
    joined = {name: value for name, value in options.items() if name != "on_error"}
    for option in advice:
        earlier = joined.get(option.name, ())
        joined[option.name] = (*earlier, *option.value) if isinstance(option.value, tuple) else option.value
    return joined


def _distinct(trials: Sequence[_Trial]) -> list[_Trial]:
    """The first of those that read the same columns with the same recipe."""
    found: dict[object, _Trial] = {}
    for trial in trials:
        key = trial.options["recipe"], trial.options.get("score"), frozenset(trial.use.unread)
        found.setdefault(key, trial)
    return list(found.values())


def _suggestion(path: str, trial: _Trial, reading: Options) -> Suggestion:
    options = trial.options | reading
    words = ["mixprep", "tokenize", without_credentials(path), "--tokenizer", "TOKENIZER"]
    return Suggestion(
        command=shlex.join([*words, *_flags(options), "--out", "prepared"]),
        options=options,
        rows_kept=trial.tally.rows_kept,
        dropped=dict(trial.tally.dropped),
        columns={"read": trial.use.read, "unread": trial.use.unread},
        kept_columns=trial.use.unread if RECIPES[options["recipe"]].keeps_input else [],
    )


def _flags(options: Options) -> list[str]:
    return [word for name, value in options.items() for word in Option(name, value).as_arguments()]


def _shortened(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
