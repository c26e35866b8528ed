"""What the integration tests need. They skip without it, except in CI, where that is a failure."""

import importlib
import os

import pytest


def missing(what, fix=".ci/run installs it"):
    if os.environ.get("MIXPREP_TEST_ALL"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}; {fix}", allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return missing(module)
