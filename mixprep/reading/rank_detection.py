"""This process's place among the data-parallel ranks."""

import os
import sys

from mixprep.dataset.index_options import MOST_RANKS
from mixprep.errors import OptionError

# Not SLURM_NTASKS: it is also set in a batch script, where only one process runs.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def _launched() -> tuple[int, int]:
    # A script that has a process group has imported torch already.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in _LAUNCHERS:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world_size.isdecimal():
            return int(rank), int(world_size)
    return 0, 1


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size: as given, else torch.distributed's, else the launcher's, else 0 of 1."""
    if rank is None or world_size is None:
        found_rank, found_size = _launched()
        if rank is None and world_size not in (None, 1, found_size):
            raise OptionError(
                f"world_size is {world_size}, but {found_size} processes were launched, so the rank can't be "
                "worked out. Give the data-parallel rank too."
            )
        world_size = found_size if world_size is None else world_size
        if rank is None:
            rank = 0 if world_size == 1 else found_rank
    if rank % 1 or world_size % 1 or not 0 <= rank < world_size:
        raise OptionError(
            f"rank is {rank} and world_size is {world_size}. Ranks are 0, 1, and so on to world_size - 1."
        )
    if world_size > MOST_RANKS:
        raise OptionError(f"world_size is {world_size:,}. The limit is {MOST_RANKS:,} data-parallel ranks.")
    return int(rank), int(world_size)
