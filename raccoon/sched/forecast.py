"""A look ahead that decides nothing: when the best waiting jobs would start if every job ran to its limit."""

from collections.abc import Sequence
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.rules import Closure
from raccoon.sched.line import Snapshot, in_order
from raccoon.sched.profile import NEVER, NOW
from raccoon.sched.search import earliest
from raccoon.sched.timeline import Booking, Timeline

DEPTH = 2_000  # jobs put in order
_MAX_BOOKINGS = 200
_MAX_WORK = 60_000


class Plan(NamedTuple):
    """Frozen, so any thread may read it."""

    order: tuple[Job, ...] = ()  # the best waiting jobs, best first
    starts: tuple[Booking, ...] = ()  # as expected for the first of them
    reserved: frozenset[str] = frozenset()  # the jobs whose starts no backfilled job may delay
    closures: tuple[Closure, ...] = ()


def forecast(snapshot: Snapshot, now: float) -> Plan:
    timeline, order = Timeline(snapshot.cluster, now), in_order(snapshot, now)
    starts, _ = book_in_turn(timeline, order)
    reserved = frozenset(booking.job.id for booking in snapshot.promised)
    return Plan(tuple(order), tuple(starts), reserved, tuple(c for c in timeline.closures if c.end != NEVER))


def book_in_turn(timeline: Timeline, jobs: Sequence[Job]) -> tuple[list[Booking], bool]:
    """The bookings, and whether there was time for all the jobs."""
    bookings: list[Booking] = []
    for position, job in enumerate(jobs):
        if position == _MAX_BOOKINGS or timeline.work > _MAX_WORK:
            return bookings, False
        if booking := book_soonest(timeline, job):
            bookings.append(booking)
    return bookings, True


def book_soonest(timeline: Timeline, job: Job) -> Booking | None:
    demand, quotas, end = timeline.demand(job), timeline.cluster.rules.quotas_of(job), timeline.end_if_started(job)
    if timeline.cluster.place_when_idle(demand) is None:
        timeline.work += len(timeline.profiles)
        return None
    is_due = job.request.begin_at <= timeline.now and not timeline.lacking(quotas, end)
    if is_due and (shares := timeline.place_now(demand, timeline.vacancy(job, end))):
        timeline.book(Booking(job, NOW, end, shares), quotas)
        return Booking(job, timeline.now, end, shares)
    if booking := earliest(timeline, job, demand, quotas):
        timeline.book(booking, quotas)
    return booking
