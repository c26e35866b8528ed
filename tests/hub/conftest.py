import uuid

import pytest

from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.hub.client import Machine
from tests.hub.stand_in import USER, StandIn


@pytest.fixture(scope="package")
def stand_in():
    hub = StandIn()
    yield hub
    hub.server.shutdown()
    hub.server.server_close()


@pytest.fixture
def hub(stand_in):
    stand_in.reset()
    return stand_in


@pytest.fixture(scope="package")
def machine(stand_in, tmp_path_factory):
    with Machine(stand_in, tmp_path_factory.mktemp("machine")) as machine:
        yield machine


@pytest.fixture
def repo(hub):
    """A name of which nothing is cached."""
    return f"{USER}/set-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def data(cli, tmp_path):
    """Masked rows that no other test has, in two splits, with an index."""
    lengths = {"train": [3 + row % 17 for row in range(60)], "validation": [5, 8, 4]}
    path = make_dataset(
        tmp_path / "data", lengths, prompt=2, shard_rows=25, first=1 + hash(tmp_path) % 40_000
    )
    cli("index", path, "--strategy", "bins", "--batch-size", 4)
    return path


def rows_of(path):
    splits = open_dataset(path).splits
    return {name: [row for batch in splits[name].batches() for row in batch.to_pylist()] for name in splits}
