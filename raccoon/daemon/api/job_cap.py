"""The cap on one user's unfinished jobs, which bounds the daemon's memory. Belongs to the wiki thread."""

from collections import Counter
from collections.abc import Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Owner
from raccoon.model.states import FINAL


class JobCap:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._live_by_uid = Counter(job.owner.uid for job in core.ledger.jobs.values())
        core.ledger.after_commit.append(self._count)

    def require_room(self, owner: Owner, count: int) -> None:
        limit, live = self._core.settings.max_jobs_per_user, self._live_by_uid[owner.uid]
        if count and live + count > limit:
            raise RaccoonError(
                f"{count:,} more on top of your {live:,} unfinished jobs is over the limit of {limit:,} "
                "(max_jobs_per_user); submit fewer, or wait for some to finish",
                Fault.OVER_LIMIT,
            )

    def _count(self, updates: Sequence[Update]) -> None:
        for before, after, _ in updates:
            was_live = before is not None and before.state not in FINAL
            self._live_by_uid[after.owner.uid] += (after.state not in FINAL) - was_live
