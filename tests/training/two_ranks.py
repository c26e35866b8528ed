"""Trainer and accelerate, as each of torchrun's processes runs them: two_ranks.py DATASET OUT."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

from mixprep import Reader
from mixprep.torch import Loader, feed_accelerator, feed_trainer
from tests.training.parts import tiny_model

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}


def make_trainer(out, per_device, accumulation=1, **arguments):
    batch = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": accumulation}
    arguments = QUIET | batch | {"num_train_epochs": 1, "save_steps": 4, "learning_rate": 0.01} | arguments
    return Trainer(tiny_model(), TrainingArguments(out, **arguments))


def losses_of(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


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


if __name__ == "__main__":
    dataset, out = map(Path, sys.argv[1:])
    trainer = make_trainer(out / "trainer", 2, accumulation=2, dataloader_num_workers=1)
    feed_trainer(trainer, Reader(dataset))
    trainer.train()
    under_accelerate(dataset, out)
    trainer.accelerator.end_training()
