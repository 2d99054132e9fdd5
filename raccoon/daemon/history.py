"""Dropping what is older than `keep_history`, a little at a time. Belongs to the wiki thread."""

import sqlite3
from collections.abc import Callable

from raccoon.daemon.core import Core
from raccoon.store import jobs, submissions

_JOBS_AT_ONCE = 200
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 600


def keep_pruned(core: Core, remove_some: Callable[[sqlite3.Connection, float], bool]) -> None:
    """`remove_some` takes a time, removes a batch of what is older, and returns whether there may be more."""

    def prune() -> None:
        keep_seconds = core.settings.keep_history
        with core.ledger.change() as change:
            more = remove_some(change.db, change.now - keep_seconds)
        core.wiki.later(_SHORTEST_PAUSE_SECONDS if more else min(keep_seconds, _LONGEST_PAUSE_SECONDS), prune)

    core.wiki.post(prune)


def _remove_jobs(db: sqlite3.Connection, before: float) -> bool:
    numbers = jobs.expired_numbers(db, before, _JOBS_AT_ONCE)
    for number in numbers:
        submissions.remove(db, number)
    return len(numbers) == _JOBS_AT_ONCE


def install(core: Core) -> None:
    keep_pruned(core, _remove_jobs)
