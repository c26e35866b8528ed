"""Arrays that need not fit in memory. The system keeps as much of them there as it has room for."""

import mmap
import os
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from mixprep.errors import MixprepError
from mixprep.progress import human_bytes
from mixprep.ragged import Array

MOST_IN_MEMORY = 1 << 22


def scratch_array(length: int, kind: DTypeLike) -> Array:
    """Zeros. Many lie in a temporary file with no name, which goes with them or with the process."""
    size = length * np.dtype(kind).itemsize
    if size <= MOST_IN_MEMORY:
        return np.zeros(length, kind)
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                # Otherwise a full disk would kill the process at some later write to the array.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), kind)
    except OSError as error:
        raise MixprepError(
            f"can't keep {human_bytes(size)} in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "folder on a larger local disk."
        ) from error


def in_scratch(values: Array) -> Array:
    """A copy of `values` that need not fit in memory."""
    copy = scratch_array(len(values), values.dtype)
    copy[:] = values
    return copy
