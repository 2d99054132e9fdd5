"""Storing each accounting record in the transaction of the change that it tells of, and having it written out.

The files have a thread of their own, so that the wiki thread never waits for them.
"""

import functools
import itertools
import logging
import sqlite3
from collections.abc import Iterator, Sequence

from raccoon.accounting.job_records import queued_message, records_of
from raccoon.accounting.records import format_line
from raccoon.daemon.accounting.daily_files import DailyFiles
from raccoon.daemon.core import Core
from raccoon.daemon.history import keep_pruned
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.paced import Paced
from raccoon.model.job import NO_TASK
from raccoon.store import accounting, database, jobs

_GATHER_SECONDS = 0.25
_TASKS_PER_ROW = 1_000
_PRUNED_ROWS = 2_000
log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._files = DailyFiles(core.instance.logs / "accounting", core.instance.home / "accounting.json")
        self._db = database.open_for_reading(core.instance.database)
        self._writing = Paced(core.accounting, self._write, rest_factor=0, delay_seconds=_GATHER_SECONDS)
        self._is_failing = False
        core.ledger.before_commit.append(self._record)
        core.ledger.after_commit.append(lambda _: self._writing.request())
        core.reactor.addSystemEventTrigger("after", "shutdown", core.accounting.post, self._write)
        core.accounting.post(self._write)
        keep_pruned(core, self._remove_old)

    def _record(self, change: Change, updates: Sequence[Update]) -> None:
        server = self._core.settings.cluster
        entries = []
        # What many tasks of an array share is stored once, so that submitting or cancelling them stays quick.
        for (kind, number, message), group in itertools.groupby(_records(change, updates, server), lambda r: r[0]):
            tasks = [task for _, task in group]
            if tasks[0] == NO_TASK:
                entries += [(format_line(change.now, kind, f"{number}.{server}", message), "")] * len(tasks)
                continue
            line = format_line(change.now, kind, f"{number}[].{server}", message)
            for first in range(0, len(tasks), _TASKS_PER_ROW):
                entries.append((line, ",".join(map(str, tasks[first : first + _TASKS_PER_ROW]))))
        accounting.add(change.db, change.now, entries, above=self._files.position.serial)

    def _write(self) -> None:
        try:
            with database.storage_faults("cannot read the accounting records"):
                self._files.catch_up(self._db)
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write the accounting logs, and will keep trying; nothing is lost: %s", error)
            self._is_failing = True
            self._writing.request()
        else:
            self._is_failing = False

    def _remove_old(self, db: sqlite3.Connection, before: float) -> bool:
        return accounting.remove_older(db, before, self._files.position.serial, _PRUNED_ROWS) == _PRUNED_ROWS


def _records(change: Change, updates: Sequence[Update], server: str) -> Iterator[tuple[tuple[str, int, str], int]]:
    """Type, job number and message; and task."""
    events = functools.partial(jobs.events, change.db)
    queued = "Q", 0, ""
    for before, job, _ in updates:
        if before is not None:
            for kind, message in records_of(before, job, server, events):
                yield (kind, job.number, message), job.task
            continue
        if job.number != queued[1]:
            queued = "Q", job.number, queued_message(job)
        yield queued, job.task
