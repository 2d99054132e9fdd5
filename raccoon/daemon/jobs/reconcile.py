"""Keeping each active job and its hosts in step. Belongs to the wiki thread.

One step does it all, and is safe to repeat: commit what the hosts have reported, then send them what is committed.
Start-up runs that same step for every active job, so there is no separate recovery code. Work on one job that raises
ends that job with the cause, and no other.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from raccoon.daemon import clock
from raccoon.daemon.core import Core
from raccoon.daemon.jobs import deadlines, takeover
from raccoon.daemon.jobs.attempt import AttemptState, HostLease, lease_id
from raccoon.daemon.jobs.failed_starts import FailedStarts
from raccoon.daemon.jobs.outcomes import JobUpdate, Outcomes
from raccoon.daemon.jobs.specification import Specifications
from raccoon.daemon.jobs.takeover import Finding
from raccoon.daemon.jobs.watch import HostWatch
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.methods import Caller
from raccoon.daemon.nodes.link import Link
from raccoon.daemon.nodes.links import Links
from raccoon.execution import format1
from raccoon.execution.spool import Spool
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import MASTER_HOST, Job
from raccoon.model.reason import Code, Reason
from raccoon.model.states import ACTIVE, FINAL, State
from raccoon.protocol.leases import Ending, Hello, Holding, Phase, Report, Result
from raccoon.protocol.records import to_json

_RETRY_SECONDS = 1.0
log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, core: Core, links: Links) -> None:
        self._core, self._ledger, self._links = core, core.ledger, links
        self._specifications = Specifications(core)
        self._failed_starts = FailedStarts(core)
        self._outcomes = Outcomes(self._failed_starts, core.inventory.has_claim)
        self._attempts: dict[str, AttemptState] = {}  # by job
        self._due: dict[str, None] = {}
        self._watch = HostWatch(core, links, on_deadline=self._soon)
        links.listener = self
        for job in core.ledger.active.values():
            self._attempt_of(job, may_have_leases=True)
            self._soon(job.id)
        core.ledger.after_commit.append(self._on_commit)

    def stop_unsaved(self, job: Job, outcome: State, reason: Reason) -> None:
        """Stop an active job now, though the disk refuses to record that. It is committed when there is room."""
        self._attempt_of(job).unsaved_stop = Ending(outcome, reason, ordered=True)
        self._soon(job.id)

    def terminal(self, caller: Caller, job_id: str) -> Future[dict[str, Any] | None]:
        """Say where an interactive job's terminal is, once it waits for its user. An internal method."""

        def find() -> dict[str, Any] | None:
            job = self._ledger.active.get(job_id)
            if job is None or job.reason.code is not Code.TERMINAL:
                return None
            caller.require_owner(job, "attach to")
            return self._specifications.terminal(job, self._attempt_of(job))

        return self._core.wiki.call(find)

    def unclean_nodes(self, job: Job) -> list[str]:
        """Name the nodes on which an attempt that has been given up may still have processes."""
        return self._links.leftover_nodes(lease_id(job))

    def _attempt_of(self, job: Job, may_have_leases: bool = False) -> AttemptState:
        if job.id in self._attempts:
            return self._attempts[job.id]
        hosts: dict[Link, HostLease] = {}
        for share in job.original_shares or job.shares:
            if link := self._links.to_node(share.node):
                hosts.setdefault(link, HostLease(link, may_have_leases or bool(job.batch_host))).shares.append(share)
        if job.batch_host:
            first = self._links.to_host(job.batch_host)
        else:
            on_node = self._core.settings.runs_on_node(job.request)
            first = (on_node and self._links.to_node(job.shares[0].node)) or self._links.to_host(MASTER_HOST)
        batch = hosts.setdefault(first, HostLease(first, may_have_leases or bool(job.batch_host)))
        start_by = self._core.wiki.now() + deadlines.start_seconds(self._core)
        attempt = self._attempts[job.id] = AttemptState(job, batch, list(hosts.values()), start_by)
        for link in hosts:
            link.leases[attempt.lease_id] = job.id
        return attempt

    def _on_commit(self, updates: Sequence[Update]) -> None:
        for before, job, _ in updates:
            if before is None:
                continue
            attempt = self._attempts.get(job.id)
            if attempt is not None:
                self._core.stuck.note(f"job {job.id}", "")
            if attempt and attempt.failed_start and job.false_starts > before.false_starts:
                self._failed_starts.note_false_start(job, attempt.failed_start)
            if before.state is State.STARTING and job.state is State.RUNNING:
                self._failed_starts.note_begin(job)
            if job.state in FINAL:
                self._failed_starts.forget(job)
            if job.state in ACTIVE:
                self._soon(job.id)
            elif attempt is not None:
                self._drop(job, attempt)

    def _drop(self, job: Job, attempt: AttemptState) -> None:
        """Let the hosts forget an attempt whose end is committed."""
        del self._attempts[job.id]
        self._watch.clear_timer(job)
        for host in attempt.hosts:
            del host.link.leases[attempt.lease_id]
            if (host.may_have_lease or host.was_granted) and attempt.lease_id not in host.link.leftovers:
                self._links.forget(host.link, attempt.lease_id, host.nodes, host.report, _ending_for_leftover(job))

    def _soon(self, job_id: str) -> None:
        if not self._due:
            self._core.wiki.post(self._reconcile_due)
        self._due[job_id] = None

    def _reconcile_due(self) -> None:
        due, self._due = self._due, {}
        changes: dict[str, list[JobUpdate]] = {}
        for job in filter(None, map(self._ledger.active.get, due)):
            self._watch.clear_timer(job)
            try:
                if updates := self._updates_for(job):
                    changes[job.id] = updates
                else:
                    self._send_orders(job)
            except Exception as error:
                self._on_error(job, error)
        # The changes to many jobs share one commit, which is most of the cost of a short job.
        self._commit(changes)

    def _commit(self, changes: dict[str, list[JobUpdate]]) -> None:
        if not changes:
            return
        try:
            with self._ledger.change() as change:
                for updates in changes.values():
                    for job, event in updates:
                        change.put(job, event)
        except Exception as error:
            for job_id, updates in changes.items():
                if len(changes) == 1 or _is_storage_fault(error):
                    self._on_error(self._ledger.active[job_id], error)
                else:
                    self._commit({job_id: updates})

    def _on_error(self, job: Job, error: Exception) -> None:
        try:
            if _is_storage_fault(error):
                self._watch.wake_at(job, self._core.wiki.now() + _RETRY_SECONDS)
                self._send_orders(job)
                return
            if isinstance(error, RaccoonError):
                reason = Reason(Code.START_FAILED, str(error))
            else:
                log.error("job %s: Raccoon failed", job.id, exc_info=error)
                reason = Reason(Code.INTERNAL_ERROR, f"Raccoon failed on the master: {error!r}")
            with self._ledger.change() as change:
                end_at_once(change, job, State.FAILED, reason)
        except Exception as second_error:
            self._core.stuck.note(f"job {job.id}", f"job {job.id} cannot be ended: {second_error}")
            self._watch.wake_at(job, self._core.wiki.now() + self._core.settings.kill_timeout)

    def _updates_for(self, job: Job) -> list[JobUpdate]:
        attempt, now = self._attempt_of(job), time.time()
        self._watch.assess(job, attempt)
        updates = []
        while job.state in ACTIVE and (update := self._outcomes.next_update(job, attempt, now)):
            updates.append(update)
            job = update.job
        return updates

    def _send_orders(self, job: Job) -> None:
        attempt = self._attempt_of(job)
        if job.reason.code is Code.RESTORED and job.outcome is None and attempt.unsaved_stop is None:
            return  # its hosts have later orders than the backup did
        may_start = job.state is State.STARTING and job.outcome is None and attempt.unsaved_stop is None
        for host in attempt.hosts:
            needs_grant = may_start and not job.batch_host and host.sent is None
            if not host.link.is_up or (host.is_clean and not needs_grant) or attempt.lease_id in host.link.leftovers:
                continue
            orders, message = self._specifications.orders(job, attempt, host), {}
            if needs_grant:
                message["grant"] = to_json(self._specifications.grant(job, attempt, host))
            elif may_start and job.batch_host and host is attempt.batch and not host.sent_program:
                if program := self._specifications.program(job, attempt):
                    message["program"] = to_json(program)
                host.sent_program = True
            if message or orders != host.sent:
                host.sent, host.may_have_lease, host.was_granted = orders, True, True
                host.link.send({"op": "lease", "id": attempt.lease_id, "orders": to_json(orders), **message})
            if orders.stop is not None:
                self._watch.note_stop_sent(job, host)
            if needs_grant and host.report is not None:
                self._soon(job.id)

    def known_leases(self, link: Link) -> dict[str, float]:
        jobs = {lease: self._ledger.active[job_id] for lease, job_id in link.leases.items()}
        # Of a restored job, the node knows more than the database does.
        return {lease: job.submitted_at for lease, job in jobs.items() if job.reason.code is not Code.RESTORED}

    def on_hello(self, link: Link, hello: Hello) -> None:
        reports = {report.id: report for report in hello.reports}
        to_greet: dict[Link, None] = {}
        for holding in hello.holdings:
            try:
                if job := self._settle(link, holding, reports[holding.id]):
                    self._make_room_for(job)
                    # Its other hosts may have said hello before the job was known.
                    to_greet |= dict.fromkeys(host.link for host in self._attempt_of(job).hosts)
            except Exception as error:
                log.error("%s: cannot take over lease %s: %r", link.name, holding.id, error)
                if _is_storage_fault(error):
                    self._core.wiki.later(self._core.settings.node_timeout / 10, link.greet)
                else:
                    self._links.leave_alone(link, holding, reports[holding.id])
        for other in to_greet:
            if other is not link and other.is_up:
                other.greet()
        for lease, job_id in link.leases.items():
            job, host = self._ledger.active[job_id], self._attempts[job_id].host_at(link)
            assert host is not None
            host.forget_connection()
            report = None if lease in link.leftovers else reports.get(lease)
            host.may_have_lease = report is not None or bool(job.batch_host)
            self._take_report(job_id, host, report or (_no_record(lease, link) if job.batch_host else None), True)

    def _settle(self, link: Link, holding: Holding, report: Report) -> Job | None:
        """Deal with a lease that was not known to be on this host. Returns its job, if that has been taken over.

        It is killed only if it is known to have been given up.
        """
        finding, job = takeover.identify(self._ledger, holding, report)
        # One that ended so long ago may have been committed, and have left the history since.
        is_history = report.phase is Phase.CLEAN and report.ended_seconds_ago > self._core.settings.keep_history
        if finding is Finding.FOREIGN or (job is None and is_history):
            self._links.leave_alone(link, holding, report)
            return None
        if finding is Finding.MISSING:
            with self._ledger.change() as change:
                job = takeover.take_over(change, job, holding)
            log.warning("job %s: taken over from %s, which has it unknown to the database", job.id, link.name)
        assert job is not None
        if finding is Finding.GIVEN_UP or self._attempt_of(job).host_at(link) is None:
            self._links.forget(link, holding.id, holding.nodes, report, _ending_for_leftover(job))
        elif job.reason.code is Code.RESTORED and self._attempt_of(job).batch.link is link:
            with self._ledger.change() as change:
                takeover.confirm(change, job, holding.orders, report)
        return job if finding is Finding.MISSING else None

    def _make_room_for(self, job: Job) -> None:
        """Queue again the jobs that were given a taken-over job's processors, and have yet to start."""
        for host in self._attempt_of(job).hosts:
            for other in map(self._ledger.active.__getitem__, host.link.leases.values()):
                if not other.batch_host and not set(host.nodes).isdisjoint(share.node for share in other.shares):
                    self._attempts[other.id].displaced = Reason(Code.NODE_DOWN, f"job {job.id} was found on its nodes")
                    self._soon(other.id)

    def on_report(self, link: Link, report: Report) -> None:
        job_id = link.leases.get(report.id)
        if job_id is not None and (host := self._attempts[job_id].host_at(link)):
            self._take_report(job_id, host, report, False)

    def _take_report(self, job_id: str, host: HostLease, report: Report | None, is_fresh: bool) -> None:
        if report is not None and report.phase is Phase.CLEAN:
            self._links.clear_stuck(host.link, report.id)
        host.report, host.reported_at, host.report_is_fresh = report, time.time(), is_fresh
        self._soon(job_id)

    def on_link_change(self, link: Link) -> None:
        for job_id in link.leases.values():
            self._soon(job_id)


def end_at_once(change: Change, job: Job, outcome: State, reason: Reason) -> None:
    """Finish an active job without waiting for its hosts. They are told to kill what is left of it."""
    change.put(job := transitions.abort(change.current(job), outcome, reason, change.now))
    change.put(transitions.finish(job))


def _no_record(lease: str, link: Link) -> Report:
    """Speak for a host that has lost a lease under which the job may have run."""
    ending = Ending(State.LOST, Reason(Code.NODE_RESTARTED, f"{link.name} was restarted while the job ran"))
    return Report(lease, Phase.CLEAN, ending=ending, result=Result(ending, time.time()))


def _ending_for_leftover(job: Job) -> Ending:
    reason = job.reason if job.state in FINAL and job.reason else Reason(Code.NODE_DOWN, "the master had given it up")
    return Ending(State.FAILED, reason, ordered=True)


def _is_storage_fault(error: Exception) -> bool:
    return isinstance(error, RaccoonError) and error.code is Fault.STORAGE


def install(core: Core) -> Reconciler:
    # Refused here, where the administrator sees it, and not only by the node daemon.
    spool = Spool(str(core.instance.spool))
    if spool.format == 1:
        starting = (job for job in core.ledger.active.values() if job.state is State.STARTING)
        format1.note_starting_jobs(
            spool.directory, (lease_id(job) for job in starting if job.reason.code is not Code.RESTORED)
        )
    links = Links(core)
    # Limits are on the monotonic clock, but plans, listings and Maui go by start times.
    clock.on_step(core.wiki, links.greet_all)
    clock.on_step(core.wiki, core.rules.changed)
    reconciler = Reconciler(core, links)
    core.methods.add("terminal", reconciler.terminal)
    return reconciler
