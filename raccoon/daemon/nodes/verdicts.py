"""What follows for a job from its nodes' reports. Pure functions."""

from collections.abc import Callable, Sequence

from raccoon.model import transitions
from raccoon.model.job import Job, Usage
from raccoon.model.lease import Action, Report
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import State
from raccoon.model.units import format_duration

OWNER = "owner"  # who suspends a job for a workstation's owner
_RENICED = "it runs at the lowest priority, since "
_ENDING = (Action.LIMIT, Action.KILL, Action.REQUEUE, Action.LOSE, Action.REFUSE)
# How far a node's clock may be ahead of the master's.
_SKEW_SECONDS = 2


def _first(reports: Sequence[Report], actions: Sequence[str]) -> Report | None:
    return next((report for action in actions for report in reports if report.action == action), None)


def refusal(reports: Sequence[Report]) -> str:
    """Why a job that has not begun cannot."""
    report = _first(reports, _ENDING)
    return report.reason if report else ""


def usage(reports: Sequence[Report]) -> Usage:
    return Usage(sum(report.cpu_seconds for report in reports), sum(report.peak_memory_bytes for report in reports))


def _stop(job: Job, report: Report, now: float) -> Job:
    if report.action == Action.REQUEUE and not job.request.interactive:
        return transitions.stop(
            job, State.QUEUED, Reason(Code.NODE_OWNER, f"it was requeued, since {report.reason}"), now
        )
    if report.action == Action.LIMIT:
        return transitions.stop(job, State.FAILED, Reason(Code.MEMORY_LIMIT, report.reason), now)
    if report.action in (Action.KILL, Action.REQUEUE):
        return transitions.stop(
            job, State.FAILED, Reason(Code.NODE_OWNER, f"it was killed, since {report.reason}"), now
        )
    return transitions.fault(job, State.FAILED, Reason(Code.NODE_RESTARTED, report.reason), now)


def judge(job: Job, reports: Sequence[Report], has_claim: Callable[[str], bool], now: float) -> tuple[Job, str]:
    """A live job as its nodes' reports leave it, and the event for its history."""
    if job.outcome is not None:
        return job, ""
    if report := _first(reports, _ENDING):
        return _stop(job, report, now), ""
    if 0 < job.request.cpu_seconds < usage(reports).cpu_seconds:
        reason = f"on its nodes together, it reached its CPU-time limit of {format_duration(job.request.cpu_seconds)}"
        return transitions.stop(job, State.FAILED, Reason(Code.CPU_LIMIT, reason), now), ""
    if job.state is not State.RUNNING:
        return job, ""
    # A node says that its owner has left a moment before it says so for each job.
    if (report := _first(reports, [Action.STOP])) and any(has_claim(share.node) for share in job.shares):
        return transitions.suspend(job, OWNER, Reason(Code.NODE_OWNER, report.reason), now), ""
    if report := _first(reports, [Action.RENICE]):
        return job._replace(reason=Reason(Code.RENICED, _RENICED + report.reason)), "reniced"
    return (job._replace(reason=NO_REASON), "restored") if job.reason.code is Code.RENICED else (job, "")


def judge_ended(job: Job, reports: Sequence[Report]) -> Job:
    """A node that ends a job can make its program exit before word of the cause has been acted on."""
    report = _first(reports, _ENDING)
    if report is None or job.ended_at is None or report.acted_at > job.ended_at + _SKEW_SECONDS:
        return job
    if job.outcome is State.FAILED or (job.outcome is State.COMPLETED and report.action != Action.LOSE):
        return _stop(job._replace(outcome=None), report, job.ended_at)
    return job


def blame(job: Job, reason: str) -> Job:
    """A job whose program failed while one of its nodes was dying is the node's victim."""
    return transitions.fault(
        job._replace(outcome=None), State.FAILED, Reason(Code.NODE_DOWN, reason), job.ended_at or 0
    )
