"""The columns by which a source's rows are grouped or ordered. They are kept without being asked for."""

import re

from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS
from mixprep.errors import OptionError
from mixprep.filtering.ranking import parse_order
from mixprep.filtering.where import LENGTHS, RowValues
from mixprep.inputs.options import fold

# Whether 3 is stored as a decimal depends on the other rows, so it must not show in a source's name.
_AS_NAME = r"regexp_replace(it::VARCHAR, '^-?(0)\.0+$|^(-?\d+)\.0+$', '\1\2')"
_BEFORE_RENAMING = {f"original_{name}": name for name in (*SCALAR_COLUMNS, *MIXTURE_COLUMNS)}


def grouping_sql(expand_by: str) -> RowValues | None:
    """None if `expand_by` is the name of a column or a field, even one that SQL would have to quote.

    >>> [grouping_sql(text) is None for text in ("meta.lang", "sub-task", "data set", "score >= 4")]
    [True, True, True, False]
    """
    if re.fullmatch(r"[\w.-]+", expand_by):
        return None
    try:
        return RowValues(expand_by, "expand_by", (_AS_NAME,))
    except OptionError:
        if re.fullmatch(r"[\w. -]+", expand_by):
            return None
        raise


def choosing_columns(holdout_by: str | None, expand_by: str | None, order_by: str | None) -> list[str]:
    """The input's columns that these keys read."""
    sql = grouping_sql(expand_by) if expand_by else None
    expressions = [
        *([sql] if sql else []),
        *(term.values for term in (parse_order(order_by) if order_by else ())),
    ]
    named = [name for each in expressions for name in each.names if fold(name) not in LENGTHS]
    paths = [path.partition(".")[0] for path in (holdout_by, None if sql else expand_by) if path]
    return [*paths, *(_BEFORE_RENAMING.get(fold(name), name) for name in named)]
