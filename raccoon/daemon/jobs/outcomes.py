"""What follows for an active job from its hosts' reports. Nothing here sends or commits.

The hosts' word stands: each says how and why it ended the job, so nothing is inferred from times or sentences.
"""

from collections.abc import Callable
from typing import NamedTuple

from raccoon.daemon.clock import STEP_SECONDS
from raccoon.daemon.jobs.attempt import AttemptState, FailedStart, HostLease
from raccoon.daemon.jobs.failed_starts import FailedStarts
from raccoon.model import transitions
from raccoon.model.job import MASTER_HOST, OWNER, Job, Usage
from raccoon.model.node_policy import OwnerAction
from raccoon.model.reason import HOST_FAULTS, NO_REASON, OWN_ENDINGS, Code, Reason
from raccoon.model.states import WAITING, State
from raccoon.model.units import format_duration
from raccoon.protocol.leases import Ending, Phase, Result

# A job that one of these stops before it has begun is queued again.
_NOT_THE_JOBS_DOING = HOST_FAULTS | {
    Code.NODE_OWNER,
    Code.START_REFUSED,
    Code.NODE_ERROR,
    Code.START_TIMEOUT,
    Code.OPENING_FILES,
    Code.PROCESS_SHORTAGE,
    Code.DISK_FULL,
}


class JobUpdate(NamedTuple):
    job: Job
    event: str = ""  # for the job's history, if its new state does not say it all


class Outcomes:
    def __init__(self, failed_starts: FailedStarts, owner_has_claim: Callable[[str], bool]) -> None:
        self._failed_starts, self._owner_has_claim = failed_starts, owner_has_claim

    def next_update(self, job: Job, attempt: AttemptState, now: float) -> JobUpdate | None:
        """Work out the job's next change. None if it is as it should be."""
        if (stop := attempt.unsaved_stop) and (stopped := transitions.stop(job, stop.outcome, stop.reason, now)) != job:
            return JobUpdate(stopped, "stopping")
        if job.state is State.CLEANUP:
            update = self._clean_up(job, attempt, now)
        elif job.batch_host:
            update = self._follow(job, attempt, now)
        else:
            update = self._prepare(job, attempt, now)
        return None if update.job == job else update

    def _prepare(self, job: Job, attempt: AttemptState, now: float) -> JobUpdate:
        """Commit the batch host once every host is ready. Until then nothing of the job can run."""
        if job.outcome is not None:
            return JobUpdate(transitions.false_start(job, job.outcome, job.reason, now))
        if attempt.displaced:
            return self._refused(job, attempt, None, attempt.displaced, now)
        for host in attempt.hosts:
            if refusal := host.given_up or (host.ending and host.ending.reason):
                return self._refused(job, attempt, host, refusal, now)
        late = next((host for host in attempt.hosts if not _is_ready(host)), None)
        if late is None:
            batch = attempt.batch.link
            return JobUpdate(transitions.dispatch(job, MASTER_HOST if batch.is_local else batch.name))
        waits_for = late.report.waits_for if late.report else NO_REASON
        if not attempt.is_overdue:
            return JobUpdate(transitions.explain(job, waits_for))
        if waits_for:
            refusal = Reason(waits_for.code, f"on {late.link.name} it still {waits_for.text}")
        else:
            is_silent = not late.link.is_up or not late.link.is_answering
            refusal = Reason(
                Code.NODE_DOWN if is_silent else Code.START_TIMEOUT, f"{late.link.name} was not ready in time"
            )
        return self._refused(job, attempt, late, refusal, now)

    def _refused(self, job: Job, attempt: AttemptState, host: HostLease | None, why: Reason, now: float) -> JobUpdate:
        attempt.failed_start = FailedStart(why) if host is None else FailedStart.on(host, why)
        return JobUpdate(self._failed_starts.after_refusal(job, attempt.failed_start, now), "refused")

    def _follow(self, job: Job, attempt: AttemptState, now: float) -> JobUpdate:
        batch, report = attempt.batch, attempt.batch.report
        if (started_at := _started_at(batch)) is not None:
            if job.state is State.STARTING:
                return JobUpdate(transitions.begin(job, started_at))
            if batch.report_is_fresh and abs(started_at - (job.started_at or 0)) > STEP_SECONDS:
                return JobUpdate(transitions.retime(job, started_at), "clock set")
        if report is not None and report.result is not None:
            return self._end(job, attempt, report.result, batch.reported_at - report.ended_seconds_ago)
        if batch.given_up:
            if job.outcome is None:
                return JobUpdate(transitions.fault(job, State.FAILED, batch.given_up, now))
            return JobUpdate(transitions.end(job, None, NO_REASON, now))
        if job.outcome is not None or job.reason.code is Code.RESTORED:
            return JobUpdate(job)
        if fault := _first_fault(attempt):
            return JobUpdate(_stop(job, fault, now))
        used_seconds = sum(_usage(host).cpu_seconds for host in attempt.hosts)
        if 0 < job.request.cpu_seconds < used_seconds and report is not None and report.ending is None:
            limit = format_duration(job.request.cpu_seconds)
            reason = Reason(Code.CPU_LIMIT, f"on its nodes together, it reached its CPU-time limit of {limit}")
            return JobUpdate(transitions.stop(job, State.FAILED, reason, now))
        if job.state is State.STARTING:
            return JobUpdate(transitions.explain(job, report.waits_for if report else NO_REASON))
        return self._follow_owners(job, attempt, now) if job.state is State.RUNNING else JobUpdate(job)

    def _end(self, job: Job, attempt: AttemptState, result: Result, ended_at: float) -> JobUpdate:
        outcome, reason = result.ending.outcome, result.ending.reason
        ended_at = max(ended_at, job.started_at or 0)
        if job.reason.code is Code.RESTORED:
            # This attempt's failure says nothing of a later one, which may have completed.
            if outcome in WAITING or (result.never_began and outcome is not State.CANCELLED):
                outcome, reason = State.HELD, transitions.MAY_HAVE_RUN
            elif reason.code is Code.NODE_RESTARTED:
                reason = job.reason
        elif result.never_began and job.state is not State.STARTING:
            outcome = State.LOST
            reason = Reason(Code.DAMAGED_FILE, f"the record of its start on {attempt.batch.link.name} is gone")
        elif result.never_began:
            cause = job.reason if job.outcome is not None else reason
            if cause.code in _NOT_THE_JOBS_DOING:
                return self._refused(job, attempt, None if job.outcome else attempt.batch, cause, ended_at)
            if cause.code is Code.START_FAILED and job.batch_host != MASTER_HOST:
                attempt.failed_start = FailedStart.on(attempt.batch, cause)
                if elsewhere := self._failed_starts.after_failure(job, attempt.failed_start, ended_at):
                    return JobUpdate(elsewhere, "refused")
        is_measured = result.elapsed_seconds is not None or result.never_began
        usage = result.usage if is_measured else None
        return JobUpdate(transitions.end(job, outcome, reason, ended_at, result.exit_code, result.signal, usage))

    def _follow_owners(self, job: Job, attempt: AttemptState, now: float) -> JobUpdate:
        reports = [host.report for host in attempt.hosts if host.report is not None]
        claims = {report.owner_action: report.owner_reason for report in reversed(reports)}
        # A node says that its owner has left a moment before it says so for each job.
        if OwnerAction.STOP in claims and any(self._owner_has_claim(share.node) for share in job.shares):
            return JobUpdate(transitions.suspend(job, OWNER, Reason(Code.NODE_OWNER, claims[OwnerAction.STOP]), now))
        if OwnerAction.RENICE in claims:
            reason = Reason(Code.RENICED, f"it runs at the lowest priority, since {claims[OwnerAction.RENICE]}")
            return JobUpdate(transitions.explain(job, reason), "reniced")
        if job.reason.code is Code.RENICED and len(reports) == len(attempt.hosts):
            return JobUpdate(transitions.explain(job, NO_REASON), "restored")
        return JobUpdate(job)

    def _clean_up(self, job: Job, attempt: AttemptState, now: float) -> JobUpdate:
        """Finish the job once its hosts are clean or given up. One that was given up is cleaned on its return."""
        if not all(host.is_clean or host.given_up for host in attempt.hosts):
            return JobUpdate(job)
        if job.batch_host and job.reason.code in OWN_ENDINGS and (cause := _cause_elsewhere(job, attempt)):
            return JobUpdate(_stop(transitions.disregard_outcome(job), cause, now))
        doubtful = [host for host in attempt.hosts if host.may_still_run and not host.is_clean]
        if doubtful and job.batch_host and job.outcome in WAITING:
            # An old copy may still be running there, so the job waits, but its other nodes need not.
            return JobUpdate(transitions.free_nodes(job, kept={node for host in doubtful for node in host.nodes}))
        used = [_usage(host) for host in attempt.others]
        on_others = Usage(sum(each.cpu_seconds for each in used), sum(each.peak_memory_bytes for each in used))
        return JobUpdate(transitions.finish(job, on_others))


def _is_ready(host: HostLease) -> bool:
    # A report from before this connection's grant may be of a lease whose term has been running for long.
    return host.link.is_up and host.sent is not None and host.report is not None and host.report.phase is Phase.READY


def _started_at(host: HostLease) -> float | None:
    """Work out when the program began, on the master's clock."""
    if (report := host.report) is None:
        return None
    if report.result is not None and report.result.elapsed_seconds is not None:
        return host.reported_at - report.ended_seconds_ago - report.result.elapsed_seconds
    return None if report.started_seconds_ago is None else host.reported_at - report.started_seconds_ago


def _usage(host: HostLease) -> Usage:
    if host.report is None:
        return Usage()
    return host.report.result.usage if host.report.result else Usage(host.report.cpu_seconds)


def _first_fault(attempt: AttemptState) -> Ending | None:
    """Find why another host cannot go on with the job.

    That counts if it cut a step short, or if the program is known to be running still.
    """
    batch = attempt.batch
    # Otherwise the program may have ended well before the other host gave the job up, as while the master was away.
    is_running = batch.link.is_up and batch.report is not None and batch.report.ending is None
    for host in attempt.others:
        if host.ending and (host.ending.interrupted or is_running):
            return host.ending
        if host.given_up and is_running:
            return Ending(State.FAILED, host.given_up)
    return None


def _cause_elsewhere(job: Job, attempt: AttemptState) -> Ending | None:
    """Find what another host did, or suffered, that made the program exit before it could be told to stop.

    A limit or an owner that cut a step short is the cause whatever the exit status. A host's fault explains only a
    failure: a program that exits with 0 in spite of it has completed.
    """
    has_failed = job.outcome is State.FAILED
    for host in attempt.others:
        if (ending := host.ending) and ending.reason.code not in HOST_FAULTS:
            if ending.interrupted:
                return ending
        elif ending and has_failed and (ending.interrupted or ending.reason.code is Code.NODE_RESTARTED):
            return ending
        elif has_failed and host.given_up.code is Code.NODE_DOWN and not host.is_clean:
            return Ending(State.FAILED, host.given_up)
    return None


def _stop(job: Job, ending: Ending, now: float) -> Job:
    """Stop a job for what happened on a host other than its batch host."""
    if ending.reason.code in HOST_FAULTS:
        return transitions.fault(job, State.FAILED, ending.reason, now)
    return transitions.stop(job, ending.outcome, ending.reason, now)
