"""What has happened to jobs since the daemon started. The wiki thread counts, and any thread may read."""

from collections import Counter
from collections.abc import Sequence

from raccoon.daemon.ledger import Ledger, Update
from raccoon.model.states import State


class Tally:
    def __init__(self, ledger: Ledger) -> None:
        self.events: Counter[str] = Counter()
        self.waits = 0.0, 0  # seconds in all, and jobs
        ledger.after_commit.append(self._count)

    def _count(self, updates: Sequence[Update]) -> None:
        for before, job, _ in updates:
            if before is None:
                self.events["submitted"] += 1
            elif job.state is not before.state:
                self.events[job.state] += 1
                if job.state is State.STARTING and job.attempt == 1 and job.started_at:
                    waited = max(0, job.started_at - max(job.submitted_at, job.request.begin_at))
                    self.waits = self.waits[0] + waited, self.waits[1] + 1
