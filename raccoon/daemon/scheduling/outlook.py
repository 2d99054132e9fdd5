"""The forecast for the status page. It decides nothing, so it is made only when somebody looks."""

import contextlib
import math
import time
from collections.abc import Callable

from raccoon.daemon.worker import Worker
from raccoon.sched import forecast
from raccoon.sched.scheduler import Scheduler

_REST_FACTOR = 200  # a forecast holds up every submission, so a large cluster's is made rarely
_LONGEST_SECONDS = 30
_WAIT_SECONDS = 0.5


class Outlook:
    def __init__(self, wiki: Worker, scheduler: Callable[[], Scheduler]) -> None:
        self._wiki, self._scheduler = wiki, scheduler
        self._plan = forecast.Plan()
        self._rested_at = self._stale_at = 0.0

    def outdate(self) -> None:
        self._stale_at = 0.0

    def plan(self) -> forecast.Plan:
        """For the web thread. While the wiki thread is busy or hung, it gets the last one."""
        if time.monotonic() >= max(self._stale_at, self._rested_at):
            self._rested_at = math.inf
            with contextlib.suppress(TimeoutError):
                self._wiki.call(self._make).result(_WAIT_SECONDS)
        return self._plan

    def _make(self) -> None:
        began, now = time.thread_time(), time.time()
        try:
            self._plan = forecast.forecast(self._scheduler().snapshot(now, forecast.DEPTH), now)
            self._stale_at = time.monotonic() + _LONGEST_SECONDS
        finally:
            self._rested_at = time.monotonic() + min(_LONGEST_SECONDS, (time.thread_time() - began) * _REST_FACTOR)
