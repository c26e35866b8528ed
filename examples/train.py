"""Trains a small random-weight Llama on a prepared dataset, on GPUs if there are some and else on CPUs.

    torchrun --standalone --nproc-per-node 2 examples/train.py DATASET --out RUN
    torchrun --standalone --nproc-per-node 2 examples/train.py MIXTURE --out RUN --method exp3

The first reads the dataset's index, and the second lets a policy weigh a mixture's sources. Run either again,
with any number of processes, and it goes on from its checkpoint. To branch a run onto a mixture that was
built `after` it, give a new --out and --init-from RUN.
"""

import argparse
import json
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from mixprep import OnlineReader, Reader
from mixprep.torch import (
    Loader,
    SourceLosses,
    check_packing,
    held_out_losses,
    model_inputs,
    prefers_flat_row,
    token_losses,
)


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the checkpoint and the logs")
    parser.add_argument("--init-from", type=Path, help="another run's folder: start from its model alone")
    parser.add_argument("--steps", type=int, default=100, help="stop after this step")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--micro-batches", type=int, default=1, help="gradient accumulation")
    parser.add_argument("--workers", type=int, default=1, help="loader processes for each rank")
    parser.add_argument("--width", type=int, default=64, help="the model's hidden size")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--index", default="default")
    parser.add_argument("--method", help="a policy, such as exp3; the index is then not used")
    parser.add_argument("--batch-size", type=int, default=16, help="with --method: the global batch")
    parser.add_argument("--pack-length", type=int, help="with --method: pack the rows")
    parser.add_argument("--update-every", type=int, default=1, help="with --method: steps between updates")
    args = parser.parse_args(words)
    if args.init_from and args.init_from.resolve() == args.out.resolve():
        parser.error("--init-from starts a new run, which would replace that checkpoint. Give another --out.")
    return args


def start_process_group():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    return device


def open_reader(args):
    if not args.method:
        return Reader(args.dataset, index=args.index, micro_batches=args.micro_batches)
    return OnlineReader(
        args.dataset,
        args.batch_size,
        args.method,
        micro_batches=args.micro_batches,
        pack_length=args.pack_length,
        update_every=args.update_every,
        delay=1 + args.workers,
        history=args.out / "weights.jsonl",
    )


def make_model(args):
    torch.manual_seed(0)
    vocabulary = json.loads((args.dataset / "mixprep.json").read_text())["tokenizer"]["size"]
    sizes = {"hidden_size": args.width, "intermediate_size": 2 * args.width, "vocab_size": vocabulary}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=2, use_cache=False, **sizes))


def save(path, saved):
    # Replacing the file whole leaves the old checkpoint if the run dies while saving.
    torch.save({name: part.state_dict() for name, part in saved.items()}, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def backward(model, batch):
    """Adds one batch to the step's gradients, and returns the loss of each token."""
    inputs = model_inputs(batch, flat=prefers_flat_row(model))
    labels = inputs.pop("labels")
    with nullcontext() if batch["ends_step"] else model.no_sync():
        losses = token_losses(model(**inputs).logits, labels)
        # DistributedDataParallel averages the ranks' gradients, where their sum is wanted.
        (losses.sum() * dist.get_world_size() / batch["loss_tokens"]).backward()
    return losses.detach()


def steer(args, model, reader, step, by_source):
    losses = by_source.pop()
    if args.method != "validation":
        reader.report(step, losses)
    elif step % args.update_every == 0:
        reader.report(step, held_out_losses(model, reader, rows=64))


def train(args, device):
    args.out.mkdir(parents=True, exist_ok=True)
    reader, model = open_reader(args), make_model(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    saved, checkpoint = {"model": model, "optimizer": optimizer, "reader": reader}, args.out / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu", weights_only=True).items():
            saved[name].load_state_dict(state)
    elif args.init_from:
        earlier = torch.load(args.init_from / checkpoint.name, map_location="cpu", weights_only=True)
        model.load_state_dict(earlier["model"])
    if reader.pack_length:
        check_packing(model, reader.pack_length, flat=prefers_flat_row(model))
    model = DistributedDataParallel(model)
    by_source = SourceLosses(reader.sources) if args.method else None
    total = torch.zeros((), device=device)

    for batch in Loader(reader, workers=args.workers, device=device):
        step = batch["step"]
        if step > args.steps:
            break
        losses = backward(model, batch)
        total += losses.sum()
        if by_source:
            by_source.add(batch, losses)
        if not batch["ends_step"]:
            continue
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        line = {"step": step, "loss": total.item() / max(batch["step_tokens"], 1)}
        total.zero_()
        if by_source:
            steer(args, model, reader, step, by_source)
            line |= reader.metrics()
        with (args.out / f"rank{reader.rank}.jsonl").open("a") as log:
            print(json.dumps(line), file=log)
        if reader.rank == 0:
            print(f"step {step}: loss {line['loss']:.4f}", flush=True)
            if step % args.save_every == 0 or step in (args.steps, getattr(reader, "steps", None)):
                save(checkpoint, saved)
        if step == args.steps:
            break


if __name__ == "__main__":
    train(parse_arguments(), start_process_group())
    dist.destroy_process_group()
