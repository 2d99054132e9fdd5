"""Who got how much of the machine in a simulation."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.states import State
from raccoon.policy.usage import HOUR_SECONDS


class Portion(NamedTuple):
    name: str
    jobs: int
    processor_hours: float
    # Of what was used while two or more had jobs waiting. Over a whole trace, everyone gets just what they asked for.
    contested_share: float | None
    mean_wait_seconds: float


class Tally:
    def __init__(self, name_of: Callable[[Job], str]) -> None:
        self._name_of = name_of
        self._latest: dict[str, Job] = {}
        self._moment = 0.0
        self._jobs: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._processors: Counter[str] = Counter()
        self._used: defaultdict[str, float] = defaultdict(float)
        self._contested: defaultdict[str, float] = defaultdict(float)
        self._waited: defaultdict[str, float] = defaultdict(float)

    def observe(self, job: Job, now: float) -> None:
        if seconds := now - self._moment:
            self._advance(seconds)
        self._moment, name = now, self._name_of(job)
        earlier = self._latest.get(job.id)
        self._jobs[name] += earlier is None
        self._latest[job.id] = job
        for one, sign in ((earlier, -1), (job, 1)):
            if one is not None:
                self._waiting[name] += sign * (one.state is State.QUEUED)
                self._processors[name] += sign * (one.state is State.RUNNING) * one.request.processors

    def _advance(self, seconds: float) -> None:
        waiting = +self._waiting
        for name, count in waiting.items():
            self._waited[name] += count * seconds
        for name, processors in (+self._processors).items():
            self._used[name] += processors * seconds
            self._contested[name] += processors * seconds * (len(waiting) > 1)

    def portions(self) -> list[Portion]:
        contested = sum(self._contested.values())
        return [
            Portion(
                name,
                jobs,
                self._used[name] / HOUR_SECONDS,
                self._contested[name] / contested if contested else None,
                self._waited[name] / jobs,
            )
            for name, jobs in sorted(self._jobs.items())
        ]
