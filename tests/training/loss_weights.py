"""How much each source counts for in a run's gradients: loss_weights.py MIXTURE OUT, also under torchrun.

A source's rows are one id, repeated. The model's logits are all equal, so the size of their gradient at a
position is in proportion to the weight of that token's loss.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import torch

from mixprep import OnlineReader, Reader
from mixprep.torch import Loader, feed_trainer, model_inputs, token_losses
from tests.training.conftest import VOCABULARY
from tests.training.parts import losses_of, make_trainer, tiny_model

IDS = {"long": 1, "short": 2}
SHAPES = {
    "random": {"batch_size": 16},
    "balanced": {"strategy": "balanced", "batch_size": 16},
    "bins": {"strategy": "bins", "batch_size": 16},
    "budget": {"strategy": "bins", "batch_tokens": 800},
    "by_source": {"batch_size": 16, "by_source": True},
    "pack": {"strategy": "pack", "pack_length": 160, "batch_size": 4},
    "concat": {"strategy": "concat", "pack_length": 160, "batch_size": 4},
}
ONLINE_STEPS = 66


def weighing_model():
    """A model, and the sum of the weights that each id's tokens have had in its gradients."""
    model, weights, ids = tiny_model(), torch.zeros(VOCABULARY, dtype=torch.float64), []
    torch.nn.init.zeros_(model.lm_head.weight)

    def add(gradient):
        weights.index_add_(0, ids[-1], gradient.abs().sum(-1).flatten().double() / (2 - 2 / VOCABULARY))

    def watch(module, inputs, logits):
        logits.register_hook(add)

    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0].flatten()))
    model.lm_head.register_forward_hook(watch)
    return model, weights


def open_reader(mixture, name):
    if name == "online":
        return OnlineReader(mixture, 4, by_source=True), ONLINE_STEPS
    reader = Reader(mixture, index=name)
    return reader, reader.steps


def by_loop(mixture, name, divide_by="loss_tokens"):
    (model, weights), (reader, steps) = weighing_model(), open_reader(mixture, name)
    for batch in islice(Loader(reader), steps):
        inputs = model_inputs(batch)
        labels = inputs.pop("labels")
        (token_losses(model(**inputs).logits, labels).sum() * reader.world_size / batch[divide_by]).backward()
    return (weights[list(IDS.values())] / steps / reader.world_size).tolist()


def by_trainer(mixture, name, out, accumulation=1, changes=None, **options):
    """Also gives the logged losses."""
    (model, weights), (reader, steps) = weighing_model(), open_reader(mixture, name)
    per_device = (reader.batch_size or 4) // reader.world_size // accumulation
    settings = {"max_steps": steps, "learning_rate": 0, "save_strategy": "no"}
    trainer = make_trainer(out, per_device, accumulation, model=model, **settings)
    vars(trainer).update(changes or {})
    feed_trainer(trainer, reader, probe=False, **options)
    trainer.train()
    return (weights[list(IDS.values())] / steps / reader.world_size).tolist(), losses_of(trainer)


def weigh(mixture, out):
    """This rank's part of each source's weight in a mean step, by loop and by Trainer, for every shape."""
    return {name: [by_loop(mixture, name), *by_trainer(mixture, name, out)] for name in [*SHAPES, "online"]}


if __name__ == "__main__":
    mixture, out = map(Path, sys.argv[1:])
    found = weigh(mixture, out)
    (out / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
