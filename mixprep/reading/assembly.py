"""Rows of a split as arrays that a model takes.

A model predicts each token from those before it, so the first label of every row, and of every piece of a
split text, is -100. The labels that are left are exactly the terms of the loss, padded or packed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mixprep.ragged import Array, Ints, offsets_of, to_numpy
from mixprep.store.columns import IGNORE
from mixprep.store.split import Split

Batch = dict[str, Any]
_Side = tuple[str, list[Array], list[Array] | None, list[int]]

# A dummy keeps one position once its labels are shifted.
_DUMMY_WIDTH = 2


def _sides(split: Split, rows: Ints) -> Iterator[_Side]:
    """For each side: the prefix of its keys, and each row's ids, labels and count of leading masked ids."""
    if split.kind == "pairs":
        prompts = np.maximum(to_numpy(split.take(rows, ["prompt_length"])["prompt_length"]), 1).tolist()
        for side in ("chosen_", "rejected_"):
            yield side, split.views(f"{side}ids", rows), None, prompts
    else:
        labels = split.views("labels", rows) if "labels" in split.schema.names else None
        yield "", split.views("input_ids", rows), labels, [1] * len(rows)


def _lay_out(side: _Side, offsets: Ints, shape: tuple[int, int], pad_id: int) -> tuple[Array, Array]:
    """Ids and labels of that shape, with each row at its offset in the flattened arrays."""
    _, rows, row_labels, masked = side
    ids = np.full(shape[0] * shape[1], pad_id, np.int64)
    labels = np.full(len(ids), IGNORE, np.int64)
    for start, row, wanted, skip in zip(offsets.tolist(), rows, row_labels or rows, masked, strict=True):
        stop = start + len(row)
        ids[start:stop] = row
        labels[start + skip : stop] = wanted[skip:]
    return ids.reshape(shape), labels.reshape(shape)


def padded_batch(split: Split, rows: Ints, pad_id: int) -> Batch:
    """`input_ids`, `attention_mask` and `labels` of [rows, longest], and `lengths`. No rows give a dummy."""
    sides = list(_sides(split, rows))
    width = max((len(row) for side in sides for row in side[1]), default=_DUMMY_WIDTH)
    shape = max(len(rows), 1), width
    batch: Batch = {}
    for side in sides:
        prefix, lengths = side[0], np.array([len(row) for row in side[1]], np.int64)
        ids, labels = _lay_out(side, np.arange(len(rows)) * width, shape, pad_id)
        # A dummy is attended to, since some attention kernels fail on a batch with no token.
        mask = np.zeros(shape, np.int64) if len(rows) else np.ones(shape, np.int64)
        for number, length in enumerate(lengths.tolist()):
            mask[number, :length] = 1
        arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels, "lengths": lengths}
        batch |= {prefix + key: array for key, array in arrays.items()}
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

    for prefix, whole_ids, whole_labels, masked in _sides(split, rows):
        side = prefix, cut(whole_ids), whole_labels and cut(whole_labels), masked
        sizes = np.array([len(piece) for piece in side[1]], np.int64)
        before = offsets_of(sizes)[:-1]
        offsets = pack_of * pack_length + before - before[firsts][pack_of]
        ids, labels = _lay_out(side, offsets, shape, pad_id)
        borders = np.sort(np.concatenate([offsets + sizes, np.arange(shape[0] + 1) * pack_length]))
        borders = borders[np.diff(borders, prepend=-1) > 0]
        positions = np.arange(ids.size) - np.repeat(borders[:-1], np.diff(borders))
        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions.reshape(shape)}
        arrays |= {"cu_seqlens": borders.astype(np.int32), "offsets": offsets, "lengths": sizes}
        batch |= {prefix + key: array for key, array in arrays.items()}
    return batch
