"""Chooses a config's weights on CPUs: sweep, train a tiny Llama on each run, fit, and train on the proposal.

    python examples/choose_weights.py examples/configs/three_sources.yaml --out search

Run it again with more --runs, and only the new ones are trained.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

import mixprep
from mixprep import FitOptions, MixOptions, Reader, SweepOptions
from mixprep.torch import feed_trainer

VOCABULARY = 257


def save_byte_tokenizer(folder):
    """One token for each byte. With a real vocabulary, the output layer would take most of the time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def train(mixture, out, batch_size, width):
    """Writes `out/trainer_state.json`, which `fit` reads. Every run starts from the same parameters."""
    set_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **shape))
    arguments = TrainingArguments(
        str(out),
        per_device_train_batch_size=batch_size,
        num_train_epochs=1,
        learning_rate=2e-3,
        warmup_steps=20,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments)
    trainer.remove_callback(PrinterCallback)
    feed_trainer(trainer, Reader(mixture), eval_reader=Reader(mixture, split="validation"))
    trainer.train()
    trainer.evaluate()
    trainer.save_state()


def train_each(sweep, out, width):
    """Each run's validation loss, as the mean over the sources."""
    losses = {}
    for run in sweep["runs"]:
        name, state = run["name"], out / run["name"] / "trainer_state.json"
        if run["changed"] or not state.exists():
            train(f"{sweep['path']}/{name}", state.parent, sweep["index"]["batch_size"], width)
        logged = json.loads(state.read_text())["log_history"][-1]
        losses[name] = mean(logged[f"eval_{source}_loss"] for source in run["weights"])
        print(line(name, run["weights"], losses[name]), flush=True)
    return losses


def line(name, weights, loss):
    shares = "  ".join(f"{source} {weight:6.1%}" for source, weight in weights.items())
    return f"{name:<9} {shares}  validation loss {loss:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", help="of plain text, with a batch_size in its index")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--total", type=int, default=200_000, help="the size of each run")
    parser.add_argument("--width", type=int, default=64, help="the model's hidden size")
    options = parser.parse_args()
    out = options.out.resolve()

    save_byte_tokenizer(out / "bytes")
    sizes = SweepOptions(runs=options.runs, total=options.total)
    swarm = mixprep.sweep(options.config, out / "swarm", sizes, MixOptions(tokenizer=str(out / "bytes")))
    losses = train_each(swarm, out / "runs", options.width)

    plots = FitOptions(plots=str(out / "plots"))
    fit = mixprep.fit(out / "swarm/weights.csv", out / "runs", out / "best.yaml", plots)

    # A sweep of one run is the config itself, at the small size and with the same validation split.
    one, anew = SweepOptions(runs=1, total=options.total), mixprep.RunOptions(overwrite=True)
    trial = mixprep.sweep(out / "best.yaml", out / "trial", one, run=anew)
    [proposed] = train_each(trial, out / "trial_run", options.width).values()

    start, best = swarm["runs"][0], min(swarm["runs"], key=lambda run: losses[run["name"]])
    print(f"\nHeld-out runs are ranked with a correlation of {fit['spearman']:.2f}.")
    print(line("start", start["weights"], losses[start["name"]]))
    print(line("best run", best["weights"], losses[best["name"]]))
    print(line("proposal", fit["weights"], proposed))


if __name__ == "__main__":
    try:
        main()
    except mixprep.MixprepError as error:
        raise SystemExit(f"error: {error}") from None
