import numpy as np
import pytest

import mixprep
from mixprep.hashing import random_bits
from tests.factories import make_dataset


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Text with long rows, masked rows, and a source smaller than any world. Ids tell the rows apart."""
    root = tmp_path_factory.mktemp("sources")

    def lengths(rows, low, high):
        drawn = low + random_bits(rows, rows + 5).astype(np.int64) % (high - low)
        return {"train": drawn[:rows], "validation": drawn[rows:]}

    return {
        "web": make_dataset(root / "web", lengths(70, 5, 60), shard_rows=16),
        "chat": make_dataset(root / "chat", lengths(40, 4, 14), first=10_000, prompt=2),
        "tiny": make_dataset(root / "tiny", lengths(3, 3, 9), first=20_000),
    }


@pytest.fixture(scope="session")
def make_mixture(folders, tmp_path_factory):
    def make(amounts, **config):
        sources = [{"name": name, "path": str(folders[name]), **amount} for name, amount in amounts.items()]
        out = tmp_path_factory.mktemp("mixture") / "out"
        mixprep.mix({"sources": sources, **config}, out)
        return out

    return make
