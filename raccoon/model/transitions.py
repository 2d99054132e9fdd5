"""The job state machine: pure functions from a job to the job after an event.

Each either returns a job whose move is in `states.MOVES`, or refuses. Repeating an order is harmless.
"""

from collections.abc import Collection

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Share, Usage
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import ACTIVE, FINAL, WAITING, State

# A job that takes its node or its shepherd down with it must not go round for ever.
MAX_ATTEMPTS = 5
MAY_HAVE_RUN = Reason(Code.RESTORED, "restored from a backup, and may have run since it was made")
# An active job has it until its batch host is found to be running it.
_MAY_HAVE_ENDED = Reason(Code.RESTORED, "restored from a backup that was made before its end")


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


def take_over(job: Job, found: Job) -> Job:
    """Start a queued job as the attempt that was found on a node."""
    _require(job, {State.QUEUED}, "take over")
    return found._replace(state=State.STARTING, reason=_MAY_HAVE_ENDED)


def dispatch(job: Job, batch_host: str) -> Job:
    """Name the host that is about to be told to run the program. From now on the job may have run."""
    _require(job, {State.STARTING}, "dispatch")
    return job._replace(batch_host=batch_host, reason=NO_REASON)


def false_start(job: Job, outcome: State, reason: Reason, now: float, avoided_node: str = "") -> Job:
    """End an attempt of which nothing has run."""
    _require(job, {State.STARTING}, "end")
    avoided = (*job.request.avoided_nodes, avoided_node) if avoided_node else job.request.avoided_nodes
    return _avoiding(job, avoided if outcome is State.QUEUED else ())._replace(
        state=State.CLEANUP,
        outcome=outcome,
        reason=reason,
        ended_at=now,
        batch_host="",
        false_starts=job.false_starts + 1,
    )


def _avoiding(job: Job, nodes: tuple[str, ...]) -> Job:
    if nodes == job.request.avoided_nodes:
        return job
    return job._replace(request=job.request._replace(avoided_nodes=nodes))


def explain(job: Job, reason: Reason) -> Job:
    """Say what an active job waits for or suffers, unless it is being stopped."""
    _require(job, ACTIVE, "explain")
    return job if job.outcome is not None else job._replace(reason=reason)


def set_time_limit(job: Job, wall_seconds: int) -> Job:
    _require(job, ACTIVE, "change the time limit of")
    return job._replace(request=job.request._replace(wall_seconds=wall_seconds))


def begin(job: Job, started_at: float) -> Job:
    """The program has been executed."""
    _require(job, {State.STARTING}, "begin")
    reason = job.reason if job.outcome is not None or job.reason.code is Code.RESTORED else NO_REASON
    return _avoiding(job, ())._replace(state=State.RUNNING, started_at=started_at, reason=reason)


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
    # A restored job may well have completed since its backup was made.
    is_safe = not job.request.interactive and job.reason.code is not Code.RESTORED
    return job.request.rerun and is_safe and job.runs < MAX_ATTEMPTS


def end(
    job: Job,
    outcome: State | None,
    reason: Reason,
    ended_at: float,
    exit_code: int | None = None,
    signal: int | None = None,
    usage: Usage | None = None,
) -> Job:
    """The job's processes on its batch host are gone. `outcome` is None to take the one that was ordered."""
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


def abort(job: Job, outcome: State, reason: Reason, now: float) -> Job:
    """Put an active job in cleanup without a word from its hosts. A final outcome that it already has stands."""
    _require(job, ACTIVE, "end")
    if job.outcome not in FINAL:
        job = job._replace(outcome=outcome, reason=reason)
    return job if job.state is State.CLEANUP else end(job, None, reason, now)


def disregard_outcome(job: Job) -> Job:
    """Set aside how the program ended, so that a `stop` or a `fault` can give the real cause."""
    _require(job, {State.CLEANUP}, "blame")
    return job._replace(outcome=None)


def free_nodes(job: Job, kept: Collection[str]) -> Job:
    """Give back the nodes of a job in cleanup, but for these."""
    _require(job, {State.CLEANUP}, "free the nodes of")
    if shares := tuple(share for share in job.shares if share.node in kept):
        return job._replace(shares=shares, original_shares=job.original_shares or job.shares)
    return job


def restore(job: Job, now: float) -> Job:
    """Mark a job that was active when a backup was made. It may have ended since, and must not run again unasked."""
    _require(job, ACTIVE, "restore")
    if job.outcome in FINAL:
        return job
    if job.outcome is None and job.batch_host:
        return job._replace(reason=_MAY_HAVE_ENDED)
    if job.state is State.STARTING and not job.batch_host:
        # A node that has since been given this attempt is running a later one than the database knows.
        job = job._replace(attempt=job.attempt - 1)
        return abort(job, State.HELD, MAY_HAVE_RUN, now)
    return job._replace(outcome=State.HELD, reason=MAY_HAVE_RUN)


def finish(job: Job, on_nodes: Usage = Usage()) -> Job:  # noqa: B008 - it is frozen
    """The job's hosts are clean, and those other than its batch host used this much."""
    _require(job, {State.CLEANUP}, "finish")
    outcome = job.outcome
    assert outcome is not None
    job = job._replace(
        usage=job.usage._replace(
            cpu_seconds=job.usage.cpu_seconds + on_nodes.cpu_seconds,
            peak_memory_bytes=job.usage.peak_memory_bytes + on_nodes.peak_memory_bytes,
        ),
        shares=job.original_shares or job.shares,
        original_shares=(),
    )
    if outcome in WAITING:
        return _waiting_again(job, outcome, job.reason)
    return job._replace(state=outcome, outcome=None)


def rerun(job: Job, reason: Reason) -> Job:
    _require(job, FINAL, "rerun")
    return _waiting_again(_avoiding(job, ()), State.QUEUED, reason)._replace(awaits_dependencies=False)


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
