"""Deciding how long a job goes on waiting for each of its hosts, and keeping the timers for that. Wiki thread only."""

import time
from collections.abc import Callable

from raccoon.daemon.core import Core
from raccoon.daemon.jobs import deadlines
from raccoon.daemon.jobs.attempt import AttemptState, HostLease
from raccoon.daemon.nodes.links import Links
from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import State
from raccoon.model.units import format_duration

_TICK_SECONDS = 0.5


class HostWatch:
    def __init__(self, core: Core, links: Links, on_deadline: Callable[[str], None]) -> None:
        """`on_deadline` takes the id of a job that should be assessed again."""
        self._core, self._links, self._on_deadline = core, links, on_deadline
        self._deadlines: dict[str, float] = {}  # by job, on the monotonic clock
        self._is_ticking = False

    def assess(self, job: Job, attempt: AttemptState) -> None:
        """Mark a start that is overdue, and the hosts that the job should no longer wait for."""
        if not job.batch_host and job.state is State.STARTING:
            attempt.is_overdue = self._is_past(job, attempt.start_by)
            if gone := next((share.node for share in job.shares if share.node not in self._core.inventory.nodes), None):
                attempt.displaced = Reason(Code.NODE_DOWN, f"{gone} is no longer in the settings")
        for host in attempt.hosts:
            self._assess_host(job, attempt, host)

    def note_stop_sent(self, job: Job, host: HostLease) -> None:
        """Start the time in which a host has to be clean."""
        if host.stop_sent_at is None:
            host.stop_sent_at = self._core.wiki.now()
            self.wake_at(job, host.stop_sent_at + deadlines.cleanup_seconds(self._core, len(host.nodes)))

    def clear_timer(self, job: Job) -> None:
        self._deadlines.pop(job.id, None)

    def wake_at(self, job: Job, moment: float) -> None:
        self._deadlines[job.id] = min(moment, self._deadlines.get(job.id, moment))
        if not self._is_ticking:
            self._is_ticking = True
            self._core.wiki.later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        now = self._core.wiki.now()
        for job_id in [job_id for job_id, moment in self._deadlines.items() if moment <= now]:
            self._on_deadline(job_id)
        self._is_ticking = bool(self._deadlines)
        if self._is_ticking:
            self._core.wiki.later(_TICK_SECONDS, self._tick)

    def _is_past(self, job: Job, moment: float) -> bool:
        """Check a deadline. If it has not passed, set a timer to reconcile the job when it does."""
        if self._core.wiki.now() < moment:
            self.wake_at(job, moment)
            return False
        return True

    def _assess_host(self, job: Job, attempt: AttemptState, host: HostLease) -> None:
        """Work out whether the job should go on waiting for this host, and drain its nodes if they are at fault."""
        link, report, inventory = host.link, host.report, self._core.inventory
        host.given_up, host.may_still_run = NO_REASON, False
        if report is not None and report.drain and not host.has_drained:
            node, why = report.drain
            inventory.drain([node] if node in host.nodes else [], why, replace=False)
            host.has_drained = True
        if not link.is_up:
            self._assess_unreachable(job, host)
        elif not host.may_have_lease and link.is_blocked(attempt.lease_id, host.nodes):
            host.given_up = Reason(Code.NODE_DOWN, f"{link.name} is still ending earlier jobs")
        elif stuck := (report and report.stuck) or self._overdue_cleanup(job, host):
            self._links.note_stuck(link, attempt.lease_id, host.nodes, stuck)
            host.given_up = Reason(Code.INTERNAL_ERROR, f"it is stuck on {link.name}: {stuck}")
            # A process that has been sent KILL runs no more of the job.
            host.may_still_run = not (report and report.result) and not self._has_expired(job, host, host.stop_sent_at)

    def _overdue_cleanup(self, job: Job, host: HostLease) -> str:
        if host.stop_sent_at is None or host.is_clean:
            return ""
        seconds = deadlines.cleanup_seconds(self._core, len(host.nodes))
        is_overdue = self._is_past(job, host.stop_sent_at + seconds)
        return f"it is not clean after {format_duration(seconds)}" if is_overdue else ""

    def _assess_unreachable(self, job: Job, host: HostLease) -> None:
        link = host.link
        if not job.batch_host:
            # Nothing of the job can be running there, so there is nothing to wait for.
            # The master's own host has no node that could be shown as down, so the job would only come straight back.
            if job.state is State.CLEANUP or (link.trouble and not link.is_local):
                host.given_up = Reason(Code.NODE_DOWN, f"{link.name} is down: {link.trouble}")
        elif link.name in self._core.inventory.powered_off:
            host.given_up = Reason(Code.NODE_DOWN, f"its node {link.name} was powered off")
        elif link.is_silent:
            host.stop_sent_at = None
            has_expired = self._has_expired(job, host, link.heard_at)
            if link.is_lost or has_expired:
                whose = "" if link.is_local else "its node "
                host.given_up = Reason(Code.NODE_DOWN, f"{whose}{link.name} went down: {link.trouble}")
                host.may_still_run = not has_expired

    def _has_expired(self, job: Job, host: HostLease, since: float | None) -> bool:
        """Say whether the host is sure to have ended the job by itself, having had no orders since that moment."""
        ago = self._core.wiki.now() - (since := since or host.link.heard_at)
        # Where the host was never heard from, nothing says how long it kept the job suspended.
        used_seconds = min(job.elapsed_seconds(time.time() - ago), time.time() - ago - (job.started_at or 0))
        is_known = job.ended_at is not None or (host.report is not None and job.state is not State.STARTING)
        used_seconds = max(0, used_seconds) if is_known else 0
        wall_seconds = max(job.request.wall_seconds, host.report.wall_seconds if host.report else 0)
        return self._is_past(job, since + deadlines.seconds_until_expiry(self._core, job, wall_seconds, used_seconds))
