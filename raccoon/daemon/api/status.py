"""The methods that list jobs. They read the database on the xmlrpc thread, and never trouble the writer."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from raccoon.daemon.api.batch import JobIds
from raccoon.daemon.api.fields import JobId, Name, Struct
from raccoon.daemon.api.records import describe, describe_fully
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import unknown_job
from raccoon.daemon.methods import Caller
from raccoon.model.job import NO_TASK, Job, parse_id
from raccoon.model.states import State
from raccoon.store import jobs as stored_jobs
from raccoon.store import submissions

PAGE_JOBS = 5_000


class Query(Struct):
    ids: JobIds = ()
    since: float | None = None
    users: frozenset[Name] = frozenset()
    queues: frozenset[Name] = frozenset()
    states: frozenset[State] = frozenset()
    detail: bool = False
    after: JobId | None = None

    def matches(self, job: Job) -> bool:
        return (
            (not self.users or job.owner.user in self.users)
            and (not self.queues or job.request.queue in self.queues)
            and (not self.states or job.state in self.states)
        )


class Status:
    def __init__(self, core: Core) -> None:
        self._core, self._db = core, core.reader

    def status(self, caller: Caller, query: Query = Query()) -> dict[str, Any]:  # noqa: B008 - it is frozen
        """One page. `next`, unless null, is the `after` of the next page."""
        page = list(itertools.islice(self._candidates(query), PAGE_JOBS))
        reasons = self._core.waiting_reasons
        jobs = filter(query.matches, page)
        return {
            "jobs": [self._detail(caller, job) if query.detail else describe(job, reasons) for job in jobs],
            "next": page[-1].id if len(page) == PAGE_JOBS else None,
        }

    def status_json(self, caller: Caller, query: Query = Query()) -> str:  # noqa: B008
        """The same as JSON text, which is over ten times quicker to encode and decode."""
        return json.dumps(self.status(caller, query), separators=(",", ":"))

    def _candidates(self, query: Query) -> Iterator[Job]:
        after = parse_id(query.after) if query.after else (0, 0)
        if query.ids:
            return self._named(query.ids, after)
        if query.since is None:
            return stored_jobs.live(self._db, after)
        return stored_jobs.recent(self._db, query.since, after)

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
        record["events"] = [event._asdict() for event in stored_jobs.events(self._db, job)]
        record["argv"] = submissions.argv(self._db, job.number) if caller.may_change(job) else None
        return record


def install(core: Core) -> None:
    status = Status(core)
    core.methods.add("status", status.status)
    core.methods.add("status_json", status.status_json)
