"""Keeping Maui's reservations in step with those that are wanted. Belongs to the wiki thread; commands run beside it.

Nothing is stored. A reservation's name tells its job and its terms, so after a restart of either side Maui's own list
shows what is missing and what is left over.
"""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.maui.commands import Commands, Reservation
from raccoon.model.errors import Fault, RaccoonError

_RECHECK_SECONDS = 10
_RETRY_SECONDS = 1
_SILENCE_SECONDS = 5  # between polls, after which Maui may have been restarted
# Maui serves its clients once a second, but all that are waiting.
_COMMANDS_AT_ONCE = 8
log = logging.getLogger(__name__)


class _Outcome(NamedTuple):
    existing: frozenset[str]
    error: RaccoonError | None = None


def _plain(name: str) -> str:
    return name.rpartition(".")[0]


def _bring_in_step(commands: Commands, wanted: Sequence[Reservation], known: frozenset[str], look: bool) -> _Outcome:
    existing = set(known)
    try:
        with ThreadPoolExecutor(_COMMANDS_AT_ONCE, "setres") as pool:
            if look:
                rights, listed = pool.submit(commands.require_rights), pool.submit(commands.reservations)
                rights.result()
                existing = listed.result()
            missing = [one for one in wanted if one.name not in map(_plain, existing)]
            made = [pool.submit(commands.reserve, one) for one in missing]
            existing.update(future.result() for future in made if future.exception() is None)
            # Only now, so that a reservation that moves leaves no gap.
            unwanted = [name for name in existing if _plain(name) not in (one.name for one in wanted)]
            list(pool.map(commands.release, unwanted))
            existing.difference_update(unwanted)
            for future in made:
                future.result()
    except RaccoonError as error:
        return _Outcome(frozenset(existing), error)
    return _Outcome(frozenset(existing))


class Reserver:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._thread = ThreadPoolExecutor(1, "setres")
        self.existing: frozenset[str] = frozenset()
        self._error: RaccoonError | None = None
        self._logged = ""
        self._busy = False
        self._looked_at = self._polled_at = -math.inf
        core.on_reload.append(self._look_again)
        core.wiki.post(self.want, ())

    @property
    def obstacle(self) -> str:
        """Why no reservation can be made, as far as is known."""
        if not self._core.settings.wiki.maui_prefix:
            return "wiki.maui_prefix does not say where Maui's commands are"
        return str(self._error) if self._error and self._error.code is Fault.FORBIDDEN else ""

    def has(self, reservation: Reservation) -> bool:
        return reservation.name in map(_plain, self.existing)

    def _look_again(self) -> None:
        self._looked_at = -math.inf

    def want(self, wanted: Sequence[Reservation]) -> None:
        """Call at each poll, with all that should exist."""
        now, settings = time.monotonic(), self._core.settings.wiki
        if now - self._polled_at > _SILENCE_SECONDS:
            self._look_again()
        self._polled_at = now
        if self._busy or not settings.maui_prefix:
            return
        pause = _RETRY_SECONDS if self._error and not self.obstacle else _RECHECK_SECONDS
        is_in_use = bool(wanted or self.existing or self._error)
        look = self._looked_at == -math.inf or (is_in_use and now - self._looked_at > pause)
        differs = {one.name for one in wanted} != set(map(_plain, self.existing))
        if look or (differs and self._error is None):
            self._busy, self._looked_at = True, now if look else self._looked_at
            future = self._thread.submit(_bring_in_step, Commands(settings), wanted, self.existing, look)
            future.add_done_callback(lambda done: self._core.wiki.post(self._take, done, bool(wanted)))

    def _take(self, done: Future[_Outcome], any_wanted: bool) -> None:
        self._busy = False
        self.existing, error = done.result()
        if error and (any_wanted or error.code is Fault.FORBIDDEN) and str(error) != self._logged:
            self._logged = str(error)
            log.warning("cannot make reservations in Maui: %s", error)
        self._error = error
