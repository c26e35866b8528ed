"""Asks transformers what a tokenizer means. This import takes seconds, so its answers are cached."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mixprep.dataset.manifest import TokenizerInfo
from mixprep.encoding.pipeline import Pipeline, without_unused_merges
from mixprep.encoding.probes import probes
from mixprep.encoding.spec import TokenizerRequest, TokenizerSpec, template_in
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.records import digest
from mixprep.storage.folder import Folder

_STEPS = ("normalizer", "pre_tokenizer", "model")


def auto_tokenizer(request: TokenizerRequest) -> Any:
    """What AutoTokenizer loads, with its Jinja template and a `tokenizers` pipeline where it has them."""
    folder, trusted = Path(request.folder), request.trust_remote_code
    settings: dict[str, Any] = {"trust_remote_code": trusted}
    place: str | Path = folder
    if request.repository and (folder / "config.json").exists():
        # transformers picks the class of some tokenizers by the name that it loads their config.json under.
        place = request.repository
        settings |= {"revision": folder.name, "local_files_only": not trusted}
    if request.fix_mistral_regex:
        settings["fix_mistral_regex"] = True
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, **settings)
    except Exception as error:
        raise _cannot_load(request, error) from error
    if type(tokenizer).__name__ == "MistralCommonBackend":
        tokenizer = _from_tekken(tokenizer, request)
    if not tokenizer.chat_template and (folder / "chat_template.json").is_file():
        # Models with a processor keep their template there, and AutoTokenizer doesn't look.
        tokenizer.chat_template = template_in((folder / "chat_template.json").read_text(encoding="utf-8"))
    return tokenizer


def _cannot_load(request: TokenizerRequest, error: Exception) -> OptionError:
    name, folder = request.name, Path(request.folder)
    if "trust_remote_code" in str(error):
        return OptionError(
            f"tokenizer {name} comes with code of its own. If you trust it, add ",
            Option("trust_remote_code"),
            ".",
        )
    models = [path for pattern in ("*.model", "*.model.v*", "*.spm") for path in folder.glob(pattern)]
    # tiktoken's files have such names too, but are text. SentencePiece's start with this byte.
    is_sentencepiece = any(path.read_bytes().startswith(b"\n") for path in models)
    has_packages = find_spec("sentencepiece") and find_spec("google") and find_spec("google.protobuf")
    if is_sentencepiece and not has_packages and not (folder / "tokenizer.json").exists():
        return OptionError(
            f"tokenizer {name} has only a SentencePiece model, which transformers reads with two more "
            "packages. Run `pip install sentencepiece protobuf`."
        )
    return OptionError(f"transformers can't load the tokenizer {name}: {error}")


def _from_tekken(original: Any, request: TokenizerRequest) -> Any:
    """A pipeline in place of mistral-common, to which AutoTokenizer hands a tekken.json if it can."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(str(Path(request.folder, "tekken.json")))
    if original.encode("a")[0] == converted.bos_token_id:
        converted.add_bos_token = True
    if any(converted.encode(text) != original.encode(text) for text in probes([])):
        raise OptionError(
            f"transformers' conversion of the tekken.json of {request.name} gives other ids than "
            "mistral-common. Give a folder that holds its tokenizer.json and no tekken.json."
        )
    return converted


def restore(spec: TokenizerSpec) -> Any:
    """The transformers tokenizer that `spec` describes."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in spec.files.items():
            Folder.at(scratch).write(name, [data])
        folder = str(Path(scratch, "tokenizer"))
        return auto_tokenizer(
            TokenizerRequest(spec.info.name, folder, trust_remote_code=spec.trust_remote_code)
        )


def describe(request: TokenizerRequest) -> TokenizerSpec:
    tokenizer, name, pad_token = auto_tokenizer(request), request.name, request.pad_token
    original, pad_id, eos_id = tokenizer.get_vocab(), tokenizer.pad_token_id, tokenizer.eos_token_id
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or len(original) <= len(
        tokenizer.all_special_ids
    ):
        raise OptionError(f"the tokenizer {name} has no vocabulary. Give a folder with its tokenizer.json.")
    vocabulary = _vocabulary_hash(tokenizer, original)
    if pad_token:
        tokenizer.add_special_tokens({"pad_token": pad_token})
    added = tokenizer.added_tokens_decoder
    pipeline, backend = _pipeline(tokenizer, probes(token.content for token in added.values()))
    files = _saved_files(tokenizer)
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else dict(templates)
    special = {role: text for role, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    prefix, suffix = _affixes(tokenizer)
    escapes, cleans = bool(tokenizer.split_special_tokens), _cleans_up_spaces(tokenizer)
    pipeline = pipeline or {file: data.hex() for file, data in files.items()}
    sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
    listed = getattr(tokenizer, "chat_control_tokens", None)
    decisive = [pipeline, special, templates, prefix, suffix, escapes, cleans]
    if sanitizes:
        decisive.append(listed)
    # transformers sets this as it warns.
    has_wrong_regex = (
        getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None) is False
    )
    info = TokenizerInfo(
        name=name,
        identity=digest(decisive)[:32],
        vocabulary=vocabulary,
        size=max(tokenizer.get_vocab().values()) + 1,
        pad_id=next(found for found in (pad_id, eos_id, 0) if found is not None),
        eos_id=eos_id,
        bos_id=tokenizer.bos_token_id,
        pipeline=digest([[pipeline.get(step) for step in _STEPS], prefix, suffix, escapes, eos_id])[:32],
    )
    parsed = Pipeline(backend) if backend else None
    return TokenizerSpec(
        info=info,
        files=files,
        backend=backend,
        lacking_bytes=parsed.lacking_bytes if parsed else "",
        token_sizes=parsed.table.sizes.tobytes() if parsed and parsed.table else b"",
        chat_templates=templates,
        special_tokens=special,
        added_tokens={token.content: number for number, token in sorted(added.items())},
        control_tokens={token.content: number for number, token in sorted(added.items()) if token.special},
        prefix=prefix,
        suffix=suffix,
        new_pad_id=tokenizer.pad_token_id if pad_token and pad_token not in original else None,
        always_escapes=escapes,
        cleans_up_spaces=cleans,
        trust_remote_code=request.trust_remote_code,
        sanitizes=sanitizes,
        chat_control_tokens=None if listed is None else list(listed),
        has_wrong_regex=has_wrong_regex,
    )


def _vocabulary_hash(tokenizer: Any, vocabulary: dict[str, int]) -> str:
    """Leaves out a last token that only pads: it is how an added pad token looks once saved."""
    pad = tokenizer.pad_token
    only_pads = list(tokenizer.special_tokens_map.values()).count(pad) == 1
    if only_pads and vocabulary.get(pad) == max(vocabulary.values()):
        vocabulary = {token: number for token, number in vocabulary.items() if token != pad}
    return digest(vocabulary)[:32]


def _pipeline(tokenizer: Any, texts: list[str]) -> tuple[dict[str, Any], bytes] | tuple[None, None]:
    """The pipeline as transformers built it, and as the encoders load it, if that gives the same ids."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None, None
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    serialised = tokenizer.backend_tokenizer.to_str().encode()
    pipeline = json.loads(serialised)
    if pipeline["model"].get("dropout"):
        raise OptionError("the tokenizer has BPE dropout, so its ids are random. Set its dropout to null.")
    if Pipeline(serialised).is_plain_bpe:
        serialised = msgspec.json.encode(pipeline | {"model": without_unused_merges(pipeline["model"])})
    alone = Tokenizer.from_buffer(serialised)
    alone.encode_special_tokens = bool(tokenizer.split_special_tokens)
    if any(alone.encode(text).ids != tokenizer(text)["input_ids"] for text in texts):
        return None, None
    return pipeline, serialised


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
