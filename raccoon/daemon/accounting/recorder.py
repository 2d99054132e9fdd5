"""Storing each accounting record in the transaction of the change that it tells of, and having it written out.

The files have a thread of their own, so that the wiki thread never waits for them.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence

from raccoon.accounting.job_records import queued_message, records_of
from raccoon.accounting.records import format_line
from raccoon.daemon.accounting.daily_files import DailyFiles
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.worker import STORAGE_RETRY_SECONDS, Worker
from raccoon.model.job import NO_TASK
from raccoon.store import accounting, database, jobs

_GATHER_SECONDS = 0.25
_STOP_SECONDS = 5
_TASKS_PER_ROW = 1_000
_PRUNED_ROWS = 2_000
_PRUNE_PAUSE_SECONDS = 600
log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._files = DailyFiles(core.instance.logs / "accounting", core.instance.home / "accounting.json")
        self._db = database.open_for_reading(core.instance.database)
        self._worker = Worker("accounting")
        self._is_due = self._is_failing = False
        core.ledger.before_commit.append(self._record)
        core.ledger.after_commit.append(lambda _: self._write_in(_GATHER_SECONDS))
        core.reactor.callWhenRunning(self._worker.thread.start)
        core.reactor.addSystemEventTrigger("after", "shutdown", self._stop)
        core.wiki.post(self._prune)
        self._write_in(0)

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

    def _write_in(self, seconds: float) -> None:
        if not self._is_due:
            self._is_due = True
            self._worker.later(seconds, self._write)

    def _write(self) -> None:
        # Cleared before the rows are read, so a commit that this round misses calls for another.
        self._is_due = False
        try:
            with database.storage_faults("cannot read the accounting records"):
                self._files.catch_up(self._db)
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write the accounting logs, and will keep trying; nothing is lost: %s", error)
            self._is_failing = True
            self._write_in(STORAGE_RETRY_SECONDS)
        else:
            self._is_failing = False

    def _stop(self) -> None:
        self._worker.post(self._write)
        self._worker.stop(_STOP_SECONDS)

    def _prune(self) -> None:
        keep_seconds = self._core.settings.keep_history
        with self._core.ledger.change() as change:
            written = self._files.position.serial
            removed = accounting.remove_older(change.db, change.now - keep_seconds, written, _PRUNED_ROWS)
        self._core.wiki.later(0.05 if removed == _PRUNED_ROWS else min(keep_seconds, _PRUNE_PAUSE_SECONDS), self._prune)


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
