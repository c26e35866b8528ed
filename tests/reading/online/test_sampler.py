from collections import Counter
from itertools import islice

import numpy as np
import pytest

from mixprep import DataError, IndexOptions, OnlineReader, OptionError, Reader, index
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.reading.online.runs import contents, rows_of, take

WEIGHTS = {"web": 0.5, "chat": 0.3, "tiny": 0.2}


def stored_ids(path, rows, split="train"):
    return [ids.tolist() for ids in open_dataset(path).split(split).views("input_ids", np.array(rows))]


def test_batches_hold_the_rows_they_name_with_each_sources_own_mask(folders):
    batch = next(iter(OnlineReader(folders, 10, weights=WEIGHTS)))
    assert Counter(batch["sources"].tolist()) == {"web": 5, "chat": 3, "tiny": 2}
    for (source, row), (_, ids), labels in zip(rows_of(batch), contents(batch), batch["labels"], strict=True):
        assert [ids] == stored_ids(folders[source], [row])
        assert labels[labels != -100].tolist() == ids[2 if source == "chat" else 1 :]


@pytest.mark.parametrize("pack_length", [None, 32])
def test_batches_have_the_keys_and_types_of_the_readers(make_mixture, pack_length):
    path = make_mixture({"web": {}, "chat": {}})
    index(
        path,
        IndexOptions(strategy="pack" if pack_length else "random", batch_size=4, pack_length=pack_length),
    )
    batches = (
        Reader(path, columns=["source_row"]),
        OnlineReader(path, 4, pack_length=pack_length, columns=["source_row"]),
    )
    indexed, online = ({k: getattr(v, "dtype", type(v)) for k, v in next(iter(b)).items()} for b in batches)
    assert online == indexed


def test_each_epoch_has_every_row_once_in_a_new_order(folders):
    rows = take(OnlineReader(folders, 7, weights=WEIGHTS), 80)
    for source, size in {"web": 70, "chat": 40, "tiny": 3}.items():
        own = [row for name, row in rows if name == source]
        epochs = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
        assert len({tuple(epoch) for epoch in epochs}) >= 3


def test_the_seed_decides_the_order(folders):
    first, again, other = (take(OnlineReader(folders, 8, seed=seed), 3) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_row_counts_stay_within_one_of_the_weights(folders, batch_size):
    weights, counts = {"web": 0.9, "chat": 0.093, "tiny": 0.007}, Counter()
    for batch in islice(OnlineReader(folders, batch_size, weights=weights), 400):
        counts.update(batch["sources"].tolist())
        assert all(abs(counts[name] - share * counts.total()) <= 1 for name, share in weights.items())


@pytest.mark.parametrize("options", [{}, {"pack_length": 32}, {"by_source": True, "micro_batches": 2}])
@pytest.mark.parametrize("unit", ["rows", "tokens", "trained_tokens"])
def test_shares_follow_the_weights_in_each_unit(folders, unit, options):
    reader, drawn = OnlineReader(folders, 8, weights=WEIGHTS, unit=unit, **options), Counter()
    starts = {
        name: {ids[0] for ids in stored_ids(folders[name], range(n))}
        for name, n in zip(folders, (70, 40, 3), strict=True)
    }
    for batch in islice(reader, 300):
        for source, ids in contents(batch):
            sizes = {
                "rows": ids[0] in starts[source],
                "tokens": len(ids),
                "trained_tokens": len(ids) - 2 * (source == "chat"),
            }
            drawn[source] += sizes[unit]
    shares = {name: amount / drawn.total() for name, amount in drawn.items()}
    assert shares == pytest.approx(WEIGHTS, abs=0.005)
    assert {name: reader.metrics()[f"share/{name}"] for name in WEIGHTS} == pytest.approx(shares)


@pytest.mark.parametrize("options", [{}, {"pack_length": 32}, {"by_source": True}])
@pytest.mark.parametrize("world_size", [1, 3, 16])
def test_one_epoch_over_all_ranks_has_every_token_once(folders, world_size, options):
    options = options | {"micro_batches": 2, "max_epochs": 1, "weights": WEIGHTS}
    ranks = [
        list(OnlineReader(folders, 8, rank=r, world_size=world_size, **options)) for r in range(world_size)
    ]
    assert len({len(batches) for batches in ranks}) == 1
    everything = [batch for batches in ranks for batch in batches]
    seen = sorted(token for batch in everything for _, ids in contents(batch) for token in ids)
    stored = [stored_ids(folders[name], range(n)) for name, n in zip(folders, (70, 40, 3), strict=True)]
    assert seen == sorted(token for rows in stored for ids in rows for token in ids)
    trained = Counter()
    for batch in everything:
        trained[batch["step"]] += (batch["labels"] != -100).sum()
    assert all(batch["step_tokens"] == trained[batch["step"]] for batch in everything)


def test_packs_of_a_source_of_several_blocks_are_full_and_lose_nothing(tmp_path):
    lengths = np.random.default_rng(0).integers(5, 40, 20_000)
    reader = OnlineReader(
        {"a": make_dataset(tmp_path / "a", lengths, prompt=1)}, 64, pack_length=128, max_epochs=1
    )
    batches = list(reader)
    assert sorted(row for batch in batches for row in batch["rows"]) == list(range(len(lengths)))
    assert lengths.sum() / sum(batch["input_ids"].size for batch in batches) > 0.99


@pytest.mark.parametrize("world_size", [3, 5])
def test_ranks_differ_by_one_row_at_most_in_each_micro_batch_and_step(folders, world_size):
    readers = [
        OnlineReader(folders, 14, rank=r, world_size=world_size, micro_batches=3) for r in range(world_size)
    ]
    sizes = np.array([[len(batch["rows"]) for batch in islice(reader, 3)] for reader in readers])
    assert sizes.sum() == 14
    assert np.ptp(sizes, axis=0).max() <= 1 and np.ptp(sizes.sum(axis=1)) <= 1


def test_by_source_gives_each_micro_batch_one_source_on_all_ranks(folders):
    options = {"world_size": 2, "micro_batches": 3, "by_source": True, "weights": WEIGHTS}
    turns = Counter()
    for left, right in islice(
        zip(*(OnlineReader(folders, 12, rank=r, **options) for r in (0, 1)), strict=True), 30
    ):
        (source,) = {*left["sources"], *right["sources"]}
        assert len(left["rows"]) == len(right["rows"]) == 2
        turns[source] += 1
    assert turns == {"web": 15, "chat": 9, "tiny": 6}


def test_a_source_stops_at_its_cap_and_the_others_fill_the_steps(folders, caplog):
    reader = OnlineReader(folders, 10, weights=WEIGHTS, max_epochs={"tiny": 2.5, "chat": 0.29})
    assert Counter(name for name, _ in take(reader, 20)) == {"tiny": 7, "chat": 11, "web": 182}
    assert reader.weights == {"web": 1, "chat": 0, "tiny": 0}
    assert caplog.text.count("'tiny' has reached its max_epochs") == 1


def test_pairs_come_with_both_sides(tmp_path):
    paths = {
        name: make_dataset(tmp_path / name, [6, 7, 8], first=n, prompt=2, pairs=True)
        for name, n in (("a", 1), ("b", 100))
    }
    batch = next(iter(OnlineReader(paths, 6)))
    assert sorted(batch["chosen_input_ids"][:, 0]) == [1, 7, 14, 100, 106, 113]
    assert batch["step_tokens"] == sum(
        (batch[f"{side}_labels"] != -100).sum() for side in ("chosen", "rejected")
    )


@pytest.mark.parametrize("materialize", [True, False])
def test_a_mixture_gives_its_distinct_rows_at_its_shares(make_mixture, materialize):
    path = make_mixture({"web": {"rows": 30}, "tiny": {"epochs": 10}}, materialize=materialize)
    reader = OnlineReader(path, 6, max_epochs=1)
    assert reader.weights == {"web": 0.5, "tiny": 0.5}
    batches = list(reader)
    found = [(source, tuple(ids)) for batch in batches for source, ids in contents(batch)]
    assert len(found) == len(set(found)) == 33
    assert [ids for _, ids in contents(batches[0])] == stored_ids(path, batches[0]["rows"])


def test_an_unmaterialized_mixture_can_be_one_of_the_folders(folders, make_mixture):
    paths = {"mixed": make_mixture({"web": {}, "chat": {}}, materialize=False), "tiny": folders["tiny"]}
    batch = next(iter(OnlineReader(paths, 6, weights={"mixed": 2, "tiny": 1})))
    for (source, row), (_, ids) in zip(rows_of(batch), contents(batch), strict=True):
        assert [ids] == stored_ids(paths[source], [row])


def test_held_out_rows_come_once_over_all_ranks_and_leave_the_run_alone(folders):
    readers = [OnlineReader(folders, 4, rank=rank, world_size=3) for rank in range(3)]
    before = readers[0].state_dict()
    found = [c for reader in readers for batch in reader.held_out() for c in contents(batch)]
    assert sorted(found) == sorted(
        (n, ids) for n in folders for ids in stored_ids(folders[n], range(5), "validation")
    )
    few, again = ([row for r in readers for b in r.held_out(rows=2) for row in rows_of(b)] for _ in range(2))
    assert few == again and Counter(name for name, _ in few) == dict.fromkeys(folders, 2)
    assert readers[0].state_dict() == before


def test_a_staged_mixture_is_refused_with_its_schedule(make_mixture):
    stages = [
        {"total": 20, "weights": {"web": 3, "chat": 1}},
        {"total": 10, "weights": {"web": 1, "chat": 1}},
    ]
    with pytest.raises(OptionError, match=r"Schedule\({1: {'web': 0.75, 'chat': 0.25}, STEP: {'web': 0.5"):
        OnlineReader(make_mixture({"web": {}, "chat": {}}, stages=stages, unit="rows"), 4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"size": 999}, "'web' and 'other' have different vocabularies"),
        ({"pairs": True}, "'other' holds pairs"),
    ],
)
def test_folders_that_cannot_share_a_batch_are_refused(folders, tmp_path, other, message):
    with pytest.raises(DataError, match=message):
        OnlineReader({"web": folders["web"], "other": make_dataset(tmp_path / "other", [5], **other)}, 4)


def test_masked_rows_are_never_split_to_fit_a_pack(folders):
    with pytest.raises(DataError, match="longer than a pack of 8"):
        OnlineReader(folders, 4, pack_length=8)


def test_one_folder_must_be_a_mixture(folders):
    with pytest.raises(OptionError, match="is not a mixture"):
        OnlineReader(folders["web"], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dealy": 2}, "Did you mean 'delay'"),
        ({"delay": 0}, "delay is 0"),
        ({"unit": "token"}, "Did you mean 'tokens'"),
        ({"method": "ex3"}, "Did you mean 'exp3'"),
        ({"method": print}, "an object with update"),
        ({"weights": {"web": 1}}, "'chat' has no weight"),
        ({"weights": [1, 2, 3]}, "one number by source"),
        ({"max_epochs": {"wbe": 1}}, "no source 'wbe'"),
        ({"max_epochs": -1}, "max_epochs is -1"),
        ({"bounds": {"web": 0.5}}, "Give two shares"),
        ({"bounds": {"web": (0.6, 1), "chat": (0.6, 1)}}, "no weights fit the bounds"),
        ({"by_source": True, "micro_batches": 3}, "a multiple of micro_batches"),
    ],
)
def test_bad_options_name_the_fix(folders, options, message):
    with pytest.raises(OptionError, match=message):
        OnlineReader(folders, 4, **options)
