"""Trainer and accelerate, as each of torchrun's processes runs them: two_ranks.py DATASET MIXTURE OUT."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from datasets import load_from_disk

from mixprep import OnlineReader, Reader
from mixprep.torch import Loader, feed_accelerator, feed_trainer
from tests.training.parts import make_trainer


def under_accelerate(dataset, out):
    def open_loader():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        return accelerator, accelerator.prepare(feed_accelerator(accelerator, Reader(dataset), 2, workers=1))

    seen = []
    accelerator, loader = open_loader()
    for batch in loader:
        seen.append([batch["step"], batch["rows"].tolist()])
        if batch["step"] == 3 and batch["ends_step"]:
            accelerator.save_state(out / "accelerate")
            accelerator.wait_for_everyone()
            break
    accelerator, loader = open_loader()
    accelerator.load_state(out / "accelerate")
    seen += [[batch["step"], batch["rows"].tolist()] for batch in loader]
    prepared = [batch["rows"].tolist() for batch in accelerator.prepare(Loader(Reader(dataset)))]
    (out / f"rank{accelerator.process_index}.json").write_text(
        json.dumps({"fed": seen, "prepared": prepared})
    )


def by_source(mixture, out, per_device):
    """An untrained model's validation losses, and the log of a run that is steered by its losses."""
    trainer = make_trainer(out, per_device, max_steps=4, save_strategy="no", per_device_eval_batch_size=3)
    feed_trainer(trainer, OnlineReader(mixture, 8, "smoothed_mean"), eval_reader=Reader(mixture))
    found = [trainer.evaluate(), trainer.evaluate(load_from_disk(mixture)["validation"])]
    trainer.train()
    found += [line for line in trainer.state.log_history if "loss" in line]
    return [{key: line[key] for key in line if "loss" in key or "weight" in key} for line in found]


if __name__ == "__main__":
    dataset, mixture, out = map(Path, sys.argv[1:])
    trainer = make_trainer(out / "trainer", 2, accumulation=2, dataloader_num_workers=1)
    feed_trainer(trainer, Reader(dataset))
    trainer.train()
    found = by_source(mixture, out / "by_source", 4)
    (out / f"by_source{trainer.args.process_index}.json").write_text(json.dumps(found))
    under_accelerate(dataset, out)
    trainer.accelerator.end_training()
