"""What a `Reader` saves in a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mixprep.errors import DataError
from mixprep.store.manifest import FORMAT_VERSION, from_json


@dataclass(frozen=True, kw_only=True)
class ReaderState:
    format_version: int = FORMAT_VERSION
    dataset: str
    split: str
    index: str
    """The identity of the split's steps."""
    step: int
    """How many steps have been read."""


def steps_read(saved: Mapping[str, Any], ours: ReaderState, steps: int) -> int:
    """The step count of a saved state, if that belongs to the same rows and steps as `ours`."""
    try:
        state = from_json(json.dumps(dict(saved)).encode(), ReaderState, "the reader's state")
    except (TypeError, ValueError) as error:
        raise DataError(f"this is not what Reader.state_dict() returned: {error}") from error
    anyway = f"To go on here all the same, open the Reader with start_step={state.step + 1}."
    if state.dataset != ours.dataset:
        raise DataError(
            f"the state was saved on a dataset with other rows: its identity was {state.dataset}, and this "
            f"one has {ours.dataset}. Open the dataset that the run began with. {anyway}"
        )
    if state.split != ours.split:
        raise DataError(f"the state was saved on split {state.split!r}, and this reader has {ours.split!r}.")
    if state.index != ours.index:
        raise DataError(
            f"the state was saved on an index with other steps: its identity was {state.index}, and this "
            f"one has {ours.index}. Open the index that the run began with. {anyway}"
        )
    if not 0 <= state.step <= steps:
        raise DataError(
            f"the state was saved after step {state.step:,}, and this index has {steps:,} steps. "
            "Index again with more --epochs and --overwrite."
        )
    return state.step
