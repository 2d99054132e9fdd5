"""The orders that need no site policy. Each keeps one user's equal jobs in the order submitted."""

from collections.abc import Sequence
from operator import attrgetter

from raccoon.model.job import Job

# A job that has waited this long goes before all that came after it, so none starves.
PATIENCE_SECONDS = 24 * 3600


def ready_at(job: Job) -> float:
    return max(job.submitted_at, job.request.begin_at)


def fifo(jobs: Sequence[Job], now: float) -> list[Job]:
    return sorted(jobs, key=attrgetter("number", "task"))


def balanced(jobs: Sequence[Job], now: float) -> list[Job]:
    def rank(job: Job) -> tuple[bool, float, int, int]:
        waited = max(0.0, now - ready_at(job))
        if waited >= PATIENCE_SECONDS:
            return False, -waited, job.number, job.task
        return True, -(waited + 60) / job.request.wall_seconds, job.number, job.task

    return sorted(jobs, key=rank)
