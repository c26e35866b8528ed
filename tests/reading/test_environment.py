import os
import pickle
import subprocess
import sys

import pytest

from mixprep import OptionError, Reader
from mixprep.reading.rank_detection import find_rank
from tests.factories import make_dataset
from tests.indexing.helpers import build, files_of, write_rows
from tests.needs import need


@pytest.mark.parametrize(
    ("environment", "given", "expected"),
    [
        ({}, (None, None), (0, 1)),
        ({"RANK": "3", "WORLD_SIZE": "8"}, (None, None), (3, 8)),
        ({"RANK": "3", "WORLD_SIZE": "8"}, (1, 2), (1, 2)),
        ({"RANK": "3", "WORLD_SIZE": "8"}, (None, 1), (0, 1)),
        ({"RANK": "3", "WORLD_SIZE": "8"}, (None, 8), (3, 8)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (None, None), (1, 2)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}, (None, None), (2, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (None, None), (0, 1)),
        (
            {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "RANK": "5", "WORLD_SIZE": "16"},
            (None, None),
            (5, 16),
        ),
    ],
)
def test_the_rank_defaults_to_the_launchers(monkeypatch, environment, given, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert find_rank(*given) == expected


def test_a_world_size_of_its_own_needs_a_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "3", "WORLD_SIZE": "8"})
    with pytest.raises(OptionError, match="Give the data-parallel rank"):
        find_rank(None, 4)


def test_a_process_group_comes_before_the_environment(monkeypatch):
    distributed = need("torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    distributed.init_process_group("fake", rank=2, world_size=5, store=FakeStore())
    try:
        assert find_rank(None, None) == (2, 5)
    finally:
        distributed.destroy_process_group()


def test_shards_of_2_3_and_18_rows_on_4_ranks_of_3_workers(tmp_path):
    path = write_rows(tmp_path / "d", [[1, 2, 3]] * 23, cuts=[2, 5])
    build(path, batch_size=4, tail="keep")
    rows = []
    for rank in range(4):
        reader = Reader(path, rank=rank, world_size=4)
        workers = [pickle.loads(pickle.dumps(reader)) for _ in range(3)]
        assert len(reader) == 6
        rows += [row for step in range(1, 7) for row in workers[step % 3].batch(step)["rows"]]
    assert sorted(rows) == list(range(23))


FRUGAL = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
sys.dont_write_bytecode = True

def forbid(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if writes or event.startswith(("fcntl.", "os.mkdir", "socket.")):
        os._exit(3)

sys.addaudithook(forbid)
from mixprep import Reader

rows = []
for index in ("default", "packed"):
    reader = Reader(sys.argv[1], index=index, columns=["length"])
    reader.load_state_dict(reader.state_dict())
    rows += [row for batch in reader for row in batch["rows"]]
assert sorted(rows) == sorted([*range(600)] * 2)
heavy = {"pandas", "datasets", "transformers", "rich", "torch", "fsspec", "multiprocessing.shared_memory"}
print(*heavy & set(sys.modules))
"""


@pytest.mark.parametrize("kind", [{"prompt": 1}, {"pairs": True}], ids=str)
def test_600_shards_in_a_read_only_folder_need_few_files_and_no_heavy_import(tmp_path, kind):
    path = make_dataset(tmp_path / "d", [4] * 600, shard_rows=1, **kind)
    build(path, batch_size=8)
    build(path, batch_size=5, strategy="pack", pack_length=8, name="packed")
    before = files_of(path)
    subprocess.run(["chmod", "-R", "a-w", path], check=True)
    try:
        done = subprocess.run([sys.executable, "-c", FRUGAL, path], capture_output=True, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", path], check=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr
    assert files_of(path) == before
