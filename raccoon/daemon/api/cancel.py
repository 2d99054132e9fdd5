"""The methods that cancel jobs."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.batch import JobIds, change_each, for_each
from raccoon.daemon.api.fields import Name
from raccoon.daemon.core import Core
from raccoon.daemon.jobs.reconcile import Reconciler, end_at_once
from raccoon.daemon.ledger import Change
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.reason import Code, Reason
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.store import jobs as stored_jobs


def cancel_jobs(change: Change, jobs: Iterable[Job], reason: Reason) -> None:
    for job in jobs:
        stopped = transitions.stop(change.current(job), State.CANCELLED, reason, change.now)
        change.put(stopped, "" if stopped.state in FINAL else "stopping")


def _cancelled_by(caller: Caller) -> Reason:
    return Reason(Code.CANCELLED, f"cancelled by {caller.user}", caller.user)


class Cancellations:
    def __init__(self, core: Core, reconciler: Reconciler) -> None:
        self._core, self._ledger, self._reconciler = core, core.ledger, reconciler

    def cancel(self, caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        return self._core.wiki.call(self._cancel, caller, ids, force=False)

    def force_cancel(self, caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        """End jobs without waiting for their nodes, and drain those that are not known to be clean."""
        caller.require_admin("force a job to end")
        return self._core.wiki.call(self._cancel, caller, ids, force=True)

    def _cancel(self, caller: Caller, ids: Sequence[str], force: bool) -> dict[str, Any]:
        reason, unclean = _cancelled_by(caller), dict[str, list[str]]()

        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            live = [job for job in jobs if job.state not in FINAL]
            # Cancelling twice is no fault: the first answer may have been lost in a restart.
            if not live and not stored_jobs.was_cancelled(change.db, *parse_id(job_id)):
                ending = f"as {jobs[0].state}" if job_id == jobs[0].id else "all its tasks"
                raise RaccoonError(f"cannot cancel job {job_id}: it has already ended {ending}", Fault.WRONG_STATE)
            cancel_jobs(change, live, reason)
            for job in live:
                if force and job.state in ACTIVE:
                    unclean[job.id] = self._reconciler.unclean_nodes(job)
                    end_at_once(change, job, State.CANCELLED, reason)

        try:
            answer = change_each(self._ledger, caller, ids, "cancel", act)
        except RaccoonError as error:
            if force or error.code is not Fault.STORAGE:
                raise
            refusal = error
            return for_each(
                self._ledger, caller, ids, "cancel", lambda _, jobs: self._stop_unsaved(jobs, reason, refusal)
            )
        for job_id, nodes in unclean.items():
            self._core.inventory.drain(nodes, f"{caller.user} forced job {job_id} to end", replace=False)
        return answer | {"drained": sorted({node for nodes in unclean.values() for node in nodes})} if force else answer

    def _stop_unsaved(self, jobs: Sequence[Job], reason: Reason, refusal: RaccoonError) -> None:
        """Stop the jobs that run, though the disk is full: one of them may be what fills it."""
        for job in jobs:
            if job.state in ACTIVE:
                self._reconciler.stop_unsaved(job, State.CANCELLED, reason)
        if any(job.state in WAITING for job in jobs):
            stopped = "; the running ones were stopped" if any(job.state in ACTIVE for job in jobs) else ""
            raise RaccoonError(f"cannot cancel a waiting job: {refusal}{stopped}", Fault.STORAGE)

    def cancel_own(self, caller: Caller, name: Name | None = None) -> Future[int]:
        """Cancel the caller's unfinished jobs, or those of them with this name. Returns how many there were."""

        def act() -> int:
            own = (job for job in self._ledger.jobs.values() if job.owner.uid == caller.uid)
            jobs = [job for job in own if name in (None, job.request.name)]
            try:
                with self._ledger.change() as change:
                    cancel_jobs(change, jobs, _cancelled_by(caller))
            except RaccoonError as error:
                if error.code is not Fault.STORAGE:
                    raise
                self._stop_unsaved(jobs, _cancelled_by(caller), error)
            return len(jobs)

        return self._core.wiki.call(act)


def install(core: Core, reconciler: Reconciler) -> None:
    cancellations = Cancellations(core, reconciler)
    core.methods.add("cancel", cancellations.cancel)
    core.methods.add("force_cancel", cancellations.force_cancel)
    core.methods.add("cancel_own", cancellations.cancel_own)
