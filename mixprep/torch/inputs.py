"""What a transformers model is given for a batch, and the probe that it keeps packed rows apart."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mixprep.errors import OptionError
from mixprep.progress import log

# The kernels of state-space models work in chunks of up to this many tokens. With a border on a chunk's
# edge, not even the rounding of one row depends on the row before it.
_PROBE_ROW = 256

_PADDED_ROWS = "Train this model on padded rows: index with --strategy bins, or leave out pack_length."


def model_inputs(
    batch: Mapping[str, Any],
    side: str | None = None,
    *,
    flat: bool = False,
    left_pad: bool = False,
    pad_id: int | None = None,
) -> dict[str, Any]:
    """The keywords for a transformers language model. For pairs, `side` is `chosen` or `rejected`.

    Packs come with their borders in each form that models read: `position_ids` with no mask and no cache
    for eager and SDPA attention, `cu_seq_lens_*` for FlashAttention and linear attention, and `seq_idx` for
    convolutions and state-space layers. `check_packing` tells whether a model heeds them.

    Tensors keep the batch's shape. `flat=True` makes the packs one row, which some kernels insist on: see
    `prefers_flat_row`. `left_pad` moves the padding of padded rows to the left, as `generate` needs.
    `pad_id` pads them with that id. Give a reward model its `config.pad_token_id`, since it scores the last
    token that differs from that.

        loss = model(**model_inputs(batch)).loss
    """
    prefix = f"{side}_" if side else ""
    if f"{prefix}input_ids" not in batch:
        fix = "Give side='chosen' or side='rejected'" if "chosen_input_ids" in batch else "Leave out `side`"
        raise OptionError(f"this batch has no {prefix}input_ids. {fix}.")
    keys = ("input_ids", "attention_mask", "position_ids", "labels")
    inputs = {key: torch.as_tensor(batch[prefix + key]) for key in keys if prefix + key in batch}
    if "position_ids" not in inputs:
        if pad_id is not None:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, pad_id)
        return _pad_on_the_left(inputs) if left_pad else inputs
    if left_pad or pad_id is not None:
        option = "left_pad" if left_pad else "pad_id"
        raise OptionError(f"{option} is for padded rows, and this batch holds packs. Index without packs.")
    if flat:
        inputs = {key: tensor.reshape(1, -1) for key, tensor in inputs.items()}
    return inputs | _borders(torch.as_tensor(batch[f"{prefix}cu_seqlens"]), inputs["input_ids"])


def _borders(cu_seqlens: torch.Tensor, ids: torch.Tensor) -> dict[str, Any]:
    lengths = cu_seqlens.diff()
    longest, numbers = int(lengths.max()), torch.repeat_interleave(lengths).to(torch.int32)
    cu_seqlens = cu_seqlens.to(ids.device, non_blocking=True)
    return {
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": numbers.view_as(ids).to(ids.device, non_blocking=True),
        "use_cache": False,
    }


def _pad_on_the_left(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    # A stable sort of the mask puts the padding first, and keeps the order of the tokens.
    order = inputs["attention_mask"].argsort(dim=1, stable=True)
    return {key: tensor.gather(1, order) for key, tensor in inputs.items()}


def prefers_flat_row(model: Any) -> bool:
    """Whether to give this model its packs as one row, as FlashAttention and linear attention take them.

    False where all layers attend through a full mask, whose size is the square of the row's length, and for
    a model that is not from transformers.

        inputs = model_inputs(batch, flat=prefers_flat_row(model))
    """
    # Wrappers such as DistributedDataParallel hide the config.
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((each for each in configs if hasattr(each, "_attn_implementation")), None)
    if config is None:
        return False
    if config._attn_implementation not in ("eager", "sdpa"):
        return True
    layers = getattr(config.get_text_config(), "layer_types", None) or ()
    return not set(layers) <= {"full_attention", "sliding_attention", "chunked_attention"}


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout and gradients off, and then leaves each module as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        reshard(model)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward one, FSDP2 leaves whole copies in place of some parameters.

    An optimizer that is made then would hold those copies, and train nothing.
    """
    # No model is sharded unless that has been imported, and importing it takes seconds.
    if sharded := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for module in model.modules():
            if isinstance(module, sharded):
                module.reshard()


class NoLogitsToProbe(OptionError):
    """The model can't be run on ids alone, or gives no output for each token."""


def check_packing(model: torch.nn.Module, pack_length: int = 2 * _PROBE_ROW, *, flat: bool = False) -> None:
    """Raises an `OptionError` unless `model` treats each row of a pack as if that row were alone.

    It packs two made-up rows into at most `pack_length` tokens, changes the first, and compares the logits
    of the second. Give it the `flat` that you give `model_inputs`. The model's weights, mode and random state
    stay as they were. Call it once the model is on its device, and on every rank if the model is sharded.

        check_packing(model, reader.pack_length)
    """
    name, device = type(model).__name__, next(model.parameters()).device
    generators = [] if device.type == "cpu" else [device]
    fix = _PADDED_ROWS
    if not flat and prefers_flat_row(model):
        fix = f"Give flat=True to model_inputs and check_packing. If that fails too: {fix}"
    with evaluating(model), torch.random.fork_rng(generators, device_type=device.type):
        try:
            first, other_first, second = _probe_rows(model, pack_length).to(device)
            alone, alone_again = (_logits_apart(model, before, second) for before in (first, other_first))
        except (AttributeError, KeyError, StopIteration, TypeError) as error:
            raise NoLogitsToProbe(
                f"{name} gives no logits for input_ids alone ({error!r}), so it can't be probed. Make sure "
                "yourself that it keeps packed rows apart."
            ) from error
        try:
            packed, packed_again = (
                _logits_packed(model, before, second, flat=flat) for before in (first, other_first)
            )
        except (TypeError, ValueError, NotImplementedError) as error:
            reason = str(error).rstrip(".")
            raise OptionError(f"{name} can't keep packed rows apart: {reason}. {fix}") from error

    def distances(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """For each token, relative to the spread of the logits."""
        return (one - other).square().mean(-1).sqrt() / alone.std()

    # Rounding can depend on the other rows of a batch, as where they share experts. That is no leak.
    rounding = 1e-5 + 8 * distances(alone, alone_again).mean()
    # A leak is at its strongest in a row's first token, which should see nothing but itself.
    if distances(packed, packed_again)[0] > rounding:
        raise OptionError(
            f"{name} can't keep packed rows apart: changing one row changed the logits of the next. "
            f"{fix} Or use an attention implementation and kernels that read the borders."
        )
    # Other kernels run for packs, and in 16 bits they differ by a few hundredths.
    if distances(packed, alone).mean() > 0.2 + rounding:
        raise OptionError(
            f"{name} can't keep packed rows apart: a row's logits depend on its place in the pack, as when "
            f"position_ids are ignored. {fix}"
        )


def check_packing_if_possible(model: torch.nn.Module, pack_length: int) -> None:
    """The probe of `feed_trainer`, whose model need give nothing but a loss."""
    try:
        check_packing(model, pack_length, flat=prefers_flat_row(model))
    except NoLogitsToProbe as error:
        log.warning(str(error))


def _probe_rows(model: torch.nn.Module, pack_length: int) -> torch.Tensor:
    """Three rows of ids from the middle of the vocabulary, where no token has a special meaning."""
    holder = getattr(model, "get_input_embeddings", lambda: model)()
    # PEFT wraps the embeddings in a module that doesn't tell their number.
    size: Any = next(
        module.num_embeddings for module in holder.modules() if hasattr(module, "num_embeddings")
    )
    length = max(min(pack_length // 2, _PROBE_ROW), 1)
    rows = torch.randint(size // 4, size // 2, (3, length), generator=torch.Generator().manual_seed(0))
    rows[1] = rows[0] + size // 4
    return rows


def _logits_apart(model: torch.nn.Module, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return _logits(model, {"input_ids": torch.stack([first, second]), "use_cache": False})[1].float()


def _logits_packed(
    model: torch.nn.Module, first: torch.Tensor, second: torch.Tensor, *, flat: bool
) -> torch.Tensor:
    # Only a second pack shows whether the model takes packs that are not one row.
    length, packs = len(first), 1 if flat else 2
    batch = {
        "input_ids": torch.cat([first, second]).repeat(packs, 1),
        "position_ids": torch.arange(length, device=first.device).repeat(packs, 2),
        "cu_seqlens": torch.arange(2 * packs + 1, dtype=torch.int32) * length,
    }
    return _logits(model, model_inputs(batch))[-1, length:].float()


def _logits(model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    """Of each token. The last hidden states stand in for a model that gives one score for a whole row."""
    output = model(**inputs)
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if isinstance(logits, torch.Tensor) and logits.ndim == 3:
        return logits
    states: torch.Tensor = model(**inputs, output_hidden_states=True).hidden_states[-1]
    return states
