"""Moving waiting jobs to and from the hold and standby queues as flags change. Belongs to the wiki thread.

The order follows the flags at once. The moves follow in batches, so that a long queue keeps nobody waiting.
"""

import functools
from collections.abc import Iterable

from raccoon.daemon.core import Core
from raccoon.model.job import Job

_BATCH = 500


class Mover:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._due: list[str] = []  # the next is last

    def check(self, jobs: Iterable[Job]) -> None:
        policy = self._core.policy
        flagged = policy.standings
        suspects = (job for job in jobs if job.request.moved_to or job.request.project in flagged)
        if due := [job.id for job in suspects if policy.placed(job.request) is not job.request]:
            if not self._due:
                self._core.wiki.post(self._move)
            self._due = due[::-1] + self._due

    def _move(self) -> None:
        ledger, policy = self._core.ledger, self._core.policy
        batch = self._due[-_BATCH:]
        # Cached, so that the tasks of an array go on sharing one request.
        placed = functools.cache(policy.placed)
        with ledger.change() as change:
            for job in filter(None, map(ledger.waiting.get, reversed(batch))):
                request, standing = placed(job.request), policy.standings.get(job.request.project)
                cause = standing.cause if standing else "its project is no longer flagged"
                change.put(job._replace(request=request), "moved", f"to queue {request.current_queue}: {cause}")
        del self._due[-len(batch) :]
        if self._due:
            self._core.wiki.post(self._move)
