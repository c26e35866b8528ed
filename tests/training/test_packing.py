"""Packed rows stay apart, or the run stops."""

import pytest

from mixprep import OptionError, Reader
from tests.needs import need
from tests.training.conftest import VOCABULARY

torch = need("torch")
need("accelerate")

from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

from mixprep.torch import check_packing, feed_trainer, model_inputs, prefers_flat_row  # noqa: E402
from tests.training.parts import make_trainer, tiny_model  # noqa: E402

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
MAMBA2 = {"head_dim": 16, "n_groups": 1, "chunk_size": 8}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
LINEAR |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}

ALWAYS_APART = {
    "llama": {},
    "gpt2": {"n_positions": 32},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4},
    "mixtral": EXPERTS,
}
# What these do depends on the version of transformers, and on the kernels that are installed.
DOUBTFUL = {
    "gpt_oss": {"head_dim": 16, **EXPERTS},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "mpt": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1], **MAMBA},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0, **MAMBA},
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 16, **MAMBA2},
    "falcon_h1": {"mamba_d_ssm": 64, "head_dim": 16, **MAMBA},
    "qwen3_5_text": LINEAR,
    "qwen3_next": {"num_experts": 2, "num_experts_per_tok": 1, **LINEAR},
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "state_size": 4, **MAMBA2},
    "rwkv": {},
}
ARCHITECTURES = ALWAYS_APART | DOUBTFUL


def architecture(name):
    """With weights of the usual small size, at which a leak is hardest to see."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, **sizes | tokens | ARCHITECTURES[name])
    )


@torch.no_grad()
def rows_are_as_if_alone(model, batch):
    try:
        packed = model.eval()(**model_inputs(batch, flat=prefers_flat_row(model))).logits.flatten(0, 1)
    except (ValueError, NotImplementedError) as error:
        assert "causal_conv1d" in str(error)  # The kernel that reads seq_idx runs only on GPUs.
        return False
    ids = torch.from_numpy(batch["input_ids"]).flatten()
    rows = [
        slice(start, start + length) for start, length in zip(batch["offsets"], batch["lengths"], strict=True)
    ]
    alone = [model(ids[None, row], use_cache=False).logits[0] for row in rows]
    return torch.allclose(torch.cat([packed[row] for row in rows]), torch.cat(alone), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_packed_rows_logits_are_its_logits_alone_or_the_run_stops(chats, tmp_path, name):
    model, reader = architecture(name), Reader(chats, index="packs")
    apart = rows_are_as_if_alone(model, reader.batch(1))
    assert apart or name in DOUBTFUL
    trainer = make_trainer(tmp_path, 4, model=model, max_steps=1, save_strategy="no")
    feed_trainer(trainer, reader)
    if apart:
        trainer.train()
    else:
        with pytest.raises(OptionError, match=r"can't keep packed rows apart.*--strategy bins"):
            trainer.train()
    assert trainer.state.global_step == apart


@pytest.mark.parametrize(("name", "apart"), [("llama", True), ("mixtral", True), ("bloom", False)])
def test_in_16_bits_the_probe_tells_rounding_from_a_leak(name, apart):
    model = architecture(name).to(torch.bfloat16)
    if apart:
        check_packing(model)
    else:
        with pytest.raises(OptionError, match="changed the logits of the next"):
            check_packing(model)


def test_the_probe_sees_positions_that_go_on_across_rows():
    model = tiny_model()
    places = torch.randn(512, 16)
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output + places[: output.shape[1]])
    with pytest.raises(OptionError, match="depend on its place in the pack"):
        check_packing(model)


def test_the_probe_takes_a_reward_model():
    model = tiny_model("LlamaForSequenceClassification", num_labels=1)
    check_packing(model)
    model.register_forward_pre_hook(
        lambda _, args, keys: (args, keys | {"use_cache": True}), with_kwargs=True
    )
    with pytest.raises(OptionError, match="changed the logits of the next"):
        check_packing(model)


def test_the_probe_leaves_weights_modes_and_random_numbers_alone():
    model = tiny_model(attention_dropout=0.5).train()
    model.lm_head.eval()
    model.register_forward_hook(lambda *_: torch.rand(1) and None)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    modes, numbers = [module.training for module in model.modules()], torch.get_rng_state()
    check_packing(model)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), numbers)


def test_packs_keep_their_shape_unless_one_flat_row_is_asked_for(chats):
    batch = Reader(chats, index="packs").batch(1)
    flat, stacked = model_inputs(batch, flat=True), model_inputs(batch)
    for key in ("input_ids", "labels", "position_ids", "seq_idx"):
        assert (flat[key].shape, stacked[key].shape) == ((1, 128), (4, 32))
        assert torch.equal(flat[key][0], stacked[key].flatten())
    assert flat["seq_idx"].dtype == torch.int32
    assert torch.equal(flat["seq_idx"], (flat["position_ids"] == 0).cumsum(1).int() - 1)


@pytest.mark.parametrize(("name", "shape"), [("qwen3_5_text", (1, 128)), ("llama", (4, 32))])
def test_trainer_gives_one_flat_row_unless_the_mask_would_grow(chats, tmp_path, name, shape):
    trainer = make_trainer(tmp_path, 4, model=architecture(name))
    feed_trainer(trainer, Reader(chats, index="packs"))
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == shape


def test_the_probe_tries_the_form_that_will_be_passed():
    def one_row_only(_, args, keys):
        if "cu_seq_lens_q" in keys and len(keys["input_ids"]) > 1:
            raise ValueError("The batch size is expected to be 1")

    model = tiny_model()
    model.register_forward_pre_hook(one_row_only, with_kwargs=True)
    check_packing(model, flat=True)
    with pytest.raises(OptionError, match="expected to be 1"):
        check_packing(model)


def test_a_wrapped_model_prefers_what_the_model_does():
    assert prefers_flat_row(torch.nn.Sequential(architecture("qwen3_5_text")))
    assert not prefers_flat_row(torch.nn.Sequential(tiny_model()))


def test_a_model_of_ones_own_that_gives_only_a_loss_trains_on_packs_as_they_are(chats, tmp_path, caplog):
    class Bigrams(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(VOCABULARY, VOCABULARY)

        def forward(self, input_ids, labels, **others):
            assert input_ids.shape == (4, 32)
            return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).mT, labels)}

    trainer = make_trainer(tmp_path, 4, model=Bigrams(), max_steps=1, save_strategy="no")
    feed_trainer(trainer, Reader(chats, index="packs"))
    assert trainer.train().global_step == 1 and "can't be probed" in caplog.text
    with pytest.raises(OptionError, match="can't be probed"):
        check_packing(Bigrams())


def test_the_probe_can_be_turned_off(chats, tmp_path):
    trainer = make_trainer(tmp_path, 4, model=architecture("bloom"), max_steps=1, save_strategy="no")
    feed_trainer(trainer, Reader(chats, index="packs"), probe=False)
    assert trainer.train().global_step == 1
