"""The chat templates that come with TRL."""

from importlib.util import find_spec
from pathlib import Path

from tests.needs import missing

# Found without importing TRL, which imports torch.
_TRL = find_spec("trl") or missing("trl")
SOURCES = {path.stem: path.read_text() for path in Path(_TRL.origin).parent.glob("chat_templates/*.jinja")}
STOCK = sorted(name for name in SOURCES if not name.endswith("_training"))
