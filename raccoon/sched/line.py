"""What a pass is given, and the line in which that puts the waiting jobs: promises first, and then the order."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.rules import Order
from raccoon.sched.cluster import Cluster
from raccoon.sched.order import fifo, ready_at
from raccoon.sched.profile import NEVER, NOW
from raccoon.sched.timeline import Booking

# Once the first in line is due this soon, not even a job that ranks higher takes its place. It is well over the
# default time limit, so that among jobs which give none, the first in line is never passed.
_FIRM_SECONDS = 2 * 3600
# After waiting this long, it gives way neither to new appointments nor to jobs that need less of a quota.
LONG_WAIT_SECONDS = 24 * 3600


class Policy(NamedTuple):
    order: str = "balanced"  # or "fifo"; the site's rules may have their own
    backfill: bool = True
    max_reservations: int = 16


class Snapshot(NamedTuple):
    cluster: Cluster
    waiting: Sequence[Job]  # those that may start now, and deferred ones that ask for a reservation
    policy: Policy = Policy()
    order: Order = fifo
    promised: Sequence[Booking] = ()  # the reservations of the pass before
    displacing: Collection[str] = ()  # jobs for which others have been stopped
    followed: Collection[str] = ()  # jobs with equal ones behind them that `waiting` leaves out
    has_freed: bool = True  # if nothing was since the pass before, no promise can be bettered
    appointed: Collection[str] = ()  # jobs that have had an appointment, and keep it even if they are late


def appointments(snapshot: Snapshot, now: float) -> list[Job]:
    """The deferred -R y jobs that are planned first. One that got no appointment before its time takes its turn."""
    asking = (job for job in snapshot.waiting if job.request.reserve and snapshot.cluster.rules.may_book(job))
    in_time = (job for job in asking if job.request.begin_at > now or job.id in snapshot.appointed)
    return fifo(list(in_time), now)[: snapshot.policy.max_reservations]


def in_order(snapshot: Snapshot, now: float) -> list[Job]:
    """Jobs with an appointment, then those with a firm promise, then the rest by the policy."""
    site_order = snapshot.cluster.rules.order
    first = {job.id: (job.submitted_at, job) for job in appointments(snapshot, now)}
    # A site's priorities overrule promises.
    if site_order is None:
        first |= _firm(snapshot, [one for one in snapshot.promised if one.job.id not in first], now)
    if snapshot.displacing:
        # Otherwise a requeued job that ranks higher would take its place back, and be displaced again without end.
        first |= {job.id: (NOW, job) for job in snapshot.waiting if job.id in snapshot.displacing}
    rest = [job for job in snapshot.waiting if job.id not in first and job.request.begin_at <= now]
    ahead = [job for _, job in sorted(first.values(), key=lambda entry: entry[0])]
    return [*ahead, *(site_order or snapshot.order)(rest, now)]


def _firm(snapshot: Snapshot, promises: Sequence[Booking], now: float) -> dict[str, tuple[float, Job]]:
    """Each with its rank among the appointments. A promise passes no earlier one, so those before it are firm too."""
    rank = NEVER
    ranks: list[tuple[str, float]] = []
    for job, start, _, _ in reversed(promises):
        if start - now < _FIRM_SECONDS or job.request.reserve or ranks:
            rank = min(rank, ready_at(job) + LONG_WAIT_SECONDS)
            ranks.append((job.id, rank))
    ids = dict(reversed(ranks))
    jobs = {job.id: job for job in snapshot.waiting if job.id in ids and job.request.begin_at <= now} if ids else {}
    return {job_id: (rank, jobs[job_id]) for job_id, rank in ids.items() if job_id in jobs}
