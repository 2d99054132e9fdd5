"""The methods that cancel jobs."""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.batch import JobIds, change_each, for_each
from raccoon.daemon.api.fields import Name
from raccoon.daemon.core import Core
from raccoon.daemon.futures import then
from raccoon.daemon.jobs.reconcile import Reconciler, end_at_once
from raccoon.daemon.ledger import Change
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.reason import Code, Reason
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.store import jobs as stored_jobs

# After a forced cancel: enough for a healthy node to kill the job and say so.
_CONFIRM_SECONDS = 2


def cancel_jobs(change: Change, jobs: Iterable[Job], reason: Reason) -> None:
    for job in jobs:
        stopped = transitions.stop(change.current(job), State.CANCELLED, reason, change.now)
        change.put(stopped, "" if stopped.state in FINAL else "stopping")


def _cancel_named(reason: Reason, change: Change, job_id: str, jobs: list[Job]) -> None:
    live = [job for job in jobs if job.state not in FINAL]
    # Cancelling twice is no fault: the first answer may have been lost in a restart.
    if not live and not stored_jobs.was_cancelled(change.db, *parse_id(job_id)):
        ending = f"as {jobs[0].state}" if job_id == jobs[0].id else "all its tasks"
        raise RaccoonError(f"cannot cancel job {job_id}: it has already ended {ending}", Fault.WRONG_STATE)
    cancel_jobs(change, live, reason)


def _cancelled_by(caller: Caller) -> Reason:
    return Reason(Code.CANCELLED, f"cancelled by {caller.user}", caller.user)


class Cancellations:
    def __init__(self, core: Core, reconciler: Reconciler) -> None:
        self._core, self._ledger, self._reconciler = core, core.ledger, reconciler

    def cancel(self, caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        return self._core.wiki.call(self._cancel, caller, ids)

    def _cancel(self, caller: Caller, ids: Sequence[str]) -> dict[str, Any]:
        reason = _cancelled_by(caller)
        try:
            return change_each(self._ledger, caller, ids, "cancel", functools.partial(_cancel_named, reason))
        except RaccoonError as error:
            if error.code is not Fault.STORAGE:
                raise
            refusal = error
        return for_each(self._ledger, caller, ids, "cancel", lambda _, jobs: self._stop_unsaved(jobs, reason, refusal))

    def force_cancel(self, caller: Caller, ids: JobIds) -> Future[dict[str, Any]]:
        """End jobs without waiting for their nodes, and drain those that do not promptly say that they are clean."""
        caller.require_admin("force a job to end")
        wiki, reason, forced = self._core.wiki, _cancelled_by(caller), list[Job]()

        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            _cancel_named(reason, change, job_id, jobs)
            for job in jobs:
                if change.current(job).state in ACTIVE:
                    end_at_once(change, job, State.CANCELLED, reason)
                    forced.append(job)

        ended, waited = wiki.call(change_each, self._ledger, caller, ids, "cancel", act), Future[None]()
        ended.add_done_callback(lambda _: wiki.later(_CONFIRM_SECONDS if forced else 0, waited.set_result, None))
        return then(waited, wiki, lambda _: ended.result() | {"drained": self._drain_unclean(caller, forced)})

    def _drain_unclean(self, caller: Caller, jobs: Sequence[Job]) -> list[str]:
        drained = set[str]()
        for job in jobs:
            if nodes := self._reconciler.unclean_nodes(job):
                self._core.inventory.drain(nodes, f"{caller.user} forced job {job.id} to end", replace=False)
                drained.update(nodes)
        return sorted(drained)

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
