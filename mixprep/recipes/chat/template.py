"""Runs a chat template as transformers does, in Jinja's sandbox, without importing transformers."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mixprep.errors import OptionError
from mixprep.recipes.chat.conversation import Message, Refusal

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0", "length", "revindex", "revindex0"])
_verdicts: dict[tuple[type, str], bool] = {}


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with short cuts for the lookups that are most of a render's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja's verdict depends on the type and the name alone.
        key = (type(obj), attr)
        if key not in _verdicts:
            _verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return _verdicts[key]


class _GenerationMarks(Extension):
    """Prints the body of `{% generation %}`. Masks come from the text, so marks change nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """Takes no private names, with which a template could change how Python treats the object."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't have the attribute {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Makes dicts, and hides the class itself."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    def __init__(self, source: str, today: datetime, variables: Mapping[str, Any]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            raise_exception=_raise,
            strftime_now=lambda format: today.strftime(format),
            namespace=_Namespace,
            dict=_Dict(),
        )
        try:
            tree = sandbox.parse(source)
            self._compiled = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise OptionError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        self._variables = {**sandbox.globals, "documents": None, **variables}
        self.names = meta.find_undeclared_variables(tree)
        """The variables that it takes from outside."""
        constants = {str(constant.value).strip() for constant in tree.find_all(nodes.Const)}
        self.keywords = {text for text in constants if re.fullmatch(r"[<\[/◁]\S{2,40}", text)}
        """The tags, such as `</think>`, that it may look for in a message."""

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any], prompt: bool
    ) -> str:
        template, values = self._compiled, {**self._variables, **variables}
        values.update(messages=messages, tools=tools, add_generation_prompt=prompt)
        try:
            # `template.render` would merge the globals in again for each row.
            return "".join(
                template.root_render_func(Context(template.environment, values, None, template.blocks))
            )
        except SecurityError as error:
            raise OptionError(f"The chat template does what Jinja's sandbox forbids: {error}.") from error
        except Exception as error:
            raise Refusal(f"the chat template refuses it: {error or type(error).__name__}") from error
