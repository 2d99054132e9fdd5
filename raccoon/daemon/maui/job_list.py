"""The answer to GETJOBS. Belongs to the wiki thread.

It lists first what Maui must drop, to make room; then every active job; then as many waiting jobs as Maui can take.
"""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.daemon.maui import job_records
from raccoon.daemon.maui.job_records import Description
from raccoon.daemon.maui.memory import Loaded, Words
from raccoon.daemon.maui.node_list import Roster
from raccoon.daemon.maui.server import Answer
from raccoon.daemon.maui.window import Showing
from raccoon.model.errors import RaccoonError
from raccoon.model.job import Job
from raccoon.model.states import ACTIVE, FINAL
from raccoon.wiki import limits, ranks, replies
from raccoon.wiki.requests import Query

_STALE = "stale"  # the form of a job that Maui must drop before it can be told more
_LAST_RECORD_BYTES = 100
_LIVE_BYTES = limits.REPLY_BYTES - limits.JOBS * _LAST_RECORD_BYTES
_BYTES_AROUND = 90  # of a live record: its id, state, update time and rank


class _Entry(NamedTuple):
    showing: Showing
    description: Description
    form: str


class JobList:
    def __init__(self, core: Core, words: Words) -> None:
        self._ledger, self._words = core.ledger, words
        self._loaded = Loaded(core.ledger.db, "job", words, time.time())
        self._ended: dict[str, Job | None] = {}
        self._described: dict[str, _Entry] = {}
        self._described_for: Mapping[str, str] = {}
        core.ledger.after_commit.append(self._note_endings)

    def _note_endings(self, updates: Sequence[Update]) -> None:
        for _, job, _ in updates:
            if job.state in FINAL and job.id in self._loaded.forms:
                self._ended[job.id] = job

    def named_by_maui(self, job_id: str) -> None:
        """Maui evidently holds this job, so it is owed a last record, also if Raccoon has never heard of it."""
        if job_id not in self._loaded.forms:
            job = self._ledger.jobs.get(job_id)
            with contextlib.suppress(RaccoonError):
                self._loaded.save({job_id: _STALE if job is None else _form(job, frozenset())})

    def answer(self, query: Query, showings: Sequence[Showing], roster: Roster, now: float) -> Answer:
        entries = self._entries(showings, roster)
        forms, reloads = self._forms(entries)
        if query.names is None:
            try:
                self._loaded.save(forms | {name: _STALE for name in reloads if self._loaded.forms[name] != _STALE})
            except RaccoonError:
                # Maui is shown no job that a restart could make Raccoon forget to take back.
                entries = {job_id: entry for job_id, entry in entries.items() if job_id in self._loaded.forms}
        records = self._records(entries, roster, now, query.since)
        if query.names is not None:
            chosen = (
                records.get(name) if name in entries else self._unlisted(name, roster, now) for name in query.names
            )
            return Answer(replies.listing([text for text in chosen if text]))
        self._loaded.listed_again(entries)
        gone = [job_id for job_id in self._loaded.forms if job_id not in entries][: limits.JOBS]
        self._ended = {job_id: self._finished(job_id) for job_id in gone if job_id not in self._ledger.jobs}
        first = [job_records.last(job_id, self._ended.get(job_id), now) for job_id in gone]
        reloads = {job_id: form for job_id, form in reloads.items() if job_id in records}
        first += (replies.record(job_id, "Vacated", now) for job_id in reloads)
        on_delivery = functools.partial(self._loaded.delivered, gone, reloads) if first else None
        return Answer(replies.listing([*first, *records.values()]), on_delivery)

    def _entries(self, showings: Sequence[Showing], roster: Roster) -> dict[str, _Entry]:
        """A waiting job is also charged for the task list it will have, so that active jobs always fit."""
        earlier = self._described if roster.names == self._described_for else {}
        entries: dict[str, _Entry] = {}
        spare_bytes = _LIVE_BYTES
        for showing in (*map(Showing, self._ledger.active.values()), *showings):
            job = showing.job
            if (entry := earlier.get(job.id)) is None or entry.showing != showing:
                description = self._describe(showing, roster)
                entry = _Entry(showing, description, _form(job, description.marks))
            state, text, tasks, _ = entry.description
            spare_bytes -= len(text) + _BYTES_AROUND + (tasks * (roster.longest_name + 1) if state == "Idle" else 0)
            if spare_bytes < 0 or len(entries) == limits.JOBS:
                break
            entries[job.id] = entry
        self._described, self._described_for = entries, roster.names
        return entries

    def _describe(self, showing: Showing, roster: Roster) -> Description:
        if showing.job.state in ACTIVE:
            return job_records.active(showing.job, roster, self._words)
        return job_records.waiting(showing, roster, self._words)

    def _forms(self, entries: Mapping[str, _Entry]) -> tuple[dict[str, str], dict[str, str]]:
        """The new forms of the jobs that Maui can load or update, and of those that it must drop first."""
        forms, reloads = {}, {}
        for job_id, (showing, description, new) in entries.items():
            if (old := self._loaded.forms.get(job_id)) is None:
                forms[job_id] = new
            elif old != new:
                attempt, *marks = old.split()
                dropped = set(marks) - description.marks
                if attempt != new.split()[0] or (dropped and description.state == "Idle"):
                    reloads[job_id] = new
                elif (both := _form(showing.job, description.marks.union(marks))) != old:
                    forms[job_id] = both
        return forms, reloads

    def _records(self, entries: Mapping[str, _Entry], roster: Roster, now: float, since: float) -> dict[str, str]:
        contents, idle = {}, {}
        for job_id, (_, (state, text, tasks, _), _) in entries.items():
            contents[job_id] = state, text
            if state == "Idle":
                idle[job_id] = tasks
        for job_id, disk in zip(idle, ranks.disks(list(idle.values()), roster.disk_per_cpu), strict=True):
            contents[job_id] = "Idle", f"{contents[job_id][1]}DDISK={disk};"
        born_at = {job_id: entry.showing.job.submitted_at for job_id, entry in entries.items()}
        updated_at = self._loaded.update_times(contents, born_at, now)
        return {
            job_id: replies.record(job_id, state, moment, text)
            for job_id, (state, text) in contents.items()
            if (moment := updated_at[job_id]) >= since
        }

    def _unlisted(self, job_id: str, roster: Roster, now: float) -> str:
        if job := self._ledger.jobs.get(job_id):
            description = self._describe(Showing(job), roster)
            return replies.record(job_id, description.state, now, description.text)
        return job_records.last(job_id, self._finished(job_id), now)

    def _finished(self, job_id: str) -> Job | None:
        if job_id in self._ended:
            return self._ended[job_id]
        try:
            job = self._ledger.first(job_id)
        except RaccoonError:
            return None
        return job if job.id == job_id else None


def _form(job: Job, marks: frozenset[str]) -> str:
    """It opens with the attempt that runs or comes next, which changes with a requeue and not with a start."""
    attempt = str(job.attempt + (job.state not in ACTIVE)) + "-aside" * job_records.is_set_aside(job)
    return " ".join([attempt, *sorted(marks)]) if marks else attempt
