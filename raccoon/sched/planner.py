"""One scheduling pass: a pure function of a snapshot and a time.

Jobs are taken in order. Each starts if it fits for its whole time limit around the reservations made before it. The
first that does not fit gets a reservation, as does each `-R y` job, so that backfilled jobs cannot delay them. So does
the first of each queue that has further nodes.
"""

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.rules import Displacement, Quota
from raccoon.model.states import State
from raccoon.sched.demand import Demand, Where
from raccoon.sched.line import LONG_WAIT_SECONDS, Snapshot, in_order
from raccoon.sched.order import ready_at
from raccoon.sched.preemption import Preemptor
from raccoon.sched.profile import NEVER, NOW
from raccoon.sched.search import earliest, quota_opening
from raccoon.sched.timeline import Booking, Timeline, piece_of

# A pass stops at either bound, and the next goes on from there. Submissions are served in between.
MAX_STARTS = 64
_MAX_WORK = 50_000
# Whatever they cost, so that every pass gets further than the jobs that each one looks at again.
_LEAST_SEARCHES = 32
_WORK_PER_DEMAND = 10
# Jobs that must wait for a closure to end may wait long, so none of them counts as the first in line.
_MAX_AFTER_CLOSURES = 3

FOR_PROCESSORS = Reason(Code.RESOURCES, "waits for free processors")
FOR_RESERVATION = Reason(Code.RESERVATION, "waits, because it would delay another job or run into a reservation")
FOR_NODES_UP = Reason(Code.NODES_DOWN, "waits for nodes that are down, drained or unavailable")
FOR_SUITABLE_NODES = Reason(Code.RESOURCES, "waits for suitable nodes that are neither busy nor reserved")
FOR_DISPLACED = Reason(Code.PREEMPTING, "waits for the jobs that it displaces to stop")
FOR_TURN = Reason(Code.PRIORITY, "waits for the jobs ahead of it")
FOR_BEGIN_TIME = Reason(Code.BEGIN_TIME, "waits for its start time")


@functools.lru_cache(maxsize=4096)
def for_quota(quota: Quota) -> Reason:
    """The reason of a job that waits for a quota. Cached, since a pass may ask for each of 10,000 jobs."""
    return Reason(quota.code, f"waits for {quota.label}")


class Preempt(NamedTuple):
    victim: Job
    how: Displacement
    by: Job


class Decisions(NamedTuple):
    order: list[Job]
    reached: int  # how many of `order` were judged
    starts: list[Booking]
    resumptions: list[Job]
    preemptions: list[Preempt]
    reservations: list[Booking]
    reasons: dict[str, Reason]
    wake_at: float  # when to look again even if nothing happens
    has_first_in_line: bool


def plan(snapshot: Snapshot, now: float) -> Decisions:
    return _Pass(snapshot, now).run()


class _Pass:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot, self._now = snapshot, now
        self._cluster, self._policy = snapshot.cluster, snapshot.policy
        self._timeline = Timeline(snapshot.cluster, now)
        self._starts: list[Booking] = []
        self._resumptions: dict[str, Booking] = {}
        self._preemptions: list[Preempt] = []
        self._reservations: dict[str, Booking] = {}
        self._reasons: dict[str, Reason] = {}
        self._asked_for = 0  # reservations of -R y jobs
        self._after_closures = 0
        self._has_first_in_line = False
        self._lined_nodes: set[str] = set()  # of the queues whose first in line has a reservation
        self._lined_queues: set[str] = set()  # those with no other nodes
        self._promised = {booking.job.id: booking for booking in snapshot.promised}
        self._searches = 0
        rule = snapshot.cluster.rules.preemption
        self._preemptor = Preemptor(self._timeline, rule, self._resumptions) if rule else None

    def run(self) -> Decisions:
        timeline, order = self._timeline, in_order(self._snapshot, self._now)
        self._keep_appointments(order)
        for job in self._cluster.preempted.values():
            self._plan_resumption(job)
        reached = 0
        for job in order:
            reached += 1
            work, started = timeline.work, len(self._starts)
            if (reason := self._judge(job)) is not NO_REASON:
                self._reasons[job.id] = reason
            elif len(self._starts) == MAX_STARTS or job.id in self._snapshot.followed:
                break
            self._searches += timeline.work > work + _WORK_PER_DEMAND and started == len(self._starts)
            if self._has_first_in_line and not self._policy.backfill:
                reached = len(order)
                break
            if self._preemptions or (timeline.work > _MAX_WORK and self._has_got_further()):
                break
        resumed = [booking.job for booking in self._resumptions.values() if booking.start == NOW]
        wake_at = min((closure.end for closure in timeline.closures), default=NEVER)
        reservations = list(self._reservations.values())
        actions = self._starts, resumed, self._preemptions, reservations
        return Decisions(order, reached, *actions, self._reasons, wake_at, self._has_first_in_line)

    def _has_got_further(self) -> bool:
        searches = self._searches - len(self._reservations)
        return bool(self._starts or searches >= _LEAST_SEARCHES or self._reservations.keys() - self._promised.keys())

    def _keep_appointments(self, order: Sequence[Job]) -> None:
        """One that is on time keeps its nodes, so that planning another afresh cannot take them."""
        for job in order[: len(self._promised) + self._policy.max_reservations] if self._promised else ():
            if job.request.begin_at > self._now and self._may_ask(job):
                booking = self._standing_promise(job)
                if booking and booking.start == job.request.begin_at:
                    self._timeline.book(booking, self._cluster.rules.quotas_of(job))
                    self._reservations[job.id] = booking
                    self._asked_for += 1

    def _standing_promise(self, job: Job) -> Booking | None:
        """The job's reservation from the pass before, if it can still be kept."""
        timeline, rules = self._timeline, self._cluster.rules
        if (booking := self._promised.get(job.id)) is None or booking.job != job or booking.start <= self._now:
            return None
        _, start, end, shares = booking
        names = {share.node for share in shares}
        stands = (
            timeline.has_room(booking)
            and quota_opening(timeline, rules.quotas_of(job), start, end - start) == start
            and all(closure.nodes.isdisjoint(names) for closure in timeline.closures_against(job, start, end))
            and all(names <= limit.nodes for limit in rules.limits_of(job.owner, job.request))
        )
        return booking if stands else None

    def _plan_resumption(self, job: Job) -> None:
        """A displaced job has its processors back before any job that could not displace it."""
        timeline = self._timeline
        at_once = Booking(job, NOW, timeline.end_if_started(job), job.shares)
        closures = timeline.closures_against(job, NOW, at_once.end)
        booking: Booking | None = at_once
        if not timeline.has_room(at_once) or any(share.node in one.nodes for one in closures for share in job.shares):
            booking = earliest(timeline, job, tuple((piece_of(job, share), 1) for share in job.shares))
        if booking is not None:
            timeline.book(booking)
            self._resumptions[job.id] = booking

    def _judge(self, job: Job) -> Reason:
        """Start the job and return NO_REASON, or say why it waits."""
        timeline, request = self._timeline, job.request
        quotas = self._cluster.rules.quotas_of(job)
        if request.begin_at > self._now:
            if job.id not in self._reservations:
                self._reserve(job, timeline.demand(job), quotas)
            return FOR_BEGIN_TIME
        end = self._now + request.wall_seconds + self._cluster.grace_seconds
        if quotas and (quota := timeline.lacking(quotas, end)):
            self._queue_for_quota(job, quota, quotas)
            return for_quota(quota)
        vacancy = timeline.vacancy(job, end)
        too_few = request.processors > vacancy.unused and not request.shared
        if too_few and not self._heads_a_line(job) and not request.reserve and not self._preemptor_for(job):
            return self._shortage(job, too_few)
        timeline.work += _WORK_PER_DEMAND
        demand = timeline.demand(job)
        if not too_few and (shares := timeline.place_now(demand, vacancy)):
            return self._start(job, shares, quotas)
        preemptor = self._preemptor_for(job)
        if preemptor and (outcome := self._preempt(preemptor, job, demand, quotas)) is not None:
            return outcome
        reason = self._shortage(job, too_few)
        if self._heads_a_line(job) or self._may_ask(job):
            return reason if self._reserve(job, demand, quotas) else FOR_NODES_UP
        return reason

    def _start(self, job: Job, shares: tuple[Share, ...], quotas: Sequence[Quota]) -> Reason:
        booking = Booking(job, NOW, self._timeline.end_if_started(job), shares)
        self._timeline.book(booking, quotas)
        self._starts.append(booking)
        return NO_REASON

    def _heads_a_line(self, job: Job) -> bool:
        """A reservation on one queue's nodes does nothing to keep backfilled jobs from starving a job on others."""
        if not self._has_first_in_line:
            return True
        if job.request.queue not in self._lined_queues and self._nodes_for(job) <= self._lined_nodes:
            self._lined_queues.add(job.request.queue)
        return job.request.queue not in self._lined_queues

    def _nodes_for(self, job: Job) -> Set[str]:
        return self._cluster.eligible(Where(limits=self._cluster.rules.limits_of(job.owner, job.request))).keys()

    def _may_ask(self, job: Job) -> bool:
        return job.request.reserve and self._asked_for < self._policy.max_reservations

    def _reserve(self, job: Job, demand: Demand, quotas: Sequence[Quota]) -> bool:
        """False if the nodes that are up could not hold the job even when idle."""
        timeline = self._timeline
        if self._cluster.place_when_idle(demand) is None:
            timeline.work += len(timeline.profiles)
            return False
        may_improve = self._snapshot.has_freed and timeline.work <= _MAX_WORK
        kept = None if may_improve else self._standing_promise(job)
        if (booking := kept or earliest(timeline, job, demand, quotas)) is None:
            return True
        if self._may_ask(job):
            self._asked_for += 1
        elif any(booking.start == closure.end for closure in timeline.closures):
            self._after_closures += 1
            if self._after_closures > _MAX_AFTER_CLOSURES:
                return True
        else:
            self._has_first_in_line = True
            self._lined_nodes.update(self._nodes_for(job))
        timeline.book(booking, quotas)
        self._reservations[job.id] = booking
        return True

    def _queue_for_quota(self, job: Job, quota: Quota, quotas: Sequence[Quota]) -> None:
        """Jobs that need little of a quota must not starve one that needs much. Nodes are kept for it only at last."""
        timeline, pool = self._timeline, self._timeline.pool(quota.key)
        starving = quota.amount > 1 and self._now - ready_at(job) >= LONG_WAIT_SECONDS
        if self._may_ask(job) or (starving and self._heads_a_line(job)):
            self._reserve(job, timeline.demand(job), quotas)
        elif quota.amount > 1 and not pool.is_reserved:
            seconds = self._cluster.seconds_for(job)
            if (start := pool.opening(quota, self._now, seconds)) != NEVER:
                pool.take(quota.amount, start, start + seconds)

    def _preemptor_for(self, job: Job) -> Preemptor | None:
        preemptor = self._preemptor
        return preemptor if preemptor and preemptor.may_help(job, job.id in self._snapshot.displacing) else None

    def _preempt(self, preemptor: Preemptor, job: Job, demand: Demand, quotas: Sequence[Quota]) -> Reason | None:
        """As `_judge`, or None if displacing jobs would not help."""
        timeline = self._timeline
        if (found := preemptor.make_way(job, demand)) is None:
            return None
        shares, victims = found
        slow = [victim for victim in victims if victim.how != "suspend"]
        if not slow:
            for victim in victims:
                if victim.booking.job.state is State.SUSPENDED:
                    del self._resumptions[victim.booking.job.id]
                else:
                    self._preemptions.append(Preempt(victim.booking.job, "suspend", job))
            return self._start(job, shares, quotas)
        # Nothing is suspended until the jobs that are stopped have gone.
        self._preemptions += [Preempt(victim.booking.job, victim.how, job) for victim in slow if victim.how]
        for victim in victims:
            victim.come_back(timeline)
        if booking := earliest(timeline, job, demand, quotas):
            timeline.book(booking, quotas)
            self._reservations[job.id] = booking
        return FOR_DISPLACED

    def _shortage(self, job: Job, too_few: bool) -> Reason:
        """A cause that is cheap to find. `explain` finds the exact one."""
        if not too_few:
            return FOR_SUITABLE_NODES
        return FOR_PROCESSORS if job.request.processors > self._timeline.present().unused else FOR_RESERVATION
