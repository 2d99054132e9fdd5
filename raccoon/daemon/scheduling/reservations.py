"""Administrators' reservations of nodes, which reach both schedulers as closures."""

import itertools
import pwd
import time
from concurrent.futures import Future
from typing import Annotated, Any, Literal

from pydantic import Field

from raccoon.config.values import NodeNames, Word
from raccoon.daemon.api.fields import Name, Struct
from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.reservation import PERIOD_DAYS, Reservation
from raccoon.model.rules import Closure
from raccoon.model.text import printable, suggestion
from raccoon.model.units import MAX_DURATION_SECONDS
from raccoon.store import reservations as stored
from raccoon.store.database import transaction

MAX_RESERVATIONS = 200
_REFRESH_SECONDS = 3600
_Moment = Annotated[float, Field(gt=0, lt=2**35)]


class Terms(Struct):
    name: Word | None = None
    nodes: NodeNames
    start: _Moment
    seconds: Annotated[int, Field(gt=0, le=MAX_DURATION_SECONDS)]
    every: Literal["day", "week"] | None = None
    until: _Moment | None = None
    users: Annotated[tuple[Name, ...], Field(max_length=1000)] = ()
    projects: Annotated[tuple[Name, ...], Field(max_length=1000)] = ()
    reason: Name = ""


class Reservations:
    """The public methods run on the xmlrpc thread, and the rest on the wiki thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._by_name = stored.load(core.ledger.db)
        self._closures: list[Closure] = []
        self._listed_at: float | None = None
        core.rules.closures.append(self._closures_at)

    def reserve(self, caller: Caller, terms: Terms) -> Future[dict[str, Any]]:
        caller.require_admin("reserve nodes")
        for user in terms.users:
            try:
                pwd.getpwnam(user)
            except KeyError:
                raise RaccoonError(f"there is no user {user!r} on the master") from None
        return self._core.wiki.call(self._add, terms)

    def unreserve(self, caller: Caller, name: Name) -> Future[bool]:
        caller.require_admin("remove a reservation")
        return self._core.wiki.call(self._remove, name)

    def reservations(self, caller: Caller) -> Future[list[dict[str, Any]]]:
        return self._core.wiki.call(lambda: [self._describe(one) for one in self._current().values()])

    def _closures_at(self, now: float) -> list[Closure]:
        if self._listed_at is None or not 0 <= now - self._listed_at < _REFRESH_SECONDS:
            self._closures = [closure for one in self._by_name.values() for closure in one.closures(now)]
            self._listed_at = now
        return self._closures

    def _current(self) -> dict[str, Reservation]:
        now = time.time()
        return {name: one for name, one in self._by_name.items() if any(one.starts(now))}

    def _add(self, terms: Terms) -> dict[str, Any]:
        current = self._current()
        name = terms.name or next(f"r{number}" for number in itertools.count(1) if f"r{number}" not in current)
        wanted = self._checked(name, terms)
        # The answer to an earlier call may have been lost in a restart.
        for other in current.values():
            if other == wanted._replace(name=terms.name or other.name):
                return self._describe(other)
        if name in current:
            raise RaccoonError(f"there is already a reservation {name}; remove it first, or choose another name")
        if len(current) >= MAX_RESERVATIONS:
            raise RaccoonError(f"there are already {MAX_RESERVATIONS} reservations, the limit", Fault.OVER_LIMIT)
        self._replace(current | {name: wanted})
        return self._describe(wanted)

    def _checked(self, name: str, terms: Terms) -> Reservation:
        known = self._core.inventory.nodes
        nodes = tuple(known) if terms.nodes == ("all",) else terms.nodes
        if (unknown := next((node for node in nodes if node not in known), None)) is not None:
            raise RaccoonError(f"there is no node {unknown!r}{suggestion(unknown, known) or '; see `raccoon nodes`'}")
        projects = self._core.settings.projects
        if projects and (unknown := next((one for one in terms.projects if one not in projects), None)) is not None:
            hint = suggestion(unknown, projects) or "; `raccoon allocations` lists them"
            raise RaccoonError(f"there is no project {unknown!r}{hint}")
        if terms.every and terms.seconds >= PERIOD_DAYS[terms.every] * 86400:
            raise RaccoonError(f"a reservation that recurs every {terms.every} must be shorter than one")
        timing = terms.start, terms.seconds, terms.every or "", terms.until
        reservation = Reservation(name, nodes, *timing, terms.users, terms.projects, printable(terms.reason))
        if not any(reservation.starts(time.time())):
            raise RaccoonError("that reservation would already be over; give a later start or end")
        return reservation

    def _remove(self, name: str) -> bool:
        current = self._current()
        if current.pop(name, None) is None:
            hint = suggestion(name, current) or "; `raccoon reserve` lists them"
            raise RaccoonError(f"there is no reservation {name!r}{hint}", Fault.NOT_FOUND)
        self._replace(current)
        return True

    def _replace(self, by_name: dict[str, Reservation]) -> None:
        db = self._core.ledger.db
        with transaction(db):
            for name, _ in self._by_name.items() - by_name.items():
                stored.remove(db, name)
            for _, reservation in by_name.items() - self._by_name.items():
                stored.add(db, reservation)
        self._by_name, self._listed_at = by_name, None
        self._core.rules.changed()

    def _describe(self, reservation: Reservation) -> dict[str, Any]:
        now = time.time()
        closure = next(reservation.closures(now), None)
        in_the_way = [
            job.id
            for job in self._core.ledger.active.values()
            if closure
            and not closure.admits(job)
            and now + job.request.wall_seconds - job.elapsed_seconds(now) > closure.start
            and any(share.node in closure.nodes for share in job.shares)
        ]
        return reservation._asdict() | {
            "every": reservation.every or None,
            "reason": reservation.reason or None,
            "next_start": closure and closure.start,
            "next_end": closure and closure.end,
            "jobs_in_the_way": in_the_way,
        }


def install(core: Core) -> None:
    reservations = Reservations(core)
    core.methods.add("reserve", reservations.reserve)
    core.methods.add("unreserve", reservations.unreserve)
    core.methods.add("reservations", reservations.reservations)
