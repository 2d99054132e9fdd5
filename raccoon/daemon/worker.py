"""A named thread that runs what is posted to it, in order. Only frozen values may cross to or from one."""

import functools
import heapq
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from raccoon.model.errors import Fault, RaccoonError
from raccoon.store import database
from raccoon.system.processes import set_name

P = ParamSpec("P")
T = TypeVar("T")

STORAGE_RETRY_SECONDS = 1.0
log = logging.getLogger(__name__)


class Timer:
    def __init__(self, task: Callable[[], object]) -> None:
        self.task: Callable[[], object] | None = task

    def cancel(self) -> None:
        self.task = None


class Worker:
    def __init__(self, name: str) -> None:
        self.name = name
        self.thread = threading.Thread(target=self._loop, name=name, daemon=True)
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._busy_since: float | None = None
        self._storage_logged_at = -float("inf")

    def post(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """From any thread. A task that the disk refuses has changed nothing, and is tried again until it passes."""
        self._tasks.put(functools.partial(function, *args, **kwargs))

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """From any thread. The future takes the result or the exception, and runs its callbacks on this thread."""
        future: Future[T] = Future()

        def task() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        self._tasks.put(task)
        return future

    def later(self, seconds: float, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> Timer:
        """From any thread: post after a delay on the monotonic clock."""
        timer = Timer(functools.partial(function, *args, **kwargs))
        self.post(heapq.heappush, self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def now(self) -> float:
        """Read the clock that `later` goes by."""
        return time.monotonic()

    def every(self, seconds: float, function: Callable[[], object]) -> None:
        """Run now, and again after each pause."""

        def tick() -> None:
            self.later(seconds, tick)
            self._run(function, retry=False)

        self.post(tick)

    def stop(self, wait_seconds: float) -> None:
        self._tasks.put(None)
        self.thread.join(wait_seconds)

    @property
    def busy_seconds(self) -> float:
        """How long the task in hand has taken."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _loop(self) -> None:
        set_name(self.name)
        while True:
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                if due := heapq.heappop(self._timers)[2].task:
                    self._run(due)
            try:
                task = self._tasks.get(timeout=max(0, self._timers[0][0] - time.monotonic()) if self._timers else None)
            except queue.Empty:
                continue
            if task is None:
                return
            self._run(task)

    def _run(self, task: Callable[[], object], retry: bool = True) -> None:
        self._busy_since = now = time.monotonic()
        try:
            task()
        except Exception as error:
            if database.is_damage(error):
                self._log_storage_fault(now, f"a task failed: {database.DAMAGED}")
                return
            if not (isinstance(error, RaccoonError) and error.code is Fault.STORAGE):
                # Memory changes only after a commit, so one bad task need not cost every user the service.
                log.exception("a task failed")
                return
            self._log_storage_fault(now, f"{error}; trying again until it works")
            if retry:
                self.later(STORAGE_RETRY_SECONDS, task)
        finally:
            self._busy_since = None

    def _log_storage_fault(self, now: float, message: str) -> None:
        if now - self._storage_logged_at > 60:
            self._storage_logged_at = now
            log.error("%s", message)
