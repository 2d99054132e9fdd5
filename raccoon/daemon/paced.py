"""Keeping a task that is asked for often to a share of its thread's time."""

import time
from collections.abc import Callable

from raccoon.daemon.worker import Worker

# Too short for anyone to notice, and long enough for a burst of requests to be served by one run.
_LEAST_REST_SECONDS = 0.01


class Paced:
    """Runs a task once for any number of requests, and rests after it for a multiple of the time that it took."""

    def __init__(self, worker: Worker, task: Callable[[], None], rest_factor: float, delay_seconds: float) -> None:
        self._worker, self._task, self._rest_factor, self._delay_seconds = worker, task, rest_factor, delay_seconds
        self._is_due = False
        self._rested_at = 0.0

    def request(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._worker.later(max(self._delay_seconds, self._rested_at - time.monotonic()), self._run)

    def _run(self) -> None:
        # Cleared first, so that a request that this run comes too early for calls for another.
        self._is_due, began = False, time.thread_time()
        try:
            self._task()
        finally:
            rest = (time.thread_time() - began) * self._rest_factor
            self._rested_at = time.monotonic() + max(rest, _LEAST_REST_SECONDS)
