"""A tokenizer as plain data, which any worker can load without transformers."""

from dataclasses import dataclass, replace

from mixprep.dataset.manifest import TokenizerInfo
from mixprep.hashing import digest

_TEMPLATE_FILES = ("tokenizer/chat_template.jinja", "tokenizer/additional_chat_templates/")


@dataclass(frozen=True)
class TokenizerSpec:
    info: TokenizerInfo
    files: dict[str, bytes]
    """What `save_pretrained` writes, by name within a prepared dataset."""
    backend: str | None
    """The pipeline that AutoTokenizer built, serialised. None if only Python code gives its ids."""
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
    cleans_up_spaces: bool
    trust_remote_code: bool

    def with_template(self, template: str) -> "TokenizerSpec":
        """A copy with this chat template, or with none if it is empty."""
        files = self.files
        if template:
            files = {name: data for name, data in files.items() if not name.startswith(_TEMPLATE_FILES)}
            files[_TEMPLATE_FILES[0]] = template.encode()
        info = replace(self.info, identity=digest([self.info.identity, template])[:32])
        return replace(self, info=info, files=files, chat_templates={"default": template} if template else {})
