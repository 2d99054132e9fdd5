"""Dropping finished jobs that are older than `keep_history`, a little at a time. Belongs to the wiki thread."""

from raccoon.daemon.core import Core
from raccoon.store import jobs, submissions

_BATCH = 200
_LONGEST_PAUSE_SECONDS = 600


def install(core: Core) -> None:
    def prune() -> None:
        with core.ledger.change() as change:
            numbers = jobs.expired_numbers(change.db, change.now - core.settings.keep_history, _BATCH)
            for number in numbers:
                submissions.remove(change.db, number)
        more = len(numbers) == _BATCH
        core.wiki.later(0.05 if more else min(core.settings.keep_history, _LONGEST_PAUSE_SECONDS), prune)

    core.wiki.post(prune)
