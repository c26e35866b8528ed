"""hf://datasets/... means the same pushed dataset in every command."""

import json

import pytest

from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset, stored_rows
from tests.hub.client import Machine, batches
from tests.hub.stand_in import USER, StandIn

NEVER_WHOLE = {"mixprep.remote.streaming.FETCHED_WHOLE": 0}


@pytest.fixture
def hub():
    hub = StandIn()
    yield hub
    hub.server.shutdown()


def test_every_command_takes_a_pushed_dataset(hub, cli, tmp_path):
    data = make_dataset(tmp_path / "data", [3 + row % 17 for row in range(60)], prompt=2)
    cli("index", data, "--batch-size", 4)
    url, identity = f"hf://datasets/{USER}/set:short", open_dataset(data).identity
    (tmp_path / "mix.json").write_text(json.dumps({"sources": [{"path": url}]}))
    with Machine(hub, tmp_path / "node") as machine:
        machine.push(data, f"{USER}/set:short", "--shard-bytes", 2000)
        compared = machine.cli("diff", data, url, "--json", patches=NEVER_WHOLE).json
        assert (compared["added"], compared["removed"], compared["kept"]) == (0, 0, 60)
        assert not list(machine.home.glob("mixprep/datasets/*/*.arrow"))
        for command in ("inspect", "verify"):
            assert machine.cli(command, url, "--json").json["identity"] == identity
        assert machine.pull(url, tmp_path / "pulled")["identity"] == identity
        exported = machine.cli("export", url, "--out", tmp_path / "exported", "--workers", 1, "--json").json
        assert exported["splits"]["train"]["rows"] == 60
        machine.cli("mix", tmp_path / "mix.json", "--out", tmp_path / "mixed", "--workers", 1)
        assert machine.call(batches, url, cache_limit=4000) == batches(data)
        assert "mixprep pull" in machine.cli("index", url, "--batch-size", 2, "--name", "two", status=2).err
        assert "mixprep push" in machine.cli("export", data, "--out", url, status=2).err
    mixed = sorted(stored_rows(tmp_path / "mixed"), key=lambda row: row["source_row"])
    assert [row["labels"] for row in mixed] == [row["labels"] for row in stored_rows(data)]
