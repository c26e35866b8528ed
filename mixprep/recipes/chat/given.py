"""The parts of a prompt that options give to every row: a system message, tools, and the user's message."""

import json
from collections.abc import Mapping
from typing import Any

from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.conversation import Refusal
from mixprep.recipes.chat.messages import read_definitions
from mixprep.recipes.options import PromptOptions
from mixprep.recipes.tldr_query import QueryFormat

FORMATTED = "prompt format"
"""The role of the user's message, where `prompt_format` makes it. No column plays this role."""


def field_role(name: str) -> str:
    """The role of a column that goes into the user's message. So mapped, it plays no other part unasked."""
    return f"{{{name}}}"


class GivenPrompt:
    def __init__(self, options: PromptOptions) -> None:
        self.system = options.system
        self.tools = None if options.tools is None else _definitions(options.tools)
        text = options.prompt_format
        self._format = None if text is None else QueryFormat.of_columns(text, "prompt_format")
        self.fields = self._format.fields if self._format else []
        """The columns that the user's message is made from."""

    def question(self, cells: Mapping[str, Any]) -> str:
        """The user's message for a row with these values of `fields`."""
        assert self._format
        texts = {}
        for name in self.fields:
            value = cells.get(name)
            texts[name] = str(value) if isinstance(value, int | float) else value
            if fault := text_fault(texts[name]):
                raise Refusal(fault, field_role(name))
        return "".join([literal + str(texts.get(name or "", "")) for literal, name in self._format.parts])


def _definitions(text: str) -> list[dict[str, Any]]:
    """The tools in a JSON list, in a request that has `tools`, or in a lone definition."""
    try:
        value = json.loads(text)
        tools = value.get("tools", [value]) if isinstance(value, dict) else value
        if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
            tools = read_definitions(tools, wrap=True)
            if all("name" in tool or "name" in tool.get("function", ()) for tool in tools):
                return tools
        cause = "it must be a list of objects that each have a name"
    except (ValueError, TypeError, Refusal) as error:
        cause = str(error)
    raise OptionError(Option("tools"), f" doesn't hold the JSON of tools: {cause}.")
