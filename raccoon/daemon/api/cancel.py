"""The `cancel` method."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.batch import JobIds, change_each
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job
from raccoon.model.states import FINAL, State


def cancel_jobs(change: Change, jobs: Iterable[Job], reason: str) -> None:
    for job in jobs:
        stopped = transitions.stop(change.current(job), State.CANCELLED, reason, change.now)
        change.put(stopped, "" if stopped.state in FINAL else "stopping")


def install(core: Core) -> None:
    def cancel(caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            live = [job for job in jobs if job.state not in FINAL]
            # Cancelling twice is no fault: the first answer may have been lost in a restart.
            if not live and all(job.state is not State.CANCELLED for job in jobs):
                ending = f"as {jobs[0].state}" if len(jobs) == 1 else "all its tasks"
                raise RaccoonError(f"cannot cancel job {job_id}: it has already ended {ending}", Fault.WRONG_STATE)
            cancel_jobs(change, live, f"cancelled by {caller.user}")

        return core.wiki.call(change_each, core.ledger, caller, ids, "cancel", act)

    core.methods.add("cancel", cancel)
