"""Every stock template of TRL, against transformers, TRL's marked twins and the markers of each family."""

import json
import re
from datetime import datetime
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError

from mixprep.recipes.options import ChatOptions
from tests.recipes.chat.samples import ASSISTANT_WORDS, OTHER_WORDS, PLAIN, TOOLS, WITH_TOOLS
from tests.recipes.chat.stock import SOURCES, STOCK

CASES = {name: (messages, None) for name, messages in PLAIN.items()}
CASES |= {name: (messages, TOOLS) for name, messages in WITH_TOOLS.items()}
EOS = "<|endoftext|>"
END_MARKERS = (
    *(
        EOS,
        "</s>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "</assistant>",
    ),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    *("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "<|user|>", "<|observation|>"),
)
HEADER = re.compile(
    r"(assistant\n?|Assistant:|model\n|<\|CHATBOT_TOKEN\|>(<\|START_RESPONSE\|>)?|<｜Assistant｜>|<\|assistant\|>\n?"
    r"|<assistant>\n?|assistant<\|im_sep\|>|assistant<\|end_header_id\|>\n\n|<\|message_model\|>|\[/INST\]"
    r"|\[/TOOL_RESULTS\]|<tool_response\|>|<｜tool▁outputs?▁end｜>)"
    r"(\s*</?think>\s*|<\|channel>thought\n|<channel\|>)*$"
)
EMPTY_THINK = re.compile(r"\s*(<think>\s*)?</think>\n*|(<\|channel>thought\n)?<channel\|>")
# These templates print the conversation in a way that contradicts their own generation prompt.
REFUSED = {("deepseekv3", "two rounds"), ("diffusion_gemma", "text and call")}
# With thinking off, as it is by default, these marks leave out reasoning that the data has.
TWINS_THAT_SKIP_REASONING = ("laguna", "laguna_v2", "minicpmv4_7", "qwen3_5_nothink")


@pytest.fixture(autouse=True)
def same_day(monkeypatch):
    day = SimpleNamespace(now=lambda: datetime.fromisoformat(ChatOptions.template_date))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", day)


def spellings(messages):
    """The conversation with its content as text or as parts, and its arguments as objects or as JSON."""
    for parts, as_json in product([False, True], repeat=2):
        spelled = json.loads(json.dumps(messages))
        for message in spelled:
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if as_json else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield spelled


def apply(tokenizer, source, messages, tools, **options):
    options = {"tokenize": False, "chat_template": source, "tools": tools} | options
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError):
        return None


def taken(tokenizer, source, messages, tools):
    """The first spelling of which the template prints every question, call and result, with its render."""
    needed = re.findall("Badger|Otter|Heron|Stoat|Vole|4217|Quince", json.dumps(messages))
    for spelled in spellings(messages):
        text = apply(tokenizer, source, spelled, tools)
        if text and all(word in text for word in needed):
            return spelled, text
    return None, None


def stretches(mask):
    runs = [(trained, list(run)) for trained, run in groupby(range(len(mask)), mask.__getitem__)]
    return [(run[0], run[-1] + 1) for trained, run in runs if trained]


def check_markers(tokenizer, ids, mask, messages):
    spans = stretches(mask)
    inside = "|".join(tokenizer.decode(ids[start:end]) for start, end in spans)
    outside = tokenizer.decode([number for number, trained in zip(ids, mask, strict=True) if not trained])
    assert not [word for word in OTHER_WORDS if word in inside]
    assert not [word for word in ASSISTANT_WORDS if word in outside]
    # GLM has no end marker for the last turn, so an empty one has nothing to train.
    unseen = (
        re.search(r"<\|assistant\|>\s*(<think>)?</think>$", outside) is not None
        and not mask[-1]
        and messages[-1]["content"] == ""
    )
    assert len(spans) == sum(message["role"] == "assistant" for message in messages) - unseen
    for start, end in spans:
        before, turn = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])
        # The newline that ends a header may be one token with the space that starts the turn.
        assert HEADER.search(before) or HEADER.search(before + re.match(r"\n*", turn)[0][:2]), before
        assert turn.endswith(END_MARKERS) or (end == len(ids) and "<|assistant|>" in before), turn


def check_prompts(tokenizer, source, messages, tools, text, mask):
    """Where the generation prompt for a turn is a prefix of the whole, the turn starts just there."""
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    positions = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    for position, (start, _) in zip(positions, stretches(mask), strict=False):
        prompt = apply(tokenizer, source, messages[:position], tools, add_generation_prompt=True)
        # Gemma 4 prints a call's text after the result, and one version prints a header there too.
        if text.startswith(prompt) and not re.search(r"<tool_response\|>(Mango|<\|turn>)", text):
            block = EMPTY_THINK.match(text, len(prompt))
            assert offsets[start][0] <= (block.end() if block else len(prompt)) < offsets[start][1]


def compare_with_twin(tokenizer, name, case, messages, tools, text, ids, mask):
    """Whether there is a marked template that renders the same text. Its mask may differ in whitespace."""
    twins = [twin for twin in (f"{name}_training", name) if "endgeneration" in SOURCES.get(twin, "")]
    if not twins or apply(tokenizer, SOURCES[twins[0]], messages, tools) != text:
        return False
    options = {"tokenize": True, "return_assistant_tokens_mask": True}
    theirs = apply(tokenizer, SOURCES[twins[0]], messages, tools, **options)["assistant_masks"]
    only_ours = tokenizer.decode([n for n, a, b in zip(ids, mask, theirs, strict=True) if a and not b])
    only_theirs = tokenizer.decode([n for n, a, b in zip(ids, mask, theirs, strict=True) if b and not a])
    if name in TWINS_THAT_SKIP_REASONING:
        only_ours = re.sub(r"</?think>|Mango first\.|Lychee next\.", "", only_ours)
    # Marks cover an empty think block, and some cover a tag that the generation prompt supplies.
    only_theirs = re.sub(r"</?think>|<\|channel>thought|<channel\|>", "", only_theirs)
    assert (only_ours.strip(), only_theirs.strip()) == ("", ""), case
    return True


def documented():
    """The cells of each template's row in the table beside this file."""
    table = Path(__file__).with_name("stock_templates.md").read_text()
    rows = [
        line.replace("\\|", "|").strip("| ").split(" | ") for line in table.splitlines() if line[:2] == "| "
    ]
    return {name: cells for names, *cells in rows[2:] for name in names.split(", ")}


def table_row(result, made, compared):
    turns = {case: result.trained[row] for case, row in made.items()}
    endings = [marker for turn in turns["multi"] for marker in END_MARKERS if turn.endswith(marker)]
    reasoning = sum(any(word in turn for word in ("Mango", "Lychee")) for turn in turns["reasoning"])
    missed = [case for case in WITH_TOOLS if case not in made]
    return [
        ", ".join("EOS" if marker == EOS else f"`{marker}`" for marker in dict.fromkeys(endings)),
        ["no", "last turn", "yes"][reasoning],
        "no" if "result" in missed else f"yes, but not: {', '.join(missed)}" if missed else "yes",
        "yes" if compared else "no",
    ]


@pytest.mark.parametrize("name", STOCK)
def test_stock_template(name, all_markers, prepare):
    (folder, tokenizer), source = all_markers, SOURCES[name]
    # Some templates print calls, and expect the tools' definitions in the system message.
    prints_tools = "Does a chore" in (apply(tokenizer, source, PLAIN["single"], TOOLS) or "Does a chore")
    cases = {case: (messages, tools if prints_tools else None) for case, (messages, tools) in CASES.items()}
    rows = [{"messages": messages, "tools": tools} for messages, tools in cases.values()]
    result = prepare(rows, tokenizer=folder, template=source, train_on="assistant", keep_broken=True)
    made = {list(CASES)[position]: row for row, position in enumerate(result.prepared.kept)}
    compared = False
    for case, (given, tools) in cases.items():
        messages, text = taken(tokenizer, source, given, tools)
        assert (case in made) == (text is not None and (name, case) not in REFUSED), case
        if case not in made:
            continue
        ids, labels = result.column("input_ids")[made[case]], result.column("labels")[made[case]]
        mask = [label != -100 for label in labels]
        assert ids == tokenizer(text, add_special_tokens=False)["input_ids"], case
        check_markers(tokenizer, ids, mask, messages)
        check_prompts(tokenizer, source, messages, tools, text, mask)
        compared |= compare_with_twin(tokenizer, name, case, messages, tools, text, ids, mask)
    row = table_row(result, made, compared)
    assert documented().get(name, row) == row


def test_the_table_lists_the_stock_templates():
    assert len(documented().keys() & set(STOCK)) >= 104
