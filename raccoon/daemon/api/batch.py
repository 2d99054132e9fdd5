"""Changing several jobs in one transaction, where one refusal does not stop the rest. Belongs to the wiki thread."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field

from raccoon.daemon.api.fields import JobId
from raccoon.daemon.ledger import Change, Ledger
from raccoon.daemon.methods import Caller
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, parse_id
from raccoon.model.states import WAITING

MAX_IDS = 10_000
JobIds = Annotated[tuple[JobId, ...], Field(max_length=MAX_IDS)]


def change_each(
    ledger: Ledger, caller: Caller, ids: Sequence[str], verb: str, act: Callable[[Change, str, list[Job]], None]
) -> dict[str, Any]:
    """Do `for_each` in one transaction. `act` refuses, if at all, before it changes any job."""
    with ledger.change() as change:
        return for_each(
            ledger, caller, ids, verb, lambda job_id, jobs: act(change, job_id, list(map(change.current, jobs)))
        )


def for_each(
    ledger: Ledger, caller: Caller, ids: Sequence[str], verb: str, act: Callable[[str, list[Job]], None]
) -> dict[str, Any]:
    """Call `act` with each id that the caller may change, and `Ledger.unfinished` of it. Lists what was refused."""
    done, refused, seen = [], [], set()
    for job_id in dict.fromkeys(ids):
        try:
            caller.require_owner(ledger.first(job_id), verb)
            if (key := parse_id(job_id)) not in seen:
                act(job_id, ledger.unfinished(job_id))
                seen.add(key)
        except RaccoonError as error:
            refused.append({"id": job_id, "code": int(error.code), "message": str(error)})
        else:
            done.append(job_id)
    return {"done": done, "refused": refused}


def waiting_among(jobs: list[Job], job_id: str, verb: str) -> list[Job]:
    """Of an array, the tasks that still wait."""
    if waiting := [job for job in jobs if job.state in WAITING]:
        return waiting
    cause = f"its state is {jobs[0].state}" if job_id == jobs[0].id else "none of its tasks is waiting"
    raise RaccoonError(f"cannot {verb} job {job_id}: {cause}", Fault.WRONG_STATE)
