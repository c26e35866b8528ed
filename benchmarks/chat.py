"""`mixprep tokenize` against `apply_chat_template` with assistant masks in `datasets.map`, on all cores."""

import argparse
import json
import os
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import conversations
from harness import MIXPREP, in_turns, machine, measure, scratch_folder, verdict, warm_tokenizer

# transformers needs marks in a template to give masks. TRL has a marked twin of each of these.
TWINS = {"llama3": "llama3_1", "qwen3": "qwen3", "mistral": "mistral", "smollm2": "smollm2"}


@dataclass(frozen=True)
class Work:
    make: Callable[[random.Random], Iterator[dict]]
    rows: int
    tokenizers: tuple[str, ...]
    least_times: float
    """The target: the baseline's time over mixprep's."""


WORKS = {
    "agents": Work(conversations.agents, 20_000, ("qwen3",), 15),
    "reasoning": Work(conversations.reasoning, 20_000, ("qwen3",), 20),
    "chats": Work(conversations.chats, 100_000, ("llama3", "qwen3", "mistral"), 15),
}


def write_conversations(path: Path, count: int, work: str = "chats") -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in islice(WORKS[work].make(random.Random(0)), count))


def marked_template(name: str) -> Path:
    return Path(find_spec("trl").origin).parent / f"chat_templates/{TWINS[name]}_training.jinja"


def run_baseline(name: str, folder: Path, source: Path, out: Path) -> None:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    marked, names = marked_template(name).read_text(), ("input_ids", "assistant_masks")

    def encode(batch: dict) -> dict:
        options = {"chat_template": marked, "return_assistant_tokens_mask": True}
        if "tools" not in batch:
            made = tokenizer.apply_chat_template(batch["messages"], **options)
            return {name: made[name] for name in names}
        # One call takes one list of tools.
        each = [
            tokenizer.apply_chat_template(messages, tools=json.loads(tools), **options)
            for messages, tools in zip(batch["messages"], batch["tools"], strict=True)
        ]
        return {name: [made[name] for made in each] for name in names}

    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=str(out / "cache"))
    options = {"num_proc": os.cpu_count(), "cache_file_name": str(out / "mapped.arrow")}
    rows.map(encode, batched=True, remove_columns=rows.column_names, **options)


def agree(ours: Path, theirs: Path, twin_trains_newline: bool) -> bool:
    """Whether all ids and masks match. Some twins also train an empty think block, and a turn's newline."""
    import numpy as np
    import pyarrow as pa
    from tokenizers import Tokenizer

    def flat(paths: list[Path], name: str) -> np.ndarray:
        tables = [pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in sorted(paths)]
        return np.concatenate(
            [chunk.flatten().to_numpy() for table in tables for chunk in table[name].chunks]
        )

    mine, others = list(ours.glob("train/*.arrow")), list(theirs.glob("mapped*.arrow"))
    ids, marked = flat(mine, "input_ids"), flat(others, "assistant_masks") == 1
    if twin_trains_newline:
        marked[:-1] &= marked[1:]
        marked[-1] = False
    tokenizer = Tokenizer.from_file(str(ours / "tokenizer/tokenizer.json"))
    block = tokenizer.encode("<think>\n\n</think>\n\n", add_special_tokens=False).ids
    windows = np.flatnonzero(ids[: -len(block)] == block[0])[:, None] + np.arange(len(block))
    marked[windows[(ids[windows] == block).all(axis=1)]] = False
    return np.array_equal(ids, flat(others, "input_ids")) and np.array_equal(
        flat(mine, "labels") != -100, marked
    )


def compare(work: Work, name: str, source: Path, turns: int) -> bool:
    tokenizer, out = warm_tokenizer(name, source.parent), source.with_name("out")
    ours, theirs = source.with_name("ours"), out / "theirs"
    command = [*MIXPREP, "tokenize", source, "--tokenizer", tokenizer]
    mapping = [sys.executable, __file__, "--baseline", name, tokenizer, source, theirs]
    mine, baseline = in_turns([[*command, "--out", out / "ours"], mapping], out, turns)
    print(f"{name}\n  mixprep: {mine}\n  datasets.map: {baseline}")
    # Qwen's twin prints a think block in every turn, so chats are compared with that template on both sides.
    twin = ["--chat-template", marked_template(name)] if (name, work) == ("qwen3", WORKS["chats"]) else []
    measure(*command, "--out", ours, "--overwrite", *twin)
    same = agree(ours, theirs, twin_trains_newline=name in ("smollm2", "qwen3"))
    print(f"  ids and masks: {'the same' if same else 'DIFFERENT'}")
    fast = verdict("  times the speed", baseline.seconds / mine.seconds, at_least=work.least_times)
    return verdict("  GB for all processes", mine.peak / 1e9, at_most=1) and fast and same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rows", type=int, help="default: those of each work")
    parser.add_argument("--tokenizers", nargs="+", choices=TWINS, help="default: those of each work")
    parser.add_argument("--turns", type=int, default=3, help="how often each side runs")
    parser.add_argument("--baseline", nargs=4, help=argparse.SUPPRESS)
    arguments, met = parser.parse_args(), []
    if arguments.baseline:
        run_baseline(arguments.baseline[0], *map(Path, arguments.baseline[1:]))
        return 0
    with scratch_folder() as folder:
        source = folder / "chats.jsonl"
        for key in arguments.works:
            work = WORKS[key]
            write_conversations(source, rows := arguments.rows or work.rows, key)
            print(f"{key}: {rows:,} conversations, {source.stat().st_size / 1e6:,.0f} MB; {machine()}")
            names = arguments.tokenizers or work.tokenizers
            met += [compare(work, name, source, arguments.turns) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
