"""The methods by which an administrator suspends and resumes jobs."""

from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.fields import JobId
from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model import transitions
from raccoon.model.job import Job
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State


def install(core: Core, gate: Gate) -> None:
    def started(job_id: str) -> list[Job]:
        """If there are none, the first job, so that the refusal names its state."""
        jobs = core.ledger.unfinished(job_id)
        return [job for job in jobs if job.state in (State.RUNNING, State.SUSPENDED)] or jobs[:1]

    def suspend(caller: Caller, job_id: JobId) -> Future[Any]:
        # Not for owners, since a suspended job keeps its memory while its time limit stands still.
        caller.require_admin("suspend a job")

        def act() -> bool:
            with core.ledger.change() as change:
                for job in started(job_id):
                    why = Reason(Code.SUSPENDED, f"suspended by {caller.user}")
                    change.put(transitions.suspend(job, "admin", why, change.now))
            return True

        return core.wiki.call(act)

    def resume(caller: Caller, job_id: JobId) -> Future[Any]:
        caller.require_admin("resume a job")

        def act() -> bool:
            for job in started(job_id):
                gate.resume(job)
            return True

        return core.wiki.call(act)

    core.methods.add("suspend_job", suspend)
    core.methods.add("resume_job", resume)
