"""The orders that need no site policy. Each keeps one user's equal jobs in the order submitted."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from raccoon.model.job import Job
from raccoon.policy.ranking import submission

_HOUR, _DAY = 3600, 86400
# docs/scheduling.md says how these were chosen.
_SHORTEST_RUN_SECONDS, _LONGEST_RUN_SECONDS = 10, 4 * _HOUR
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 12 * _HOUR, 7 * _DAY
_HALF_LIFE_SECONDS = 90 * _DAY
_SETBACK = 1 / 5  # of the patience, for each factor of e in run time
_WIDTH_WEIGHT = 1 / 4  # of a factor in processors, beside the same factor in run time
_MAX_HABITS = 20_000


def ready_at(job: Job) -> float:
    return max(job.submitted_at, job.request.begin_at)


def fifo(jobs: Sequence[Job], now: float) -> list[Job]:
    return sorted(jobs, key=submission)


def _log(run_seconds: float) -> float:
    return math.log(max(_SHORTEST_RUN_SECONDS, run_seconds))


class Balanced:
    """Arrival order, with each job set back by its expected run time and its width.

    Setbacks are measured in the machine's patience: the longest that a job has lately had to wait on it. So they suit
    a quiet machine and a crowded one alike. A job that has waited longer still has no setback, so none starves.
    """

    def __init__(self) -> None:
        # Logarithms of recent run times, by uid and time limit. A limit of None stands for all the user's jobs.
        self._habits: OrderedDict[tuple[int, int | None], float] = OrderedDict()
        self._longest_wait_seconds = self._waited_until = 0.0

    def note_start(self, job: Job) -> None:
        # Time spent on other jobs, or on an earlier attempt, says nothing of the machine.
        if job.started_at is None or job.request.dependencies or job.attempt > 1:
            return
        seconds = min(job.started_at - ready_at(job), _MOST_PATIENCE_SECONDS)
        if seconds > self._longest_wait(job.started_at):
            self._longest_wait_seconds, self._waited_until = seconds, job.started_at

    def note_end(self, job: Job) -> None:
        """The latest job counts as much as all the earlier ones together."""
        log_run = _log(job.usage.wall_seconds)
        for key in (job.owner.uid, None), (job.owner.uid, job.request.wall_seconds):
            self._habits[key] = (self._habits.pop(key, log_run) + log_run) / 2
            if len(self._habits) > _MAX_HABITS:
                self._habits.popitem(last=False)

    def __call__(self, jobs: Sequence[Job], now: float) -> list[Job]:
        patience = max(_LEAST_PATIENCE_SECONDS, self._longest_wait(now))
        habit, log_longest = self._habits.get, _log(_LONGEST_RUN_SECONDS)

        def place(job: Job) -> tuple[float, int, int]:
            if now - (turn := ready_at(job)) <= patience:
                # Time limits are mostly far too long, so the limit is only one of three guesses.
                uid, limit = job.owner.uid, job.request.wall_seconds
                log_limit = _log(limit)
                log_any = min(log_limit, habit((uid, None), log_limit))
                log_run = min(log_longest, (log_limit + log_any + habit((uid, limit), log_any)) / 3)
                turn += _SETBACK * patience * (log_run + _WIDTH_WEIGHT * math.log(job.request.processors))
            return turn, job.number, job.task

        return sorted(jobs, key=place)

    def _longest_wait(self, now: float) -> float:
        return self._longest_wait_seconds * math.exp2(min(0, self._waited_until - now) / _HALF_LIFE_SECONDS)
