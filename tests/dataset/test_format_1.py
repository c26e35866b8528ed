"""Files that the first release wrote. Every later release must open them, so never write them again."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
from datasets import load_from_disk

from mixprep import IndexOptions, OnlineReader, Reader, index, inspect, verify
from tests.factories import stored_texts

STORED = Path(__file__).with_name("format_1")
RESUMED = [json.loads(line) for line in (STORED / "resumed.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "rows"), [("text", 8), ("answers", 8), ("pairs", 8), ("mixture", 12), ("order", 12)]
)
def test_a_dataset_opens_whole(name, rows):
    verify(STORED / name)
    assert inspect(STORED / name)["splits"]["train"]["rows"] == rows


def test_the_rows_are_those_written():
    assert stored_texts(STORED / "text") == ["abcdefgh"[:length] for length in range(1, 9)]
    assert stored_texts(STORED / "answers") == [f"{n}+{n}={2 * n}" for n in range(8)]
    assert stored_texts(STORED / "order") == stored_texts(STORED / "mixture")
    assert load_from_disk(STORED / "answers")["train"][0]["labels"] == [-100] * 4 + [15, 256]


@pytest.mark.parametrize("run", RESUMED, ids=lambda run: run["dataset"])
def test_a_reader_state_goes_on_with_the_same_batches(run):
    reader = Reader(STORED / run["dataset"], index=run["index"])
    reader.load_state_dict(run["state"])
    assert [{key: batch[key].tolist() for key in run["batches"][0]} for batch in reader] == run["batches"]


@pytest.mark.parametrize("run", RESUMED, ids=lambda run: run["dataset"])
def test_a_reader_state_goes_on_in_an_index_that_is_built_again_with_more_epochs(run, tmp_path):
    path = shutil.copytree(STORED, tmp_path / "copy") / run["dataset"]
    options = json.loads((path / "index" / run["index"] / "index.json").read_text())["options"]
    index(path, IndexOptions(**options | {"epochs": 3}, name=run["index"]), overwrite=True)
    reader = Reader(path, index=run["index"])
    reader.load_state_dict(run["state"])
    batches = [{key: batch[key].tolist() for key in run["batches"][0]} for batch in reader]
    assert batches[: len(run["batches"])] == run["batches"] != batches


def test_a_state_of_even_sources_goes_on_in_an_index_that_is_built_anew(tmp_path):
    path = shutil.copytree(STORED / "mixture", tmp_path / "copy")
    for run in map(json.loads, (STORED / "even_sources.jsonl").read_text().splitlines()):
        index(path, IndexOptions(**run["options"], epochs=3), overwrite=True)
        reader = Reader(path)
        reader.load_state_dict(run["state"])
        assert next(iter(reader))["rows"].tolist() == run["rows"]


def test_an_online_state_goes_on_with_the_same_rows_and_its_pending_report():
    run = json.loads((STORED / "online.json").read_text())
    reader = OnlineReader(STORED / "mixture", **run["options"])
    reader.load_state_dict(run["state"])
    assert [batch["rows"].tolist() for batch in islice(reader, len(run["rows"]))] == run["rows"]
    assert reader.weights == run["weights"]
