"""`mixprep init` as a function: a first config, with made-up rows to run it on."""

import json
import math
import random
from importlib import resources
from typing import Any, TypedDict

from mixprep.errors import MixprepError
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl

Row = dict[str, Any]

SCHEMA = "mixture.schema.json"

TOPICS = {
    "gardening": ("the tomato bed", "the compost heap", "a young plum tree", "the seed trays", "the hedge"),
    "cycling": ("the rear brake", "an old steel frame", "the chain", "my saddle", "the front wheel"),
    "baking": ("the rye starter", "my oven", "the pie crust", "a café-style loaf", "the proofing basket"),
    "homelab": ("the backup disk", "my router", "the cron job", "a noisy fan", "the print server"),
    "woodworking": ("the oak shelf", "my hand plane", "a drawer joint", "the varnish", "the workbench"),
}
TROUBLES = ("stopped behaving", "got much worse", "started to smell odd", "needed work again", "surprised me")
TIMES = ("last week", "in March", "after the storm", "on Sunday", "two days ago", "over the winter")
TRIES = ("cleaning", "moving", "measuring", "replacing", "ignoring", "asking a neighbour about", "drying")
RESULTS = (
    "it helped for a day",
    "nothing changed",
    "it cost $40",
    "that made it worse",
    "it's too soon to say",
)
ADVICE = ("Start by checking", "Don't rush into replacing", "Keep a short log about", "Take a photo of")
REASONS = ("small faults are cheap to mend", "the cause is often simple", "you can compare later")
POLICIES = ("reference", "supervised_1b", "supervised_6b", "ppo_1b", "ppo_6b")

_CONFIG = """\
# yaml-language-server: $schema=mixture.schema.json
# Build it:  mixprep mix mixture.yaml --out prepared --visualize
# See the plan first with --dry-run. Paths are relative to this file.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
select: by_content      # a source's sample stays the same when its file grows or is reordered
unit: trained_tokens    # what the weights count: rows, tokens or trained_tokens
holdout: 5%             # a validation split for each source

sources:
  - {name: chats, path: data/chats.jsonl, weight: 0.6}
  - {name: math, path: data/math.jsonl, weight: 0.4}
  # On top of those: plain text, a tenth of their size, so that the model doesn't forget it.
  - {name: web, path: data/web.jsonl, max_length: 512, replay: 10%}

index: {strategy: pack, pack_length: 1024, batch_size: 8}
"""


class _SampleWriter:
    def __init__(self) -> None:
        self.rng = random.Random(0)

    def count(self, median: float, spread: float = 0.7) -> int:
        return max(1, round(self.rng.lognormvariate(math.log(median), spread)))

    def sentence(self, topic: str) -> str:
        thing = self.rng.choice(TOPICS[topic])
        return self.rng.choice(
            (
                f"{thing.capitalize()} {self.rng.choice(TROUBLES)} {self.rng.choice(TIMES)}.",
                f"I tried {self.rng.choice(TRIES)} {thing} {self.rng.choice(TIMES)}, "
                f"and {self.rng.choice(RESULTS)}.",
                f"I have had {thing} for {self.rng.randint(2, 19)} years.",
                f"Is {self.rng.choice(TRIES)} {thing} worth {self.rng.randint(2, 9)} hours?",
            )
        )

    def prose(self, topic: str, paragraphs: int) -> str:
        return "\n\n".join(
            " ".join(self.sentence(topic) for _ in range(self.count(3, 0.5))) for _ in range(paragraphs)
        )

    def advice(self, topic: str, sentences: int) -> str:
        lines = (
            f"{self.rng.choice(ADVICE)} {self.rng.choice(TOPICS[topic])}: {self.rng.choice(REASONS)}."
            for _ in range(sentences)
        )
        return " ".join(lines)

    def post(self, number: int, topic: str) -> Row:
        return {
            "id": f"post{number}",
            "subreddit": topic,
            "title": self.sentence(topic),
            "post": self.prose(topic, self.count(3)),
        }

    def tldr(self, number: int, topic: str) -> Row:
        return self.post(number, topic) | {"summary": f"{self.sentence(topic)} {self.sentence(topic)}"}

    def comparisons(self, number: int, topic: str) -> list[Row]:
        info, rows = self.post(number, topic), []
        for _ in range(self.rng.randint(1, 3)):
            summaries = [
                {"text": f" {self.sentence(topic)}", "policy": name} for name in self.rng.sample(POLICIES, 2)
            ]
            extra = {"confidence": min(self.count(5, 0.4), 9) if self.rng.random() < 0.9 else None}
            rows.append(
                {"info": info, "summaries": summaries, "choice": self.rng.randint(0, 1), "extra": extra}
            )
        return rows

    def chat(self, topic: str) -> Row:
        messages = []
        if self.rng.random() < 0.3:
            messages.append({"role": "system", "content": f"You give advice on {topic}."})
        for _ in range(self.count(1.5, 0.6)):
            messages.append({"role": "user", "content": self.sentence(topic)})
            messages.append({"role": "assistant", "content": self.advice(topic, self.count(2))})
        return {"messages": messages}

    def sums(self) -> Row:
        total, item = (
            self.rng.randint(5, 90),
            self.rng.choice(("jars", "bolts", "seedlings", "loaves", "planks")),
        )
        question, steps = f"A shop has {total} {item}.", []
        for _ in range(self.count(2, 0.5)):
            change = self.rng.randint(-total // 2, 40) or 1
            question += f" It {'buys' if change > 0 else 'sells'} {abs(change)}."
            steps.append(f"{total} {'+' if change > 0 else '-'} {abs(change)} = {total + change}")
            total += change
        return {
            "question": f"{question} How many are left?",
            "answer": "\n".join([*steps, f"{total} {item} are left."]),
        }

    def generations(self) -> Row:
        """Four sampled answers to a sum, with a grader's rewards. The grader doesn't see what was cut off."""
        row, skill, samples = self.sums(), self.rng.random(), list[Row]()
        steps, _, ending = row["answer"].rpartition("\n")
        total, _, rest = ending.partition(" ")
        for _ in range(4):
            is_right, is_cut = self.rng.random() < skill, self.rng.random() < 0.1
            text = f"{steps}\n{int(total) + (0 if is_right else self.rng.randint(1, 9))} {rest}"
            samples.append(
                {
                    "text": text[: len(steps)] if is_cut else text,
                    "reward": round(self.rng.uniform(0, 0.3) + 0.7 * is_right, 2),
                    "finish_reason": "length" if is_cut else "stop",
                }
            )
        solved = sum(sample["reward"] > 0.5 for sample in samples) / len(samples)
        return {"question": row["question"], "answer": total, "samples": samples, "pass_rate": solved}

    def api_calls(self, topic: str) -> list[Row]:
        """A dialogue as a server logs it: each request repeats all that came before."""
        messages = self.chat(topic)["messages"]
        return [
            {
                "request": {"model": "helper-1", "messages": messages[:number]},
                "response": {"model": "helper-1", "choices": [{"message": message, "finish_reason": "stop"}]},
            }
            for number, message in enumerate(messages)
            if message["role"] == "assistant"
        ]

    def preference(self, topic: str) -> Row:
        curt = self.rng.choice(("No idea.", "Just buy a new one.", "That happens.", "Search for it."))
        return {"prompt": self.sentence(topic), "chosen": self.advice(topic, self.count(2)), "rejected": curt}

    def topics(self, rows: int) -> list[str]:
        return self.rng.choices(list(TOPICS), k=rows)


def sample_files() -> dict[str, bytes]:
    write = _SampleWriter()
    files = {
        "posts": [write.tldr(number, topic) for number, topic in enumerate(write.topics(240))],
        "comparisons": [
            row for n, topic in enumerate(write.topics(100)) for row in write.comparisons(n, topic)
        ],
        "web": [
            {"topic": topic, "text": write.prose(topic, write.count(3, 0.9))} for topic in write.topics(300)
        ],
        "chats": [write.chat(topic) for topic in write.topics(300)],
        "math": [write.sums() for _ in range(300)],
        "preferences": [write.preference(topic) for topic in write.topics(200)],
        "generations": [write.generations() for _ in range(120)],
        "api_log": [row for topic in write.topics(60) for row in write.api_calls(topic)],
    }
    return {
        f"{name}.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        for name, rows in files.items()
    }


class InitResult(TypedDict):
    path: str
    files: list[str]
    changed: bool


def init(path: PathOrUrl = ".") -> InitResult:
    """Writes mixture.yaml, its schema for editors, and made-up data for every recipe, and lists the files.

    It replaces no file: one that exists with other content is an error.

        init("demo")["files"]
    """
    folder = Folder.at(path)
    files = {
        "mixture.yaml": _CONFIG.encode(),
        SCHEMA: resources.files("mixprep.mixing.config").joinpath(SCHEMA).read_bytes(),
    }
    files |= {f"data/{name}": data for name, data in sample_files().items()}
    missing = [name for name in files if folder.read(name) is None]
    for name, data in files.items():
        if name not in missing and folder.read(name) != data:
            raise MixprepError(
                f"{folder}/{name} exists already. Give another folder, as in `mixprep init demo`."
            )
    for name in missing:
        folder.write(name, [files[name]])
    return {"path": str(folder), "files": list(files), "changed": bool(missing)}
