"""The queued jobs, grouped by kind, so that planning costs the same for 100,000 equal jobs as for a few."""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Hashable
from itertools import chain, islice
from operator import attrgetter

from raccoon.model.job import NO_TASK, Job
from raccoon.model.reason import NO_REASON
from raccoon.model.request import JobRequest
from raccoon.model.states import State
from raccoon.policy.ranking import submission

_IRRELEVANT = ("name", "dependencies", "mail_events", "mail_to", "workdir", "output_folder", "stdout", "stderr", "join")
_relevant = attrgetter(*(field for field in JobRequest._fields if field not in _IRRELEVANT))


class Cohort:
    """One user's equal jobs, in the order submitted. What keeps the first waiting keeps them all."""

    __slots__ = ("begin_at", "jobs", "kind", "reason")

    def __init__(self, kind: Hashable, begin_at: float) -> None:
        self.kind, self.begin_at = kind, begin_at
        self.jobs: deque[Job] = deque()
        self.reason = NO_REASON


class Backlog:
    def __init__(self) -> None:
        self.cohorts: dict[Hashable, Cohort] = {}
        self.reserving: dict[Cohort, None] = {}  # those of -R y jobs
        self.cohort_of: dict[str, Cohort] = {}
        self._latest: Cohort | None = None

    def remove(self, job: Job) -> Cohort | None:
        if (cohort := self.cohort_of.pop(job.id, None)) is None:
            return None
        jobs = cohort.jobs
        del jobs[0 if jobs[0].id == job.id else bisect_left(jobs, submission(job), key=submission)]
        if not jobs:
            del self.cohorts[cohort.kind]
            self.reserving.pop(cohort, None)
        return cohort

    def add(self, job: Job) -> Cohort | None:
        """Held jobs and those that wait for others are left out."""
        if job.state is not State.QUEUED or job.awaits_dependencies:
            return None
        cohort = self.cohort_of[job.id] = self._latest = self._cohort_for(job)
        jobs = cohort.jobs
        if not jobs or submission(jobs[-1]) < submission(job):
            jobs.append(job)
        else:
            jobs.insert(bisect_left(jobs, submission(job), key=submission), job)
        return cohort

    def _cohort_for(self, job: Job) -> Cohort:
        # The tasks of an array come one after another, and working out a kind is most of the cost of adding one.
        latest = self._latest
        if latest and latest.jobs and latest.jobs[-1].number == job.number and latest.jobs[-1].request is job.request:
            return latest
        kind = job.owner, _relevant(job.request), job.task != NO_TASK and job.number
        if (cohort := self.cohorts.get(kind)) is None:
            cohort = self.cohorts[kind] = Cohort(kind, job.request.begin_at)
            if job.request.reserve:
                self.reserving[cohort] = None
        return cohort


def first_jobs(cohorts: Collection[Cohort], total: int, most: int) -> tuple[list[Job], set[str]]:
    """Up to `most` jobs of each cohort, or fewer to stay near `total`; and the last one taken of each that has more."""
    queues = [cohort.jobs for cohort in cohorts]
    long = sorted([size for size in map(len, queues) if size > 1])
    if not long or (long[-1] <= most and sum(long) + len(queues) <= total):
        return list(chain.from_iterable(queues)), set()
    spare = total - len(cohorts) + len(long)
    for index, size in enumerate(long):
        if (even_share := spare // (len(long) - index)) < min(size, most):
            most = max(2, even_share)
            break
        spare -= min(size, most)
    jobs: list[Job] = []
    followed = set()
    for queue in queues:
        if len(queue) <= most:
            jobs += queue
        else:
            jobs += islice(queue, most)
            followed.add(jobs[-1].id)
    return jobs, followed
