"""Asks transformers what a tokenizer means. This import takes seconds, so its answers are cached."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mixprep.dataset.manifest import TokenizerInfo
from mixprep.encoding.probes import probes
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.hashing import digest
from mixprep.storage.folder import Folder

_STEPS = ("normalizer", "pre_tokenizer", "model")


def auto_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise OptionError(
                f"tokenizer {name} comes with code of its own. If you trust it, add --trust-remote-code."
            ) from error
        raise OptionError(f"transformers can't load the tokenizer {name}: {error}") from error


def restore(spec: TokenizerSpec) -> Any:
    """The transformers tokenizer that `spec` describes."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in spec.files.items():
            Folder.at(scratch).write(name, [data])
        return auto_tokenizer(Path(scratch, "tokenizer"), spec.info.name, spec.trust_remote_code)


def describe(folder: Path, name: str, pad_token: str | None, trust_remote_code: bool) -> TokenizerSpec:
    tokenizer = auto_tokenizer(folder, name, trust_remote_code)
    original, pad_id, eos_id = tokenizer.get_vocab(), tokenizer.pad_token_id, tokenizer.eos_token_id
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or len(original) <= len(
        tokenizer.all_special_ids
    ):
        raise OptionError(f"the tokenizer {name} has no vocabulary. Give a folder with its tokenizer.json.")
    vocabulary = _vocabulary_hash(tokenizer, original)
    if pad_token:
        tokenizer.add_special_tokens({"pad_token": pad_token})
    added = tokenizer.added_tokens_decoder
    backend = _backend(tokenizer, probes(token.content for token in added.values()))
    files = _saved_files(tokenizer)
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else dict(templates)
    special = {role: text for role, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    prefix, suffix = _affixes(tokenizer)
    escapes, cleans = bool(tokenizer.split_special_tokens), _cleans_up_spaces(tokenizer)
    pipeline = json.loads(backend) if backend else {file: data.hex() for file, data in files.items()}
    info = TokenizerInfo(
        name=name,
        identity=digest([pipeline, special, templates, prefix, suffix, escapes, cleans])[:32],
        vocabulary=vocabulary,
        size=max(tokenizer.get_vocab().values()) + 1,
        pad_id=next(found for found in (pad_id, eos_id, 0) if found is not None),
        eos_id=eos_id,
        bos_id=tokenizer.bos_token_id,
        pipeline=digest([[pipeline.get(step) for step in _STEPS], prefix, suffix, escapes, eos_id])[:32],
    )
    return TokenizerSpec(
        info=info,
        files=files,
        backend=backend,
        chat_templates=templates,
        special_tokens=special,
        added_tokens={token.content: number for number, token in sorted(added.items())},
        control_tokens={token.content: number for number, token in sorted(added.items()) if token.special},
        prefix=prefix,
        suffix=suffix,
        new_pad_id=tokenizer.pad_token_id if pad_token and pad_token not in original else None,
        always_escapes=escapes,
        cleans_up_spaces=cleans,
        trust_remote_code=trust_remote_code,
    )


def _vocabulary_hash(tokenizer: Any, vocabulary: dict[str, int]) -> str:
    """Leaves out a last token that only pads: it is how an added pad token looks once saved."""
    pad = tokenizer.pad_token
    only_pads = list(tokenizer.special_tokens_map.values()).count(pad) == 1
    if only_pads and vocabulary.get(pad) == max(vocabulary.values()):
        vocabulary = {token: number for token, number in vocabulary.items() if token != pad}
    return digest(vocabulary)[:32]


def _backend(tokenizer: Any, texts: list[str]) -> str | None:
    """The serialised pipeline, if it gives the tokenizer's ids by itself."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    serialised: str = tokenizer.backend_tokenizer.to_str()
    if json.loads(serialised)["model"].get("dropout"):
        raise OptionError("the tokenizer has BPE dropout, so its ids are random. Set its dropout to null.")
    alone = Tokenizer.from_str(serialised)
    alone.encode_special_tokens = bool(tokenizer.split_special_tokens)
    return (
        serialised if all(alone.encode(text).ids == tokenizer(text)["input_ids"] for text in texts) else None
    )


def _affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    bare, full = (tokenizer("a b", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next(at for at in range(len(full)) if full[at : at + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


def _cleans_up_spaces(tokenizer: Any) -> bool:
    ids = tokenizer("a , b .", add_special_tokens=False)["input_ids"]
    return bool(tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _saved_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch, "tokenizer"))
        return {name: Path(scratch, name).read_bytes() for name in sorted(Folder.at(scratch).sizes())}
