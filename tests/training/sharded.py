"""Distributed checkpoints and FSDP2, as each of torchrun's processes runs them: sharded.py MIXTURE OUT."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from mixprep import OnlineReader, Reader
from mixprep.torch import Loader, check_packing, held_out_losses, model_inputs, token_losses
from tests.training.parts import tiny_model


def open_readers(mixture, **options):
    online = OnlineReader(mixture, 8, "exp3", delay=3)
    return {"indexed": Reader(mixture, **options), "online": online}


def read(readers, steps):
    """The rows of each reader's next steps, by step. The online one is told made-up losses."""
    found = {name: {} for name in readers}
    for name, reader in readers.items():
        for batch in islice(reader, steps):
            rows = zip(batch["sources"].tolist(), batch["rows"].tolist(), strict=True)
            found[name][str(batch["step"])] = sorted(map(list, rows))
            if name == "online":
                reader.report(batch["step"], {"web": 9.0 * (batch["step"] % 3), "chat": 1.0})
    return found


def save(mixture, folder):
    readers = open_readers(mixture, skip_steps=[2, 6, 7])
    read(readers, 3)
    dcp.save(readers, checkpoint_id=folder)


def resume(mixture, folder):
    readers = open_readers(mixture)
    dcp.load(readers, checkpoint_id=folder)
    return read(readers, 8)


def train_sharded(mixture, *, lora, looks):
    """The weights after three steps, and how far they have moved. `looks` adds probes and evaluations."""
    from peft import LoraConfig, get_peft_model
    from torch.distributed.fsdp import fully_shard

    model, reader = tiny_model(), Reader(mixture, index="packs")
    layers = model.model.layers
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]))
    first = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh)

    def look():
        if looks:
            check_packing(model, reader.pack_length)
            assert held_out_losses(model, reader).keys() == {"chat", "web"}

    look()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for batch in islice(Loader(reader), 3):
        inputs = model_inputs(batch)
        labels = inputs.pop("labels")
        losses = token_losses(model(**inputs).logits, labels)
        (losses.sum() * reader.world_size / batch["loss_tokens"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        look()
    last = torch.cat([weight.detach().full_tensor().flatten() for weight in model.parameters()])
    return last.tolist(), (last - first).abs().max().item()


if __name__ == "__main__":
    mixture, out = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    save(mixture, out / "of_two")
    found = {"resumed": resume(mixture, out / "of_one")}
    for name, lora in {"whole": False, "lora": True}.items():
        found[name] = [train_sharded(mixture, lora=lora, looks=looks) for looks in (False, True)]
    (out / f"rank{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
