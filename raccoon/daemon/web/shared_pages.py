"""One rendering for all who ask for the same page at about the same time, within a budget of CPU time."""

import logging
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from raccoon.config.schema import Settings
from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.daemon.web.observer import Observer
from raccoon.daemon.web.reply import Reply, plain
from raccoon.web.query import Query

MAX_WAITING_PAGES = 32
MAX_KEPT_PAGES = 64
CPU_SHARE = 0.2
_BURST_SECONDS = 1.0  # of CPU time, which may be spent at once after a rest
_LONGEST_KEPT_SECONDS = 4
log = logging.getLogger(__name__)


class SharedPages:
    """Belongs to the reactor, except for `_render`."""

    def __init__(self, core: Core, health: Health, observer: Observer) -> None:
        self._core, self._health, self._observer = core, health, observer
        self._kept: dict[Query, Reply] = {}
        self._waiting: dict[Query, list[Callable[[Reply], None]]] = {}
        self._rested_at = 0.0
        core.on_reload.append(lambda: core.reactor.callFromThread(self._kept.clear))

    def ask(self, query: Query, answer: Callable[[Reply], None]) -> None:
        if reply := self._kept.get(query):
            answer(reply)
        elif query in self._waiting:
            self._waiting[query].append(answer)
        # There are only a few pages without parameters, so a flood of searches need not shut them out.
        elif len(self._waiting) >= MAX_WAITING_PAGES and query != Query(query.view):
            message = f"the limit of {MAX_WAITING_PAGES} different pages being drawn at once is reached; try again"
            answer(plain(HTTPStatus.SERVICE_UNAVAILABLE, message))
        else:
            self._waiting[query] = [answer]
            self._core.web.post(self._render, query, self._health.report())

    def _render(self, query: Query, health: Mapping[str, Any]) -> None:
        time.sleep(max(0, self._rested_at - time.monotonic() - _BURST_SECONDS / CPU_SHARE))
        began, settings = time.thread_time(), self._core.settings
        try:
            from raccoon.daemon.web.renderer import render  # its libraries would slow every start

            reply = render(self._observer.snapshot(health, query.view), query, self._core)
        except Exception:
            log.exception("cannot draw the page %s", query.link())
            reply = plain(HTTPStatus.INTERNAL_SERVER_ERROR, "the page could not be drawn; the daemon's log says why")
        self._rested_at = max(self._rested_at, time.monotonic()) + (time.thread_time() - began) / CPU_SHARE
        self._core.reactor.callFromThread(self._deliver, query, reply, settings)

    def _deliver(self, query: Query, reply: Reply, settings: Settings) -> None:
        core = self._core
        if len(self._kept) < MAX_KEPT_PAGES and settings is core.settings:
            self._kept[query] = reply
            # Less than the time between updates, so that a lone reader never gets the same page twice.
            seconds = min(_LONGEST_KEPT_SECONDS, 0.8 * core.settings.web.refresh)
            core.reactor.callLater(seconds, self._kept.pop, query, None)
        for answer in self._waiting.pop(query):
            answer(reply)
