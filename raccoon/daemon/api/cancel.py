"""The `cancel` method."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.batch import JobIds, change_each
from raccoon.daemon.api.fields import Name
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.reason import Code, Reason
from raccoon.model.states import FINAL, State
from raccoon.store import jobs as stored_jobs


def cancel_jobs(change: Change, jobs: Iterable[Job], reason: Reason) -> None:
    for job in jobs:
        stopped = transitions.stop(change.current(job), State.CANCELLED, reason, change.now)
        change.put(stopped, "" if stopped.state in FINAL else "stopping")


def _cancelled_by(caller: Caller) -> Reason:
    return Reason(Code.CANCELLED, f"cancelled by {caller.user}", caller.user)


def install(core: Core) -> None:
    def cancel(caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            live = [job for job in jobs if job.state not in FINAL]
            # Cancelling twice is no fault: the first answer may have been lost in a restart.
            if not live and not stored_jobs.was_cancelled(change.db, *parse_id(job_id)):
                ending = f"as {jobs[0].state}" if job_id == jobs[0].id else "all its tasks"
                raise RaccoonError(f"cannot cancel job {job_id}: it has already ended {ending}", Fault.WRONG_STATE)
            cancel_jobs(change, live, _cancelled_by(caller))

        return core.wiki.call(change_each, core.ledger, caller, ids, "cancel", act)

    def cancel_own(caller: Caller, name: Name | None = None) -> Future[int]:
        """The caller's unfinished jobs, or those of them with this name. Returns how many there were."""

        def act() -> int:
            own = (job for job in core.ledger.jobs.values() if job.owner.uid == caller.uid)
            jobs = [job for job in own if name in (None, job.request.name)]
            with core.ledger.change() as change:
                cancel_jobs(change, jobs, _cancelled_by(caller))
            return len(jobs)

        return core.wiki.call(act)

    core.methods.add("cancel", cancel)
    core.methods.add("cancel_own", cancel_own)
