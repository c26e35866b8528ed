"""One SQL expression from a user, run by a DuckDB that can reach nothing but the batch it is given.

A row's result must depend on that row alone. So an expression may hold no aggregate, subquery or function of
the time or of chance. Nor may the types that a batch happens to have matter, though SQL is strict about them:
each expression is adapted to the batch's schema, so that an absent column or field is null, and text that is
used as a number is read as one, as the cells of a CSV file must be. An operation that fails on a value gives
null, and NaN is null.
"""

import copy
import json
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.errors import DataError, OptionError, suggest
from mixprep.inputs.options import fold
from mixprep.ragged import to_numpy

# A node of DuckDB's parse tree. Its keys may change with the version, so nodes are only made by parsing.
Node = dict[str, Any]

_MOST_CHARACTERS = 100_000

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    # Each worker has one core.
    "threads": 1,
    "async_threads": 0,
}
_ALLOWED_NODES = {
    *("BETWEEN", "CASE", "CAST", "COLLATE", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT"),
    *("FUNCTION", "LAMBDA", "OPERATOR"),
}
# SQL calls these without brackets, so they are parsed as columns.
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# DuckDB's catalogue marks these as constant, though they depend on the day, the settings or the version.
_UNSTABLE = re.compile(r"age|version|getenv|getvariable|current_.*|json_(de)?serialize_.*")
_TAKES_LAMBDA = re.compile(r"(list_|array_)?(transform|apply|filter|reduce)")
_NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)")
_WHOLE_NUMBER = r"'\s*[+-]?\d{1,38}\s*'"
# The key that marks a node which reads a text as a number. Its value is the SQL for that text.
_READS = "reads_text"
# These are never taken for the name of a column, so that a slip such as `a AND AND b` is called one.
_NO_COLUMNS = ("and", "or", "not", "null", "true", "false")
_TEXT_TYPES, _NULL_TYPE = ("VARCHAR", "JSON"), '"NULL"'


@cache
def _connection_of(thread: int) -> Any:
    import duckdb

    connection = duckdb.connect(config=dict(_SETTINGS))
    connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true").fetchall()
    return connection


def _connection() -> Any:
    return _connection_of(threading.get_ident())


def _rows(query: str) -> list[Any]:
    return list(_connection().execute(query).fetchall())


def _quoted(text: str, mark: str = "'") -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def _parse(query: str) -> Node:
    return dict(json.loads(_rows(f"SELECT json_serialize_sql({_quoted(query)})")[0][0]))


def _select_list(tree: Node) -> list[Node]:
    return list(tree["statements"][0]["node"]["select_list"])


def _select(nodes: Sequence[Node]) -> str:
    """The text `SELECT node, node, ...`."""
    tree = _parse("SELECT 1")
    tree["statements"][0]["node"]["select_list"] = list(nodes)
    return str(_rows(f"SELECT json_deserialize_sql({_quoted(json.dumps(tree))})")[0][0])


def _sql(node: Node) -> str:
    return _select([node]).removeprefix("SELECT ")


def _children(parent: Any) -> Iterator[Node]:
    """The expressions directly within a node."""
    for child in parent.values() if isinstance(parent, dict) else parent:
        if isinstance(child, dict) and "class" in child:
            # The type of a cast is no expression.
            if child["class"] != "TYPE":
                yield child
        elif isinstance(child, dict | list):
            yield from _children(child)


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from _descendants(child)


def _become(node: Node, template: str) -> None:
    """Replaces `node` in place by the SQL `template`, in which the column `it` stands for the old node."""
    [new] = _select_list(_parse(f"SELECT {template}"))
    for spot in [each for each in _descendants(new) if each.get("column_names") == ["it"]]:
        spot.clear()
        spot.update(copy.deepcopy(node))
    node.clear()
    node.update(new)


def _lambda_of(node: Node) -> tuple[Node, list[str]] | None:
    """The lambda that a call passes, with its parameters. Anywhere else, `a -> b` reaches into JSON."""
    if not _TAKES_LAMBDA.fullmatch(node.get("function_name", "").lower()):
        return None
    for function in list(_children(node))[1:2]:
        if function["class"] == "LAMBDA":
            parts = _descendants(function["lhs"])
            return function, [fold(part["column_names"][0]) for part in parts if "column_names" in part]
    return None


def _column_nodes(node: Node, parameters: Collection[str] = ()) -> Iterator[Node]:
    if node["class"] == "COLUMN_REF" and fold(node["column_names"][0]) not in parameters:
        yield node
    function, own = _lambda_of(node) or (None, [])
    for child in _children(node):
        if child is function:
            yield from _column_nodes(child["expr"], [*parameters, *own])
        else:
            yield from _column_nodes(child, parameters)


@cache
def _catalogue() -> dict[str, list[tuple[str, str | None, str | None]]]:
    """For each function, the type, stability and macro text of each of its overloads."""
    found: dict[str, list[tuple[str, str | None, str | None]]] = {}
    query = (
        "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
    )
    for name, kind, stability, macro in _rows(query):
        found.setdefault(name, []).append((kind, stability, macro))
    return found


def _objection(node: Node) -> str | None:
    """Why this node, apart from what it holds, is not allowed."""
    if node["class"] not in _ALLOWED_NODES:
        what = {"SUBQUERY": "a subquery", "WINDOW": "a window function"}.get(node["class"], "this")
        return f"{what} is not allowed, as the expression sees one row at a time"
    if node["class"] == "COLUMN_REF" and fold(node["column_names"][0]) in _CLOCKS:
        return f"{node['column_names'][0]} is not allowed, as it changes from run to run. Write the date"
    if node["class"] != "FUNCTION" or node["is_operator"]:
        return None
    name = node["function_name"].lower()
    if node["schema"] not in ("", "main"):
        return f"write {name}({node['schema']}, ...) in place of {node['schema']}.{name}(...)"
    if name not in _catalogue():
        hint = suggest(name, _catalogue())
        return f"there is no function {name!r}" + (f". {hint}" if hint.startswith("Did") else "")
    overloads = [each for each in _catalogue()[name] if each[0] in ("scalar", "macro")]
    if not overloads:
        return f"{name}() is not allowed, as the expression sees one row at a time, and nothing else"
    if _UNSTABLE.fullmatch(name) or not any(_is_stable(*each) for each in overloads):
        return f"{name}() is not allowed, as its result depends on more than the row"
    return None


def _is_stable(kind: str, stability: str | None, macro: str | None) -> bool:
    if kind == "scalar":
        return stability == "CONSISTENT"
    tree = _parse(f"SELECT {macro}")
    return not tree["error"] and not any(map(_objection, _descendants(_select_list(tree)[0])))


class _ArrowStream:
    """Hands DuckDB a batch by Arrow's C interface. Given the batch itself, it would start Arrow's threads."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch = batch

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._batch.__arrow_c_stream__()


@dataclass(frozen=True)
class _Scope:
    """What a part of the expression can see."""

    table: str
    """SQL for a table with the batch's columns, and one for each parameter."""
    columns: Mapping[str, str]
    """The name in that table of each column that the batch has, by the folded name that the user wrote."""
    strict: bool
    """Whether an operation that doesn't suit a column's type is an error. If not, it gives null."""
    parameters: tuple[str, ...] = ()
    """Those of the lambdas around it."""

    def types(self, nodes: Sequence[Node]) -> list[Any]:
        return list(_connection().sql(f"{_select(nodes)} FROM {self.table}").types)

    def with_parameters(self, names: Sequence[str], values: Sequence[Node]) -> "_Scope":
        named = [value | {"alias": name} for name, value in zip(names, values, strict=False)]
        others = _quoted("|".join(map(re.escape, names)))
        rest = f"COLUMNS(lambda name: NOT regexp_full_match(name, {others}))"
        table = f"({_select(named)}, {rest} FROM {self.table})"
        return replace(self, table=table, parameters=(*self.parameters, *names))


@dataclass(frozen=True)
class SqlExpression:
    """Conditions that must all hold, or with `forms` one value. It can be pickled."""

    text: str
    conditions: list[Node]
    option: str = "where"
    """What messages call it."""
    forms: tuple[str, ...] = ()
    """The SQL for each column that `values` gives, in which `it` stands for the value."""
    _queries: dict[tuple[pa.Schema, tuple[str, ...], bool], str] = field(default_factory=dict, compare=False)

    @staticmethod
    def parse(text: str, option: str = "where", forms: tuple[str, ...] = ()) -> "SqlExpression":
        """Raises OptionError, with the position, for anything but one expression about one row."""
        if len(text) > _MOST_CHARACTERS:
            raise OptionError(
                f"{option} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}."
            )
        try:
            text = _with_columns_quoted(text.replace("\0", " ").encode("utf-8", "replace").decode())
            unparsed = SqlExpression(text, [], option, forms)
            tree = _parse(f"SELECT {text}")
            if tree["error"]:
                position = unparsed._position({"query_location": int(tree.get("position", -1))})
                unparsed._fail(tree["error_message"], position)
            if not _is_one_expression(tree):
                wanted = "value, such as floor(score)" if forms else "condition, such as score >= 4"
                unparsed._fail(f"give one {wanted}, with no SELECT, FROM or comma", None)
            [root] = _select_list(tree)
            for node in _descendants(root):
                if objection := _objection(node):
                    unparsed._fail(objection, unparsed._position(node))
        except RecursionError:
            raise OptionError(f"{option} nests too deeply. Write it with fewer brackets.") from None
        is_several = root["type"] == "CONJUNCTION_AND" and not forms
        return SqlExpression(text, list(_children(root)) if is_several else [root], option, forms)

    def __bool__(self) -> bool:
        return bool(self.conditions)

    @property
    def names(self) -> list[str]:
        """The columns that it mentions, as they were written."""
        nodes = [node for condition in self.conditions for node in _column_nodes(condition)]
        return list(dict.fromkeys(node["column_names"][0] for node in nodes))

    def partition(self, names: Collection[str]) -> tuple["SqlExpression", "SqlExpression"]:
        """The conditions that mention none of `names`, and the others."""
        without, others = SqlExpression(self.text, []), SqlExpression(self.text, [])
        for condition in self.conditions:
            mentions = any(fold(node["column_names"][0]) in names for node in _column_nodes(condition))
            (others if mentions else without).conditions.append(condition)
        return without, others

    def fail_at_column(self, name: str, problem: str) -> NoReturn:
        nodes = (node for condition in self.conditions for node in _column_nodes(condition))
        self._fail(problem, self._position(next(node for node in nodes if node["column_names"][0] == name)))

    def _position(self, node: Node) -> int | None:
        """In characters of the user's text. DuckDB counts the bytes of the whole query."""
        query, at = f"SELECT {self.text}".encode(), node.get("query_location", -1)
        return len(query[len("SELECT ") : at].decode(errors="ignore")) if 0 <= at <= len(query) else None

    def _fail(self, problem: str, position: int | None) -> NoReturn:
        problem += "" if problem.endswith((".", "?")) else "."
        if position is None:
            raise OptionError(f"{self.option} {self.text[:200]!r}: {problem}")
        start = max(position - 60, 0)
        excerpt, pointer = (
            re.sub(r"\s", " ", self.text[start : position + 40]),
            " " * (position - start) + "^",
        )
        raise OptionError(f"{self.option}, at character {position + 1}: {problem}\n  {excerpt}\n  {pointer}")

    def evaluate(self, columns: Mapping[str, pa.Array], rows: int, *, strict: bool) -> NDArray[np.int8]:
        """For each row 1 if it passes, 0 if not, and -1 for null."""
        return to_numpy(self.values(columns, rows, strict=strict).column(0))

    def values(self, columns: Mapping[str, pa.Array], rows: int, *, strict: bool) -> pa.RecordBatch:
        """The result for one or more rows. `columns` may lack some `names`.

        If `strict`, a column of a type that the expression can't take is an error, and otherwise null.
        """
        import duckdb

        aliases = {fold(name): f"column {number}" for number, name in enumerate(columns)}
        arrays = {aliases[fold(name)]: column for name, column in columns.items()}
        batch = pa.record_batch(arrays | {"any column": pa.nulls(rows)})
        _connection().register("batch", _ArrowStream(batch))
        try:
            key = batch.schema, tuple(aliases), strict
            if key not in self._queries:
                self._queries[key] = self._query(_Scope("batch", aliases, strict))
            result = pa.RecordBatchReader.from_stream(_connection().sql(self._queries[key]))
            return pa.concat_batches(list(result))
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise DataError(
                f"{self.option} {self.text[:200]!r} fails on a row: {_first_line(error)}"
            ) from error
        finally:
            _connection().unregister("batch")

    def _query(self, scope: _Scope) -> str:
        conditions = copy.deepcopy(self.conditions)
        if self.forms:
            self._adapt(conditions[0], scope)
            columns = ", ".join(f'{form} AS "{number}"' for number, form in enumerate(self.forms))
            return f"SELECT {columns} FROM (SELECT {_sql(conditions[0])} AS it FROM batch)"
        for condition in conditions:
            position, is_strict = self._position(condition), _is_strict(condition, scope)
            is_constant = condition["class"] == "CONSTANT"
            self._adapt(condition, scope)
            kind = str(scope.types([condition])[0])
            is_truth = kind in ("BOOLEAN", _NULL_TYPE, *_TEXT_TYPES) or _NUMBER_TYPE.fullmatch(kind)
            if is_strict and not is_truth:
                self._fail(f"this is of type {kind}, and must be true or false", position)
            if is_constant and kind in _TEXT_TYPES:
                self._fail("this is a text, and must be true or false. Leave out the outer quotes", position)
            _become(condition, "TRY_CAST(it AS BOOLEAN)" if is_truth else "NULL")
        return f"SELECT coalesce(({' AND '.join(map(_sql, conditions))})::TINYINT, -1)::TINYINT FROM batch"

    def _adapt(self, node: Node, scope: _Scope) -> None:
        """Rewrites `node` in place for the types in `scope`, from its leaves up."""
        import duckdb

        position, operands, is_strict = self._position(node), list(_children(node)), _is_strict(node, scope)
        node["alias"] = ""
        try:
            if node["class"] == "COLUMN_REF":
                _adapt_column(node, scope)
                _nan_as_null([node], scope)
            elif found := _lambda_of(node):
                self._adapt_lambda(node, *found, scope)
            elif operands and not any(_column_nodes(node)):
                # It is the same for every row, so what is wrong with it is a mistake and no stray value.
                scope.types([node])
            elif operands:
                for operand in operands:
                    self._adapt(operand, scope)
                _adapt_operation(node, operands, scope)
                _keep_every_digit(node, scope)
                _become(node, "TRY(it)")
        except duckdb.Error as error:
            if is_strict:
                self._fail(_first_line(error), position)
            _become(node, "NULL")

    def _adapt_lambda(self, call: Node, function: Node, parameters: list[str], scope: _Scope) -> None:
        items, *others = (operand for operand in _children(call) if operand is not function)
        for operand in (items, *others):
            self._adapt(operand, scope)
        if str(scope.types([items])[0]) == _NULL_TYPE:
            _become(call, "NULL")
            return
        item, index = copy.deepcopy(items), copy.deepcopy(items)
        _become(item, "(it)[1]")
        _become(index, "1::BIGINT")
        values = [item, item, index] if "reduce" in call["function_name"].lower() else [item, index]
        self._adapt(function["expr"], scope.with_parameters(parameters, values))
        # DuckDB refuses the older spelling, `x -> ...`.
        function["syntax_type"] = "LAMBDA_KEYWORD"
        scope.types([call])


def _with_columns_quoted(text: str) -> str:
    """Quotes the keywords that can only be columns, as in `end > 3`, which SQL would refuse."""
    import duckdb

    def parsed_up_to(text: str) -> int | None:
        tree = _parse(f"SELECT {text}")
        if tree["error"]:
            return int(tree.get("position", 0)) - len("SELECT ")
        nodes = (node for child in _children(tree) for node in _descendants(child))
        defaults = [node["query_location"] for node in nodes if node["class"] == "DEFAULT"]
        return min(defaults) - len("SELECT ") if defaults else None

    while (stop := parsed_up_to(text)) is not None:
        data = text.encode()
        # The parser stumbles on the keyword itself, or on what follows it.
        starts = [at for at, kind in duckdb.tokenize(text) if at <= stop and kind.name == "keyword"]
        for start in reversed(starts[-2:]):
            word = re.split(rb"\W", data[start:])[0]
            quoted = b'%s"%s"%s' % (data[:start], word, data[start + len(word) :])
            after = parsed_up_to(quoted.decode())
            if word.decode().lower() not in _NO_COLUMNS and (after is None or after > stop + len(word) + 2):
                text = quoted.decode()
                break
        else:
            break
    return text


def _is_one_expression(tree: Node) -> bool:
    if len(tree["statements"]) != 1:
        return False
    found, bare = (each["statements"][0]["node"] for each in (tree, _parse("SELECT 1")))
    if len(found.get("select_list", ())) != 1 or found["select_list"][0]["alias"]:
        return False
    return all(found.get(key) == value for key, value in bare.items() if key != "select_list")


def _first_line(error: Exception) -> str:
    return re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0][:500]


def _is_strict(node: Node, scope: _Scope) -> bool:
    return scope.strict or not any(_column_nodes(node))


def _adapt_column(node: Node, scope: _Scope) -> None:
    name, *fields = node["column_names"]
    if fold(name) in scope.parameters:
        node["column_names"] = [name]
    elif fold(name) in scope.columns:
        node["column_names"] = [scope.columns[fold(name)]]
    else:
        _become(node, "NULL")
    for each in fields:
        _take_field(node, each, scope)


def _take_field(node: Node, name: str, scope: _Scope) -> None:
    """Replaces `node` by its field `name`, which is null where there is no such field."""
    [kind] = scope.types([node])
    if str(kind) in _TEXT_TYPES:
        pointer = "/" + name.replace("~", "~0").replace("/", "~1")
        _become(node, f"json_extract_string(TRY_CAST(it AS JSON), {_quoted(pointer)})")
    elif kind.id == "map" or (kind.id == "struct" and fold(name) in (fold(key) for key, _ in kind.children)):
        _become(node, f"(it)[{_quoted(name)}]")
    else:
        _become(node, "NULL")


def _adapt_operation(node: Node, operands: list[Node], scope: _Scope) -> None:
    import duckdb

    types = [str(kind) for kind in scope.types(operands)]
    texts = [operand for operand, kind in zip(operands, types, strict=True) if kind in _TEXT_TYPES]
    cells = [operand for operand in texts if operand["class"] != "CONSTANT"]
    other = next((kind for kind in types if kind not in (_NULL_TYPE, *_TEXT_TYPES)), None)
    compares = node["type"].startswith("COMPARE_") or node["type"] == "OPERATOR_COALESCE"
    orders = re.search("LESS|GREATER|BETWEEN", node["type"])
    if node["type"] in ("STRUCT_EXTRACT", "ARRAY_EXTRACT"):
        _adapt_access(node, operands, types, scope)
        _nan_as_null([node], scope)
    elif node["type"] in ("CONJUNCTION_AND", "CONJUNCTION_OR", "OPERATOR_NOT"):
        _read_as(cells, "BOOLEAN")
    elif orders and "BOOLEAN" in types and any(map(_NUMBER_TYPE.fullmatch, types)):
        # DuckDB would let a stray `true` pass `score < 4`.
        _become(node, "NULL")
    elif compares and other and _NUMBER_TYPE.fullmatch(other):
        _nan_as_null(operands, scope)
        _read_as_numbers(texts)
    elif compares and other in ("BOOLEAN", "DATE", "TIMESTAMP"):
        _read_as(cells, other)
    elif orders and len(cells) == len(operands):
        # As text, "10" would come before "9".
        as_numbers = copy.deepcopy(node)
        _read_as_numbers(list(_children(as_numbers)))
        _keep_every_digit(as_numbers, scope)
        _become(node, f"coalesce({_sql(as_numbers)}, it)")
    elif node.get("function_name") in ("greatest", "least"):
        _read_as_numbers(cells)
    try:
        scope.types([node])
    except duckdb.Error as error:
        if _NULL_TYPE in types and node["class"] == "FUNCTION":
            # With no type to go by, DuckDB can't choose among the function's overloads.
            _become(node, "NULL")
            return
        _read_as_numbers(cells)
        try:
            scope.types([node])
        except duckdb.Error:
            raise error from None


def _adapt_access(node: Node, operands: list[Node], types: list[str], scope: _Scope) -> None:
    """`a.b`, `a['b']` or `a[1]`. A cell of text may hold JSON."""
    holder, key = operands
    if types[1] == "VARCHAR" and key["class"] == "CONSTANT":
        _take_field(holder, _rows(_select([key]))[0][0], scope)
        node.clear()
        node.update(holder)
    elif types[0] == _NULL_TYPE:
        _become(node, "NULL")
    elif types[0] in _TEXT_TYPES:
        in_json = copy.deepcopy(node)
        _become(next(_children(in_json)), """from_json(TRY_CAST(it AS JSON), '["VARCHAR"]')""")
        is_array = copy.deepcopy(holder)
        _become(is_array, "json_type(TRY_CAST(it AS JSON)) = 'ARRAY'")
        _become(node, f"CASE WHEN {_sql(is_array)} THEN {_sql(in_json)} ELSE it END")


def _read_as(operands: Sequence[Node], kind: str) -> None:
    for operand in operands:
        _become(operand, f"TRY_CAST(it AS {kind})")


def _nan_as_null(nodes: Sequence[Node], scope: _Scope) -> None:
    """DuckDB sorts NaN above every number, so it would pass `score >= 4`."""
    for node, kind in zip(nodes, scope.types(nodes), strict=True):
        if str(kind) in ("FLOAT", "DOUBLE") and node["class"] != "CONSTANT":
            _become(node, "CASE WHEN NOT isnan(it) THEN it END")


def _read_as_numbers(texts: Sequence[Node]) -> None:
    for node in texts:
        text = _sql(node)
        _become(node, "nullif(TRY_CAST(it AS DOUBLE), 'NaN')")
        node[_READS] = text


def _reads(node: Node) -> Iterator[Node]:
    """The marked nodes within `node`, but for those in a lambda, whose parameters mean nothing outside."""
    if _READS in node:
        yield node
    elif node.get("syntax_type") != "LAMBDA_KEYWORD":
        for child in _children(node):
            yield from _reads(child)


def _keep_every_digit(node: Node, scope: _Scope) -> None:
    """A decimal holds 15 digits. So a condition reads its texts as whole numbers, in rows where all are."""
    reads = list(_reads(node))
    if not reads or str(scope.types([node])[0]) != "BOOLEAN":
        return
    exact, tests = copy.deepcopy(node), []
    for read, its_copy in zip(reads, list(_reads(exact)), strict=True):
        text = f"({read.pop(_READS)})::VARCHAR"
        _become(its_copy, f"TRY_CAST({text} AS HUGEINT)")
        tests.append(f"regexp_full_match(coalesce({text}, '0'), {_WHOLE_NUMBER})")
    _become(node, f"CASE WHEN {' AND '.join(tests)} THEN {_sql(exact)} ELSE it END")
