"""Batches through a real model with random weights."""

import pytest

from mixprep import Reader
from tests.factories import make_dataset
from tests.indexing.helpers import build, some_lengths
from tests.needs import need

torch = need("torch")
INPUTS = ("input_ids", "attention_mask", "position_ids", "labels")


@pytest.fixture(scope="module")
def model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=97, initializer_range=0.5, use_cache=False, **sizes)
    ).eval()


def forward(model, batch):
    tensors = {key: torch.from_numpy(batch[key]) for key in INPUTS if key in batch}
    with torch.no_grad():
        return model(**tensors, num_items_in_batch=batch["step_tokens"])


def test_changing_the_first_example_of_a_pack_leaves_the_logits_of_the_second(tmp_path, model):
    path = make_dataset(tmp_path / "d", [6, 6], size=97)
    build(path, strategy="pack", pack_length=16, batch_size=1)
    batch = Reader(path).batch(1)
    before = forward(model, batch).logits[0]
    batch["input_ids"][0, :6] += 20
    after = forward(model, batch).logits[0]
    assert not torch.allclose(before[:6], after[:6], atol=1e-3)
    torch.testing.assert_close(before[6:12], after[6:12])


@pytest.mark.parametrize("prompt", [None, 2])
def test_the_loss_is_the_same_packed_or_padded_on_any_number_of_ranks(tmp_path, model, prompt):
    path = make_dataset(tmp_path / "d", some_lengths(11, longest=30), size=97, prompt=prompt)
    build(path, batch_size=11)
    whole = Reader(path).batch(1)
    expected = model(**{key: torch.from_numpy(whole[key]) for key in INPUTS if key in whole}).loss.item()
    build(path, strategy="pack", pack_length=32, batch_size=11, tail="keep", name="packed")
    for index in ("default", "packed"):
        readers = [Reader(path, index=index, rank=rank, world_size=4, micro_batches=3) for rank in range(4)]
        total = sum(forward(model, batch).loss.item() for reader in readers for batch in reader)
        assert total == pytest.approx(expected, rel=1e-5)
