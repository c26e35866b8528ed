"""Prepare language-model training data once, and stream it into training.

The public API is the names below, `mixprep.weighting` and `mixprep.torch`. Other modules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mixprep.version import __version__ as __version__

if TYPE_CHECKING:
    from mixprep.cli.starter import init as init
    from mixprep.dataset.index_options import IndexOptions as IndexOptions
    from mixprep.errors import DataError as DataError
    from mixprep.errors import MixprepError as MixprepError
    from mixprep.errors import OptionError as OptionError
    from mixprep.exporting.options import ExportOptions as ExportOptions
    from mixprep.exporting.run import export as export
    from mixprep.indexing.run import index as index
    from mixprep.inputs.options import ReadOptions as ReadOptions
    from mixprep.inspecting.diff import diff as diff
    from mixprep.inspecting.run import inspect as inspect
    from mixprep.inspecting.search import table as table
    from mixprep.inspecting.verify import verify as verify
    from mixprep.mixing.options import MixOptions as MixOptions
    from mixprep.mixing.run import mix as mix
    from mixprep.plots.run import visualize as visualize
    from mixprep.publishing.options import PushOptions as PushOptions
    from mixprep.publishing.push import push as push
    from mixprep.reading.online.reader import OnlineReader as OnlineReader
    from mixprep.reading.reader import Reader as Reader
    from mixprep.remote.pull import pull as pull
    from mixprep.running.options import RunOptions as RunOptions
    from mixprep.sweeping.fit import fit as fit
    from mixprep.sweeping.options import FitOptions as FitOptions
    from mixprep.sweeping.options import SweepOptions as SweepOptions
    from mixprep.sweeping.sweep import sweep as sweep
    from mixprep.tokenizing.options import TokenizeOptions as TokenizeOptions
    from mixprep.tokenizing.run import tokenize as tokenize

# Imported on first use, so that a training run doesn't pay for the commands.
_HOMES = {
    "MixprepError": "errors",
    "DataError": "errors",
    "OptionError": "errors",
    "RunOptions": "running.options",
    "ReadOptions": "inputs.options",
    "TokenizeOptions": "tokenizing.options",
    "tokenize": "tokenizing.run",
    "MixOptions": "mixing.options",
    "mix": "mixing.run",
    "SweepOptions": "sweeping.options",
    "sweep": "sweeping.sweep",
    "FitOptions": "sweeping.options",
    "fit": "sweeping.fit",
    "IndexOptions": "dataset.index_options",
    "index": "indexing.run",
    "inspect": "inspecting.run",
    "diff": "inspecting.diff",
    "table": "inspecting.search",
    "visualize": "plots.run",
    "ExportOptions": "exporting.options",
    "PushOptions": "publishing.options",
    "export": "exporting.run",
    "push": "publishing.push",
    "pull": "remote.pull",
    "init": "cli.starter",
    "verify": "inspecting.verify",
    "Reader": "reading.reader",
    "OnlineReader": "reading.online.reader",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mixprep' has no attribute {name!r}")
    return getattr(import_module(f"mixprep.{_HOMES[name]}"), name)
