import numpy as np
import pytest

from mixprep.mixing.options import MixOptions
from mixprep.mixing.run import mix
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from tests.factories import make_dataset, write_jsonl


class Bench:
    """A folder with sources, in which configs are mixed."""

    def __init__(self, folder):
        self.folder, self.first, self.mixed = folder, 1, 0

    def prepared(self, name, lengths, **keywords):
        """No two rows are equal, unless `first` is given."""
        keywords.setdefault("first", self.first)
        keywords.setdefault("size", 1 << 24)
        splits = lengths.values() if isinstance(lengths, dict) else [lengths]
        self.first += sum(int(np.sum(split)) for split in splits)
        return make_dataset(self.folder / name, lengths, **keywords)

    def raw(self, name, rows):
        return write_jsonl(self.folder / name, rows)

    def mix(self, *sources, out=None, options=None, run=None, **config):
        self.mixed += 1
        config = config | {"sources": list(sources)}
        return mix(config, out or f"mix{self.mixed}", options or MixOptions(), run or RunOptions(workers=1))

    def rows(self, *sources, split="train", **config):
        """(source, source_row) for each row of the mixture."""
        return [(row["source"], row["source_row"]) for row in read(self.mix(*sources, **config), split)]

    def taken(self, *sources, unit_shown="rows", **config):
        result = self.mix(*sources, options=MixOptions(dry_run=True), **config)
        return {source["name"]: source["taken"][unit_shown] for source in result["mixture"]["sources"]}


def read(result, split="train"):
    dataset = open_dataset(result["path"] if isinstance(result, dict) else result)
    return [row for batch in dataset.split(split).batches() for row in batch.to_pylist()]


def of(rows, source):
    return [number for name, number in rows if name == source]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bench(tmp_path)


@pytest.fixture
def ab(bench):
    """`a` has 100 rows of 10 tokens, and `b` 300 of 5."""
    bench.prepared("a", [10] * 100)
    bench.prepared("b", [5] * 300)
    return bench
