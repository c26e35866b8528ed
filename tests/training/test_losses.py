import math
from collections import defaultdict

import pytest

from mixprep import OnlineReader, OptionError, Reader
from tests.factories import stored_rows
from tests.needs import need
from tests.reading.online.runs import contents

torch = need("torch")

from mixprep.torch import Loader, SourceLosses, held_out_losses, model_inputs, token_losses  # noqa: E402
from tests.training.parts import loss_by_source, tiny_model  # noqa: E402


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def one_by_one(model, batches):
    """Each source's loss per token, by transformers, from one unpadded row at a time."""
    totals = defaultdict(lambda: [0.0, 0])
    for source, ids in (row for batch in batches for row in contents(batch)):
        masked = 2 if source in ("chat", "train") else 1
        if count := len(ids) - masked:
            loss = model(torch.tensor([ids]), labels=torch.tensor([[-100] * masked + ids[masked:]])).loss
            totals[source][0] += loss.item() * count
            totals[source][1] += count
    return {source: total / count for source, (total, count) in totals.items()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_loss_equals_unpacked_loss(chats, attention):
    model, batch = tiny_model(attn_implementation=attention), Reader(chats, index="packs").batch(1)
    assert len(batch["rows"]) > len(batch["input_ids"]) > 1
    expected = one_by_one(model, [batch])["train"]
    output = model(**model_inputs(batch))
    assert output.loss.item() == pytest.approx(expected, rel=1e-5)
    summed = token_losses(output.logits, batch["labels"]).sum().item()
    assert summed / batch["step_tokens"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_changing_the_first_example_of_a_pack_leaves_the_others_logits_alone(chats, attention):
    model, batch = tiny_model(attn_implementation=attention), Reader(chats, index="packs").batch(1)
    first = batch["lengths"][0]
    changed = batch | {"input_ids": batch["input_ids"].copy()}
    changed["input_ids"][0, :first] = 5
    before, after = (model(**model_inputs(b)).logits for b in (batch, changed))
    assert torch.equal(before[0, first:], after[0, first:])
    # Without the borders, the same change does leak.
    before, after = (model(torch.from_numpy(b["input_ids"])).logits for b in (batch, changed))
    assert not torch.allclose(before[0, first:], after[0, first:], atol=1e-3)


def test_the_borders_for_flash_attention_are_where_the_positions_restart(chats):
    inputs = model_inputs(Reader(chats, index="packs").batch(1))
    positions = inputs["position_ids"].flatten()
    assert inputs["cu_seq_lens_q"].dtype == torch.int32
    assert inputs["cu_seq_lens_q"].tolist() == [
        *torch.nonzero(positions == 0).flatten().tolist(),
        len(positions),
    ]
    assert inputs["max_length_q"] == positions.max() + 1


@pytest.mark.parametrize("pack_length", [None, 32])
def test_each_sources_loss_is_its_mean_over_the_steps_tokens(folders, pack_length):
    def reader():
        return OnlineReader(
            folders, 6, pack_length=pack_length, micro_batches=4, rank=0, world_size=2, max_epochs=1
        )

    model, tracker = tiny_model(), SourceLosses(folders)
    for batch in Loader(reader()):
        tracker.add(batch, token_losses(model(**model_inputs(batch)).logits, batch["labels"]))
    assert tracker.pop() == pytest.approx(one_by_one(model, reader()), rel=1e-5)
    assert tracker.pop() == {}


@pytest.mark.parametrize("shape", [(2, 3), (1, 6)])
def test_losses_of_padded_rows_go_to_their_own_source_even_as_one_flat_row(shape):
    batch = {"sources": ["a", "b"], "labels": torch.tensor([[-100, 7, 7], [-100, 7, -100]])}
    tracker = SourceLosses(["a", "b"])
    tracker.add(batch, torch.tensor([0.0, 1.0, 2.0, 0.0, 9.0, 0.0]).view(shape))
    assert tracker.pop() == {"a": 1.5, "b": 9.0}


def test_losses_by_row_are_averaged_and_a_nan_stays_with_its_source():
    tracker = SourceLosses(["a", "b", "c", "absent"])
    tracker.add({"sources": ["a", "c", "b", "a"]}, torch.tensor([1.0, math.nan, 5.0, 2.0]))
    assert tracker.pop() == pytest.approx({"a": 1.5, "b": 5.0, "c": math.nan}, nan_ok=True)
    with pytest.raises(OptionError, match="token_losses"):
        tracker.add({"sources": ["a"]}, torch.tensor(3.0))


@pytest.mark.parametrize("pack_length", [None, 32])
def test_held_out_losses_cover_each_sources_validation_rows(folders, pack_length):
    model = tiny_model(attention_dropout=0.5).train()
    found = held_out_losses(model, OnlineReader(folders, 2, "validation", pack_length=pack_length))
    assert all(module.training for module in model.modules())
    everything = OnlineReader(folders, 64, split="validation", max_epochs=1)
    assert found == pytest.approx(one_by_one(model.eval(), everything), rel=1e-5)


@pytest.mark.parametrize("index", ["default", "packs"])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_held_out_losses_take_a_reader_and_leave_it_where_it_stands(mixture, index, split):
    model, reader = tiny_model(), Reader(mixture, split, index, micro_batches=3)
    sums = loss_by_source(model, stored_rows(mixture, "validation"))
    expected = {name: total / count for name, (total, count) in sums.items()}
    assert held_out_losses(model, reader) == pytest.approx(expected, rel=1e-5)
    assert reader.state_dict()["step"] == 0


def test_left_padding_gives_each_row_its_own_last_logits(chats):
    model, batch = tiny_model(), Reader(chats).batch(1)
    inputs = model_inputs(batch, left_pad=True)
    assert len(set(batch["lengths"])) > 1 and inputs["attention_mask"][:, -1].all()
    for last, ids, length in zip(
        model(**inputs).logits[:, -1], batch["input_ids"], batch["lengths"], strict=True
    ):
        torch.testing.assert_close(
            last, model(torch.from_numpy(ids[None, :length])).logits[0, -1], atol=1e-4, rtol=0
        )
