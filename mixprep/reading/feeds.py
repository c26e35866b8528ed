"""The older names of core.py."""

from typing import Any

from mixprep.reading.core import planner_of
from mixprep.reading.online.reader import OnlineReader
from mixprep.reading.reader import Reader

AnyReader = Reader | OnlineReader
check_reader = planner_of


def feed_of(reader: AnyReader) -> Any:
    planner: Any = planner_of(reader)
    planner.hand_over = planner.mark_read
    return planner
