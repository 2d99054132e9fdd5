"""Taking over a job that a node is running and the database does not show, as after a restore. Wiki thread only.

Every lease carries its job's record for this. The record leaves out the command and its environment, which are large
and private, so a job that the database never knew cannot be run again.
"""

import json
import sqlite3
from enum import Enum, auto

from raccoon.daemon.ledger import Change, Ledger
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import NO_TASK, Job, Share, parse_id
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.request import Payload
from raccoon.model.states import ACTIVE, FINAL, State
from raccoon.protocol.leases import Holding, Orders, Report
from raccoon.protocol.records import from_json, to_json
from raccoon.store import encoding, submissions

_TAKEN_OVER = "it was found on its node, with no record in the database"


class Finding(Enum):
    """What a lease turns out to be."""

    CURRENT = auto()  # of an active job's present attempt
    GIVEN_UP = auto()  # of an attempt whose end is committed
    MISSING = auto()  # of an attempt that the database lacks
    FOREIGN = auto()  # of a job that cannot be taken over: its id is another's, or it has no record


def encode_job(job: Job, batch_host: str) -> str:
    fields = {key: to_json(getattr(job, key)) for key in ("submitted_at", "false_starts", "shares", "started_at")}
    owner, request = encoding.encode_owner(job.owner), encoding.encode_request(job.request)
    return json.dumps(fields | {"owner": owner, "request": request, "batch_host": batch_host})


def _decode_job(holding: Holding) -> Job:
    fields = json.loads(holding.job)
    job_id, _, attempt = holding.id.rpartition(".")
    owner, request = encoding.decode_owner(fields["owner"]), encoding.decode_request(fields["request"])
    return Job(job_id, *parse_id(job_id), owner, request, fields["submitted_at"])._replace(
        attempt=int(attempt),
        false_starts=fields["false_starts"],
        shares=from_json(tuple[Share, ...], fields["shares"]),
        started_at=fields["started_at"],
        batch_host=fields["batch_host"],
    )


def require_command(db: sqlite3.Connection, job: Job) -> None:
    if not submissions.has_command(db, job.number):
        raise RaccoonError(
            f"job {job.id} was taken over from a node, so its command is not known; submit it again", Fault.WRONG_STATE
        )


def _stored(ledger: Ledger, job_id: str) -> Job | None:
    try:
        return ledger.first(job_id)
    except RaccoonError as error:
        if error.code is Fault.NOT_FOUND:
            return None
        raise


def identify(ledger: Ledger, holding: Holding, report: Report) -> tuple[Finding, Job | None]:
    """Say what a lease is, and give the job that the database has under its id."""
    job_id, _, attempt = holding.id.rpartition(".")
    job = _stored(ledger, job_id)
    # A task of an array may be missing where its submission is there.
    namesake = job or _stored(ledger, job_id.partition("_")[0])
    if namesake is not None and report.submitted_at not in (None, namesake.submitted_at):
        return Finding.FOREIGN, None
    if job is None or job.attempt < int(attempt):
        return Finding.MISSING if holding.job else Finding.FOREIGN, job
    return Finding.CURRENT if job.attempt == int(attempt) and job.state in ACTIVE else Finding.GIVEN_UP, job


def take_over(change: Change, stored: Job | None, holding: Holding) -> Job:
    """Make the lease's attempt its job's present one."""
    found = _decode_job(holding)
    job = _add(change, found) if stored is None else _queued_again(change, stored)
    if not submissions.has_command(change.db, job.number):
        found = found._replace(request=found.request._replace(rerun=False))
    change.put(job := transitions.take_over(job, found), "taken over", _TAKEN_OVER)
    return job


def _add(change: Change, found: Job) -> Job:
    if found.task == NO_TASK or not submissions.exists(change.db, found.number):
        submissions.add(change.db, found.owner, found.request, Payload((), {}), found.submitted_at, None, found.number)
    job = Job(found.id, found.number, found.task, found.owner, found.request, found.submitted_at)
    change.add([job])
    return job


def _queued_again(change: Change, job: Job) -> Job:
    reason = Reason(Code.RESTORED, "it was run again after the backup was made")
    if job.state in ACTIVE:
        change.put(job := transitions.abort(job, State.QUEUED, reason, change.now))
        change.put(job := transitions.finish(job))
    if job.state in FINAL:
        change.put(job := transitions.rerun(job, reason))
    change.put(job := transitions.release(job))
    return job


def confirm(change: Change, job: Job, orders: Orders | None, report: Report) -> None:
    """Go by what a restored job's batch host says, which is later than the database: its time limit and suspension."""
    if job.outcome is not None:
        return
    if report.ending is None:
        job = transitions.explain(job, NO_REASON)
    if orders is not None:
        job = transitions.set_time_limit(job, int(orders.wall_seconds))
    if orders is not None and report.ending is None:
        if orders.suspended_by and job.state is State.STARTING:
            change.put(job := transitions.begin(job, job.started_at or change.now))
        if orders.suspended_by:
            reason = Reason(Code.SUSPENDED, "it was found suspended on its node")
            job = transitions.explain(transitions.suspend(job, orders.suspended_by, reason, change.now), reason)
        elif job.state is State.SUSPENDED:
            job = transitions.resume(job, change.now)
    change.put(job)
