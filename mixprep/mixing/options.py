"""The options of `mix` that are no keys of the config."""

from dataclasses import dataclass

from mixprep.checks import check_lists, check_positive, paths_to_text
from mixprep.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class MixOptions:
    """What `mix` takes besides the config."""

    dry_run: bool = False
    """Print the plan, and whether --out is up to date. Raw sources are still tokenized, into the cache."""
    set: tuple[str, ...] = ()
    """KEY=VALUE for each key of the config to change, such as seed=1 or sources.web.weight=0.4."""
    tokenizer: str | None = None
    """The tokenizer for raw sources, in place of the config's."""
    task: str | None = None
    """The task to mix, if a HeteroFusion config has several."""
    print_config: bool = False
    """Print the config in mixprep's own form, and read no data."""
    cache_dir: str | None = None
    """Where raw sources are kept once tokenized: a folder or a URL. Default: `sources` in mixprep's cache."""
    run_code: bool = False
    """Run the functions that the config names with `map`."""
    trust_remote_code: bool = False
    """Run the code that comes with the tokenizer."""
    max_config_values: int = 1_000_000
    """The most values in a config, with its YAML aliases expanded."""
    max_config_depth: int = 32
    """How deep a config's lists and mappings may nest."""

    def __post_init__(self) -> None:
        paths_to_text(self)
        check_lists(self, "set")
        check_positive(self, "max_config_values", "max_config_depth")
        if self.max_config_depth > 200:
            raise OptionError(f"max_config_depth is {self.max_config_depth}. Give 200 or less.")
