"""Padding under --batch-tokens, and each step's shares under --even-sources, counted from the batches."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import DATA, MIXPREP, machine, measure, verdict
from index_inputs import prose_and_math

from mixprep import IndexOptions, Reader, index, mix

RANKS, PACK_LENGTH, PACKS = 8, 1024, 64
SHARES = {"chat": 0.2, "math": 0.3, "prose": 0.5}


def token_budget(path: Path, budget: int) -> list[bool]:
    figures = {}
    for strategy in ("random", "bins"):
        index(path, IndexOptions(strategy=strategy, batch_tokens=budget), overwrite=True)
        readers = [Reader(path, rank=rank, world_size=RANKS) for rank in range(RANKS)]
        # A rank that is left with no row gets a dummy of two slots, which is no part of the step.
        tokens, slots = np.array(
            [
                (
                    sum(b["lengths"].sum() for b in step),
                    sum(b["input_ids"].size for b in step if len(b["rows"])),
                )
                for step in zip(*readers, strict=True)
            ]
        ).T
        figures[strategy] = 100 * (1 - tokens.sum() / slots.sum()), slots.max() / budget
        print(
            f"{strategy}, {budget:,} tokens a step: {len(slots):,} steps, "
            f"{figures[strategy][0]:.2f}% padding, {slots.mean() / budget:.1%} of the budget used"
        )
    return [
        verdict("bins, % padding", figures["bins"][0], at_most=3),
        verdict("largest step / budget", max(largest for _, largest in figures.values()), at_most=1),
    ]


def three_sources(folder: Path, tokens: int) -> Path:
    """Long prose, short math and chats of middling length. The small ones are repeated as needed."""
    files = {
        "chat": DATA / "llamafactory" / "alpaca_en_demo.json",
        "math": DATA / "gsm8k_train.jsonl",
        "prose": DATA / "prose.jsonl.zst",
    }
    for name, file in files.items():
        limit = [] if name == "prose" else ["--max-length", PACK_LENGTH]
        tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
        measure(*MIXPREP, "tokenize", file, "--out", folder / name, "--tokenizer", tokenizer, *limit)
    sources = [
        {"path": str(folder / name), "weight": share, "max_epochs": 100} for name, share in SHARES.items()
    ]
    mix({"unit": "tokens", "total": tokens, "sources": sources}, folder / "mixture")
    return folder / "mixture"


def even_sources(path: Path) -> list[bool]:
    for even in (False, True):
        options = IndexOptions(
            strategy="pack", pack_length=PACK_LENGTH, batch_size=PACKS, epochs=2, even_sources=even
        )
        fill = 100 * index(path, options, overwrite=True)["splits"]["train"]["fill"]
        tokens = np.array(
            [[b["lengths"][b["sources"] == name].sum() for name in SHARES] for b in Reader(path)]
        )
        off = (
            np.abs(tokens - tokens.sum(axis=1, keepdims=True) * list(SHARES.values())).max(axis=1)
            / PACK_LENGTH
        )
        within = 100 * (off <= 2).mean()
        print(
            f"pack, even_sources={even}: {within:.1f}% of {len(off):,} steps within two packs of each share, "
            f"the worst {off.max():.2f} packs off; {fill:.2f}% full"
        )
    return [verdict("% of steps within two packs", within, at_least=99), verdict("% full", fill, at_least=99)]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[16_384, 65_536])
    parser.add_argument("--mixture-tokens", type=int, default=20_000_000)
    args = parser.parse_args()
    print(f"{machine()}; {RANKS} ranks")
    with tempfile.TemporaryDirectory() as name:
        text = prose_and_math(Path(name))
        met = [each for budget in args.batch_tokens for each in token_budget(text, budget)]
        met += even_sources(three_sources(Path(name), args.mixture_tokens))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
