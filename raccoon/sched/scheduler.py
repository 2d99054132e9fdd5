"""What lasts from one pass to the next: the backlog, the promises made, and which jobs are yet to be judged.

A submission has only itself judged, with the few best jobs. When anything is freed, a sweep judges every kind of job,
over as many bounded passes as that takes. A visitor, a job that took what the last sweep could not use, gives back
nothing that the rest could, so its end has only those judged again that were judged during its stay.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON, Code
from raccoon.model.rules import Order
from raccoon.model.states import ACTIVE, FINAL, State
from raccoon.policy.ranking import submission
from raccoon.sched.backlog import Backlog, Cohort, first_jobs
from raccoon.sched.cluster import Cluster
from raccoon.sched.line import Policy, Snapshot
from raccoon.sched.order import Balanced, fifo
from raccoon.sched.planner import MAX_STARTS, Decisions, plan
from raccoon.sched.profile import NEVER
from raccoon.sched.timeline import Booking

DEPTH = 10_000  # kinds of job in one pass
_FRONT = 16  # the best kinds, which every pass judges
_STEPS_THAT_KEEP_NODES = (
    (State.STARTING, State.STARTING),
    (State.STARTING, State.CLEANUP),
    (State.RUNNING, State.CLEANUP),
)


class Scheduler:
    def __init__(self, cluster: Cluster, policy: Policy, waiting: Iterable[Job] = ()) -> None:
        self.cluster, self.policy = cluster, policy
        self.backlog = Backlog()
        self._balanced = Balanced()
        self.promised: list[Booking] = []
        self._displacing: set[str] = set()
        self._front: list[Cohort] = []
        self._new: dict[Cohort, None] = {}
        self._unjudged: list[Cohort] = []
        self._needs_sweep = True
        self._visitors: set[str] = set()
        self._met_visitors: dict[Cohort, None] = {}
        self._visitor_left = False
        self._deferred: list[tuple[float, int, Cohort]] = []
        self._arrivals = itertools.count()
        self._closure_ends_at = NEVER
        for job in waiting:
            self.update(job)
        # Who had an appointment is not stored, so after a restart the oldest are taken to have had one.
        self._appointed = {job.id for job in self.reserving() if job.request.begin_at > job.submitted_at}

    def configure(self, cluster: Cluster, policy: Policy) -> None:
        """The nodes, the rules or the settings have changed."""
        self.cluster, self.policy = cluster, policy
        self._needs_sweep = True

    def reconsider(self) -> None:
        """The latest decisions were not carried out."""
        self._needs_sweep = True

    def update(self, job: Job) -> bool:
        """Take note of a job's new state. Returns whether a pass could now decide anything new."""
        left, earlier = self.backlog.remove(job), self.cluster.active.get(job.id)
        if left and job.state in ACTIVE:
            self._balanced.note_start(job)
        elif earlier and job.state in FINAL:
            self._balanced.note_end(job)
        if earlier or job.state in ACTIVE:
            self.cluster.update(job)
        cohort = self.backlog.add(job)
        # What keeps its equals waiting keeps it too, unless each may reserve or displace for itself.
        if cohort and cohort.jobs[0] is not job and not job.request.reserve and self.cluster.rules.preemption is None:
            cohort = None
        if cohort is not None:
            if len(cohort.jobs) == 1 and cohort.begin_at:
                heapq.heappush(self._deferred, (cohort.begin_at, next(self._arrivals), cohort))
            self._new[cohort] = None
        if earlier and earlier.state is State.STARTING and job.state is State.RUNNING:
            frees = self.cluster.rules.preemption is not None
        elif earlier and (earlier.state, job.state) in _STEPS_THAT_KEEP_NODES:
            frees = job.shares != earlier.shares or job.request != earlier.request
        elif earlier and job.state in FINAL and job.id in self._visitors:
            self._see_off(job)
            return True
        else:
            frees = earlier is not None or (left is not None and job.state is not State.STARTING)
        self._needs_sweep |= frees
        return frees or cohort is not None

    def _see_off(self, visitor: Job) -> None:
        self._visitors.remove(visitor.id)
        waiting = {cohort: None for cohort in self._met_visitors if cohort.jobs}
        self._new |= waiting
        self._met_visitors = waiting if self._visitors else {}
        self._visitor_left = True

    @property
    def order(self) -> Order:
        return fifo if self.policy.order == "fifo" else self._balanced

    @property
    def has_more_to_judge(self) -> bool:
        return bool(self._unjudged or self._new or self._needs_sweep)

    @property
    def wake_at(self) -> float:
        """When the passing of time alone may let a job start."""
        while self._deferred and not self._deferred[0][2].jobs:
            heapq.heappop(self._deferred)
        if not self.backlog.cohorts and not self.cluster.preempted:
            return NEVER
        return min(self._closure_ends_at, self._deferred[0][0] if self._deferred else NEVER)

    def decide(self, now: float) -> Decisions:
        """One pass. The caller carries it out, and tells `update` of each job that changes."""
        while self._deferred and self._deferred[0][0] <= now:
            self._new[heapq.heappop(self._deferred)[2]] = None
        if self._needs_sweep and (decisions := self._decide_by_oldest(now)):
            return decisions
        has_freed = self._needs_sweep or bool(self._unjudged) or now >= self._closure_ends_at
        cohorts = self._next_cohorts(now)
        waiting, followed = first_jobs(cohorts, DEPTH, MAX_STARTS)
        decisions = plan(self._snapshot(waiting, followed, has_freed or self._visitor_left), now)
        # A job with a promise had kept others from its nodes.
        if not has_freed and self.cluster.rules.order is None and self.policy.backfill:
            self._visitors |= {start.job.id for start in decisions.starts} - {one.job.id for one in self.promised}
        if self._visitors:
            self._met_visitors |= dict.fromkeys(cohorts)
        self._visitor_left = False
        self._remember(decisions, followed, now)
        return decisions

    def reserving(self) -> list[Job]:
        """The oldest queued -R y jobs, up to as many as may hold a reservation."""
        most = self.policy.max_reservations
        jobs = (job for cohort in self._booking() for job in itertools.islice(cohort.jobs, most))
        return heapq.nsmallest(most, jobs, key=submission)

    def _booking(self) -> Iterator[Cohort]:
        return (cohort for cohort in self.backlog.reserving if self.cluster.rules.may_book(cohort.jobs[0]))

    def snapshot(self, now: float, depth: int) -> Snapshot:
        """The best jobs, and as many others as make up `depth`, for a look ahead that decides nothing."""
        others = itertools.islice((one for one in self.backlog.cohorts.values() if one.begin_at <= now), depth)
        waiting, _ = first_jobs(self._with_front(others), depth, depth)
        return self.snapshot_of(waiting)

    def snapshot_of(self, waiting: list[Job]) -> Snapshot:
        return self._snapshot(waiting, set(), True)

    def _snapshot(self, waiting: list[Job], followed: set[str], has_freed: bool) -> Snapshot:
        past = self.promised, self._displacing, followed, has_freed, self._appointed
        return Snapshot(self.cluster, waiting, self.policy, self.order, *past)

    def _decide_by_oldest(self, now: float) -> Decisions | None:
        """In strict arrival order no job passes the first in line, so a sweep is over once that is among the oldest."""
        cohorts = self.backlog.cohorts.values()
        is_strict = not self.policy.backfill and self.order is fifo and self.cluster.rules.order is None
        if not is_strict or not _FRONT < len(cohorts) <= DEPTH:
            return None
        *oldest, beyond = sorted(cohorts, key=lambda cohort: cohort.jobs[0].number)[: _FRONT + 1]
        jobs, followed = first_jobs(self._with_front(one for one in oldest if one.begin_at <= now), DEPTH, MAX_STARTS)
        bound, promised = beyond.jobs[0].number, {booking.job.id for booking in self.promised}
        known = promised | self._appointed
        jobs = [job for job in jobs if job.number < bound or job.id in known or job.request.begin_at > now]
        decisions = plan(self._snapshot(jobs, followed, True), now)
        if not decisions.has_first_in_line:
            return None
        self._new, self._unjudged = {}, []
        self._remember(decisions, followed, now)
        self._needs_sweep = False
        return decisions

    def _next_cohorts(self, now: float) -> list[Cohort]:
        if now >= self._closure_ends_at:
            self._needs_sweep = True
        if self._needs_sweep and not self._unjudged:
            self._unjudged, self._needs_sweep = list(self.backlog.cohorts.values()), False
            self._visitors, self._met_visitors = set(), {}
        queue = list(dict.fromkeys((*self._new, *self._unjudged[:DEPTH])))
        self._new, self._unjudged = {}, queue[DEPTH:] + self._unjudged[DEPTH:]
        return self._with_front(cohort for cohort in queue[:DEPTH] if cohort.begin_at <= now)

    def _with_front(self, others: Iterable[Cohort]) -> list[Cohort]:
        reserving = itertools.islice(self._booking(), self.policy.max_reservations)
        return [cohort for cohort in dict.fromkeys((*reserving, *self._front, *others)) if cohort.jobs]

    def _remember(self, decisions: Decisions, followed: set[str], now: float) -> None:
        cohort_of = self.backlog.cohort_of
        if self.backlog.reserving or self._appointed:
            # Only an appointment puts a job in the order before its time.
            early = {job.id for job in decisions.order if job.request.begin_at > now}
            self._appointed = early | {job_id for job_id in self._appointed if job_id in cohort_of}
        for job_id, reason in decisions.reasons.items():
            cohort_of[job_id].reason = reason
        unreached = [cohort_of[job.id] for job in decisions.order[decisions.reached :]]
        emptied = [cohort_of[start.job.id] for start in decisions.starts if start.job.id in followed]
        if unreached or emptied:
            self._unjudged = [*dict.fromkeys(emptied + unreached), *self._unjudged]
        reserved = {booking.job.id for booking in decisions.reservations}
        # A pass that was cut short has not gone back on the promises that it did not reach.
        postponed = {job.id for job in decisions.order[decisions.reached :]} - reserved
        kept = [booking for booking in self.promised if booking.job.id in postponed]
        promised = decisions.reservations + kept
        # Whatever a dropped reservation kept waiting may be free to start.
        if {booking.job.id for booking in self.promised} - reserved - postponed and len(cohort_of) > len(
            decisions.order
        ):
            self._needs_sweep = True
        self.promised = promised
        self._displacing = self._displacing & postponed
        self._displacing |= {one for one in reserved if decisions.reasons.get(one, NO_REASON).code is Code.PREEMPTING}
        front = {cohort_of[booking.job.id]: None for booking in promised}
        started = {start.job.id for start in decisions.starts}
        for job in decisions.order:
            if len(front) >= _FRONT + len(promised):
                break
            if job.id not in started:
                front[cohort_of[job.id]] = None
        self._front = list(front)
        self._closure_ends_at = decisions.wake_at
