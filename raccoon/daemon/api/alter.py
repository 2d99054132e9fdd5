"""The methods that change a job's request, or run it again. Both go through the submit filter, as a new job does."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.admission import admit, faults_of
from raccoon.daemon.api.batch import waiting_among
from raccoon.daemon.api.fields import JobId, RequestFields
from raccoon.daemon.api.job_cap import JobCap
from raccoon.daemon.core import Core
from raccoon.daemon.dependencies import Dependencies
from raccoon.daemon.futures import gather, then
from raccoon.daemon.jobs.deadlines import require_no_old_copy
from raccoon.daemon.jobs.takeover import require_command
from raccoon.daemon.ledger import unknown_job
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.model.units import format_duration
from raccoon.policy.admission import Admission
from raccoon.store import jobs as stored_jobs

_MOST_DISTINCT_REQUESTS = 20
_NO_CHANGES = RequestFields()

Answer = dict[str, Any]
Admitted = dict[JobRequest, Admission]  # by the request that it replaces


def _to_requeue(caller: Caller, jobs: list[Job], asked_at: float, has_changes: bool) -> list[Job]:
    if jobs[0].request.interactive:
        raise RaccoonError(f"cannot requeue job {jobs[0].id}: it is interactive", Fault.WRONG_STATE)
    chosen = []
    for job in jobs:
        # Of an array, the tasks that completed have no need to run again.
        if (job.started_at or 0) > asked_at or (job.state is State.COMPLETED and len(jobs) > 1):
            continue
        if job.state in FINAL and job.hold == "admin":
            caller.require_admin(f"requeue job {job.id}, which an administrator held or rejected")
        if job.outcome in FINAL:
            raise RaccoonError(f"job {job.id} is still ending; requeue it once it has ended", Fault.WRONG_STATE)
        if job.state in ACTIVE and has_changes:
            raise RaccoonError(f"job {job.id} is running; cancel it, then requeue it with changes", Fault.WRONG_STATE)
        chosen.append(job)
    return chosen


class Alterations:
    def __init__(self, core: Core, dependencies: Dependencies, cap: JobCap) -> None:
        self._core, self._dependencies, self._cap = core, dependencies, cap

    def alter(self, caller: Caller, job_id: JobId, changes: RequestFields) -> Future[Answer]:
        """Change a waiting job, or the waiting tasks of an array; or the time limit of a running job."""
        jobs = self._read(caller, job_id, "alter")
        if changes.model_fields_set == {"wall_seconds"} and all(job.state not in WAITING for job in jobs):
            return self._core.wiki.call(self._set_limit, caller, job_id, changes.wall_seconds)
        choose = functools.partial(waiting_among, job_id=job_id, verb="alter")
        return self._change(caller, job_id, jobs, choose, changes)

    def requeue(
        self, caller: Caller, job_id: JobId, asked_at: float, changes: RequestFields = _NO_CHANGES
    ) -> Future[Answer]:
        """Runs that started after `asked_at` are left alone, which makes the call safe to repeat."""
        choose = functools.partial(_to_requeue, caller, asked_at=asked_at, has_changes=bool(changes.model_fields_set))
        return self._change(caller, job_id, self._read(caller, job_id, "requeue"), choose, changes)

    def _read(self, caller: Caller, job_id: str, verb: str) -> list[Job]:
        first = next(stored_jobs.named(self._core.reader, *parse_id(job_id)), None)
        if first is None:
            raise unknown_job(job_id)
        caller.require_owner(first, verb)
        return list(stored_jobs.named(self._core.reader, *parse_id(job_id)))

    def _change(
        self,
        caller: Caller,
        job_id: str,
        jobs: list[Job],
        choose: Callable[[list[Job]], list[Job]],
        changes: RequestFields,
    ) -> Future[Answer]:
        requests = list(dict.fromkeys(job.request for job in choose(jobs)))
        if len(requests) > _MOST_DISTINCT_REQUESTS:
            raise RaccoonError(f"too many tasks of {job_id} were altered singly; name them singly", Fault.OVER_LIMIT)
        if "name" in changes.model_fields_set and not changes.name:
            raise RaccoonError("a job's name cannot be empty")
        # A new node specification brings its own number of processors.
        resized = "nodespec" in changes.model_fields_set and "processors" not in changes.model_fields_set
        wanted = (changes.applied_to(old._replace(processors=0) if resized else old) for old in requests)

        def commit(admissions: list[Admission]) -> Answer:
            # Chosen again, since they may have started or ended while the filter ran.
            chosen = choose(self._core.ledger.find(job_id))
            return self._commit(caller, chosen, dict(zip(requests, admissions, strict=True)))

        return then(gather([admit(self._core, jobs[0].owner, new) for new in wanted]), self._core.wiki, commit)

    def _commit(self, caller: Caller, jobs: list[Job], admitted: Admitted) -> Answer:
        alike: dict[JobRequest, list[Job]] = {}
        for job in jobs:
            alike.setdefault(job.request, []).append(job)
        if not alike.keys() <= admitted.keys():
            raise RaccoonError(f"job {jobs[0].id} was changed meanwhile; look at it, and try again", Fault.WRONG_STATE)
        if jobs:
            require_command(self._core.ledger.db, jobs[0])
        for job in jobs:
            if job.state in FINAL:
                require_no_old_copy(self._core, job)
        checked = {old: self._check(group, admitted[old]) for old, group in alike.items()}
        why = Reason(Code.REQUEUED, f"requeued by {caller.user}")
        with self._core.ledger.change() as change:
            for old, new in checked.items():
                changed = ", ".join(key for key in JobRequest._fields if getattr(old, key) != getattr(new, key))
                for job in alike[old]:
                    if job.state in ACTIVE:
                        change.put(transitions.stop(job, State.QUEUED, why, change.now), "stopping")
                        continue
                    if job.state in FINAL:
                        change.put(job := transitions.rerun(job, why))
                    if new.dependencies != old.dependencies:
                        job = job._replace(awaits_dependencies=bool(new.dependencies))
                    change.put(job._replace(request=new), "altered", f"{changed}, by {caller.user}")
        return {"notices": list(dict.fromkeys(notice for old in alike for notice in admitted[old].notices))}

    def _check(self, jobs: list[Job], admitted: Admission) -> JobRequest:
        owner, old, new = jobs[0].owner, jobs[0].request, admitted.request
        self._cap.require_room(owner, new, sum(job.state in FINAL for job in jobs))
        if faults := faults_of(self._core, owner, admitted, jobs):
            raise RaccoonError("\n".join(faults))
        # A singleton's name says which jobs it waits for.
        if new.dependencies != old.dependencies or (jobs[0].awaits_dependencies and new.name != old.name):
            return new._replace(dependencies=self._dependencies.resolve(owner, new, jobs))
        return new

    def _set_limit(self, caller: Caller, job_id: str, wall_seconds: int) -> Answer:
        jobs = [job for job in self._core.ledger.unfinished(job_id) if job.state in ACTIVE - {State.CLEANUP}]
        if not jobs:
            raise RaccoonError(
                f"cannot alter job {job_id}: it has ended; add --requeue to run it again", Fault.WRONG_STATE
            )
        if not wall_seconds:
            raise RaccoonError("a time limit must be above zero")
        if any(wall_seconds > job.request.wall_seconds for job in jobs):
            caller.require_admin("extend a running job")
        detail = f"time limit {format_duration(wall_seconds)}, by {caller.user}"
        with self._core.ledger.change() as change:
            for job in jobs:
                change.put(transitions.set_time_limit(job, wall_seconds), "altered", detail)
        return {"notices": []}


def install(core: Core, dependencies: Dependencies, cap: JobCap) -> None:
    alterations = Alterations(core, dependencies, cap)
    core.methods.add("alter", alterations.alter)
    core.methods.add("requeue", alterations.requeue)
