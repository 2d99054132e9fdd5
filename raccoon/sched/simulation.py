"""Replaying jobs through the scheduler on a simulated clock. The scheduler never sees how long a job will run."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raccoon.model import transitions
from raccoon.model.job import NO_TASK, Job, Owner, Usage
from raccoon.model.reason import NO_REASON
from raccoon.model.request import JobRequest
from raccoon.model.states import State
from raccoon.policy.engine import SitePolicy
from raccoon.policy.site import Site
from raccoon.sched.cluster import PREEMPTION
from raccoon.sched.profile import NEVER
from raccoon.sched.scheduler import Scheduler
from raccoon.sched.swf import Trace

_SHORTEST_RUN_SECONDS = 10  # in bounded slowdown, so that the briefest jobs do not swamp the mean


class Arrival(NamedTuple):
    job: Job
    run_seconds: float


class Run(NamedTuple):
    """A job that finished. Its wait is all the time in which it was not getting on."""

    job: Job
    wait_seconds: float
    run_seconds: float


class Summary(NamedTuple):
    jobs: int
    mean_wait_seconds: float
    mean_bounded_slowdown: float
    max_wait_seconds: float
    utilisation: float


def arrivals_of(trace: Trace, site: Site) -> list[Arrival]:
    """The trace's user 7 is `user7` and its group 3 `group3`. The site may have a project `group3` and a `queue2`."""
    arrivals = []
    for number, record in enumerate(trace.records, 1):
        group = f"group{record.group}"
        owner = Owner(record.user, f"user{record.user}", record.group, group, (group,))
        queue = f"queue{record.queue}" if f"queue{record.queue}" in site.queues else ""
        project = group if group in site.projects else ""
        request = JobRequest(record.processors, record.wall_seconds, queue=queue, project=project)
        job = Job(str(number), number, NO_TASK, owner, request, trace.began_at + record.submitted_at)
        arrivals.append(Arrival(job, record.run_seconds))
    return arrivals


class Simulation:
    def __init__(self, scheduler: Scheduler, site_policy: SitePolicy | None = None) -> None:
        self._scheduler = scheduler
        self._site_policy = site_policy if site_policy and site_policy.watches_jobs else None
        # Each is given a job that has just changed, and the time.
        self.on_change: list[Callable[[Job, float], None]] = [self._site_policy.observe] if self._site_policy else []
        self._run_seconds: dict[str, float] = {}
        self._ends: list[tuple[float, int, Job]] = []
        self._starts = itertools.count()
        self._runs: list[Run] = []

    def run(self, arrivals: Sequence[Arrival], until: float = NEVER) -> list[Run]:
        """Arrivals are in order of time. A job that never starts, or has not ended by `until`, has no run."""
        scheduler, arrived = self._scheduler, 0
        while True:
            next_arrival = arrivals[arrived].job.submitted_at if arrived < len(arrivals) else NEVER
            now = min(next_arrival, self._ends[0][0] if self._ends else NEVER, scheduler.wake_at)
            if now == NEVER or now > until:
                return self._runs
            while self._ends and self._ends[0][0] <= now:
                self._end(heapq.heappop(self._ends)[-1], now)
            if self._site_policy and self._site_policy.review(now):
                scheduler.reconsider()
            while arrived < len(arrivals) and arrivals[arrived].job.submitted_at <= now:
                job, self._run_seconds[job.id] = arrivals[arrived]
                self._put(job, now)
                arrived += 1
            while scheduler.backlog.cohorts or scheduler.cluster.preempted:
                self._pass(now)
                if not scheduler.has_more_to_judge:
                    break

    def _pass(self, now: float) -> None:
        decisions = self._scheduler.decide(now)
        for victim, how, _ in decisions.preemptions:
            if how == "suspend":
                self._put(transitions.suspend(victim, PREEMPTION, NO_REASON, now), now)
            else:
                self._finish(transitions.stop(victim, State.QUEUED, NO_REASON, now), None, now)
        for job in decisions.resumptions:
            self._run(transitions.resume(job, now), now)
        for job, _, _, shares in decisions.starts:
            if self._site_policy:
                job = job._replace(request=self._site_policy.placed(job.request))
            self._run(transitions.begin(transitions.start(job, shares, now), now), now)

    def _run(self, job: Job, now: float) -> None:
        self._put(job, now)
        end = now + self._run_seconds[job.id] - job.elapsed_seconds(now)
        heapq.heappush(self._ends, (end, next(self._starts), job))

    def _end(self, job: Job, now: float) -> None:
        # Otherwise it has been displaced since this end was worked out.
        if self._scheduler.cluster.active.get(job.id) is job:
            run_seconds = self._run_seconds.pop(job.id)
            wait_seconds = now - max(job.submitted_at, job.request.begin_at) - run_seconds
            self._runs.append(Run(self._finish(job, State.COMPLETED, now), wait_seconds, run_seconds))

    def _finish(self, job: Job, outcome: State | None, now: float) -> Job:
        job = transitions.finish(
            transitions.end(job, outcome, NO_REASON, now, exit_code=0 if outcome else None), Usage()
        )
        self._put(job, now)
        return job

    def _put(self, job: Job, now: float) -> None:
        self._scheduler.update(job)
        for listener in self.on_change:
            listener(job, now)


def summarise(runs: Sequence[Run], processors: int) -> Summary:
    """Utilisation is over the time from the first submission to the last end."""
    slowdowns = (max(1, (wait + run) / max(run, _SHORTEST_RUN_SECONDS)) for _, wait, run in runs)
    span = max(run.job.ended_at or 0 for run in runs) - min(run.job.submitted_at for run in runs)
    return Summary(
        len(runs),
        sum(run.wait_seconds for run in runs) / len(runs),
        sum(slowdowns) / len(runs),
        max(run.wait_seconds for run in runs),
        sum(run.run_seconds * run.job.request.processors for run in runs) / (processors * span),
    )
