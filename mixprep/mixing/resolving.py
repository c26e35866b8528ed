"""Finds every source, and refuses what can be refused before a row is tokenized."""

from collections.abc import Sequence

from mixprep.errors import DataError, OptionError
from mixprep.mixing.config import MixConfig
from mixprep.mixing.locating import locate
from mixprep.mixing.options import MixOptions
from mixprep.mixing.origins import Origin, Prepared, naming
from mixprep.mixing.places import tokenizer_at
from mixprep.progress import log
from mixprep.running.options import RunOptions
from mixprep.store.folder import Folder, cache_home, is_url
from mixprep.store.manifest import Kind, TokenizerInfo

_KINDS = {"raw": "raw rows", "pairs": "pairs", "sequences": "sequences"}


def resolve(config: MixConfig, base: str, options: MixOptions, run: RunOptions) -> list[Origin]:
    cache = Folder.at(options.cache_dir or cache_home() / "sources")
    located, origins = [], list[Origin]()
    for source in config.sources:
        # One that has a holdout is still read, so that the validation split doesn't depend on the amounts.
        if config.is_idle(source) and not source.holdout:
            log.info(f"source {source.name!r} is skipped, as its amount is 0")
            continue
        with naming(source.name):
            located.append((source, locate(source, base)))
    for source, found in located:
        with naming(source.name):
            if isinstance(found, Prepared):
                _check_tokenizer(found, base)
                origins.append(found)
            else:
                from mixprep.mixing.caching import plan_inputs

                origins.append(plan_inputs(source, found, base, cache, run))
    _check_alike(origins)
    if _nature(origins[0])[0] == "raw":
        _check_raw(config)
    return origins


def _nature(origin: Origin) -> tuple[Kind, TokenizerInfo | None]:
    if isinstance(origin, Prepared):
        return origin.dataset.manifest.kind, origin.dataset.manifest.tokenizer
    return origin.plan.kind, origin.plan.spec.info if origin.plan.spec else None


def _check_tokenizer(origin: Prepared, base: str) -> None:
    """A prepared source must fit the tokenizer that the config names."""
    options, own = origin.config.tokenize, _nature(origin)[1]
    if own and options.tokenizer:
        from mixprep.encoding.loading import load_tokenizer

        named = load_tokenizer(
            tokenizer_at(base, options.tokenizer), trust_remote_code=options.trust_remote_code
        )
        if named.info.vocabulary != own.vocabulary:
            raise DataError(
                f"it was tokenized with {own.name}, whose vocabulary differs from that of "
                f"{options.tokenizer}. Tokenize it again, or name its raw files."
            )


def _check_alike(origins: Sequence[Origin]) -> None:
    first, (kind, tokenizer) = origins[0].config.name, _nature(origins[0])
    for origin in origins[1:]:
        name, (other_kind, other) = origin.config.name, _nature(origin)
        if kind != other_kind:
            fix = "Add `tokenizer:` at the top." if "raw" in (kind, other_kind) else "Mix them apart."
            raise DataError(f"{first!r} holds {_KINDS[kind]} and {name!r} holds {_KINDS[other_kind]}. {fix}")
        if tokenizer and other and tokenizer.vocabulary != other.vocabulary:
            raise DataError(
                f"{first!r} and {name!r} have different vocabularies, those of {tokenizer.name} and "
                f"{other.name}. Tokenize both with one tokenizer."
            )


def _check_raw(config: MixConfig) -> None:
    """Refuses what needs tokens, for a mixture that has none."""
    needs = [f"unit: {config.unit}"] * (config.unit != "rows") + ["materialize: false"] * (
        not config.materialize
    )
    needs += ["index"] * (config.index is not None)
    for source in config.sources:
        needs += [
            f"{key} on {source.name!r}" for key in ("tokens", "trained_tokens") if key == source.amount[0]
        ]
        needs += ["min_trained_share"] * (source.expect.min_trained_share is not None)
    if needs:
        raise OptionError(f"{needs[0]} needs tokenized sources. Add `tokenizer:` at the top, or --tokenizer.")


def check_reachable(config: MixConfig, origins: Sequence[Origin], out: Folder) -> None:
    """An unmaterialized mixture in an object store can't point to one machine's disk."""
    for origin in origins if out.remote and not config.materialize else ():
        if not is_url(origin.home):
            fix = "Copy it there" if isinstance(origin, Prepared) else "Give a --cache-dir there"
            raise OptionError(
                f"{out} would point to source {origin.config.name!r} on this machine's disk. "
                f"{fix}, or set materialize: true."
            )
