"""A stage of a mixture has its own size of step and length of pack."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import mixprep
from mixprep import DataError, OptionError, Reader
from tests.exporting.test_formats import exported_rows
from tests.factories import make_dataset, stored_rows
from tests.indexing.helpers import build, make_mixture, some_lengths

PACKS = {"strategy": "pack", "pack_length": 32, "batch_size": 4, "tail": "keep"}
WARM_THEN_LONG = [{"batch_size": 2}, None, {"pack_length": 128, "batch_tokens": 384}]
BOTH = {"web": 1, "code": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    make_dataset(folder / "web", some_lengths(300, longest=150))
    make_dataset(folder / "code", some_lengths(300, 1, longest=150), first=9000)
    make_dataset(folder / "chats", {"train": [100] * 20, "validation": [90, 110]}, first=20_000, prompt=2)
    return folder


def mix_in_stages(folder, name, index, shapes, weights=(BOTH, BOTH, BOTH), **config):
    stages = [
        {"total": 1500, "weights": own} | ({"index": shape} if shape else {})
        for shape, own in zip(shapes, weights, strict=True)
    ]
    sources = {source: {} for own in weights for source in own}
    return make_mixture(folder, sources, name, unit="tokens", stages=stages, index=index, **config)


@pytest.fixture(scope="module")
def staged(folder):
    return mix_in_stages(folder, "staged", PACKS, WARM_THEN_LONG, [BOTH, BOTH, {"web": 1, "chats": 1}])


def trained_ids(batches):
    ids = np.concatenate([batch["input_ids"].ravel() for batch in batches])
    return Counter(ids[ids > 0].tolist())


@pytest.mark.parametrize(
    ("index", "shapes", "expected"),
    [
        (PACKS, WARM_THEN_LONG, [(2, 32), (4, 32), (3, 128)]),
        (PACKS | {"strategy": "concat"}, WARM_THEN_LONG, [(2, 32), (4, 32), (3, 128)]),
        (PACKS | {"by_source": True}, WARM_THEN_LONG, [(2, 32), (4, 32), (3, 128)]),
        (
            PACKS | {"batch_size": None, "batch_tokens": 256},
            [None, {"pack_length": 64}, {"batch_size": 1}],
            [(8, 32), (4, 64), (1, 32)],
        ),
        ({"batch_size": 8, "tail": "keep"}, [{"batch_size": 2}, {"batch_size": 4}, None], [(2,), (4,), (8,)]),
        (
            {"strategy": "bins", "batch_size": 8, "tail": "keep"},
            [{"batch_size": 3}, None, None],
            [(3,), (8,), (8,)],
        ),
    ],
)
def test_each_stage_has_its_shape_in_every_epoch_and_every_token_comes_once(
    folder, request, index, shapes, expected
):
    path = mix_in_stages(folder, request.node.callspec.id, index | {"epochs": 2}, shapes)
    mixprep.verify(path)
    batches = list(Reader(path))
    stored = Counter(id for row in stored_rows(path) for id in row["input_ids"])
    for epoch in (1, 2):
        own = [batch for batch in batches if batch["epoch"] == epoch]
        assert trained_ids(own) == stored
        for stage, shape in enumerate(expected, 1):
            found = [batch["input_ids"].shape[: len(shape)] for batch in own if batch["stage"] == stage]
            assert max(found) == shape and len([each for each in found if each != shape]) <= 2
    assert all(batch["step_tokens"] == (batch["labels"] != -100).sum() for batch in batches)


def test_a_stage_may_have_a_budget_in_an_index_of_rows(folder):
    path = mix_in_stages(folder, "budget", {"batch_size": 4}, [None, {"batch_tokens": 200}, None])
    mixprep.verify(path)
    shapes = [batch["input_ids"].shape for batch in Reader(path) if batch["stage"] == 2]
    assert max(rows * width for rows, width in shapes) <= 200 and max(shapes)[0] > 4
    assert Reader(path).batch_sizes == [4, None, 4] and Reader(path).batch_size is None


def test_the_reader_and_the_commands_tell_the_shapes(staged, cli):
    reader = Reader(staged)
    assert (reader.batch_sizes, reader.pack_lengths) == ([2, 4, 3], [32, 32, 128])
    assert (reader.batch_size, reader.pack_length) == (4, 128)
    flags = "--strategy", "pack", "--pack-length", 32, "--batch-size", 4, "--tail", "keep"
    result = cli("index", staged, *flags, "--json").json
    words = "2 packs of 32 tokens, then 4 packs of 32 tokens, then up to 384 tokens in packs of 128"
    assert (
        not result["changed"]
        and result["step"] == mixprep.inspect(staged)["indexes"]["default"]["step"] == words
    )
    slots = sum(batch["input_ids"].size for batch in reader)
    assert result["splits"]["train"]["fill"] == result["splits"]["train"]["tokens"] / slots


def test_held_out_rows_get_the_longest_packs(staged):
    for batches in (Reader(staged, "validation"), Reader(staged).held_out()):
        (batch,) = batches
        assert batch["input_ids"].shape == (2, 128) and sorted(batch["lengths"]) == [90, 110]


def test_a_run_resumes_in_any_stage_on_other_ranks_and_with_more_epochs(folder):
    path = mix_in_stages(folder, "resumed", PACKS, WARM_THEN_LONG)
    first = Reader(path)
    unbroken, starts = list(first), first.stage_starts[0]
    build(path, epochs=2, **PACKS)
    for step in (1, starts[1] - 1, starts[2] - 1, starts[2]):
        readers = [Reader(path, rank=rank, world_size=3) for rank in range(3)]
        for reader in readers:
            reader.load_state_dict(first.state_dict(after_step=step))
        steps = islice(zip(*readers, strict=True), len(unbroken) - step)
        assert list(map(trained_ids, steps)) == [trained_ids([batch]) for batch in unbroken[step:]]
    with pytest.raises(DataError, match="other steps"):
        Reader(mix_in_stages(folder, "plain", PACKS, [None] * 3)).load_state_dict(first.state_dict())


def test_after_knows_the_rows_of_stages_with_other_shapes(folder):
    index = {"batch_size": 8}
    reader = Reader(mix_in_stages(folder, "before", index, [{"batch_size": 2}, None, {"batch_size": 16}]))
    step = reader.stage_starts[0][2]
    seen = trained_ids(list(islice(reader, step)))
    path = make_mixture(folder, {"web": {}, "code": {}}, "after", after={"path": "before", "step": step})
    left = Counter(id for row in stored_rows(path) for id in row["input_ids"])
    every = Counter(id for name in BOTH for row in stored_rows(folder / name) for id in row["input_ids"])
    assert left + seen == every


def test_exported_packs_have_the_length_of_their_stage(staged, cli, tmp_path):
    result = cli("export", staged, "--out", tmp_path / "out", "--index", "default", "--json").json
    sizes = [len(pack["input_ids"]) for pack in exported_rows(result, "train")]
    by_stage = np.split(sizes, np.cumsum([stage["rows"] for stage in result["stages"]])[:-1])
    assert [own.max() for own in by_stage] == [32, 32, 128]


def test_a_row_must_fit_only_the_packs_of_its_own_stage(folder):
    with pytest.raises(
        DataError, match=r"stage 2 of 'train' are longer than a pack of 32.*pack_length: 100 "
    ):
        mix_in_stages(folder, "short", PACKS, WARM_THEN_LONG, [BOTH, {"chats": 1}, BOTH])


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (None, {"batch_size": 2}, "none is built"),
        ({"batch_size": 4}, {"pack_length": 64}, "no effect on strategy random"),
        (PACKS, {"batch_size": 2, "batch_tokens": 64}, "not both"),
        (PACKS, {"batch_size": 0}, "1 or more"),
        (PACKS, {"strategy": "bins"}, "no key 'strategy'"),
        (PACKS | {"pad_to_multiple": 8}, {"pack_length": 60}, "no multiple of pad_to_multiple"),
    ],
)
def test_a_shape_that_makes_no_sense_is_refused_at_its_stage(folder, index, shape, message):
    with pytest.raises(OptionError, match=rf"stages\[1\]\.index.*{message}"):
        mix_in_stages(folder, "bad", index, [None, shape, None])
