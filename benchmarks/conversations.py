"""Made-up conversations of three kinds, put together from the texts of public datasets."""

import json
import random
from collections.abc import Iterator
from itertools import pairwise

from harness import DATA

_SYSTEM = {"role": "system", "content": "Answer step by step."}


def _lines(name: str) -> list[dict]:
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def _exchanges() -> list[tuple[str, str]]:
    alpaca = json.loads((DATA / "llamafactory/alpaca_en_demo.json").read_text())
    exchanges = [(row["question"], row["answer"]) for row in _lines("gsm8k_train.jsonl")]
    return exchanges + [(f"{row['instruction']}\n{row['input']}".strip(), row["output"]) for row in alpaca]


def chats(draw: random.Random) -> Iterator[dict]:
    """Each has one to three exchanges, drawn from GSM8K and Alpaca. One in five has a system message."""
    exchanges = _exchanges()
    while True:
        messages = [_SYSTEM] * (draw.random() < 0.2)
        for question, answer in draw.sample(exchanges, draw.randint(1, 3)):
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield {"messages": messages}


def reasoning(draw: random.Random) -> Iterator[dict]:
    """One exchange, with 2 to 8 kB of reasoning that is made of other answers."""
    exchanges = _exchanges()
    while True:
        (question, answer), thought, size = draw.choice(exchanges), "", draw.randint(2000, 8000)
        while len(thought) < size:
            thought += draw.choice(exchanges)[1] + "\n\n"
        answer = {"role": "assistant", "reasoning_content": thought.strip(), "content": answer}
        yield {"messages": [{"role": "user", "content": question}, answer]}


def agents(draw: random.Random) -> Iterator[dict]:
    """A task, 1 to 8 calls with reasoning, and an answer, in OpenAI's form. Glaive gives calls and results.

    As in real logs, no two rows are alike in form: each has its own 4 tools and call ids, the calls have
    different arguments, and some have text beside them.
    """
    exchanges, tools, uses = _exchanges(), {}, {}
    for row in json.loads((DATA / "llamafactory/glaive_toolcall_en_demo.json").read_text()):
        tools |= {tool["name"]: {"type": "function", "function": tool} for tool in json.loads(row["tools"])}
        for turn, following in pairwise(row["conversations"]):
            if turn["from"] == "function_call":
                call = json.loads(turn["value"])
                call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
                uses.setdefault(call["name"], []).append((call, following["value"]))
    while True:
        (question, answer), names = draw.choice(exchanges), draw.sample(sorted(uses), 4)
        messages = [_SYSTEM] * (draw.random() < 0.2) + [{"role": "user", "content": question}]
        for _ in range(draw.randint(1, 8)):
            (call, result), key = draw.choice(uses[draw.choice(names)]), f"call_{draw.getrandbits(64):x}"
            step = {"role": "assistant", "reasoning_content": draw.choice(exchanges)[1]}
            step["content"] = f"I will use {call['name']}." if draw.random() < 0.3 else ""
            step["tool_calls"] = [{"id": key, "type": "function", "function": call}]
            messages += [step, {"role": "tool", "tool_call_id": key, "content": result}]
        last = {"role": "assistant", "reasoning_content": draw.choice(exchanges)[1], "content": answer}
        yield {"messages": [*messages, last], "tools": json.dumps([tools[name] for name in names])}
