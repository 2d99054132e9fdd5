"""The methods that list jobs. They read the database on the xmlrpc thread, and never trouble the writer."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from raccoon.daemon.api.batch import JobIds
from raccoon.daemon.api.fields import JobId, Name, Struct
from raccoon.daemon.api.records import describe, describe_fully, summarise
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import unknown_job
from raccoon.daemon.methods import Caller
from raccoon.model.job import NO_TASK, Job, format_id, parse_id
from raccoon.model.job_lists import format_array
from raccoon.model.states import State
from raccoon.store import jobs as stored_jobs
from raccoon.store import submissions

PAGE_JOBS = 5_000
_LAST_TASK = 2**31


class Query(Struct):
    ids: JobIds = ()
    since: float | None = None
    users: frozenset[Name] = frozenset()
    queues: frozenset[Name] = frozenset()
    states: frozenset[State] = frozenset()
    detail: bool = False
    for_table: bool = False  # internal: only what cmstat shows, with an array as one job
    after: JobId | None = None

    def folds(self, job: Job) -> bool:
        return self.for_table and job.task != NO_TASK and not self.ids

    def matches(self, job: Job) -> bool:
        return (
            (not self.users or job.owner.user in self.users)
            and (not self.queues or job.request.current_queue in self.queues)
            and (not self.states or job.state in self.states)
        )


def _past(job: Job, query: Query) -> tuple[int, int]:
    return job.number, _LAST_TASK if query.folds(job) else job.task


class Status:
    def __init__(self, core: Core) -> None:
        self._core, self._db = core, core.reader

    def status(self, caller: Caller, query: Query = Query()) -> dict[str, Any]:  # noqa: B008 - it is frozen
        """One page. `next`, unless null, is the `after` of the next page."""
        after = parse_id(query.after) if query.after else (0, 0)
        page = list(itertools.islice(self._candidates(query, after), PAGE_JOBS))
        detailed = {format_id(*parse_id(job_id)) for job_id in query.ids if query.detail}
        reasons, records = self._core.waiting_reasons, []
        plainly = summarise if query.for_table else describe
        for job in filter(query.matches, page) if query.users or query.queues or query.states else page:
            record = self._detail(caller, job) if job.id in detailed else plainly(job, reasons)
            records.append(record | self._summary(job) if job.task != NO_TASK and query.folds(job) else record)
        if len(page) < PAGE_JOBS:
            return {"jobs": records, "next": None}
        return {"jobs": records, "next": format_id(*_past(page[-1], query))}

    def status_json(self, caller: Caller, query: Query = Query()) -> str:  # noqa: B008
        """The same as JSON text, which is over ten times quicker to encode and decode."""
        return json.dumps(self.status(caller, query), separators=(",", ":"), check_circular=False)

    def _candidates(self, query: Query, after: tuple[int, int]) -> Iterator[Job]:
        if query.ids:
            yield from self._named(query.ids, after)
            return
        while True:
            since = query.since
            for job in (
                stored_jobs.live(self._db, after) if since is None else stored_jobs.recent(self._db, since, after)
            ):
                if job.task == NO_TASK or not query.folds(job):
                    yield job
                elif query.matches(job):
                    yield job
                    # It stands for its array, and the other tasks are skipped unread.
                    after = _past(job, query)
                    break
            else:
                return

    def _summary(self, job: Job) -> dict[str, Any]:
        assert job.request.array is not None
        tasks = {state.value: count for state, count in stored_jobs.count_states(self._db, job.number).items()}
        return {"array": format_array(job.request.array), "tasks": tasks}

    def _named(self, ids: tuple[str, ...], after: tuple[int, int]) -> Iterator[Job]:
        keys = {parse_id(job_id): job_id for job_id in ids}
        for key, job_id in keys.items():
            if not stored_jobs.exists(self._db, *key):
                raise unknown_job(job_id)
        for number, task in sorted(keys):
            if task == NO_TASK or (number, NO_TASK) not in keys:
                yield from stored_jobs.named(self._db, number, task, after)

    def _detail(self, caller: Caller, job: Job) -> dict[str, Any]:
        record = describe_fully(job, self._core.waiting_reasons, time.time())
        events = stored_jobs.events(self._db, job)
        record["events"] = [{"at": one.at, "event": one.event, "detail": one.detail} for one in events]
        record["argv"] = submissions.argv(self._db, job.number) if caller.may_change(job) else None
        return record


def install(core: Core) -> None:
    status = Status(core)
    core.methods.add("status", status.status)
    core.methods.add("status_json", status.status_json)
