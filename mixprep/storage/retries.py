"""Trying a request again, whether it goes to an object store or to the Hub."""

import time
from collections.abc import Callable
from typing import TypeVar

from mixprep.errors import MixprepError
from mixprep.progress import log

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 15)
"""Seconds between the attempts at one request, on top of the quick retries of the store's own client."""
ATTEMPTS = len(WAITS) + 1

_LONGEST_WAIT = 300


class StoreError(MixprepError):
    """A request failed, and may work the next time."""

    retry_after: int | None = None
    """The seconds that the server has asked to wait."""


def with_retries(request: Callable[[], T]) -> T:
    """`request()`, which must be safe to repeat. It is tried again for as long as it raises a StoreError."""
    for usual in WAITS:
        try:
            return request()
        except StoreError as error:
            wait = usual if error.retry_after is None else min(error.retry_after, _LONGEST_WAIT)
            log.info(f"{error} Trying again in {wait} s.")
            time.sleep(wait)
    return request()
