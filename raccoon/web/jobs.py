"""Jobs as the pages show them. Templates get a job's names and reasons only from here, where they can be hidden."""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON, Code
from raccoon.model.states import State
from raccoon.turns import in_turns
from raccoon.web.snapshot import Snapshot, Stay

_SYSTEM_ERRORS = tuple(map(os.strerror, errno.errorcode))


class JobRow(NamedTuple):
    job: Job
    name: str
    user: str
    project: str
    reason: str
    rank: int | None  # in the order in which waiting jobs are considered
    planned: Stay | None
    elapsed_seconds: float


@dataclass(slots=True)
class QueueCounts:
    running: int = 0
    suspended: int = 0
    queued: int = 0
    held: int = 0
    used_cpus: int = 0
    wanted_cpus: int = 0
    longest_wait_seconds: float = 0


def count_queues(snapshot: Snapshot) -> dict[str, QueueCounts]:
    queues = defaultdict(QueueCounts, {name: QueueCounts() for name in snapshot.queues})
    for job in in_turns(snapshot.active.values()):
        counts = queues[job.request.current_queue]
        if job.state is State.SUSPENDED:
            counts.suspended += 1
        else:
            counts.running += 1
            counts.used_cpus += sum(job.cpus_held(share, snapshot.nodes) for share in job.shares)
    for job in in_turns(snapshot.waiting.values()):
        request = job.request
        counts = queues[request.current_queue]
        if job.state is State.HELD:
            counts.held += 1
        else:
            counts.queued += 1
            counts.wanted_cpus += request.processors
            waited = snapshot.now - max(job.submitted_at, request.begin_at)
            if waited > counts.longest_wait_seconds:
                counts.longest_wait_seconds = waited
    return dict(queues)


class Jobs:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        # The plan trails the queue by a moment.
        waiting = snapshot.waiting
        current = (waiting.get(job.id) for job in in_turns(snapshot.order))
        self.ranked = [job for job in current if job and job.state is State.QUEUED]
        self._ranks = {job.id: rank for rank, job in enumerate(self.ranked, 1)}
        self.planned = {stay.job.id: stay for stay in snapshot.planned if stay.job.id in self._ranks}

    def listed(self, show: str) -> list[Job]:
        """Running jobs, then queued ones in the site's order, then held ones."""
        waiting, found = self._snapshot.waiting.values(), list[Job]()
        if show in ("", "running"):
            found += self._snapshot.active.values()
        if show in ("", "queued"):
            found += self.ranked
            found += (job for job in in_turns(waiting) if job.state is State.QUEUED and job.id not in self._ranks)
        if show in ("", "held"):
            found += (job for job in in_turns(waiting) if job.state is State.HELD)
        return found

    def matching(self, jobs: Iterable[Job], words: Sequence[str]) -> list[Job]:
        def matches(job: Job) -> bool:
            text = " ".join((job.id, job.state, job.request.current_queue, *self.names(job))).casefold()
            return all(word in text or any(word == share.node.lower() for share in job.shares) for word in words)

        return list(filter(matches, in_turns(jobs)) if words else jobs)

    def names(self, job: Job) -> tuple[str, str, str]:
        return ("", "", "") if self._snapshot.hide_names else (job.request.name, job.owner.user, job.request.project)

    def row(self, job: Job) -> JobRow:
        reason = (
            self._why_queued(job) if job.state is State.QUEUED else self.remark(job.reason.code, job.shown_reason.text)
        )
        elapsed = job.elapsed_seconds(self._snapshot.now)
        return JobRow(job, *self.names(job), reason, self._ranks.get(job.id), self.planned.get(job.id), elapsed)

    def remark(self, code: Code, text: str) -> str:
        """A reason as the pages may show it. People may have written it, and it may name them or their files."""
        if self._snapshot.hide_names:
            return ""
        if code is Code.OPENING_FILES:
            return "waits for its directory or files to open"
        if code is Code.START_FAILED:
            # It quotes the job's command or its paths, so only the system's own words are shown.
            return "could not start" + next((f": {cause}" for cause in _SYSTEM_ERRORS if text.endswith(cause)), "")
        return text

    def _why_queued(self, job: Job) -> str:
        reason = self._snapshot.why(job.id) or NO_REASON
        if not self._snapshot.hide_names:
            return reason.text
        if reason.code is Code.HELD:  # since the snapshot was made
            return ""
        # These are the scheduler's own words. They name no one but the job's owner.
        names = filter(None, (job.owner.user, job.owner.group, *job.owner.groups, job.request.project))
        return re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, names))})(?!\w)", "\N{HORIZONTAL ELLIPSIS}", reason.text)
