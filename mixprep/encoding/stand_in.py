"""A tokenizer for trying a recipe before the user has named one: a token for each byte, and a template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mixprep.dataset.manifest import TokenizerInfo
from mixprep.encoding.spec import TokenizerSpec

_START, _END = "<|stand_in_start|>", "<|stand_in_end|>"
# It prints all that a row can hold, so that no row is refused for the template's sake.
_TEMPLATE = (
    "{% if enable_thinking is defined or reasoning_effort is defined %}{% endif %}"
    "{% if tools %}START{{ tools | tojson }}END{% endif %}"
    "{% for message in messages %}START{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "END{% endfor %}"
    "{% if add_generation_prompt %}STARTassistant\n{% endif %}"
)
# More than any real vocabulary, so that it takes the ids of rows that are tokenized already.
_SIZE = 1 << 21


def stand_in_tokenizer(pad_token: str) -> TokenizerSpec:
    """It is made without transformers, whose import would take longer than a first look does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special := [_START, _END, pad_token])
    ids = {token: backend.token_to_id(token) for token in special}
    return TokenizerSpec(
        info=TokenizerInfo("stand-in", "stand-in", "stand-in", _SIZE, pad_id=ids[_END], eos_id=ids[_END]),
        files={},
        backend=backend.to_str().encode(),
        lacking_bytes="",
        token_sizes=b"",
        chat_templates={"default": _TEMPLATE.replace("START", _START).replace("END", _END)},
        special_tokens={"eos_token": _END, "pad_token": pad_token},
        added_tokens=ids,
        control_tokens=ids,
        prefix=[],
        suffix=[],
        new_pad_id=None,
        always_escapes=False,
        cleans_up_spaces=False,
        trust_remote_code=False,
        sanitizes=False,
        chat_control_tokens=None,
        has_wrong_regex=False,
    )
