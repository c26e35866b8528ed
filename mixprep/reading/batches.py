"""Building a batch: some entries of a step, as the arrays that a model takes. Every reader builds here."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.split import Split
from mixprep.errors import OptionError, suggest
from mixprep.indexing.steps import StepShape
from mixprep.ragged import Array, Ints, Ragged, is_list, offsets_of, to_numpy
from mixprep.reading.checked_rows import CheckedRows, SideRows

# A dummy keeps one position once its labels are shifted.
_DUMMY_WIDTH = 2


class _TokenArrays(TypedDict, total=False):
    input_ids: Ints
    labels: Ints
    lengths: Ints
    attention_mask: Ints
    position_ids: Ints
    cu_seqlens: Array
    offsets: Ints
    chosen_input_ids: Ints
    chosen_labels: Ints
    chosen_lengths: Ints
    chosen_attention_mask: Ints
    chosen_position_ids: Ints
    chosen_cu_seqlens: Array
    chosen_offsets: Ints
    rejected_input_ids: Ints
    rejected_labels: Ints
    rejected_lengths: Ints
    rejected_attention_mask: Ints
    rejected_position_ids: Ints
    rejected_cu_seqlens: Array
    rejected_offsets: Ints
    label: Array


class Batch(_TokenArrays):
    """What a reader yields. docs/reader.md says what each key holds; `columns` adds more."""

    rows: Ints
    sources: Array
    step: int
    step_tokens: int
    loss_tokens: float
    epoch: int
    stage: int
    micro_batch: int
    ends_step: bool


class StepFacts(NamedTuple):
    """What all batches of a step say of it."""

    step: int
    tokens: int
    loss_tokens: float
    epoch: int = 1
    stage: int = 1


class BatchBuilder:
    """Reads tokens. It holds no state of the run, so loader workers can have copies.

    Where `split` joins several datasets, `first_rows` gives the row at which each source's dataset starts.
    """

    def __init__(
        self,
        split: Split,
        pad_id: int,
        shape: StepShape,
        source_names: Sequence[str],
        columns: Sequence[str],
        first_rows: Sequence[int] = (),
    ) -> None:
        self._split, self._pad_id, self._shape = split, pad_id, shape
        self._rows = CheckedRows(split)
        self._source_names = np.array(source_names)
        self._first_rows = np.array(first_rows, np.int64) if any(first_rows) else None
        self.columns = _check_columns(split, columns)

    def build(self, entries: Mapping[str, Array], facts: StepFacts, micro_batch: int, of: int) -> Batch:
        """Micro-batch `micro_batch` of `of`, from the columns of `Steps`. With no rows, it is a dummy."""
        rows = entries["rows"].astype(np.int64)
        if self._shape.pack_length:
            sides = self._rows.pieces(rows, entries["starts"], entries["lengths"], facts.epoch)
            batch = self._packed(sides, entries["packs"])
        else:
            batch = self._padded(self._rows.whole(rows))
        if self.columns:
            taken = self._split.take(rows, self.columns)
            batch |= {name: _to_array(taken[name], self._pad_id) for name in self.columns}
        sources = entries["sources"] if "sources" in entries else np.zeros(len(rows), np.intp)
        batch |= {
            "rows": rows if self._first_rows is None else rows - self._first_rows.take(sources),
            "sources": self._source_names.take(sources),
            "step": facts.step,
            "step_tokens": facts.tokens,
            "loss_tokens": facts.loss_tokens,
            "epoch": facts.epoch,
            "stage": facts.stage,
            "micro_batch": micro_batch,
            "ends_step": micro_batch == of - 1,
        }
        return cast(Batch, batch)

    def _padded(self, sides: list[SideRows]) -> dict[str, Any]:
        """`input_ids`, `attention_mask` and `labels` of [rows, longest], and `lengths`."""
        count, multiple = len(sides[0].sizes), self._shape.multiple
        longest = max([max(side.sizes) for side in sides]) if count else _DUMMY_WIDTH
        width = -(-longest // multiple) * multiple
        batch, block = {}, _allocate(len(sides), 2, (count or 1, width))
        masks = _masks(1 << width.bit_length())
        for number, side in enumerate(sides):
            prefix, lengths = side.prefix, np.array(side.sizes, np.int64)
            ids, labels = block[number, 0], block[number, 1]
            _lay_out(side, range(0, count * width, width), ids, labels, self._pad_id)
            # A dummy is attended to, since some attention kernels fail on a batch with no token.
            attended = masks[lengths if count else [width], :width]
            batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"] = ids, attended
            batch[f"{prefix}labels"], batch[f"{prefix}lengths"] = labels, lengths
        return batch

    def _packed(self, sides: list[SideRows], packs: Array) -> dict[str, Any]:
        """`input_ids`, `labels` and `position_ids` of [packs, pack_length], and where the rows lie.

        The padding that aligns a row belongs to that row's sequence. The rest of a pack is one of its own.
        """
        pack_length = self._shape.pack_length
        assert pack_length
        opens = np.ones(len(packs), bool)
        opens[1:] = packs[1:] != packs[:-1]
        pack_of, firsts = np.cumsum(opens) - 1, np.flatnonzero(opens)
        shape = max(len(firsts), 1), pack_length
        batch: dict[str, Any] = {}
        for side, (ids, labels, positions) in zip(sides, _allocate(len(sides), 3, shape), strict=True):
            sizes = np.array(side.sizes, np.int64)
            slots = self._shape.padded(sizes)
            before = offsets_of(slots)[:-1]
            offsets = pack_of * pack_length + before - before[firsts][pack_of]
            _lay_out(side, offsets.tolist(), ids, labels, self._pad_id)
            borders = np.sort(np.concatenate([offsets + slots, np.arange(shape[0] + 1) * pack_length]))
            borders = borders[np.diff(borders, prepend=-1) > 0]
            np.subtract(np.arange(ids.size), np.repeat(borders[:-1], np.diff(borders)), out=positions.ravel())
            arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
            arrays |= {"cu_seqlens": borders.astype(np.int32), "offsets": offsets, "lengths": sizes}
            batch |= {side.prefix + key: array for key, array in arrays.items()}
        return batch


def _allocate(sides: int, arrays: int, shape: tuple[int, int]) -> Array:
    """Room for the large arrays of a batch, as [sides, arrays, *shape].

    It comes from Arrow's pool, which keeps freed pages for a while. glibc would give them back to the kernel
    after every batch, and faulting them in again takes longer than filling them.
    """
    buffer = pa.allocate_buffer(8 * sides * arrays * shape[0] * shape[1])
    return np.ndarray((sides, arrays, *shape), np.int64, buffer)


def _lay_out(side: SideRows, places: Sequence[int], ids: Array, labels: Array, pad_id: int) -> None:
    """Puts each row at its place in the flattened arrays, and padding elsewhere."""
    ids.fill(pad_id)
    labels.fill(IGNORE)
    # Memory views are quicker to slice than arrays.
    all_ids, all_labels, start = ids.ravel().data, labels.ravel().data, 0
    own_ids = side.ids.astype(np.int64).data
    own_labels = own_ids if side.labels is None else side.labels.astype(np.int64).data
    for at, size, prompt in zip(places, side.sizes, side.prompts or repeat(1), strict=False):
        # A row's first token is never predicted.
        stop, untrained = start + size, prompt or 1
        all_ids[at : at + size] = own_ids[start:stop]
        all_labels[at + untrained : at + size] = own_labels[start + untrained : stop]
        start = stop


@cache
def _masks(width: int) -> Ints:
    """Row `n` is 1 `n` times and then 0. The rows overlap in memory."""
    return np.lib.stride_tricks.sliding_window_view(np.repeat(np.array([1, 0], np.int64), width), width)[::-1]


def _check_columns(split: Split, names: Sequence[str]) -> list[str]:
    """The columns to add to each batch. Unpaired rows always come with their `label`."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in split.schema.names:
            raise OptionError(f"{split.home} has no column {name!r}. {suggest(name, split.schema.names)}")
        if name in Batch.__annotations__ and name != "label":
            raise OptionError(f"a batch has its own {name!r}, so that column can't be added. Leave it out.")
    return list(dict.fromkeys([*names, *split.kind.batch_columns]))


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
