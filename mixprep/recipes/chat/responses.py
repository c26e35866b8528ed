"""The messages in an object that stands for an answer: an API's saved response, or one of ranked answers."""

from typing import Any, TypeGuard

from mixprep.findings import Option
from mixprep.recipes.chat.conversation import Refusal
from mixprep.recipes.chat.messages import present
from mixprep.recipes.forms import COLUMNS

_CHOOSE = (
    "If they have scores, name the list and those with ",
    Option("candidates"),
    " and ",
    Option("score"),
    ".",
)
_ANSWER_KEYS = (*COLUMNS["answer"], "text", "content")


def response_messages(response: dict[str, Any]) -> list[dict[str, Any]] | None:
    """What the model wrote, with the reason why it stopped. None if this is no API's response.

    >>> response_messages({"choices": [{"text": "Tin", "finish_reason": "length"}]})
    [{'role': 'assistant', 'content': 'Tin', 'finish_reason': 'length'}]
    """
    inner = present(response)
    endings = {key: inner[key] for key in COLUMNS["finish_reason"] if key in inner}
    if inner.get("status") == "incomplete":
        endings["finish_reason"] = "incomplete"
    # OpenAI's chat completions and Gemini list their answers.
    answers, output = inner.get("choices", inner.get("candidates")), inner.get("output")
    if _is_list_of_objects(answers):
        if len(answers) > 1:
            raise Refusal(f"it is a response with {len(answers)} answers", fix=_CHOOSE)
        answer = present(answers[0])
        if isinstance(answer.get("text"), str):
            answer["message"] = {"content": answer["text"]}
        elif "message" not in answer:
            # Gemini leaves out the parts of an answer that it has blocked or never began.
            answer["message"] = {"parts": []} | present(_object(answer.get("content")))
        return response_messages(answer)
    if _is_list_of_objects(output):
        return [*output[:-1], output[-1] | endings]
    if isinstance(inner.get("message"), dict):
        return [{"role": "assistant"} | inner["message"] | endings]
    # Bedrock has the message in `output`, and the results of a batch have the response in `body`.
    wrapped = _object(inner.get("body", output))
    return response_messages(wrapped | endings) if wrapped else None


def best_answer(answers: Any) -> str | None:
    """The text of the answer of the first rank. None unless these are objects that each hold an answer."""
    if not _is_list_of_objects(answers):
        return None
    answers = list(map(present, answers))
    key = next((key for key in _ANSWER_KEYS if all(isinstance(each.get(key), str) for each in answers)), None)
    if key is None or any(not each.keys().isdisjoint(["role", "from", "type"]) for each in answers):
        return None
    if all(type(each.get("rank")) in (int, float) for each in answers):
        first = min(each["rank"] for each in answers)
        answers = [each for each in answers if each["rank"] == first]
    elif len(answers) == 1:
        return None
    if len({each[key] for each in answers}) > 1:
        raise Refusal("it lists several answers, and no rank says which is the best", fix=_CHOOSE)
    return str(answers[0][key])


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_list_of_objects(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, dict) for item in value)
