"""Token budgets, alignment, concat and even sources, as the ranks of a run get them."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from mixprep import DataError, OptionError, Reader
from mixprep.indexing import order, strategies
from mixprep.indexing.checking import misfits
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import source_amounts
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.indexing.helpers import SHAPES, build, make_mixture, rows_of, some_lengths, stored_steps

X = -100
LENGTHS = some_lengths(300, longest=100)
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Each id is in it once."""
    return make_dataset(tmp_path_factory.mktemp("text") / "d", LENGTHS, shard_rows=50)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    make_dataset(folder / "web", [length * 4 for length in some_lengths(2500, 1)])
    make_dataset(folder / "chat", some_lengths(5000, 2), prompt=2)
    make_dataset(folder / "math", some_lengths(6000, 3, longest=12), prompt=1)
    return folder


@pytest.fixture(scope="module")
def staged_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    for number, (name, rows) in enumerate({"a": 200, "b": 20, "c": 3}.items()):
        make_dataset(folder / name, some_lengths(rows, number, longest=150), first=1 + 10_000 * number)
    stages = [{"total": 70, "weights": {"a": 2, "b": 1}}, {"total": 60, "weights": {"a": 20, "b": 9, "c": 1}}]
    return make_mixture(folder, {name: {"max_epochs": 9} for name in "abc"}, stages=stages, unit="rows")


def ids_of(batches):
    return [token for batch in batches for token in batch["input_ids"].ravel().tolist() if token]


def all_ranks(path, world_size, **options):
    """For each step, its batches on all ranks."""
    steps = {}
    for rank in range(world_size):
        for batch in Reader(path, rank=rank, world_size=world_size, **options):
            steps.setdefault(batch["step"], []).append(batch)
    return list(steps.values())


@each_shape
@pytest.mark.parametrize("tail", ["keep", "drop", "repeat"])
def test_every_token_is_read_once_or_counted(text, shape, tail):
    counts = build(text, tail=tail, **shape)["splits"]["train"]
    steps = all_ranks(text, 3, micro_batches=2)
    for batches in steps:
        assert {batch["step_tokens"] for batch in batches} == {sum((b["labels"] != X).sum() for b in batches)}
    seen = Counter(ids_of(batch for batches in steps for batch in batches))
    lost = sorted(set(range(1, sum(LENGTHS) + 1)) - set(seen))
    assert (counts["tokens"], counts["dropped_tokens"]) == (seen.total(), len(lost))
    assert counts["dropped_rows"] == len(set(np.searchsorted(np.cumsum(LENGTHS), lost)))
    assert tail == "drop" or not lost
    assert tail == "repeat" or (max(seen.values()), counts["repeated_rows"]) == (1, 0)
    dataset = open_dataset(text)
    assert list(misfits(dataset, open_index(dataset), "train")) == []


@each_shape
def test_planning_in_small_runs_keeps_every_token(text, shape, monkeypatch):
    build(text, tail="keep", **shape)
    whole = stored_steps(text)
    for module, name in ((strategies, "SHARD_ENTRIES"), (strategies, "CHUNK_ROWS"), (order, "CHUNK_ROWS")):
        monkeypatch.setattr(module, name, 7)
    if shape["strategy"] != "pack":
        monkeypatch.setattr(strategies, "_RUN_ROWS", 7)
    build(text, tail="keep", **shape)
    assert stored_steps(text) == whole


@pytest.mark.parametrize("strategy", ["random", "balanced", "bins"])
@pytest.mark.parametrize("multiple", [1, 16])
def test_steps_fill_their_budget_and_none_is_over_it(text, strategy, multiple):
    build(text, strategy=strategy, batch_tokens=400, pad_to_multiple=multiple, tail="repeat")
    sizes = [batch["input_ids"].shape for batch in Reader(text)]
    assert all(rows * width <= 400 and width % multiple == 0 for rows, width in sizes)
    assert np.mean([rows * width for rows, width in sizes]) > 340 and len({rows for rows, _ in sizes}) > 3
    for batches in all_ranks(text, 2):
        assert sum(batch["input_ids"].size for batch in batches) <= 400


def test_the_budget_of_pairs_counts_both_sides(tmp_path):
    path = make_dataset(tmp_path / "d", [10] * 12, prompt=2, pairs=True)
    build(path, batch_tokens=60)
    assert [batch["chosen_input_ids"].shape for batch in Reader(path)] == [(3, 10)] * 4
    build(path, batch_tokens=80, strategy="pack", pack_length=20)
    assert [batch["rejected_input_ids"].shape for batch in Reader(path)] == [(2, 20)] * 3


def test_under_a_budget_the_dropped_tail_favours_no_length(tmp_path):
    path, middles = make_dataset(tmp_path / "d", list(range(1, 101))), []
    for seed in range(12):
        build(path, strategy="bins", batch_tokens=400, window=4, seed=seed)
        middles += (
            [np.median(lost)] if (lost := list(set(range(100)) - set(rows_of(stored_steps(path))))) else []
        )
    assert min(middles) < 50 < max(middles)


def test_a_row_over_the_budget_is_refused_with_a_size_that_works(text):
    with pytest.raises(DataError, match=r"takes 112 tokens, .* --batch-tokens 112 or more"):
        build(text, batch_tokens=111, pad_to_multiple=16)
    build(text, batch_tokens=112, pad_to_multiple=16)


@pytest.mark.parametrize("strategy", ["pack", "concat"])
def test_each_sequence_of_an_aligned_pack_has_a_length_that_is_a_multiple(text, strategy):
    build(text, strategy=strategy, pack_length=64, batch_size=3, pad_to_multiple=8)
    for batch in Reader(text):
        assert not (batch["cu_seqlens"] % 8).any() and set(batch["offsets"]) <= set(batch["cu_seqlens"])
        starts = np.flatnonzero(batch["position_ids"].ravel() == 0)
        assert starts.tolist() == batch["cu_seqlens"][:-1].tolist()
        assert (batch["labels"][batch["input_ids"] == 0] == X).all()


def test_concat_lays_documents_end_to_end_and_keeps_their_borders(text):
    build(text, batch_size=1)
    in_order = ids_of(Reader(text))
    counts = build(text, strategy="concat", pack_length=32, batch_size=4, tail="keep")["splits"]["train"]
    batches = list(Reader(text))
    ids = np.concatenate([batch["input_ids"].ravel() for batch in batches])
    assert ids[: len(in_order)].tolist() == in_order and len(ids) - len(in_order) < 32
    opens = np.concatenate([batch["position_ids"].ravel() for batch in batches])[: len(in_order)] == 0
    expected = np.isin(in_order, np.cumsum([1, *LENGTHS])) | (np.arange(len(in_order)) % 32 == 0)
    assert opens.tolist() == expected.tolist()
    assert counts["split_rows"] == sum(n > 1 for n in Counter(rows_of(stored_steps(text))).values())


def test_concat_cuts_no_chat(sources):
    with pytest.raises(DataError, match=r"row 0 of 'train' is not plain text. Use --strategy pack"):
        build(sources / "chat", strategy="concat", pack_length=64, batch_size=2)
    mixed = make_mixture(sources, {"web": {"rows": 9}, "chat": {"rows": 1}}, "some_chat")
    with pytest.raises(DataError, match="from 'chat'"):
        build(mixed, strategy="concat", pack_length=64, batch_size=2)


@pytest.mark.parametrize("unit", ["rows", "tokens", "trained_tokens"])
@pytest.mark.parametrize(
    "shape",
    [
        {"strategy": "pack", "pack_length": 64, "batch_size": 32},
        {"strategy": "bins", "batch_size": 128},
        {"strategy": "bins", "batch_tokens": 8192},
    ],
    ids=str,
)
def test_with_even_sources_each_step_of_each_epoch_holds_the_ratios(sources, unit, shape):
    weights = {"chat": 0.3, "math": 0.2, "web": 0.5}
    path = make_mixture(sources, {name: {"weight": w} for name, w in weights.items()}, unit, unit=unit)

    def worst_step(**options):
        assert build(path, epochs=2, window=20, **shape, **options)["splits"]["train"]["repeated_rows"] == 0
        dataset = open_dataset(path)
        assert list(misfits(dataset, open_index(dataset), "train")) == []
        amounts = source_amounts(dataset, open_index(dataset), epoch=None)[1]
        return np.abs(amounts - amounts.sum(axis=1, keepdims=True) * list(weights.values())).max()

    # One pack holds at most 21 rows of 3 tokens, and the longest row has 240 tokens.
    largest = {"pack": (21, 64), "bins": (1, 240)}[shape["strategy"]][unit != "rows"]
    even = worst_step(even_sources=True) if shape["strategy"] == "bins" else worst_step()
    assert even <= 2 * largest and even < worst_step(even_sources=False) / 2


@pytest.mark.parametrize("seed", range(30))
def test_any_options_together_give_an_index_that_fits_its_rows(staged_text, seed):
    random = Random(seed)
    options = dict(
        random.choice(list(SHAPES.values())), tail=random.choice(["keep", "repeat"]), seed=seed % 2
    )
    can_even = options["strategy"] in ("bins", "pack", "concat")
    options |= random.choice([{}, {"by_source": True}, {"even_sources": can_even}, {"shard_window": 1}])
    counts = build(staged_text, epochs=2, **options)["splits"]["train"]
    dataset, batches = open_dataset(staged_text), list(Reader(staged_text))
    assert list(misfits(dataset, open_index(dataset), "train")) == []
    assert (counts["rows"], counts["dropped_tokens"]) == (2 * 130, 0)
    assert all({1 + (row >= 70) for row in batch["rows"]} == {batch["stage"]} for batch in batches)
    assert all((batch["labels"] != X).sum() == batch["step_tokens"] for batch in batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 4, "batch_tokens": 64}, "exactly one size"),
        ({}, "exactly one size"),
        ({"batch_tokens": 63, "strategy": "pack", "pack_length": 64}, "too few for one pack. Give 64"),
        ({"batch_size": 4, "strategy": "concat"}, "needs a pack_length"),
        ({"batch_size": 4, "strategy": "pack", "pack_length": 60, "pad_to_multiple": 8}, "such as 64"),
        ({"batch_size": 4, "even_sources": True}, "no effect on strategy random"),
        ({"batch_size": 4, "strategy": "bins", "even_sources": True}, "--even-sources needs a mixture"),
        ({"batch_size": 4, "strategy": "bins", "even_sources": True, "by_source": True}, "Choose one"),
        ({"batch_size": 4, "epochs": 10**9}, "The limit is 100,000"),
        ({"batch_size": 4, "world_size": 10**9}, "The limit is 65,536"),
        ({"batch_size": 10**9, "tail": "repeat"}, "The limit is 1,048,576 with tail repeat"),
        ({"batch_size": 4, "pad_to_multiple": 10**9}, "The limit is 16,777,216"),
    ],
)
def test_a_shape_that_makes_no_sense_is_refused(text, options, message):
    with pytest.raises(OptionError, match=message):
        build(text, **options)
