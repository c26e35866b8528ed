"""Made-up conversations. What the assistant writes has ASSISTANT_WORDS in it, and all else OTHER_WORDS."""

import csv
import json
from dataclasses import replace
from pathlib import Path

from mixprep.inputs.rows import RawRows

CASES = Path(__file__).parents[1] / "cases"


def load(case, **roles):
    """A file of cases by its name, or else the one row that is given."""
    if not isinstance(case, str):
        return replace(RawRows.of([case]), roles=roles)
    if (CASES / f"{case}.csv").exists():
        with (CASES / f"{case}.csv").open(newline="") as file:
            return replace(RawRows.of(list(csv.DictReader(file))), all_text=True, roles=roles)
    lines = (CASES / f"{case}.jsonl").read_text().splitlines()
    return replace(RawRows.of(list(map(json.loads, lines))), roles=roles)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, number=1):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text, name, number=1):
    return {"role": "tool", "name": name, "tool_call_id": f"call0000{number}", "content": text}


def tool(name, parameter, kind):
    properties = {parameter: {"type": kind, "description": "Which."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": "Does a chore.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("brew", "cups", "integer"), tool("dim", "room", "string")]
BREW, DIM = call("brew", {"cups": 4217}), call("dim", {"room": 'Quince "hall"'}, 2)
ASSISTANT_WORDS = ("Plum", "Pear", "Quince", "Mango", "Lychee", "4217")
OTHER_WORDS = ("Otter", "Heron", "Badger", "Stoat", "Vole", "Does a chore")

PLAIN = {
    "single": [user("Otter?"), assistant("Plum.")],
    "multi": [user("Otter?"), assistant("Plum."), user("Heron?"), assistant("Pear, crème 🍐.")],
    "system": [system("Badger."), user("Otter?"), assistant("Plum."), user("Heron?"), assistant("Pear.")],
    "repeated": [user("Otter. Say yes."), assistant("Say yes."), user("Say yes."), assistant("Say yes.")],
    "spaces": [user(" Otter?\n"), assistant("\n Plum.\n\nPear. \n"), user("Heron? "), assistant(" Pear.\n")],
    "unanswered": [user("Otter?"), assistant("Plum."), user("Heron?")],
    "empty": [user("Otter?"), assistant(""), user(""), assistant("Plum."), user("Heron?"), assistant("")],
    "reasoning": [
        *(user("Otter?"), assistant("Plum.", reasoning_content="Mango first.")),
        *(user("Heron?"), assistant("Pear.", reasoning_content="Lychee next.")),
    ],
    "think tags": [
        *(user("Otter?"), assistant("<think>\nMango first.\n</think>\n\nPlum.")),
        *(user("Heron?"), assistant("<think>\nLychee next.\n</think>\n\nPear.")),
    ],
}
WITH_TOOLS = {
    "call": [user("Otter?"), assistant("", tool_calls=[BREW])],
    "result": [
        *(user("Otter?"), assistant("", tool_calls=[BREW]), result('{"Stoat": "a\\nb"}', "brew")),
        *(assistant("Plum."), user("Heron?"), assistant("Pear.")),
    ],
    "text and call": [
        *(user("Otter?"), assistant("Mango first.", tool_calls=[DIM]), result("Stoat", "dim", 2)),
        assistant("Plum."),
    ],
    "two rounds": [
        *(user("Otter?"), assistant("", tool_calls=[BREW], reasoning_content="Mango first.")),
        *(result("Stoat", "brew"), assistant("", tool_calls=[DIM]), result("Vole", "dim", 2)),
        assistant("Plum."),
    ],
    "parallel": [
        *(user("Otter?"), assistant("", tool_calls=[BREW, DIM])),
        *(result("Stoat", "brew"), result("Vole", "dim", 2), assistant("Plum.")),
    ],
}


def chatml(messages="messages", body="m.content", end="'<|im_end|>\\n'", prompt="<|im_start|>assistant\n"):
    """A small template. All arguments but `prompt` are Jinja expressions."""
    turn = f"{{{{ '<|im_start|>' + m.role + '\\n' }}}}{{{{ {body} }}}}{{{{ {end} }}}}"
    ending = f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    return f"{{% for m in {messages} %}}{turn}{{% endfor %}}{ending}"


TOOL_TEMPLATE = "{{ tools | tojson if tools }}" + chatml(
    body="m.content ~ m.tool_calls | default([]) | map(attribute='function') | map('tojson') | join"
)
