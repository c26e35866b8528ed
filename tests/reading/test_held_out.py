import pytest

from mixprep import OptionError, Reader
from tests.factories import make_dataset
from tests.indexing.helpers import SHAPES, STRATEGIES, build, make_mixture, some_lengths

ALL = {name: {"batch_size": 4} | options for name, options in STRATEGIES.items()} | SHAPES
LENGTHS = some_lengths(23, 1, longest=100)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "d", {"validation": LENGTHS, "train": [9] * 200})


@pytest.mark.parametrize("options", ALL.values(), ids=ALL)
def test_the_same_tokens_are_evaluated_once_on_any_number_of_ranks(data, options):
    build(data, **options)
    trained = []
    for world_size in (1, 3, 30):
        readers = [
            Reader(data, rank=rank, world_size=world_size, micro_batches=2) for rank in range(world_size)
        ]
        batches = [b for step in zip(*(reader.held_out() for reader in readers), strict=True) for b in step]
        ids = sorted(token for batch in batches for token in batch["input_ids"].ravel() if token)
        assert ids == list(range(1, sum(LENGTHS) + 1))
        trained.append(
            sorted(label for batch in batches for label in batch["labels"].ravel() if label != -100)
        )
        assert readers[0].steps_done == 0
    assert trained[0] == trained[1] == trained[2]


def test_a_sample_takes_the_same_rows_of_each_source_every_time(tmp_path):
    for name in "ab":
        make_dataset(tmp_path / name, some_lengths(100), first=ord(name) * 50)
    path = make_mixture(tmp_path, {"a": {}, "b": {}}, holdout=0.2)
    build(path, batch_size=4)

    def sample(reader):
        batches = reader.held_out(rows=5)
        assert batches.sources == ["a", "b"]
        return sorted(pair for batch in batches for pair in zip(batch["sources"], batch["rows"], strict=True))

    reader = Reader(path)
    assert sample(reader) == sample(reader) == sample(Reader(path, micro_batches=2))
    assert [source for source, _ in sample(reader)] == ["a"] * 5 + ["b"] * 5
    with pytest.raises(OptionError, match="rows is 0"):
        reader.held_out(rows=0)
