"""Noticing that the machine's clock was set, or that the machine slept."""

import time
from collections.abc import Callable

from raccoon.daemon.worker import Worker

# Anything less may be a slow thread, or the clock being slewed.
STEP_SECONDS = 10
_LOOK_SECONDS = 2


def on_step(worker: Worker, listener: Callable[[], None]) -> None:
    offset = time.time() - time.monotonic()

    def look() -> None:
        nonlocal offset
        earlier, offset = offset, time.time() - time.monotonic()
        if abs(offset - earlier) > STEP_SECONDS:
            listener()

    worker.every(_LOOK_SECONDS, look)
