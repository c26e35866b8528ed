import numpy as np
import pyarrow as pa
import pytest

from mixprep import DataError, OnlineReader, OptionError, Reader
from mixprep.dataset.columns import sequence_columns, unpaired_columns
from mixprep.ragged import Ragged
from tests.factories import make_dataset
from tests.indexing.helpers import STRATEGIES, build, some_lengths, write_columns, write_rows

X = -100


def only_batch(path, size, reader=(), **options):
    build(path, batch_size=size, **(options or {"strategy": "bins"}))
    (batch,) = Reader(path, **dict(reader))
    return batch


def test_padding_is_masked_by_position_and_a_real_eos_is_trained(tmp_path):
    batch = only_batch(write_rows(tmp_path / "d", [[1, 2, 3, 9], [4, 9]]), 2)
    assert batch["rows"].tolist() == [1, 0]
    assert batch["input_ids"].tolist() == [[4, 9, 9, 9], [1, 2, 3, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert batch["labels"].tolist() == [[X, 9, X, X], [X, 2, 3, 9]]
    assert {batch[key].dtype for key in ("input_ids", "attention_mask", "labels", "rows")} == {
        np.dtype("int64")
    }
    assert (batch["step"], batch["step_tokens"], batch["lengths"].tolist()) == (1, 4, [2, 4])


def test_step_tokens_leaves_out_a_trained_first_token_only(tmp_path):
    path = write_rows(tmp_path / "d", [[1, 2], [3, 4, 5], [6, 7, 8, 9]], [[1, 1], [1, 0, 1], [0, 0, 1, 1]])
    batch = only_batch(path, 3)
    assert batch["labels"].tolist() == [[X, 2, X, X], [X, X, 5, X], [X, X, 8, 9]]
    assert batch["step_tokens"] == only_batch(path, 1, strategy="pack", pack_length=9)["step_tokens"] == 4


def test_the_borders_in_a_pack_do_not_come_from_eos(tmp_path):
    rows = [[1, 9, 2, 9, 3, 9], [4, 5, 6]]
    batch = only_batch(write_rows(tmp_path / "d", rows), 1, strategy="pack", pack_length=12)
    first, second = (rows[row] for row in batch["rows"])
    assert batch["input_ids"].tolist() == [[*first, *second, 9, 9, 9]]
    assert batch["labels"].tolist() == [[X, *first[1:], X, *second[1:], X, X, X]]
    assert batch["position_ids"].tolist() == [[*range(len(first)), *range(len(second)), 0, 1, 2]]
    assert batch["cu_seqlens"].tolist() == [0, len(first), 9, 12] and batch["cu_seqlens"].dtype == np.int32
    assert batch["offsets"].tolist() == [0, len(first)]
    assert "attention_mask" not in batch


def test_pairs_have_both_sides_with_the_prompt_masked(tmp_path):
    batch = only_batch(make_dataset(tmp_path / "d", [4, 5], prompt=2, pairs=True), 2)
    assert batch["chosen_input_ids"].tolist() == [[1, 2, 3, 4, 0], [5, 6, 7, 8, 9]]
    assert batch["rejected_input_ids"].tolist() == [[1, 2, 3, 0, 0], [5, 6, 7, 8, 0]]
    assert batch["chosen_labels"].tolist() == [[X, X, 3, 4, X], [X, X, 7, 8, 9]]
    assert batch["rejected_labels"].tolist() == [[X, X, 3, X, X], [X, X, 7, 8, X]]
    assert batch["rejected_attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    assert batch["step_tokens"] == 8


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("kind", [{}, {"prompt": 2}, {"pairs": True}, {"prompt": 2, "pairs": True}], ids=str)
def test_ranks_and_micro_batches_together_hold_each_step(tmp_path, strategy, kind):
    lengths = some_lengths(90, longest=60 if kind else 150)
    path, sides = make_dataset(tmp_path / "d", lengths, **kind), ["chosen_", "rejected_"]
    sides, starts = sides if "pairs" in kind else [""], np.cumsum([1, *lengths])
    build(path, batch_size=7, tail="keep", **strategy)
    streams = [list(Reader(path, rank=rank, world_size=3, micro_batches=2)) for rank in range(3)]
    ids = []
    for step, whole in enumerate(Reader(path), 1):
        parts = [batch for stream in streams for batch in stream[2 * step - 2 : 2 * step]]
        assert [(b["step"], b["micro_batch"], b["ends_step"]) for b in parts] == [
            (step, 0, False),
            (step, 1, True),
        ] * 3
        assert sorted(row for batch in parts for row in batch["rows"]) == sorted(whole["rows"])
        labels = [batch[f"{side}labels"] for batch in parts for side in sides]
        assert {batch["step_tokens"] for batch in parts} == {whole["step_tokens"]}
        assert (
            whole["step_tokens"]
            == sum((a != X).sum() for a in labels)
            == sum((a[:, 1:] != X).sum() for a in labels)
        )
        for batch in parts:
            found = batch[f"{sides[0]}input_ids"]
            found = found[found != 0]
            owners = np.searchsorted(starts, found, side="right") - 1
            assert owners.tolist() == np.repeat(batch["rows"], batch[f"{sides[0]}lengths"]).tolist()
            ids += found.tolist()
    assert sorted(ids) == list(range(1, starts[-1]))


@pytest.mark.parametrize("options", [{"strategy": "bins"}, {"strategy": "pack", "pack_length": 8}])
def test_a_rank_left_with_no_row_gets_a_masked_dummy(tmp_path, options):
    path = make_dataset(tmp_path / "d", [5, 6])
    batch = only_batch(path, 2, {"rank": 2, "world_size": 3, "columns": ["length"]}, **options)
    assert len(batch["rows"]) == len(batch["sources"]) == len(batch["length"]) == 0
    assert len(batch["input_ids"]) == 1 and (batch["labels"] == X).all()
    assert batch["step_tokens"] == 9


def test_extra_columns(tmp_path):
    extra = {
        "query_token": pa.array([[1, 2], [3, 4]], pa.large_list(pa.uint16())),
        "ragged": pa.array([[1], [2, 3]]),
        "score": pa.array([0.5, 1.5]),
        "good": pa.array([True, False]),
        "id": pa.array(["NA", "020"]),
        "votes": pa.array([3, None]),
    }
    path = write_rows(tmp_path / "d", [[1, 2, 3], [4, 5]], **extra)
    batch = only_batch(path, 2, {"columns": list(extra)})
    assert {name: batch[name].tolist() for name in extra} == {
        "query_token": [[3, 4], [1, 2]],
        "ragged": [[2, 3], [1, 9]],
        "score": [1.5, 0.5],
        "good": [False, True],
        "id": ["020", "NA"],
        "votes": [None, 3],
    }
    assert batch["query_token"].dtype == np.int64


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"columns": ["lenght"]}, OptionError, "Did you mean 'length'"),
        ({"columns": ["input_ids"]}, OptionError, "has its own 'input_ids'"),
        ({"split": "trian"}, OptionError, "Did you mean 'train'"),
        ({"index": "defualt"}, DataError, "Did you mean 'default'"),
        ({"index": "../train"}, OptionError, "can't name an index"),
        ({"start_step": 0}, OptionError, "steps are 1 to 2"),
        ({"start_step": 4}, OptionError, "steps are 1 to 2"),
        ({"micro_batches": 0}, OptionError, "micro_batches is 0"),
        ({"rank": 2, "world_size": 2}, OptionError, "rank is 2"),
        ({"rank": 0, "world_size": 10**9}, OptionError, "The limit is 65,536"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, error, message):
    path = make_dataset(tmp_path / "d", [5, 6])
    build(path, batch_size=1)
    with pytest.raises(error, match=message):
        Reader(path, **arguments)


LAYOUTS = [{"strategy": "bins"}, {"strategy": "pack", "pack_length": 4}]


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_unpaired_rows_come_with_their_label(tmp_path, options):
    ids, trained = Ragged.from_lists([[1, 2, 3], [4, 5, 6, 7]]), np.array([0, 0, 1, 0, 1, 1, 1], bool)
    path = write_columns(
        tmp_path / "d", unpaired_columns(ids, trained, np.array([False, True]), 10), "unpaired"
    )
    batch = only_batch(path, 2, **options)
    order = np.argsort(batch["rows"])
    assert batch["label"][order].tolist() == [False, True] and batch["label"].dtype == bool
    assert batch["labels"][order].tolist() == [[X, X, 3, X], [X, 5, 6, 7]] and batch["step_tokens"] == 4
    online = next(iter(OnlineReader({"kto": path}, 2, pack_length=options.get("pack_length"))))
    assert online["label"].tolist() == (online["rows"] == 1).tolist()


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_prompts_train_nothing_and_bring_their_columns(tmp_path, options):
    columns = sequence_columns(Ragged.from_lists([[1, 2, 3], [4, 5, 6, 7]]), np.zeros(7, bool), 10)
    path = write_columns(tmp_path / "d", columns | {"answer": pa.array(["a", "b"])}, "prompts")
    batch = only_batch(path, 2, {"columns": ["answer"]}, **options)
    order = np.argsort(batch["rows"])
    assert batch["input_ids"][order].tolist() == [[1, 2, 3, 9], [4, 5, 6, 7]]
    assert batch["answer"][order].tolist() == ["a", "b"]
    assert (batch["labels"] == X).all() and batch["step_tokens"] == 0
