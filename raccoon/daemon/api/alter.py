"""The methods that hold, release, requeue and change jobs."""

from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.admission import Admission, admit
from raccoon.daemon.api.batch import JobIds, change_each
from raccoon.daemon.api.fields import JobId, Name, RequestFields
from raccoon.daemon.core import Core
from raccoon.daemon.dependencies import Dependencies
from raccoon.daemon.futures import then
from raccoon.daemon.ledger import Change, unknown_job
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.request import JobRequest
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.model.units import format_duration
from raccoon.store import jobs as stored_jobs

Answer = Future[dict[str, Any]]


def _waiting(jobs: list[Job], job_id: str, verb: str) -> list[Job]:
    """Of an array, the tasks that still wait."""
    if waiting := [job for job in jobs if job.state in WAITING]:
        return waiting
    cause = f"its state is {jobs[0].state}" if len(jobs) == 1 else "none of its tasks is waiting"
    raise RaccoonError(f"cannot {verb} job {job_id}: {cause}", Fault.WRONG_STATE)


class Alterations:
    def __init__(self, core: Core, dependencies: Dependencies) -> None:
        self._core, self._dependencies = core, dependencies

    def hold(self, caller: Caller, ids: JobIds, reason: Name = "") -> Answer:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            holder = "user" if jobs[0].owner.uid == caller.uid else "admin"
            why = f"held by {caller.user}" + (f": {reason}" if reason else "")
            for job in _waiting(jobs, job_id, "hold"):
                change.put(transitions.hold(job, holder, why), "held")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "hold", act)

    def release(self, caller: Caller, ids: JobIds) -> Answer:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            held = [job for job in jobs if job.state is State.HELD]
            for job in held:
                if job.hold == "admin":
                    caller.require_admin(f"release job {job.id} ({job.reason})")
            # A job that has started is no fault: it may be this very call that released it, before a restart.
            for job in held:
                change.put(transitions.release(job), "released", f"by {caller.user}")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "release", act)

    def reject(self, caller: Caller, ids: JobIds, reason: Name) -> Answer:
        caller.require_admin("reject a job")

        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            why = f"rejected by {caller.user}: {reason}"
            for job in _waiting(jobs, job_id, "reject"):
                change.put(transitions.stop(job, State.CANCELLED, why, change.now), "rejected")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "reject", act)

    def requeue(self, caller: Caller, ids: JobIds, asked_at: float) -> Answer:
        """Runs that started after `asked_at` are left alone, which makes the call safe to repeat."""

        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            if jobs[0].request.interactive:
                raise RaccoonError(f"cannot requeue job {job_id}: it is interactive", Fault.WRONG_STATE)
            why = f"requeued by {caller.user}"
            for job in jobs:
                if (job.started_at or 0) > asked_at:
                    continue
                if job.state in ACTIVE:
                    change.put(transitions.stop(job, State.QUEUED, why, change.now), "stopping")
                # Of an array, the tasks that completed have no need to run again.
                elif job.state in FINAL and (len(jobs) == 1 or job.state is not State.COMPLETED):
                    change.put(transitions.rerun(job, why))

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "requeue", act)

    def alter(self, caller: Caller, job_id: JobId, changes: RequestFields) -> Answer:
        """Change a waiting job, or the waiting tasks of an array; or the time limit of a running job."""
        jobs = list(stored_jobs.named(self._core.reader, *parse_id(job_id)))
        if not jobs:
            raise unknown_job(job_id)
        caller.require_owner(jobs[0], "alter")
        if changes.model_fields_set == {"wall_seconds"} and all(job.state not in WAITING for job in jobs):
            return self._core.wiki.call(self._set_limit, caller, job_id, changes.wall_seconds)
        jobs = _waiting(jobs, job_id, "alter")
        before = jobs[0].request
        if any(job.request != before for job in jobs):
            raise RaccoonError(f"the tasks of {job_id} were altered singly, and differ; alter them singly again")
        # A new node specification brings its own number of processors.
        resized = "nodespec" in changes.model_fields_set and "processors" not in changes.model_fields_set
        wanted = changes.applied_to(before._replace(processors=0) if resized else before)
        admission = admit(self._core, jobs[0].owner, wanted)
        return then(admission, self._core.wiki, lambda admitted: self._commit(caller, job_id, before, admitted))

    def _commit(self, caller: Caller, job_id: str, before: JobRequest, admitted: Admission) -> dict[str, Any]:
        core, request = self._core, admitted.request
        jobs = _waiting(core.ledger.find(job_id), job_id, "alter")
        if any(job.request != before for job in jobs):
            raise RaccoonError(f"job {job_id} was changed meanwhile; look at it, and try again", Fault.WRONG_STATE)
        owner = jobs[0].owner
        faults = [*admitted.faults, *(fault for check in core.rules.request_checks for fault in check(owner, request))]
        if faults:
            raise RaccoonError("\n".join(faults))
        # A singleton's name says which jobs it waits for.
        if request.dependencies != before.dependencies or (jobs[0].awaits_dependencies and request.name != before.name):
            request = request._replace(dependencies=self._dependencies.resolve(owner, request, jobs))
            jobs = [job._replace(awaits_dependencies=bool(request.dependencies)) for job in jobs]
        changed = ", ".join(
            key for key, old, new in zip(JobRequest._fields, before, request, strict=True) if old != new
        )
        with core.ledger.change() as change:
            for job in jobs:
                change.put(job._replace(request=request), "altered", f"{changed}, by {caller.user}")
        return {"notices": admitted.notices}

    def _set_limit(self, caller: Caller, job_id: str, wall_seconds: int) -> dict[str, Any]:
        jobs = [job for job in self._core.ledger.find(job_id) if job.state in ACTIVE - {State.CLEANUP}]
        if not jobs:
            raise RaccoonError(f"cannot alter job {job_id}: it has ended", Fault.WRONG_STATE)
        if not wall_seconds:
            raise RaccoonError("a time limit must be above zero")
        if any(wall_seconds > job.request.wall_seconds for job in jobs):
            caller.require_admin("extend a running job")
        detail = f"time limit {format_duration(wall_seconds)}, by {caller.user}"
        with self._core.ledger.change() as change:
            for job in jobs:
                change.put(job._replace(request=job.request._replace(wall_seconds=wall_seconds)), "altered", detail)
        return {"notices": []}


def install(core: Core, dependencies: Dependencies) -> None:
    alterations = Alterations(core, dependencies)
    core.methods.add("hold", alterations.hold)
    core.methods.add("release", alterations.release)
    core.methods.add("reject", alterations.reject)
    core.methods.add("requeue", alterations.requeue)
    core.methods.add("alter", alterations.alter)
