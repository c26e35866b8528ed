import json
from itertools import islice

import numpy as np
import pytest

import mixprep
from mixprep import OnlineReader, OptionError, Reader
from tests.indexing.helpers import write_rows
from tests.needs import need

torch = need("torch")

from mixprep.torch import BatchSampler, Loader  # noqa: E402


def summary(batch):
    return batch["step"], list(batch["sources"]), batch["rows"].tolist(), batch["input_ids"].tolist()


def test_batches_are_the_readers_as_tensors(chats):
    loader, batches = Loader(Reader(chats, index="packs"), device="cpu"), list(Reader(chats, index="packs"))
    assert len(loader) == len(batches)
    for tensors, arrays in zip(loader, batches, strict=True):
        assert tensors.keys() == arrays.keys() and tensors["labels"].dtype == torch.int64
        assert all(np.array_equal(tensors[key], value) for key, value in arrays.items())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_shards_of_2_3_and_18_rows_on_4_ranks_of_3_workers_give_equal_steps_and_each_row_once(tmp_path):
    path = write_rows(tmp_path / "data", [[1, 2, 3]] * 23, cuts=[2, 5])
    mixprep.index(path, mixprep.IndexOptions(batch_size=4, tail="keep"))
    ranks = [list(Loader(Reader(path, rank=rank, world_size=4), workers=3)) for rank in range(4)]
    assert [[batch["step"] for batch in batches] for batches in ranks] == [[1, 2, 3, 4, 5, 6]] * 4
    assert sorted(row for batches in ranks for batch in batches for row in batch["rows"]) == list(range(23))


def test_stopping_at_each_step_twice_in_a_row_under_prefetch_gives_the_unbroken_stream(chats):
    unbroken = [summary(batch) for batch in Reader(chats, micro_batches=2)]
    for stop in range(12):
        joined, state = [], None
        for steps in (stop, 1, 12):
            loader = Loader(Reader(chats, micro_batches=2), workers=1, prefetch=5)
            if state:
                loader.load_state_dict(state)
            joined += [summary(batch) for batch in islice(loader, 2 * steps)]
            state = json.loads(json.dumps(loader.state_dict()))
            assert state["step"] == len(joined) // 2
        assert joined == unbroken


def test_moving_the_reader_inside_the_loop_drops_what_was_prefetched(chats):
    reader, steps = Reader(chats), []
    for batch in Loader(reader, workers=1):
        steps.append(batch["step"])
        if batch["step"] == 2:
            reader.seek(11)
    assert steps == [1, 2, 11, 12]


def test_starting_workers_leaves_the_runs_random_numbers_alone(chats):
    before = torch.get_rng_state()
    next(iter(Loader(Reader(chats), workers=1)))
    assert torch.equal(torch.get_rng_state(), before)


def steered(reader, batches, lag):
    """The batches and states of a run that reports `lag` steps behind, and once sets the weights by hand."""
    seen = []
    for batch in islice(batches, 40):
        step = batch["step"]
        if batch["ends_step"] and step > lag and step % 4:
            reader.report(step - lag, {"web": 1 + step % 3, "chat": 2.0})
        if batch["ends_step"] and step == 9:
            reader.set_weights({"web": 9, "chat": 1})
        seen.append((summary(batch), reader.state_dict(), reader.metrics()))
    return seen


@pytest.mark.parametrize(("delay", "lag"), [(1, 0), (3, 0), (3, 2)])
def test_prefetching_changes_neither_an_online_stream_nor_its_states(folders, delay, lag):
    plain, prefetched = (
        OnlineReader(folders, 12, "smoothed_mean", delay=delay, micro_batches=2) for _ in range(2)
    )
    assert steered(prefetched, Loader(prefetched, workers=2), lag) == steered(plain, plain, lag)


def test_prefetching_runs_no_further_ahead_than_the_delay(folders, caplog):
    reader, planned = OnlineReader(folders, 4, delay=3), []
    plan = reader._planner.plan
    reader._planner.plan = lambda step: planned.append(step) or plan(step)
    ahead = [max(planned) - batch["step"] for batch in islice(Loader(reader, workers=4, prefetch=8), 6)]
    assert ahead == [2] * 6
    assert "delay=5" in caplog.text


def test_spawned_workers_read_an_online_stream_to_its_end(folders):
    plain, prefetched = (OnlineReader(folders, 8, delay=2, max_epochs=1, pack_length=32) for _ in range(2))
    loader = Loader(prefetched, workers=1, multiprocessing_context="spawn")
    assert [summary(batch) for batch in loader] == [summary(batch) for batch in plain]


def test_loader_options_that_would_change_the_stream_are_refused(chats):
    with pytest.raises(OptionError, match="no option 'shuffle'"):
        Loader(Reader(chats), shuffle=True)


def test_the_batch_sampler_gives_the_readers_rows_from_where_it_stands(chats):
    reader = Reader(chats, rank=1, world_size=2, start_step=5, micro_batches=2)
    loader = torch.utils.data.DataLoader(range(45), batch_sampler=BatchSampler(reader), num_workers=1)
    assert len(loader) == 16
    assert [rows.tolist() for rows in loader] == [batch["rows"].tolist() for batch in reader]


def test_the_batch_sampler_refuses_what_a_list_of_rows_cannot_say(chats):
    with pytest.raises(OptionError, match="where packs begin"):
        BatchSampler(Reader(chats, index="packs"))
    with pytest.raises(OptionError, match="step 6 has too few rows"):
        BatchSampler(Reader(chats, rank=0, world_size=8))


def test_the_batch_sampler_refuses_to_be_sharded_again(chats):
    prepare = need("accelerate.data_loader").prepare_data_loader
    loader = torch.utils.data.DataLoader(
        range(45), batch_sampler=BatchSampler(Reader(chats, rank=0, world_size=2))
    )
    with pytest.raises(OptionError, match="sharded a second time"):
        prepare(loader, num_processes=2, process_index=0)


def test_the_loader_and_the_batch_sampler_leave_out_skipped_steps(chats):
    def reader():
        return Reader(chats, start_step=4, skip_steps=[5, 6, 12])

    batches = list(Loader(reader(), workers=1))
    assert [batch["step"] for batch in batches] == [4, 7, 8, 9, 10, 11]
    assert list(BatchSampler(reader())) == [batch["rows"].tolist() for batch in batches]
