"""The job state machine: pure functions from a job to the job after an event.

Each either returns a job whose move is in `states.MOVES`, or refuses. Repeating an order is harmless.
"""

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Share, Usage
from raccoon.model.reason import NO_REASON, Reason
from raccoon.model.states import ACTIVE, FINAL, WAITING, State

# A job that takes its node or its shepherd down with it must not go round for ever.
MAX_ATTEMPTS = 5


def _require(job: Job, allowed: frozenset[State] | set[State], verb: str) -> None:
    if job.state not in allowed:
        raise RaccoonError(f"cannot {verb} job {job.id}: its state is {job.state}", Fault.WRONG_STATE)


def _require_not_stopping(job: Job, verb: str) -> None:
    if job.outcome is not None:
        raise RaccoonError(f"cannot {verb} job {job.id}: it is being stopped", Fault.WRONG_STATE)


def hold(job: Job, holder: str, reason: Reason) -> Job:
    _require(job, WAITING, "hold")
    if job.hold == "admin" and holder != "admin":
        return job
    return job._replace(state=State.HELD, hold=holder, reason=reason)


def release(job: Job) -> Job:
    _require(job, WAITING, "release")
    return job._replace(state=State.QUEUED, hold="", reason=NO_REASON) if job.state is State.HELD else job


def start(job: Job, shares: tuple[Share, ...], now: float) -> Job:
    _require(job, {State.QUEUED}, "start")
    if job.awaits_dependencies:
        raise RaccoonError(f"cannot start job {job.id}: it waits for other jobs", Fault.WRONG_STATE)
    if job.request.begin_at > now:
        raise RaccoonError(f"cannot start job {job.id}: its start time has not come", Fault.WRONG_STATE)
    return job._replace(
        state=State.STARTING, reason=NO_REASON, attempt=job.attempt + 1, shares=shares, started_at=now, usage=Usage()
    )


def begin(job: Job, started_at: float) -> Job:
    """The program has been executed."""
    _require(job, {State.STARTING}, "begin")
    return job._replace(state=State.RUNNING, started_at=started_at)


def retime(job: Job, started_at: float) -> Job:
    """The clock was set, and this is the start time by the new one."""
    step = started_at - (job.started_at or started_at)
    return job._replace(started_at=started_at, suspended_at=job.suspended_at and job.suspended_at + step)


def suspend(job: Job, by: str, reason: Reason, now: float) -> Job:
    _require(job, {State.RUNNING, State.SUSPENDED}, "suspend")
    _require_not_stopping(job, "suspend")
    if job.state is State.SUSPENDED:
        return job
    return job._replace(state=State.SUSPENDED, suspended_by=by, suspended_at=now, reason=reason)


def resume(job: Job, now: float) -> Job:
    _require(job, {State.RUNNING, State.SUSPENDED}, "resume")
    _require_not_stopping(job, "resume")
    if job.suspended_at is None:
        return job
    paused = job.suspended_seconds + max(0.0, now - job.suspended_at)
    return job._replace(
        state=State.RUNNING, reason=NO_REASON, suspended_by="", suspended_at=None, suspended_seconds=paused
    )


def stop(job: Job, outcome: State, reason: Reason, now: float) -> Job:
    """End a waiting job, or order an active one to stop. An outcome of queued or held runs it again."""
    _require(job, WAITING | ACTIVE, "stop")
    if job.state in WAITING:
        # An administrator's hold outlasts the job, or cancelling and requeueing would get round it.
        holder = job.hold if job.hold == "admin" else ""
        return job if outcome in WAITING else job._replace(state=outcome, hold=holder, reason=reason, ended_at=now)
    # The first order stands, except that ending a job for good overrules running it again.
    if job.outcome is None or (job.outcome in WAITING and outcome is State.CANCELLED):
        return job._replace(outcome=outcome, reason=reason)
    return job


def fault(job: Job, outcome: State, reason: Reason, now: float) -> Job:
    """Stop a job for a cause outside it. It is queued again if its user allowed that."""
    return stop(job, State.QUEUED if _may_rerun(job) else outcome, reason, now)


def _may_rerun(job: Job) -> bool:
    return job.request.rerun and not job.request.interactive and job.attempt < MAX_ATTEMPTS


def end(
    job: Job,
    outcome: State | None,
    reason: Reason,
    ended_at: float,
    exit_code: int | None = None,
    signal: int | None = None,
    usage: Usage | None = None,
) -> Job:
    """The job's processes on the master are gone. `outcome` is None if they stopped on the daemon's order."""
    _require(job, ACTIVE - {State.CLEANUP}, "end")
    # A node's fault or limit often makes the program fail before the order to stop arrives, and is the real cause.
    if job.outcome is not None and outcome is not State.COMPLETED:
        outcome, reason = job.outcome, job.reason
    elif outcome is State.LOST and _may_rerun(job):
        outcome = State.QUEUED
    return job._replace(
        state=State.CLEANUP,
        outcome=outcome or State.CANCELLED,
        reason=reason,
        ended_at=ended_at,
        exit_code=exit_code,
        signal=signal,
        usage=usage or Usage(wall_seconds=job.elapsed_seconds(ended_at)),
        suspended_by="",
        suspended_at=None,
    )


def finish(job: Job, on_nodes: Usage) -> Job:
    """The job's nodes are clean, and used this much."""
    _require(job, {State.CLEANUP}, "finish")
    outcome = job.outcome
    assert outcome is not None
    job = job._replace(
        usage=job.usage._replace(
            cpu_seconds=job.usage.cpu_seconds + on_nodes.cpu_seconds,
            peak_memory_bytes=job.usage.peak_memory_bytes + on_nodes.peak_memory_bytes,
        )
    )
    if outcome in WAITING:
        return _waiting_again(job, outcome, job.reason)
    return job._replace(state=outcome, outcome=None)


def rerun(job: Job, reason: Reason) -> Job:
    _require(job, FINAL, "rerun")
    return _waiting_again(job, State.QUEUED, reason)._replace(awaits_dependencies=False)


def _waiting_again(job: Job, state: State, reason: Reason) -> Job:
    # Usage stays until the next start, so that the attempt that just ended can be charged.
    return job._replace(
        state=state,
        reason=reason,
        hold="system" if state is State.HELD else "",
        shares=(),
        batch_host="",
        started_at=None,
        ended_at=None,
        suspended_seconds=0.0,
        outcome=None,
        exit_code=None,
        signal=None,
    )
