"""The methods behind `raccoon batchview` and `raccoon allocations`. They work on the wiki thread."""

import functools
import itertools
import json
import time
from concurrent.futures import Future
from typing import Annotated, Any

from pydantic import Field

from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON
from raccoon.policy.allocations import CUT_OFF
from raccoon.sched.line import appointments, in_order

MAX_LISTED = 100_000


def _best_jobs(core: Core, gate: Gate, limit: int, now: float) -> list[Job]:
    scheduler = gate.scheduler
    if core.settings.scheduler == "maui":
        # Only the better half of what Maui is offered is in strict order.
        return [job for job in gate.waiting(2 * limit + 10) if job.request.begin_at <= now][:limit]
    cohorts = (
        one for one in scheduler.backlog.cohorts.values() if one.begin_at <= now or one in scheduler.backlog.reserving
    )
    jobs = [job for cohort in cohorts for job in itertools.islice(cohort.jobs, limit)]
    return in_order(scheduler.snapshot_of(jobs), now)[:limit]


def _batchview(core: Core, gate: Gate, limit: int) -> str:
    policy, now = core.policy, time.time()
    reason = functools.cache(functools.partial(policy.reason, now=now))
    appointed = {job.id for job in appointments(gate.scheduler.snapshot_of(gate.reserving()), now)}

    def describe(job: Job) -> dict[str, Any]:
        request, place = job.request, policy.place_of(job)
        facility, *groups = policy.site.project(request.project).facility or (None,)
        standing = policy.standings.get(request.project)
        why = "it has a reservation for its start time" if job.id in appointed else reason(place)
        return {
            "id": job.id,
            "name": request.name,
            "user": job.owner.user,
            "queue": policy.placed(request).current_queue,
            "project": request.project or None,
            "facility": facility,
            "group": "/".join(groups) or None,
            "processors": request.processors,
            "wall_seconds": request.wall_seconds,
            "priority": place.priority,
            "flags": standing.flags if standing else (),
            "reason": f"{standing.cause}; {why}" if standing else why,
            "waiting_reason": core.waiting_reasons.get(job.id, NO_REASON).text or None,
        }

    jobs = [describe(job) for job in _best_jobs(core, gate, limit, now)]
    return json.dumps({"order": core.settings.order, "jobs": jobs, "not_listed": len(core.ledger.waiting) - len(jobs)})


def _allocations(core: Core) -> dict[str, Any]:
    policy = core.policy
    report: dict[str, Any] = {"projects": [], "divisions": []}
    for account, windows in policy.allocations(time.time()):
        flags = {window.flag for window in windows if window.flag} | (
            {CUT_OFF} if account.allocation.cut_off else set()
        )
        entry: dict[str, Any] = {"name": account.name}
        if account.kind == "project":
            entry["division"] = policy.site.project(account.name).division or None
            flags.update(standing.flags if (standing := policy.standings.get(account.name)) else ())
        entry |= {"flags": sorted(flags), "windows": [window._asdict() for window in windows]}
        report[f"{account.kind}s"].append(entry)
    return report


def install(core: Core, gate: Gate) -> None:
    def batchview_json(caller: Caller, limit: Annotated[int, Field(ge=1, le=MAX_LISTED)]) -> Future[str]:
        return core.wiki.call(_batchview, core, gate, limit)

    def allocations(caller: Caller) -> Future[dict[str, Any]]:
        return core.wiki.call(_allocations, core)

    core.methods.add("batchview_json", batchview_json)
    core.methods.add("allocations", allocations)
