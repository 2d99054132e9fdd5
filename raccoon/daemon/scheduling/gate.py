"""The checks that every start and resumption passes, whichever scheduler asks. Belongs to the wiki thread."""

import time
from collections.abc import Callable, Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.daemon.scheduling.from_settings import cluster_for, policy_for
from raccoon.daemon.scheduling.outlook import Outlook
from raccoon.model import transitions
from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import State
from raccoon.sched.checks import Checks, shares_on
from raccoon.sched.cluster import PREEMPTION, Cluster
from raccoon.sched.offers import best_waiting
from raccoon.sched.planner import Decisions
from raccoon.sched.scheduler import Scheduler
from raccoon.sched.timeline import Timeline


class Gate:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.outlook = Outlook(core.wiki, lambda: self.scheduler)
        self.polled_at: float | None = None  # when Maui last asked for jobs, on the monotonic clock
        # Called when something has changed that may let a job start.
        self.on_opportunity: list[Callable[[], None]] = []
        # Features that are installed later add rules, so the cluster is first read when it is first needed.
        self._scheduler = Scheduler(Cluster({}, core.rules), policy_for(core.settings), core.ledger.waiting.values())
        self._is_outdated = True
        core.ledger.after_commit.append(self._on_commit)
        core.inventory.on_change.append(self._on_change)
        core.rules.on_change.append(self._on_change)

    @property
    def scheduler(self) -> Scheduler:
        """In step with the ledger, the nodes and the rules."""
        if self._is_outdated:
            core = self._core
            cluster = cluster_for(core.settings, core.inventory.nodes, core.rules, core.ledger.active.values())
            self._scheduler.configure(cluster, policy_for(core.settings))
            self._is_outdated = False
        return self._scheduler

    def reason(self, job_id: str) -> Reason:
        """What the latest pass found to keep a queued job waiting. Any thread may ask."""
        cohort = self._scheduler.backlog.cohort_of.get(job_id)
        return cohort.reason if cohort else NO_REASON

    def start(self, job: Job, task_nodes: Sequence[str]) -> None:
        """Start a job with one processor on each named node, in any order, or refuse with the cause."""
        timeline = self.timeline()
        started = transitions.start(job, (), timeline.now)
        shares = Checks(timeline).start(job, shares_on(timeline, job, task_nodes))
        self._core.ledger.put(started._replace(shares=shares))

    def resume(self, job: Job) -> None:
        """A suspended job gives up its processors, so it goes on only if they are free again."""
        resumed = transitions.resume(job, time.time())
        if job.state is State.SUSPENDED:
            Checks(self.timeline()).resume(job)
        self._core.ledger.put(resumed)

    def carry_out(self, decisions: Decisions, now: float) -> None:
        """Commit all that a pass decided in one transaction."""
        if not (decisions.starts or decisions.resumptions or decisions.preemptions):
            return
        checks = Checks(Timeline(self.scheduler.cluster, now))
        with self._core.ledger.change() as change:
            for victim, how, by in decisions.preemptions:
                if how == "suspend":
                    checks.suspend(victim)
                    reason = Reason(Code.PREEMPTED, f"makes way for job {by.id}")
                    change.put(transitions.suspend(victim, PREEMPTION, reason, now))
                else:
                    reason = Reason(Code.PREEMPTED, f"made way for job {by.id}")
                    change.put(transitions.stop(victim, State.QUEUED, reason, now), "preempted")
            for job in decisions.resumptions:
                checks.resume(job)
                change.put(transitions.resume(job, now))
            for job, _, _, shares in decisions.starts:
                change.put(transitions.start(job, checks.start(job, shares), now))

    def waiting(self, limit: int) -> list[Job]:
        """Queued jobs for an outside scheduler, best first."""
        return best_waiting(self.scheduler.backlog, self.timeline(), limit)

    def reserving(self) -> list[Job]:
        """The oldest queued -R y jobs, up to as many as may hold a reservation."""
        return self.scheduler.reserving()

    def timeline(self) -> Timeline:
        """A scratch copy of the cluster from now on. It is good until the next change to any job."""
        return Timeline(self.scheduler.cluster, time.time())

    def _on_commit(self, updates: Sequence[Update]) -> None:
        self.outlook.outdate()
        update = self._scheduler.update
        if sum(update(after) for _, after, _ in updates):
            self._notify()

    def _on_change(self) -> None:
        self._is_outdated = True
        self.outlook.outdate()
        self._notify()

    def _notify(self) -> None:
        for listener in self.on_opportunity:
            listener()
