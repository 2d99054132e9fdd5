"""The methods that hold, release and reject waiting jobs."""

from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.batch import JobIds, change_each, waiting_among
from raccoon.daemon.api.fields import Name
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.job import Job
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State

Answer = Future[dict[str, Any]]


class Holds:
    def __init__(self, core: Core) -> None:
        self._core = core

    def hold(self, caller: Caller, ids: JobIds, reason: Name = "") -> Answer:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            holder = "user" if jobs[0].owner.uid == caller.uid else "admin"
            why = Reason(Code.HELD, f"held by {caller.user}" + (f": {reason}" if reason else ""), caller.user)
            for job in waiting_among(jobs, job_id, "hold"):
                change.put(transitions.hold(job, holder, why), "held")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "hold", act)

    def release(self, caller: Caller, ids: JobIds) -> Answer:
        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            held = [job for job in jobs if job.state is State.HELD]
            for job in held:
                if job.hold == "admin":
                    caller.require_admin(f"release job {job.id} ({job.reason.text})")
            # A job that has started is no fault: it may be this very call that released it, before a restart.
            for job in held:
                change.put(transitions.release(job), "released", f"by {caller.user}")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "release", act)

    def reject(self, caller: Caller, ids: JobIds, reason: Name) -> Answer:
        caller.require_admin("reject a job")

        def act(change: Change, job_id: str, jobs: list[Job]) -> None:
            why = Reason(Code.REJECTED, f"rejected by {caller.user}: {reason}", caller.user)
            for job in waiting_among(jobs, job_id, "reject"):
                change.put(transitions.stop(job._replace(hold="admin"), State.CANCELLED, why, change.now), "rejected")

        return self._core.wiki.call(change_each, self._core.ledger, caller, ids, "reject", act)


def install(core: Core) -> None:
    holds = Holds(core)
    core.methods.add("hold", holds.hold)
    core.methods.add("release", holds.release)
    core.methods.add("reject", holds.reject)
