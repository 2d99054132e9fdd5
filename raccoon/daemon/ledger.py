"""The live jobs, and the only way to change them. Belongs to the wiki thread.

    with ledger.change() as change:
        change.put(transitions.hold(job, "user", Reason(Code.HELD, "held by its owner")))

Memory changes only after the commit, so a refused write leaves everything as it was.
"""

import contextlib
import itertools
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import NO_TASK, Job, parse_id
from raccoon.model.request import JobRequest
from raccoon.model.states import ACTIVE, FINAL, MOVES, WAITING
from raccoon.store import jobs as stored_jobs
from raccoon.store.database import transaction

log = logging.getLogger(__name__)


class Update(NamedTuple):
    before: Job | None  # None for a new job
    after: Job
    event: str  # "submitted", the new state, or the word given to `put`; empty for a quiet change


class Change:
    """One transaction. `db` takes the rows of other tables that must commit with it."""

    def __init__(self, ledger: "Ledger") -> None:
        self.db = ledger.db
        self.now = time.time()
        self.updates: list[Update] = []
        self.on_durable: Callable[[], object] = lambda: None  # called before the listeners, which may take a while
        self.added: dict[int, dict[str, Job]] = {}
        self._ledger = ledger
        self._latest: dict[str, Job] = {}
        self._request_ids: dict[tuple[int, JobRequest], int | None] = {}

    def current(self, job: Job) -> Job:
        """The job as this transaction has left it so far."""
        return self._changed(job) or self._ledger.jobs.get(job.id) or job

    def _changed(self, job: Job) -> Job | None:
        return self._latest.get(job.id) or self.added.get(job.number, {}).get(job.id)

    def add(self, jobs: Sequence[Job]) -> None:
        """One submission's jobs, which differ only in their ids."""
        stored_jobs.insert(self.db, jobs)
        self.added[jobs[0].number] = {job.id: job for job in jobs}
        self.updates += map(Update._make, zip(itertools.repeat(None), jobs, itertools.repeat("submitted")))

    def put(self, job: Job, event: str = "", detail: str | None = None) -> None:
        """A change of state is an event by itself; name any other that the job's history should show."""
        before = self._changed(job) or self._ledger.first(job.id)
        if job == before:
            return
        if job.state is not before.state:
            assert job.state in MOVES[before.state], f"job {job.id} cannot go from {before.state} to {job.state}"
            event = event or job.state.value
        stored_jobs.update(self.db, job)
        if job.request != before.request:
            if (key := (job.number, job.request)) not in self._request_ids:
                self._request_ids[key] = stored_jobs.add_request(self.db, job)
            stored_jobs.set_request(self.db, job, self._request_ids[key])
        if event:
            if detail is None:
                entry = stored_jobs.Event(self.now, event, job.reason.text, job.reason.code)
            else:
                entry = stored_jobs.Event(self.now, event, detail)
            stored_jobs.add_event(self.db, job, entry)
        self._latest[job.id] = job
        self.updates.append(Update(before, job, event))


class Ledger:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        # Each of these is by id. Jobs stand in the order in which they joined it.
        self.jobs = {job.id: job for job in stored_jobs.live(db)}
        self.waiting = {job_id: job for job_id, job in self.jobs.items() if job.state in WAITING}
        self.active = {job_id: job for job_id, job in self.jobs.items() if job.state in ACTIVE}
        # Inside the transaction: these may write rows and put jobs, but must leave memory alone.
        # Every one of them sees every update, also those that the others cause.
        self.before_commit: list[Callable[[Change, Sequence[Update]], None]] = []
        # After it: these keep memory in step. To change jobs, they post a task.
        self.after_commit: list[Callable[[Sequence[Update]], None]] = []
        self.storage_fault: str | None = None  # why the last change was refused, until one is written
        self._arrays: dict[int, dict[str, Job]] = {}
        for job in self.jobs.values():
            if job.task != NO_TASK:
                self._arrays.setdefault(job.number, {})[job.id] = job

    def live_tasks(self, number: int) -> Mapping[str, Job]:
        """The unfinished tasks of an array."""
        return self._arrays.get(number, {})

    def find(self, job_id: str) -> list[Job]:
        """The job, finished or not, or all the tasks of an array."""
        if job := self.jobs.get(job_id):
            return [job]
        if jobs := list(stored_jobs.named(self.db, *parse_id(job_id))):
            return jobs
        raise unknown_job(job_id)

    def unfinished(self, job_id: str) -> list[Job]:
        """The job or the array's unfinished tasks, from memory; if there are none, the first finished one."""
        first = self.first(job_id)
        return list(self.live_tasks(first.number).values() if "_" not in job_id else ()) or [first]

    def first(self, job_id: str) -> Job:
        """The job, or the first task of an array."""
        if job := self.jobs.get(job_id) or next(stored_jobs.named(self.db, *parse_id(job_id)), None):
            return job
        raise unknown_job(job_id)

    @contextlib.contextmanager
    def change(self) -> Iterator[Change]:
        change = Change(self)
        try:
            with transaction(self.db):
                yield change
                self._run_hooks(change)
        except RaccoonError as error:
            if error.code is Fault.STORAGE:
                self.storage_fault = str(error)
            raise
        if change.updates:
            self.storage_fault = None
        for jobs in change.added.values():
            self._remember_new(jobs)
        for before, after, _ in change.updates:
            if before is not None:
                self._remember(after)
        change.on_durable()
        for listener in self.after_commit if change.updates else ():
            try:
                listener(change.updates)
            except Exception:
                # The change is on disk, so its caller must not be told that it failed.
                log.exception("a listener failed")

    def _run_hooks(self, change: Change) -> None:
        seen = 0
        while fresh := change.updates[seen:]:
            seen += len(fresh)
            for hook in self.before_commit:
                hook(change, fresh)

    def put(self, job: Job, event: str = "") -> None:
        """Commit one job."""
        if job != self.jobs.get(job.id):
            with self.change() as change:
                change.put(job, event)

    def _remember_new(self, jobs: dict[str, Job]) -> None:
        self.jobs |= jobs
        self.waiting |= jobs
        if (first := next(iter(jobs.values()))).task != NO_TASK:
            self._arrays.setdefault(first.number, {}).update(jobs)

    def _remember(self, job: Job) -> None:
        live = job.state not in FINAL
        _file(self.jobs, job, live)
        _file(self.waiting, job, job.state in WAITING)
        _file(self.active, job, job.state in ACTIVE)
        if job.task != NO_TASK:
            _file(self._arrays.setdefault(job.number, {}), job, live)
            if not self._arrays[job.number]:
                del self._arrays[job.number]


def _file(index: dict[str, Job], job: Job, belongs: bool) -> None:
    if belongs:
        index[job.id] = job
    else:
        index.pop(job.id, None)


def unknown_job(job_id: str) -> RaccoonError:
    return RaccoonError(f"there is no job {job_id}; `cmstat --all` lists recent ones", Fault.NOT_FOUND)
