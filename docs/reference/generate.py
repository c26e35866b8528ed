"""Writes the reference pages in this folder, and the config's JSON Schema, from the code's docstrings.

Run `make reference` after changing an option or a public function. A test fails until then.
"""

import ast
import inspect
import json
import textwrap
from dataclasses import MISSING, fields, is_dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro

import mixprep
import mixprep.torch
import mixprep.weighting
from mixprep.cli.command import Command
from mixprep.cli.main import COMMANDS, command_class
from mixprep.mixing.config import keys
from mixprep.mixing.config.loading import SOURCE_KEYS, TOP_KEYS

ROOT = Path(__file__).resolve().parents[2]
NOTICE = "<!-- Made from the code by `make reference`. Edit the docstrings, not this page. -->\n\n"
NUMBER = r"^[-+]?[\d.][\d_,.]*([eE][-+]?\d+)?\s*[kKmMbBgGtT%]?$"
DATASET_INFO = (
    "A LLaMA-Factory dataset_info.json, whose entry of this source's name gives its path and columns."
)


def field_docs(kind):
    """The string under each field of a dataclass, which Python doesn't keep."""
    docs = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        [definition] = ast.parse(inspect.getsource(base)).body
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[field.target.id] = " ".join(after.value.value.split())
    return docs


def options_of(kind):
    """The type, default and meaning of each field, by name."""
    hints, docs = get_type_hints(kind, include_extras=True), field_docs(kind)
    return {each.name: (hints[each.name], each.default, docs.get(each.name, "")) for each in fields(kind)}


def alternatives(hint):
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [each for part in get_args(hint) if part is not NoneType for each in alternatives(part)]
    return [hint]


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def option_row(name, hint, default, meaning):
    choices = [
        f"`{each}`" for part in alternatives(hint) if get_origin(part) is Literal for each in get_args(part)
    ]
    if choices and len(alternatives(hint)) == 1:
        meaning += f" Choices: {', '.join(choices)}."
    if default in (MISSING, None, ()) or default is False or is_dataclass(default):
        return [f"`{name}`", "", meaning]
    shown = keys.show(default) if isinstance(default, Fraction) else json.dumps(default).strip('"')
    return [f"`{name}`", f"`{shown}`", meaning]


def flag_rows(kind):
    for name, (hint, default, meaning) in options_of(kind).items():
        marks = getattr(hint, "__metadata__", ())
        settings = next((mark for mark in marks if hasattr(mark, "metavar")), None)
        if is_dataclass(inner := alternatives(hint)[0]):
            yield from flag_rows(inner)
        elif tyro.conf.Positional in marks:
            yield option_row(getattr(settings, "metavar", None) or name.upper(), hint, default, meaning)
        elif name not in options_of(Command) and tyro.conf.Suppress not in marks:
            flag = getattr(settings, "name", None) or name
            yield option_row("--" + flag.replace("_", "-"), hint, default, meaning)


def commands_page():
    page = "# Commands\n\nEvery command takes `--json`, which prints its result as one object, "
    page += "and `--debug`. Numbers may be written as `8K`, `1.5B` or `5%`.\n"
    for name in COMMANDS:
        summary, _, example = inspect.getdoc(command_class(name)).partition("Example: ")
        page += f"\n## {name}\n\n{summary.strip()}\n\n"
        if example:
            page += f"```sh\n{example}\n```\n\n"
        page += table(["option", "default", "meaning"], flag_rows(command_class(name)))
    return page


def config_options():
    """The keys of the top and those of a source. A key such as `alpha` means something else in each."""
    source = options_of(mixprep.TokenizeOptions) | options_of(keys.SourceConfig)
    source["dataset_info"] = (str, None, DATASET_INFO)
    top = source | options_of(keys.MixConfig)
    return {key: top[key] for key in TOP_KEYS}, {key: source[key] for key in SOURCE_KEYS}


def config_page():
    top, source = config_options()
    tokenizing = options_of(mixprep.TokenizeOptions).keys() - options_of(keys.SourceConfig).keys()
    own = options_of(keys.MixConfig)
    sections = {
        "At the top": {key: top[key] for key in top if key in own},
        "In a source": {key: source[key] for key in source if key == "alpha" or key not in top},
        "In a source, or at the top for all sources": {key: top[key] for key in top if key not in own},
        "In a stage": options_of(keys.Stage),
        "In `decontaminate`": options_of(keys.Decontaminate),
        "In `after`": options_of(keys.After),
        "In `expect`": options_of(keys.Expect),
        "In `expect`, at the top only": options_of(keys.ExpectOfMixture),
    }
    page = "# Config keys\n\nEvery option of [`tokenize`](commands.md#tokenize) is also a key of a source, "
    page += "and may stand at the top.\n`index` takes the options of [`index`](commands.md#index).\n"
    for title, options in sections.items():
        rows = [
            option_row(key, *option) for key, option in options.items() if key in own or key not in tokenizing
        ]
        page += f"\n## {title}\n\n" + table(["key", "default", "meaning"], rows)
    return page


def schema_of(hint):
    origin, parts = get_origin(hint), get_args(hint)
    if len(choices := alternatives(hint)) > 1:
        return {"anyOf": [schema_of(choice) for choice in choices]}
    if choices[0] is not hint:
        return schema_of(choices[0])
    if hint is keys.SourceConfig:
        return {"anyOf": [{"type": "string"}, object_schema(config_options()[1])]}
    if hint is keys.ExpectOfMixture:
        return object_schema(options_of(keys.Expect) | options_of(hint))
    if is_dataclass(hint):
        return object_schema(options_of(hint))
    if origin is Literal:
        return {"enum": list(parts)}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(parts[1])}
    if origin is tuple:
        # One value stands for a list of one, and a mapping for a list of KEY=VALUE.
        forms = [{"type": "array", "items": schema_of(parts[0])}, schema_of(parts[0])]
        return {"anyOf": [*forms, {"type": "object"}] if parts[0] is str else forms}
    if hint in (int, float, Fraction):
        return {"type": ["number", "string"], "pattern": NUMBER}
    return {bool: {"type": "boolean"}, str: {"type": ["string", "number"]}, Any: {}}[hint]


def object_schema(options):
    properties = {
        key: {"description": meaning} | schema_of(hint) for key, (hint, _, meaning) in options.items()
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def config_schema():
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A mixprep mixture"}
    return json.dumps(head | object_schema(config_options()[0]) | {"required": ["sources"]}, indent=1) + "\n"


def described(name, thing, level):
    """A heading, the parameters without their annotations, and the docstring."""
    text = f"\n{'#' * level} {name}\n\n"
    if (
        callable(thing)
        and not is_dataclass(thing)
        and not (inspect.isclass(thing) and issubclass(thing, Exception))
    ):
        parameters = inspect.signature(thing).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        call = textwrap.fill(f"{name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")
        text += f"```py\n{call}\n```\n\n"
    doc = inspect.cleandoc(thing.__doc__ or "")
    # A dataclass with no docstring gets its signature for one.
    return text if doc.startswith(f"{name}(") else f"{text}{doc}\n"


def python_page():
    page = "# The Python API\n\nOnly these names are public. A function returns what `--json` prints.\n"
    for module in (mixprep, mixprep.torch, mixprep.weighting):
        page += f"\n## {module.__name__}\n"
        for name in module.__all__:
            thing = getattr(module, name)
            page += described(name, thing, 3)
            if is_dataclass(thing):
                page += "\nFields, as in [Commands](commands.md): " + ", ".join(
                    f"`{f.name}`" for f in fields(thing)
                )
                page += ".\n"
            elif inspect.isclass(thing):
                for member, value in inspect.getmembers(thing):
                    function = value.fget if isinstance(value, property) else value
                    ours = inspect.isfunction(function) and function.__module__.startswith("mixprep")
                    if ours and not member.startswith("_"):
                        page += described(f"{name}.{member}", value, 4)
    return page


def generated():
    """The content of each file, by path."""
    pages = {"commands": commands_page(), "config": config_page(), "python": python_page()}
    files = {ROOT / f"docs/reference/{name}.md": NOTICE + page for name, page in pages.items()}
    return files | {ROOT / "mixprep/mixing/config/mixture.schema.json": config_schema()}


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content)
