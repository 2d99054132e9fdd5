"""What an outside scheduler may be offered, given the restrictions that it cannot see."""

from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.rules import Quota
from raccoon.model.states import State
from raccoon.sched.backlog import Backlog, Cohort, first_jobs
from raccoon.sched.demand import Demand
from raccoon.sched.order import fifo
from raccoon.sched.planner import FOR_NODES_UP, FOR_TURN, for_quota
from raccoon.sched.profile import GPUS, NOW
from raccoon.sched.search import earliest
from raccoon.sched.timeline import Booking, Timeline

# Past the first, nodes are no longer chosen by when they will be free. Past the second, none are chosen.
_MAX_SEARCH_WORK = 100_000
_MAX_WORK = 400_000


class Offer(NamedTuple):
    obstacle: Reason = NO_REASON  # why the job must not start now
    task_nodes: tuple[str, ...] = ()  # if not empty, the job must run on these


_ANYWHERE = Offer()


def best_waiting(backlog: Backlog, timeline: Timeline, limit: int) -> list[Job]:
    """Up to `limit` jobs, best first. Neither long runs of equal jobs nor blocked ones crowd out another kind."""
    rules, now = timeline.cluster.rules, timeline.now
    order = rules.order or fifo
    free: list[Cohort] = []
    deferred: list[Cohort] = []
    blocked: list[Cohort] = []
    for cohort in backlog.cohorts.values():
        job = cohort.jobs[0]
        if cohort.begin_at > now:
            deferred.append(cohort)
        else:
            (blocked if timeline.lacking(rules.quotas_of(job), now) else free).append(cohort)
    chosen: list[Job] = []
    for cohorts in (free, deferred, blocked):
        # Each later class keeps a tenth of the places.
        kept = sum(min(len(later), limit // 10) for later in (deferred, blocked)) if cohorts is free else 0
        if (room := limit - len(chosen) - kept) > 0:
            jobs = list(order(first_jobs(cohorts, 2 * room, room)[0], now))
            chosen += _cut(jobs, {cohort.jobs[0].id for cohort in cohorts}, room, timeline)
    return chosen


def _cut(jobs: list[Job], heads: set[str], limit: int, timeline: Timeline) -> list[Job]:
    """The better half in strict order; then the first of each other kind, those that fit now before the rest."""
    if len(jobs) <= limit:
        return jobs

    def rank(job: Job) -> tuple[bool, bool]:
        return job.id not in heads, job.request.processors > timeline.present().unused

    sure = limit // 2
    kept = {job.id for job in sorted(jobs[sure:], key=rank)[: limit - sure]}
    return jobs[:sure] + [job for job in jobs[sure:] if job.id in kept]


class Offers:
    """Ask for the best job first. Each offer counts against the next, so all that are made can be taken up together."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def offer(self, job: Job, choose_nodes: bool = False) -> Offer:
        if job.state is State.HELD:
            return Offer(job.reason or Reason(Code.HELD, "is held"))
        if job.awaits_dependencies:
            return Offer(Reason(Code.DEPENDENCY, "waits for other jobs"))
        timeline = self._timeline
        rules, spec = timeline.cluster.rules, job.request.nodespec
        quotas = rules.quotas_of(job)
        start = job.request.begin_at if job.request.begin_at > timeline.now else NOW
        end = max(start, timeline.now) + timeline.cluster.seconds_for(job)
        if quotas and start == NOW and (quota := timeline.lacking(quotas, end)):
            return Offer(for_quota(quota))
        # Otherwise it would claim its quotas for as long as the nodes are down.
        if quotas and timeline.cluster.place_when_idle(timeline.demand(job)) is None:
            return Offer(FOR_NODES_UP)
        restricted = rules.limits_of(job.owner, job.request) or (spec and any(group.gpus for group in spec.groups))
        offer = _ANYWHERE
        if choose_nodes or restricted or timeline.closures_against(job, start, end):
            offer = self._with_nodes(Booking(job, start, end, ()), timeline.demand(job), quotas)
        if quotas and not offer.obstacle and (start == NOW or job.request.reserve):
            timeline.book(Booking(job, start, end, ()), quotas)
        return offer

    def _with_nodes(self, wanted: Booking, demand: Demand, quotas: list[Quota]) -> Offer:
        timeline, job = self._timeline, wanted.job
        if timeline.work > _MAX_WORK:
            return Offer(FOR_TURN)
        if (shares := timeline.cluster.place_when_idle(demand)) is None:
            return Offer(FOR_NODES_UP)
        if wanted.start == NOW and (free := timeline.place_now(demand, timeline.vacancy(job, wanted.end))):
            timeline.book(wanted._replace(shares=free))
            return Offer(NO_REASON, _task_nodes(free))
        booking = earliest(timeline, job, demand, quotas) if timeline.work < _MAX_SEARCH_WORK else None
        shares = booking.shares if booking else shares
        # The other scheduler starts the job as soon as these nodes are free, which may be at any moment.
        for closure in timeline.closures_against(job, wanted.start, wanted.end):
            if any(share.node in closure.nodes for share in shares):
                return Offer(Reason(Code.RESERVATION, f"waits, because it would run into {closure.label}"))
        if wanted.start == NOW and any(share.gpus for share in shares):
            # Only while the GPUs are taken, so that the other scheduler can reserve processors for the job.
            if booking is None or any(
                timeline.profiles[s.node].room(NOW, booking.end)[GPUS] < len(s.gpus) for s in shares
            ):
                return Offer(Reason(Code.RESOURCES, "waits for nodes with free GPUs"))
            timeline.keep_gpus(shares, booking.start)
        if booking and (wanted.start == NOW or job.request.reserve):
            timeline.book(booking)
        return Offer(NO_REASON, _task_nodes(shares))


def _task_nodes(shares: tuple[Share, ...]) -> tuple[str, ...]:
    return tuple(share.node for share in shares for _ in range(share.cpus))
