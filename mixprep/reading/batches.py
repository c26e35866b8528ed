"""Building a batch: rows of a split as the arrays that a model takes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.split import Split
from mixprep.errors import OptionError, suggest
from mixprep.ragged import Array, Ints, Ragged, is_list, offsets_of, to_numpy

Batch = dict[str, Any]

# A dummy keeps one position once its labels are shifted.
_DUMMY_WIDTH = 2

_ARRAYS = ("input_ids", "attention_mask", "labels", "position_ids", "cu_seqlens", "offsets", "lengths")


class _Side(NamedTuple):
    """The rows of sequences, or one side of the rows of pairs."""

    prefix: str
    ids: list[Array]
    labels: list[Array] | None
    """None where the ids are the labels."""
    masked: list[int]
    """How many labels at the start of each row are not trained."""


def _sides(split: Split, rows: Ints) -> list[_Side]:
    if split.kind == "pairs":
        prompts = np.maximum(to_numpy(split.take(rows, ["prompt_length"])["prompt_length"]), 1).tolist()
        return [
            _Side(side, split.views(f"{side}ids", rows), None, prompts) for side in ("chosen_", "rejected_")
        ]
    labels = split.views("labels", rows) if "labels" in split.schema.names else None
    return [_Side("", split.views("input_ids", rows), labels, [1] * len(rows))]


def _lay_out(side: _Side, offsets: Sequence[int], shape: tuple[int, int], pad_id: int) -> tuple[Array, Array]:
    """Ids and labels of that shape, with each row at its offset in the flattened arrays."""
    ids, labels = np.empty(shape[0] * shape[1], np.int64), np.empty(shape[0] * shape[1], np.int64)
    ids.fill(pad_id)
    labels.fill(IGNORE)
    for number, (start, row, skip) in enumerate(zip(offsets, side.ids, side.masked, strict=True)):
        stop = start + len(row)
        ids[start:stop] = row
        labels[start + skip : stop] = side.labels[number][skip:] if side.labels else ids[start + skip : stop]
    return ids.reshape(shape), labels.reshape(shape)


@cache
def _masks(width: int) -> Array:
    """Row `n` is `n` ones and then zeros. The rows overlap in memory."""
    return np.lib.stride_tricks.sliding_window_view(np.repeat(np.array([1, 0], np.int64), width), width)[::-1]


def padded_batch(split: Split, rows: Ints, pad_id: int) -> Batch:
    """`input_ids`, `attention_mask` and `labels` of [rows, longest], and `lengths`. No rows give a dummy."""
    sides = _sides(split, rows)
    sizes = [list(map(len, side.ids)) for side in sides]
    width = max(map(max, sizes)) if len(rows) else _DUMMY_WIDTH
    batch: Batch = {}
    for side, size in zip(sides, sizes, strict=True):
        prefix, lengths = side.prefix, np.array(size, np.int64)
        ids, labels = _lay_out(side, range(0, len(size) * width, width), (len(size) or 1, width), pad_id)
        # A dummy is attended to, since some attention kernels fail on a batch with no token.
        mask = _masks(1 << width.bit_length())[lengths if size else [width], :width]
        batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"] = ids, mask
        batch[f"{prefix}labels"], batch[f"{prefix}lengths"] = labels, lengths
    return batch


def packed_batch(
    split: Split, rows: Ints, pad_id: int, *, packs: Array, starts: Array, lengths: Array, pack_length: int
) -> Batch:
    """`input_ids`, `labels` and `position_ids` of [packs, pack_length]; `cu_seqlens`, `offsets`, `lengths`.

    Entry `i` is at most `lengths[i]` tokens of row `rows[i]` from `starts[i]`. A pack's entries lie together
    and have the same value in `packs`. A pack's padding is a sequence of its own. No rows give a dummy.
    """
    opens = np.ones(len(rows), bool)
    opens[1:] = packs[1:] != packs[:-1]
    pack_of, firsts = np.cumsum(opens) - 1, np.flatnonzero(opens)
    shape = max(len(firsts), 1), pack_length
    batch: Batch = {}
    pieces = list(map(slice, starts.tolist(), (starts + lengths).tolist()))

    def cut(views: list[Array]) -> list[Array]:
        return [view[piece] for view, piece in zip(views, pieces, strict=True)]

    for whole in _sides(split, rows):
        side = whole._replace(ids=cut(whole.ids), labels=whole.labels and cut(whole.labels))
        sizes = np.array(list(map(len, side.ids)), np.int64)
        before = offsets_of(sizes)[:-1]
        offsets = pack_of * pack_length + before - before[firsts][pack_of]
        ids, labels = _lay_out(side, offsets.tolist(), shape, pad_id)
        borders = np.sort(np.concatenate([offsets + sizes, np.arange(shape[0] + 1) * pack_length]))
        borders = borders[np.diff(borders, prepend=-1) > 0]
        positions = np.arange(ids.size) - np.repeat(borders[:-1], np.diff(borders))
        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions.reshape(shape)}
        arrays |= {"cu_seqlens": borders.astype(np.int32), "offsets": offsets, "lengths": sizes}
        batch |= {side.prefix + key: array for key, array in arrays.items()}
    return batch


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
