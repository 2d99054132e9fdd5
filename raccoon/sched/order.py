"""The orders that need no site policy. Each keeps one user's equal jobs in the order submitted."""

import math
from collections.abc import Sequence
from operator import attrgetter

from raccoon.model.job import Job

# How far a job falls back in line for each factor of e by which it is expected to run longer.
_SETBACK_SECONDS = 18 * 3600
_SHORTEST_SECONDS = 10
_LONGEST_SECONDS = 4 * 3600


def ready_at(job: Job) -> float:
    return max(job.submitted_at, job.request.begin_at)


def fifo(jobs: Sequence[Job], now: float) -> list[Job]:
    return sorted(jobs, key=attrgetter("number", "task"))


class Balanced:
    """Arrival order, with each job set back by how long it is expected to run.

    The setback is bounded, so only jobs that arrive within a few days of a job can ever pass it, and none starves.
    Time limits are mostly far too long, so the expectation lies halfway, on a logarithmic scale, between the limit and
    what the user's jobs have lately run for.
    """

    def __init__(self) -> None:
        self._log_recent: dict[int, float] = {}  # by uid

    def learn(self, finished: Job) -> None:
        """The latest job counts as much as all the user's earlier ones together."""
        log_seconds = math.log(max(_SHORTEST_SECONDS, finished.usage.wall_seconds))
        self._log_recent[finished.owner.uid] = (self._log_recent.get(finished.owner.uid, log_seconds) + log_seconds) / 2

    def __call__(self, jobs: Sequence[Job], now: float) -> list[Job]:
        log_recent, log_longest = self._log_recent, math.log(_LONGEST_SECONDS)

        def place(job: Job) -> tuple[float, int, int]:
            log_limit = math.log(max(_SHORTEST_SECONDS, job.request.wall_seconds))
            log_expected = (log_limit + min(log_limit, log_recent.get(job.owner.uid, log_limit))) / 2
            return ready_at(job) + _SETBACK_SECONDS * min(log_expected, log_longest), job.number, job.task

        return sorted(jobs, key=place)
