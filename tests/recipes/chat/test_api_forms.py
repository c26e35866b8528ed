"""The saved requests and responses of the major APIs, and rows that must not be guessed at."""

import json

import pytest

from tests.recipes.chat.samples import BREW, DIM, TOOLS, assistant, result, user
from tests.recipes.chat.stock import SOURCES

END = "<|im_end|>"
ASK = user("Name a metal.")
REASONED = f"<think>\nHm.\n</think>\n\nTin.{END}"


def responses(is_cut):
    """The same answer with its reasoning, as each API returns it."""

    def reason(cut, whole):
        return cut if is_cut else whole

    message = assistant("Tin.", reasoning_content="Hm.", refusal=None, annotations=[])
    chat = {
        "id": "c",
        "model": "orrin",
        "choices": [{"message": message, "finish_reason": reason("length", "stop")}],
    }
    text = {"type": "output_text", "text": "Tin.", "annotations": []}
    summary = [{"type": "summary_text", "text": "Hm."}]
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}
    blocks = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
    ]
    parts = [{"text": "Hm.", "thought": True}, {"text": "Tin.", "thoughtSignature": "x"}]
    return {
        "chat completions": chat,
        "batch": {"status_code": 200, "body": chat},
        "responses": {
            "model": "orrin",
            "status": reason("incomplete", "completed"),
            "usage": {},
            "output": [
                {"type": "reasoning", "id": "r", "summary": summary},
                assistant([text], type="message"),
            ],
        },
        "anthropic": assistant(
            [*blocks, {"type": "text", "text": "Tin."}],
            type="message",
            model="orrin",
            usage={"output_tokens": 3},
            stop_reason=reason("max_tokens", "end_turn"),
        ),
        "gemini": {
            "candidates": [
                {"content": {"role": "model", "parts": parts}, "finishReason": reason("MAX_TOKENS", "STOP")}
            ],
            "modelVersion": "orrin",
        },
        "bedrock": {
            "output": {"message": assistant([thought, {"text": "Tin."}])},
            "stopReason": reason("max_tokens", "end_turn"),
            "usage": {},
        },
        "ollama": {
            "model": "orrin",
            "message": assistant("Tin.", thinking="Hm."),
            "done_reason": reason("length", "stop"),
        },
    }


@pytest.mark.parametrize("stored", [dict, json.dumps])
@pytest.mark.parametrize("api", responses(False))
def test_a_saved_response_gives_its_answer_and_its_reasoning(prepare, api, stored):
    rows = [{"prompt": "Name a metal.", "response": stored(responses(cut)[api])} for cut in (False, True)]
    made = prepare(rows, template=SOURCES["qwen3"])
    assert (made.trained, made.prepared.drops, made.warnings) == ([[REASONED]], {"cut_off": [1]}, [])


@pytest.mark.parametrize(
    "request_",
    [
        {"model": "orrin", "temperature": 1, "messages": [{"role": "system", "content": "Be brief."}, ASK]},
        {"model": "orrin", "max_tokens": 9, "system": "Be brief.", "messages": [ASK]},
        {"model": "orrin", "instructions": "Be brief.", "input": "Name a metal."},
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": ["Name a metal."]}],
        },
    ],
)
def test_a_saved_request_is_the_prompt(auto, request_):
    made = auto({"request": request_, "response": responses(False)["chat completions"]}, "qwen3")
    expected = auto(
        {"system": "Be brief.", "prompt": "Name a metal.", "response": "Tin.", "reasoning": "Hm."}, "qwen3"
    )
    assert (made.column("labels"), made.texts, made.warnings) == (
        expected.column("labels"),
        expected.texts,
        [],
    )


SUM = "<think>\nAdd 49 and 7.\n</think>\n\n56."


@pytest.mark.parametrize(
    ("case", "template", "trained"),
    [
        ("response_is_chat_completion", None, "Tin."),
        ("ranked_answers_with_model", None, "Tin."),
        (
            {"prompt": "A?", "answers": [{"text": "No.", "rank": 2}, {"text": "Tin.", "rank": 1}]},
            None,
            "Tin.",
        ),
        ("responses_reasoning_item", "qwen3", SUM),
        ("bedrock_reasoning_block", "qwen3", SUM),
        ("harmony_channel_messages", "qwen3", SUM),
        ("refusal_key", None, "I will not do that."),
        ({"messages": [ASK, assistant([{"type": "refusal", "refusal": "No."}])]}, None, "No."),
        ("enable_thinking_column", None, "Tin."),
        ("answer_is_float", None, "13.0"),
        ({"question": "Six?", "answer": 0}, None, "0"),
        ({"question": "Write a page.", "answer": '{"usage": "daily"}'}, None, '{"usage": "daily"}'),
        ({"question": "What does <video> do in HTML?", "answer": "It plays."}, None, "It plays."),
    ],
    ids=str,
)
def test_the_answer_is_what_is_trained(auto, case, template, trained):
    made = auto(case, template)
    assert (made.trained, made.warnings) == ([[trained + END]], [])


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"prompt": "A?", "response": {"model": "orrin", "text": "Tin."}}, "its keys are model, text"),
        ({"prompt": "A?", "response": {"model": "orrin", "answer": "Tin."}}, "its keys are model, answer"),
        ({"messages": [{"prompt": "A?", "model": "orrin"}]}, "its keys are prompt, model"),
        ({"messages": [{"human": "A?", "bot": "Tin.", "mood": "glad"}]}, "its keys are human, bot, mood"),
        (
            {"prompt": "A?", "answers": [{"answer": "Tin.", "score": 1}, {"answer": "No.", "score": 2}]},
            "no rank",
        ),
        (
            {"prompt": "A?", "answers": [{"answer": "Tin.", "rank": 1}, {"answer": "No.", "rank": 1}]},
            "no rank",
        ),
        (
            {"prompt": "A?", "response": {"choices": [{"text": "Tin."}, {"text": "No."}]}},
            "response: it is a response with 2",
        ),
        ("answer_is_choice_index", "'choices'"),
        ({"question": "Metal?", "options": ["Wood", "Tin"], "answer": "B"}, "'options'"),
        ("image_path_with_placeholder", "image_path: the row has image_path"),
        ({"question": "What is it?", "answer": "A net.", "Audio-URL": "a"}, "the row has Audio-URL"),
        ({"messages": [user("<image>\nWhat is it?"), assistant("A net.")]}, "placeholder <image>"),
        ({"messages": [user("See <img> here."), assistant("A net.")], "fig": ["a.PNG"]}, "placeholder <img>"),
    ],
    ids=str,
)
def test_what_would_be_a_guess_is_refused(auto, case, cause):
    [found] = auto(case, bad=True).causes
    assert cause in found


def test_plain_chats_with_media_take_no_short_cut(prepare):
    chats = [
        {"messages": [user(text), assistant("A net.")]} for text in ["What is it?"] * 5 + ["See <img> here."]
    ]
    assert [bad.position for bad in prepare([*chats, chats[0] | {"photo": "a"}]).prepared.bad] == [6]
    assert [bad.position for bad in prepare([row | {"fig": "a.png"} for row in chats]).prepared.bad] == [5]


def test_a_column_that_is_a_variable_of_the_template_sets_it(auto):
    made = auto("enable_thinking_column", "qwen3", keep_text=True)
    assert (made.trained, made.warnings, made.prepared.counts) == ([[f"Tin.{END}"]], [], {})
    assert made.prepared.text_columns["chat_template_kwargs"] == [{"enable_thinking": False}]


def test_a_harmony_message_to_a_tool_is_a_call(auto):
    sent = assistant('{"cups": 4217}', channel="commentary", recipient="functions.brew")
    made = auto({"messages": [ASK, assistant("Hm.", channel="analysis"), sent], "tools": TOOLS}, "qwen3")
    usual = auto(
        {"messages": [ASK, assistant("", reasoning_content="Hm.", tool_calls=[BREW])], "tools": TOOLS},
        "qwen3",
    )
    assert (made.trained, made.warnings) == (usual.trained, [])


def test_a_masked_call_stays_in_the_turn_of_the_text_before_it(auto):
    made = auto("masked_call_after_text", "qwen2_5")
    assert "Let me look.\n<tool_call>" in made.texts[0] and made.warnings == []
    assert made.trained == [["Let me look.", END, f"I found none.{END}"]]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder", "glm4moe"])
@pytest.mark.parametrize("weights", [(1, 0, 1), (1, 1, 0), (0, 1, 1), (0, 0, 1)])
def test_text_and_calls_with_different_weights_are_one_turn(auto, template, weights):
    said = [assistant("Mango."), assistant("", tool_calls=[BREW]), assistant("", tool_calls=[DIM])]
    results = [result("Stoat", "brew"), result("Vole", "dim", 2)]
    weighted = [message | {"weight": weight} for message, weight in zip(said, weights, strict=True)]
    made, whole = (
        auto({"messages": [ASK, *turn, *results], "tools": TOOLS}, template) for turn in (weighted, said)
    )
    assert made.texts == whole.texts
    assert tuple(word in "".join(made.trained[0]) for word in ("Mango", "4217", "Quince")) == weights


def test_a_rejected_text_answers_the_last_request(auto):
    [(prompt, chosen, rejected)] = auto("rejected_text_after_tool_trace", "qwen2_5").pairs
    assert prompt.endswith(f"Tide at Norvik?{END}\n<|im_start|>assistant\n")
    assert "06:10" in chosen and rejected == f"I guess at noon.{END}\n"


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_1"])
@pytest.mark.parametrize("prefill", ["Let me work it out:", "So, "])
def test_a_prompt_may_end_inside_the_assistants_turn(auto, authority, template, prefill):
    prompt = [ASK, assistant(prefill)]
    expected = authority().apply_chat_template(
        prompt, chat_template=SOURCES[template], continue_final_message=True
    )
    made = auto({"prompt": prompt, "reward_model": {"ground_truth": "42"}}, template)
    assert (made.column("input_ids"), made.prepared.text_columns["prompt"]) == (
        [expected.input_ids],
        [prompt],
    )
