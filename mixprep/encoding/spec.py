"""A tokenizer as plain data, which any worker can load without transformers."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from mixprep.dataset.manifest import TokenizerInfo
from mixprep.records import digest
from mixprep.running.worker import SentOnce

_TEMPLATE_FILES = ("tokenizer/chat_template.jinja", "tokenizer/additional_chat_templates/")


@dataclass(frozen=True)
class TokenizerRequest:
    """Which tokenizer to describe, and how."""

    name: str
    """As the user gave it."""
    folder: str
    repository: str | None = None
    """Its name on the Hub, if the folder is a snapshot from there."""
    pad_token: str | None = None
    trust_remote_code: bool = False
    fix_mistral_regex: bool = False


@dataclass(frozen=True)
class TokenizerSpec(SentOnce):
    info: TokenizerInfo
    files: dict[str, bytes]
    """What `save_pretrained` writes, by name within a prepared dataset."""
    backend: bytes | None
    """The pipeline that AutoTokenizer built, as JSON. None if only Python code gives its ids."""
    lacking_bytes: str
    """`Pipeline.lacking_bytes`, which is kept here because it takes parsing the whole vocabulary."""
    token_sizes: bytes
    """`TokenTable.sizes`, kept here for the same reason. It is empty if there is no table."""
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]
    added_tokens: dict[str, int]
    control_tokens: dict[str, int]
    """The added tokens that are special."""
    prefix: list[int]
    suffix: list[int]
    """The ids that the tokenizer puts before and after a text by itself."""
    new_pad_id: int | None
    """The id of a pad token that the original tokenizer doesn't have."""
    always_escapes: bool
    """Whether it encodes every control token as text: its `split_special_tokens`."""
    cleans_up_spaces: bool
    trust_remote_code: bool
    sanitizes: bool
    """Its `sanitize_control_tokens`: whether a control token that a message quotes is encoded as text."""
    chat_control_tokens: list[str] | None
    """The other added tokens that it sanitizes, if it lists them."""
    has_wrong_regex: bool
    """Whether transformers warns that it splits text otherwise than Mistral's own tokenizer."""

    @property
    def markers(self) -> dict[str, int]:
        """The tokens that give a chat its structure: special ones, those of the template, and any `<|x|>`.

        Qwen's `<tool_call>` is not special, and is one. Gemma's `<table>` is an added token, and is none.
        """
        others = self.chat_control_tokens if self.sanitizes else None
        if others is None:
            templates = "\n".join(self.chat_templates.values())
            others = [
                token
                for token in self.added_tokens
                if re.fullmatch(r"\W.*\w.*\W", token)
                and (token in templates or (token.startswith("<|") and not self.sanitizes))
            ]
        tokens = self.control_tokens | {
            token: self.added_tokens[token] for token in others if token in self.added_tokens
        }
        return {token: number for token, number in tokens.items() if token.strip()}

    def is_formatted(self, text: str) -> bool:
        """Whether a text starts or ends with a control token, as one does that a template has printed."""
        unknown = self.special_tokens.get("unk_token")
        only_unknown = list(self.special_tokens.values()).count(unknown or "") == 1
        tokens = tuple(t for t in self.control_tokens if t.strip() and not (t == unknown and only_unknown))
        return text.lstrip().startswith(tokens) or text.rstrip().endswith(tokens)

    @property
    def pad_note(self) -> str | None:
        """What to tell the user if a pad token was added."""
        if self.new_pad_id is None:
            return None
        return (
            f"added {self.special_tokens['pad_token']} as the pad token, id {self.new_pad_id}. The *_token "
            f"columns and the saved tokenizer pad with it, so a model that uses either needs an embedding "
            f"for it. A Reader pads its batches with id {self.info.pad_id}"
        )

    def with_template(self, template: str) -> "TokenizerSpec":
        """A copy with this chat template, or with none if it is empty."""
        files = self.files
        if template:
            files = {name: data for name, data in files.items() if not name.startswith(_TEMPLATE_FILES)}
            files[_TEMPLATE_FILES[0]] = template.encode()
        info = replace(self.info, identity=digest([self.info.identity, template])[:32])
        return replace(self, info=info, files=files, chat_templates={"default": template} if template else {})


def template_in(text: str) -> str:
    """The chat template in a chat_template.json or tokenizer_config.json. Other text is the template."""
    with suppress(ValueError, TypeError, KeyError):
        template = json.loads(text)["chat_template"]
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
        if isinstance(template, str):
            return template
    return text
