"""Other columns of a dataset, added to a batch on request."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mixprep.errors import OptionError, suggest
from mixprep.ragged import Array, Ints, Ragged, is_list, to_numpy
from mixprep.store.split import Split

_ARRAYS = ("input_ids", "attention_mask", "labels", "position_ids", "cu_seqlens", "offsets", "lengths")
_TAKEN = {side + key for side in ("", "chosen_", "rejected_") for key in _ARRAYS}
_TAKEN |= {"rows", "sources", "step", "step_tokens", "epoch", "stage", "micro_batch", "ends_step"}


def check_columns(split: Split, names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in names:
        if name not in split.schema.names:
            raise OptionError(f"{split.root} has no column {name!r}. {suggest(name, split.schema.names)}")
        if name in _TAKEN:
            raise OptionError(f"a batch has its own {name!r}, so that column can't be added. Leave it out.")
    return names


def extra_columns(split: Split, rows: Ints, names: Sequence[str], pad_id: int) -> dict[str, Array]:
    """An array for each column, with one entry for each of `rows`."""
    taken = split.take(rows, names) if names else {}
    return {name: _to_array(taken[name], pad_id) for name in names}


def _to_array(column: pa.Array, pad_id: int) -> Array:
    kind, types = column.type, pa.types
    if not column.null_count:
        if types.is_floating(kind) or types.is_uint64(kind):
            return to_numpy(column).copy()
        if types.is_integer(kind):
            return to_numpy(column).astype(np.int64)
        if types.is_boolean(kind):
            return np.array(column.to_pylist(), bool)
        if is_list(kind) and types.is_integer(kind.value_type) and not column.flatten().null_count:
            lists = Ragged.from_arrow(column.cast(pa.large_list(kind.value_type)))
            return lists.padded(int(lists.lengths.max(initial=0)), pad_id, np.int64)
    return np.fromiter(column.to_pylist(), object, len(column))
