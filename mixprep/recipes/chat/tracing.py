"""Finds out whether a chat template only copies the messages' texts, by watching one render.

If it does, other conversations of the same shape need no render of their own. The template is run on stand-in
texts, and everything that it does to them must be on a short list of harmless operations. A search for a
fixed string is allowed too: the result then holds for the texts that don't contain that string.
"""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from jinja2 import Undefined, nodes, pass_context
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from mixprep.recipes.chat.conversation import Message, Refusal
from mixprep.recipes.chat.template import Sandbox, Template

# These tell only a value's type, or pick from a container, whatever the texts in it.
_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "boolean", "true"}
_TYPE_TESTS |= {"false", "number", "integer", "float"}
_CONTAINER_FILTERS = {"length", "count", "list", "first", "last", "reverse", "items", "map"}
_CONTAINER_FILTERS |= {"select", "reject", "selectattr", "rejectattr"}
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace"}


class TemplateTracer:
    def __init__(self, template: Template, stand_in: re.Pattern[str]) -> None:
        """`stand_in` matches the texts of the messages that will be traced."""
        self._sandbox = _TracingSandbox(stand_in)
        self._template = template.in_sandbox(self._sandbox)

    def searched_for(
        self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any]
    ) -> set[str] | None:
        """The strings that the template looks for in the texts, or None if it does more than that.

        For texts that have none of them, are not empty, and have no space at either end, the render is that
        of `messages` with the stand-ins replaced.
        """
        self._sandbox.searched, self._sandbox.only_copies = set(), True
        try:
            self._template.render(messages, tools, variables, False)
        except Refusal:
            return None
        return self._sandbox.searched if self._sandbox.only_copies else None


class _TracingSandbox(Sandbox):
    intercepted_binops = Sandbox.intercepted_binops | {"%"}

    def __init__(self, stand_in: re.Pattern[str]) -> None:
        super().__init__()
        self._stand_in = stand_in
        self.searched: set[str] = set()
        self.only_copies = True
        self.filters.update(
            {name: self._watched(name, f, self._see_filter) for name, f in self.filters.items()}
        )
        self.tests.update({name: self._watched(name, f, self._see_test) for name, f in self.tests.items()})
        # With the context, so that Jinja doesn't run them once, when it compiles.
        self.filters["_seen"] = pass_context(lambda _, value, use: self._see_use(value, use))
        self.filters["_compared"] = pass_context(
            lambda _, result, *sides: self._see_comparison(result, *sides)
        )

    def instrument(self, tree: nodes.Template) -> nodes.Template:
        traced: nodes.Template = _Instrumenter().visit(super().instrument(tree))
        return traced.set_environment(self)  # type: ignore[return-value]

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if self._is_text(owner):
            self._see_method(str(owner), name, args)
        elif isinstance(owner, dict) and name in ("get", "items", "keys", "values"):
            self.only_copies &= not self._holds_text(args[:1])
        elif not isinstance(function, Macro) and function is not self.globals["namespace"]:
            given = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
            is_generation_mark = name == "_body"
            self.only_copies &= is_generation_mark or not self._holds_text([owner, args, given])
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.only_copies &= not self._holds_text([left, right])
        return super().call_binop(context, operator, left, right)

    def _is_text(self, value: Any) -> bool:
        return isinstance(value, str) and self._stand_in.search(value) is not None

    def _holds_text(self, value: Any) -> bool:
        """True also for a value that can't be looked into, such as a generator."""
        if isinstance(value, dict):
            return self._holds_text(list(value.values()))
        if isinstance(value, list | tuple):
            return any(map(self._holds_text, value))
        return self._is_text(value) or not (value is None or isinstance(value, str | int | float | Undefined))

    def _watched(self, name: str, function: Any, see: Callable[[str, list[Any]], None]) -> Any:
        @wraps(function)
        def watched(*args: Any, **keywords: Any) -> Any:
            # Jinja passes some filters its context first.
            see(name, [*args[1 if hasattr(function, "jinja_pass_arg") else 0 :], *keywords.values()])
            return function(*args, **keywords)

        return watched

    def _see_filter(self, name: str, values: list[Any]) -> None:
        value, *args = values
        if name in ("default", "d", "_checked_value") or not self._holds_text(values):
            return
        if not self._is_text(value):
            is_picking = name in _CONTAINER_FILTERS or name == "_counted_loop"
            self.only_copies &= is_picking and not self._holds_text(args)
        elif name not in ("string", "safe"):
            self._see_method(value, "strip" if name == "trim" else name, tuple(args))

    def _see_test(self, name: str, values: list[Any]) -> None:
        self.only_copies &= name in _TYPE_TESTS or not self._holds_text(values)

    def _see_method(self, text: str, name: str, args: tuple[Any, ...]) -> None:
        if name in ("strip", "lstrip", "rstrip"):
            self.only_copies &= all(isinstance(spaces, str) and spaces.isspace() for spaces in args)
        elif name in _SEARCHES and args and (len(args) == 1 or not name.endswith("with")):
            self._see_search(text, args[0])
        else:
            self.only_copies = False

    def _see_search(self, text: str, sought: Any) -> None:
        """In a text with markup around it, a match could lie across the border."""
        if isinstance(sought, str) and self._stand_in.fullmatch(text) and sought not in text:
            self.only_copies &= not self._is_text(sought)
            self.searched.add(sought)
        else:
            self.only_copies = False

    def _see_use(self, value: Any, use: str) -> Any:
        if use == "printed":
            # Python prints the texts inside a container with quotes and escapes.
            self.only_copies &= isinstance(value, str) or not self._holds_text(value)
        else:
            self.only_copies &= not self._is_text(value)
        return value

    def _see_comparison(self, result: Any, left: Any, operator: str, right: Any) -> Any:
        if operator in ("in", "notin"):
            if self._is_text(right):
                self._see_search(right, left)
            else:
                self.only_copies &= not self._holds_text([left, None if isinstance(right, dict) else right])
        elif self._holds_text([left, right]):
            held, other = (left, right) if self._holds_text(left) else (right, left)
            if operator not in ("eq", "ne") or (other and isinstance(other, list | tuple | dict)):
                self.only_copies = False
            elif self._is_text(held) and isinstance(other, str) and other:
                self._see_search(held, other)
        return result


class _Instrumenter(NodeTransformer):
    """Adds a filter wherever Jinja would use a value in plain Python, unseen by the sandbox."""

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_seen(part, "printed") for part in node.nodes]
        elif isinstance(node, nodes.Getitem):
            node.node = _seen(node.node, "indexed")
            if not isinstance(node.arg, nodes.Slice):
                node.arg = _seen(node.arg, "key")
        elif isinstance(node, nodes.Pair):
            node.key = _seen(node.key, "key")
        elif isinstance(node, nodes.Compare):
            # The sides are evaluated twice. A second look can only add to what was seen.
            left, checked = node.expr, node
            for operand in node.ops:
                sides = [left, nodes.Const(operand.op), operand.expr]
                left, checked = operand.expr, nodes.Filter(checked, "_compared", sides, [], None, None)  # type: ignore[assignment]
            return checked.set_lineno(node.lineno)
        return node


def _seen(node: nodes.Expr, use: str) -> nodes.Expr:
    return nodes.Filter(node, "_seen", [nodes.Const(use)], [], None, None, lineno=node.lineno)
