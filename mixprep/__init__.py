"""Prepare language-model training data once, and stream it into training.

The public API is the names below, `mixprep.weighting` and `mixprep.torch`. Other modules may change.
"""

from importlib import import_module
from typing import Any

from mixprep.version import __version__ as __version__

# Imported on first use, so that a training run doesn't pay for the commands.
_HOMES = {
    "MixprepError": "errors",
    "DataError": "errors",
    "OptionError": "errors",
    "RunOptions": "running.options",
    "TokenizeOptions": "tokenizing.options",
    "tokenize": "tokenizing.run",
    "MixOptions": "mixing.options",
    "mix": "mixing.run",
    "IndexOptions": "indexing.options",
    "index": "indexing.run",
    "inspect": "inspecting.run",
    "visualize": "report.run",
    "ExportOptions": "exporting.options",
    "PushOptions": "publishing.options",
    "export": "exporting.run",
    "push": "publishing.push",
    "pull": "hub.pull",
    "init": "starter.run",
    "verify": "verifying.run",
    "Reader": "reading.reader",
    "OnlineReader": "online.reader",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mixprep' has no attribute {name!r}")
    return getattr(import_module(f"mixprep.{_HOMES[name]}"), name)
