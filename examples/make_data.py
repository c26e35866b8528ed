"""Writes the made-up files in examples/data. The same files come out every time."""

import json
import math
import random
from pathlib import Path

rng = random.Random(0)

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


def count(median: float, spread: float = 0.7) -> int:
    return max(1, round(rng.lognormvariate(math.log(median), spread)))


def sentence(topic: str) -> str:
    thing = rng.choice(TOPICS[topic])
    return rng.choice(
        (
            f"{thing.capitalize()} {rng.choice(TROUBLES)} {rng.choice(TIMES)}.",
            f"I tried {rng.choice(TRIES)} {thing} {rng.choice(TIMES)}, and {rng.choice(RESULTS)}.",
            f"I have had {thing} for {rng.randint(2, 19)} years.",
            f"Is {rng.choice(TRIES)} {thing} worth {rng.randint(2, 9)} hours?",
        )
    )


def prose(topic: str, paragraphs: int) -> str:
    return "\n\n".join(" ".join(sentence(topic) for _ in range(count(3, 0.5))) for _ in range(paragraphs))


def advice(topic: str, sentences: int) -> str:
    lines = (
        f"{rng.choice(ADVICE)} {rng.choice(TOPICS[topic])}: {rng.choice(REASONS)}." for _ in range(sentences)
    )
    return " ".join(lines)


def post(number: int, topic: str) -> dict:
    return {
        "id": f"post{number}",
        "subreddit": topic,
        "title": sentence(topic),
        "post": prose(topic, count(3)),
    }


def tldr(number: int, topic: str) -> dict:
    return post(number, topic) | {"summary": f"{sentence(topic)} {sentence(topic)}"}


def comparisons(number: int, topic: str) -> list[dict]:
    info, rows = post(number, topic), []
    for _ in range(rng.randint(1, 3)):
        summaries = [{"text": f" {sentence(topic)}", "policy": name} for name in rng.sample(POLICIES, 2)]
        extra = {"confidence": min(count(5, 0.4), 9) if rng.random() < 0.9 else None}
        rows.append({"info": info, "summaries": summaries, "choice": rng.randint(0, 1), "extra": extra})
    return rows


def chat(topic: str) -> dict:
    messages = [{"role": "system", "content": f"You give advice on {topic}."}] * (rng.random() < 0.3)
    for _ in range(count(1.5, 0.6)):
        messages.append({"role": "user", "content": sentence(topic)})
        messages.append({"role": "assistant", "content": advice(topic, count(2))})
    return {"messages": messages}


def sums() -> dict:
    total, item = rng.randint(5, 90), rng.choice(("jars", "bolts", "seedlings", "loaves", "planks"))
    question, steps = f"A shop has {total} {item}.", []
    for _ in range(count(2, 0.5)):
        change = rng.randint(-total // 2, 40) or 1
        question += f" It {'buys' if change > 0 else 'sells'} {abs(change)}."
        steps.append(f"{total} {'+' if change > 0 else '-'} {abs(change)} = {total + change}")
        total += change
    return {
        "question": f"{question} How many are left?",
        "answer": "\n".join([*steps, f"{total} {item} are left."]),
    }


def preference(topic: str) -> dict:
    curt = rng.choice(("No idea.", "Just buy a new one.", "That happens.", "Search for it."))
    return {"prompt": sentence(topic), "chosen": advice(topic, count(2)), "rejected": curt}


def topics(rows: int) -> list[str]:
    return rng.choices(list(TOPICS), k=rows)


if __name__ == "__main__":
    files = {
        "posts": [tldr(number, topic) for number, topic in enumerate(topics(240))],
        "comparisons": [
            row for number, topic in enumerate(topics(100)) for row in comparisons(number, topic)
        ],
        "web": [{"topic": topic, "text": prose(topic, count(3, 0.9))} for topic in topics(300)],
        "chats": [chat(topic) for topic in topics(300)],
        "math": [sums() for _ in range(300)],
        "preferences": [preference(topic) for topic in topics(200)],
    }
    for name, rows in files.items():
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (Path(__file__).parent / "data" / f"{name}.jsonl").write_text(text, encoding="utf-8")
