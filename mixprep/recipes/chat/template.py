"""Runs a chat template as transformers does, in Jinja's sandbox, without importing transformers."""

import json
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sized
from datetime import datetime
from itertools import islice
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, Undefined, meta, nodes, pass_context
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.recipes.chat.conversation import Message, Refusal

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS: dict[type, set[str]] = {
    LoopContext: {"first", "last", "index", "index0", "length", "revindex", "revindex0"},
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith"},
    dict: {"get", "items", "keys", "values"},
}
_usual_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_verdicts: dict[tuple[type, str], bool] = {}

# The limits of one render. Some templates compare each message with all others, and get steps for that too.
_MOST_STEPS = 1_000_000
_STEPS_PER_PAIR_OF_MESSAGES = 10
_MOST_CHARACTERS = 100_000_000
_COPIED_CHARACTERS_PER_STEP = 10_000
_MOST_BITS = 10_000
_PIECES_AT_ONCE = 256


class _OverLimit(Exception):
    """The argument says what the template does."""


def _check_size(size: int) -> None:
    if size > _MOST_CHARACTERS:
        raise _OverLimit(f"makes a text or a list of over {_MOST_CHARACTERS:,} characters")


def _size(value: Any) -> int:
    """An item of a list takes about as much memory as eight characters."""
    return len(value) if isinstance(value, str) else 8 * len(value) if isinstance(value, list | tuple) else 0


class _DirectLookups(CodeGenerator):
    """Compiles `a.b` and `a['b']` to a plain lookup where `a` is a dict with that key, as the sandbox would.

    Most of a render's time would otherwise go into calling the sandbox.
    """

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _look_up(self, owner: nodes.Node, key: str, method: str, frame: Frame) -> None:
        self.write(f"(owner[{key!r}] if type(owner := ")
        self.visit(owner, frame)
        self.write(f") is dict and {key!r} in owner else environment.{method}(owner, {key!r}))")


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's rules, with limits on time and memory, and short cuts for the most frequent lookups."""

    code_generator_class = _DirectLookups
    intercepted_binops = frozenset(["*", "**"])
    steps_left = _MOST_STEPS

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, loopcontrols])
        self.globals.update(raise_exception=_raise, namespace=_Namespace, dict=_Dict())
        self.filters.update(
            tojson=_to_json,
            # With the context, so that Jinja doesn't run it once, when it compiles.
            _counted_loop=pass_context(lambda _, items: self._counted_loop(items)),
            _checked_value=self._checked_value,
        )

    def instrument(self, tree: nodes.Template) -> nodes.Template:
        """Passes what each loop runs over, and each value that is assigned, through the sandbox's checks."""

        def filtered(node: nodes.Node, name: str) -> nodes.Filter:
            return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

        for loop in list(tree.find_all(nodes.For)):
            loop.iter = filtered(loop.iter, "_counted_loop")
        # Only a namespace carries a value from one round of a loop to the next, where it can grow.
        for assignment in list(tree.find_all(nodes.Assign)):
            if isinstance(assignment.target, nodes.NSRef):
                assignment.node = filtered(assignment.node, "_checked_value")
        for block in list(tree.find_all(nodes.AssignBlock)):
            if isinstance(block.target, nodes.NSRef):
                block.filter = nodes.Filter(block.filter, "_checked_value", [], [], None, None)
        return tree

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _OverLimit(f"takes over {_MOST_STEPS:,} steps")

    def _counted_loop(self, items: Any) -> Any:
        if isinstance(items, Sized):
            self._spend(len(items))
        elif isinstance(items, Iterator):
            return self._counted_one_by_one(items)
        return items

    def _counted_one_by_one(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(1)
            yield item

    def _checked_value(self, value: Any) -> Any:
        if (size := _size(value)) >= _COPIED_CHARACTERS_PER_STEP:
            _check_size(size)
            # Adding to a value copies it, so each round of such a loop takes longer than the last.
            self._spend(size // _COPIED_CHARACTERS_PER_STEP)
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        # A call takes as long as ten rounds of a loop.
        self._spend(10)
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            # `getattr` has allowed this method, and it takes none of Jinja's own arguments.
            keywords.pop("_loop_vars", None)
            keywords.pop("_block_vars", None)
            return function(*args, **keywords)
        if type(function) is Macro:
            # A value can also grow from one call of a recursion to the next.
            _check_size(sum(map(_size, (*args, *keywords.values()))))
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise _OverLimit(f"makes a number of over {_MOST_BITS:,} bits")
        elif isinstance(left, int) or isinstance(right, int):
            _check_size(_size(left) * right if isinstance(right, int) else _size(right) * left)
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(None, obj, attribute)
        if kind is _Namespace and attribute in vars(obj):
            return vars(obj)[attribute]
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

    # Its values are plain attributes, which are quicker to look up than those of Jinja's own.
    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **values: Any) -> None:
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't have the attribute {name!r}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {vars(self)!r}>"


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
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return _usual_json(x)
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _keys_looked_up(tree: nodes.Template) -> set[str]:
    """The names in `a.key`, `a['key']`, `a.get('key')`, `'key' in a` and `a | selectattr('key')`."""
    lookups = tree.find_all((nodes.Getitem, nodes.Call, nodes.Compare, nodes.Filter))
    named = {str(constant.value) for lookup in lookups for constant in lookup.find_all(nodes.Const)}
    return named | {node.attr for node in tree.find_all(nodes.Getattr)}


class Template:
    def __init__(
        self, source: str, today: datetime, variables: Mapping[str, Any], sandbox: Sandbox | None = None
    ) -> None:
        self.today = today
        self._made_from, self._sandbox = (source, today, variables), sandbox or Sandbox()
        self._sandbox.globals["strftime_now"] = lambda format: today.strftime(format)
        try:
            tree = self._sandbox.parse(source)
            self.names = meta.find_undeclared_variables(tree)
            """The variables that it takes from outside."""
            self.keys = _keys_looked_up(tree)
            """The names of the keys that it may look up, in a message or in anything else."""
            constants = {str(constant.value).strip() for constant in tree.find_all(nodes.Const)}
            self._compiled = self._sandbox.from_string(self._sandbox.instrument(tree))
        except TemplateSyntaxError as error:
            raise OptionError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        self._variables = {**self._sandbox.globals, "documents": None, **variables}
        self.keywords = {text for text in constants if re.fullmatch(r"[<\[/◁]\S{2,40}", text)}
        """The tags, such as `</think>`, that it may look for in a message."""

    def in_sandbox(self, sandbox: Sandbox) -> "Template":
        return Template(*self._made_from, sandbox)

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any], prompt: bool
    ) -> str:
        template, values = self._compiled, {**self._variables, **variables}
        values.update(messages=messages, tools=tools, add_generation_prompt=prompt)
        self._sandbox.steps_left = _MOST_STEPS + _STEPS_PER_PAIR_OF_MESSAGES * len(messages) ** 2
        # `template.render` would merge the globals in again for each row.
        pieces = template.root_render_func(Context(self._sandbox, values, None, template.blocks))
        text = ""
        try:
            while some := list(islice(pieces, _PIECES_AT_ONCE)):
                _check_size(len(text) + sum(map(len, some)))
                text += "".join(some)
            return text
        except (_OverLimit, MemoryError, RecursionError) as error:
            # The frames hold the huge values, for as long as a caller holds the error.
            traceback.clear_frames(error.__traceback__)
            causes = {MemoryError: "runs out of memory", RecursionError: "calls itself without end"}
            raise OptionError(
                f"The chat template {causes.get(type(error), error)} for one row, which is over the limit. "
                "Mend it, or give another with ",
                Option("chat_template"),
                ".",
            ) from error
        except SecurityError as error:
            raise OptionError(f"The chat template does what Jinja's sandbox forbids: {error}.") from error
        except Exception as error:
            raise Refusal(f"the chat template refuses it: {str(error) or type(error).__name__}") from error
