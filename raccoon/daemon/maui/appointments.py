"""`-R y` under Maui, which reserves nothing for a job before its start time. Belongs to the wiki thread.

Raccoon books the time and the nodes, and has Maui reserve them. The job is sent with those nodes and with access to
the reservation, which is released once the job has started or gone.
"""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.maui.commands import NAME_PREFIX, Reservation, node_patterns
from raccoon.daemon.maui.node_list import Roster
from raccoon.daemon.maui.reserver import Reserver
from raccoon.daemon.maui.shapes import MB
from raccoon.model.job import Job, Owner
from raccoon.model.request import JobRequest
from raccoon.sched.profile import NOW
from raccoon.sched.search import earliest, quota_opening
from raccoon.sched.timeline import Booking, Timeline

_MOST_PARTS = 3  # reservations that one job can be given access to
_WORTH_MOVING_SECONDS = 5
_GUARD_SECONDS = 10


class Appointment(NamedTuple):
    booking: Booking  # it starts at NOW if the job can start at once
    access: str  # the value of RESACCESS


class Appointments:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._reserver = Reserver(core)
        self._bookings: dict[str, Booking] = {}
        self._first_booked_at: dict[str, float] = {}
        # The earliest start that is booked but not yet reserved in Maui. Jobs that would run past it have to wait.
        self.unguarded_start = math.inf
        core.rules.request_checks.append(self._faults)

    def _faults(self, owner: Owner, request: JobRequest) -> Iterator[str]:
        if request.reserve and (obstacle := self._reserver.obstacle):
            yield f"-R y needs a reservation in Maui, but {obstacle}; leave it out, or ask an administrator"

    def book(self, jobs: Sequence[Job], timeline: Timeline, roster: Roster) -> list[Appointment]:
        """Those that are on time go first, so that planning another afresh cannot take their nodes."""
        clock = time.monotonic()
        jobs = [] if self._reserver.obstacle else sorted(jobs, key=lambda job: not self._is_on_time(job))
        found = [booking for job in jobs if (booking := self._book(job, timeline))]
        self._first_booked_at = {one.job.id: self._first_booked_at.get(one.job.id, clock) for one in found}
        # A job that can start keeps its reservation until it has.
        kept = {one.job.id: self._bookings.get(one.job.id) if one.start == NOW else one for one in found}
        self._bookings = {job_id: booking for job_id, booking in kept.items() if booking}
        wanted, self.unguarded_start = [], math.inf
        for job_id, booking in self._bookings.items():
            parts = _reservations(booking, timeline.cluster.grace_seconds, roster)
            wanted += parts
            if clock - self._first_booked_at[job_id] < _GUARD_SECONDS and not all(map(self._reserver.has, parts)):
                self.unguarded_start = min(self.unguarded_start, booking.start)
        self._reserver.want(wanted)
        return [Appointment(booking, self._access(booking.job)) for booking in found]

    def _is_on_time(self, job: Job) -> bool:
        return job.id in self._bookings and self._bookings[job.id].start == job.request.begin_at

    def _book(self, job: Job, timeline: Timeline) -> Booking | None:
        demand, quotas = timeline.demand(job), timeline.cluster.rules.quotas_of(job)
        if timeline.cluster.place_when_idle(demand) is None:
            return None
        old, end = self._bookings.get(job.id), timeline.end_if_started(job)
        old = old if old and old.job.request == job.request else None
        options = []
        if job.request.begin_at <= timeline.now:
            options += [Booking(job, NOW, end, old.shares)] if old else []
            if shares := timeline.place_now(demand, timeline.vacancy(job, end)):
                options.append(Booking(job, NOW, end, shares))
        if old and old.start > timeline.now and self._is_on_time(job):
            options.append(old)
        booking = next((option for option in options if _is_possible(option, timeline)), None)
        if booking is None and (booking := earliest(timeline, job, demand, quotas)):
            # Each move costs two of Maui's commands.
            is_near = old and timeline.now < old.start < booking.start + _WORTH_MOVING_SECONDS
            booking = old if old and is_near and _is_possible(old, timeline) else booking
        if booking is not None:
            timeline.book(booking, quotas)
        return booking

    def _access(self, job: Job) -> str:
        """FREE lets the job run outside them too, so that one that is lost or replaced cannot hold it up."""
        names = sorted(name for name in self._reserver.existing if name.startswith(f"{NAME_PREFIX}{job.id}-"))
        return ":".join([*names[:_MOST_PARTS], "FREE"]) if names else ""


def _is_possible(booking: Booking, timeline: Timeline) -> bool:
    job, start, end, shares = booking
    rules, names = timeline.cluster.rules, {share.node for share in shares}
    quotas = rules.quotas_of(job)
    return (
        timeline.has_room(booking)
        and (
            not timeline.lacking(quotas, end)
            if start == NOW
            else quota_opening(timeline, quotas, start, end - start) == start
        )
        and all(closure.nodes.isdisjoint(names) for closure in timeline.closures_against(job, start, end))
        and all(names <= limit.nodes for limit in rules.limits_of(job.owner, job.request))
    )


def _reservations(booking: Booking, grace_seconds: float, roster: Roster) -> list[Reservation]:
    """setres takes the same amount on every node, so unlike shares need one each, or else the largest for all."""
    job, shares = booking.job, [share for share in booking.shares if share.node in roster.names]
    # Maui backfills right up to a reservation, and does not know that a job at its limit gets time to stop.
    start = math.floor(booking.start - grace_seconds)
    sizes = [(share.cpus, share.memory_bytes // MB) for share in shares]
    largest = max((cpus for cpus, _ in sizes), default=0), max((memory for _, memory in sizes), default=0)
    for amounts in (sizes, [largest] * len(sizes)):
        nodes: dict[str, list[str]] = {}
        for share, (cpus, memory) in zip(shares, amounts, strict=True):
            resources = "" if job.request.exclusive else f"PROCS={cpus}:MEM={memory}"
            nodes.setdefault(resources, []).append(roster.names[share.node])
        terms = [
            (start, math.ceil(booking.end) - start, resources, pattern)
            for resources, names in nodes.items()
            for pattern in node_patterns(names)
        ]
        if len(terms) <= _MOST_PARTS:
            break
    return [
        Reservation(f"{NAME_PREFIX}{job.id}-{hashlib.sha256(repr(one).encode()).hexdigest()[:8]}", *one)
        for one in terms[:_MOST_PARTS]
    ]
