"""Trying a job elsewhere when it cannot start on a node, and draining a node where that keeps happening.

Belongs to the wiki thread. The counts are kept in memory, so a restart forgives them.
"""

import functools

from raccoon.daemon.core import Core
from raccoon.model import transitions
from raccoon.model.job import Job, Owner
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest
from raccoon.model.rules import NodeLimit
from raccoon.model.states import State

MAX_REFUSALS = 5  # of one job in a row, before it is held
MAX_FAILED_STARTS = 3  # of different jobs in a row on one node, before it is drained
# A missing directory or program is the job's own fault if this many nodes agree.
_NODES_TRIED = 3
_REFUSALS = (Code.START_REFUSED, Code.DAMAGED_FILE, Code.INTERNAL_ERROR)
_NODE_AT_FAULT = (*_REFUSALS, Code.START_TIMEOUT, Code.DISK_FULL)


class FailedStarts:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._refusals: dict[str, int] = {}  # by job
        self._failures: dict[str, list[tuple[str, Reason]]] = {}  # by job: where its program could not be started
        self._failed_jobs: dict[str, set[str]] = {}  # by node
        self._all_but = functools.lru_cache(maxsize=256)(self._limit)
        core.inventory.on_configure.append(self._all_but.cache_clear)
        core.rules.node_limits.append(self._nodes_left)

    def _nodes_left(self, owner: Owner, request: JobRequest) -> NodeLimit | None:
        return self._all_but(request.avoided_nodes) if request.avoided_nodes else None

    def _limit(self, avoided: tuple[str, ...]) -> NodeLimit:
        others = frozenset(self._core.inventory.ranges).difference(avoided)
        return NodeLimit(others, f"other than {', '.join(avoided)}, where it could not start")

    def after_refusal(self, job: Job, node: str, why: Reason, now: float) -> Job:
        """Queue a job again that a host could not take, or hold it if that keeps happening."""
        count = self._refusals.get(job.id, 0) + 1
        if why.code in _REFUSALS and count >= MAX_REFUSALS:
            text = f"its start was refused {count} times, at last because {why.text}"
            return transitions.false_start(job, State.HELD, Reason(Code.START_REFUSED, text), now)
        avoided = node if node and why.code in _NODE_AT_FAULT and self._fits_without(job, node) else ""
        reason = Reason(why.code, f"its start was refused: {why.text}")
        return transitions.false_start(job, State.QUEUED, reason, now, avoided)

    def after_failure(self, job: Job, why: Reason, now: float) -> Job | None:
        """Queue a job for another node, if its program could not be started on this one. None if it has to fail."""
        node = job.batch_host
        is_last = len(self._failures.get(job.id, ())) + 1 >= _NODES_TRIED
        if is_last or job.request.interactive or not self._fits_without(job, node):
            return None
        return transitions.false_start(job, State.QUEUED, why._replace(text=f"{why.text} (on {node})"), now, node)

    def _fits_without(self, job: Job, node: str) -> bool:
        request = job.request._replace(avoided_nodes=(*job.request.avoided_nodes, node))
        return not any(any(check(job.owner, request)) for check in self._core.rules.request_checks)

    def note_false_start(self, job: Job, node: str, why: Reason) -> None:
        """Count a false start that has been committed."""
        if why.code in _REFUSALS:
            self._refusals[job.id] = (self._refusals.get(job.id, 0) + 1) % MAX_REFUSALS
        if why.code is Code.START_FAILED:
            self._failures.setdefault(job.id, []).append((node, why))
        elif node and why.code in _NODE_AT_FAULT:
            self._blame(node, job, why)

    def note_begin(self, job: Job) -> None:
        for share in job.shares:
            self._failed_jobs.pop(share.node, None)
        # It ran on the very next node, so what it lacked was the first one's fault.
        if len(failures := self._failures.get(job.id, [])) == 1:
            self._blame(failures[0][0], job, failures[0][1])
        self.forget(job)

    def forget(self, job: Job) -> None:
        self._refusals.pop(job.id, None)
        self._failures.pop(job.id, None)

    def _blame(self, node: str, job: Job, why: Reason) -> None:
        failed = self._failed_jobs.setdefault(node, set())
        failed.add(job.id)
        if len(failed) >= MAX_FAILED_STARTS:
            del self._failed_jobs[node]
            # Anyone may read a node's reason, and a job's own may quote its paths.
            cause = f"see `cmstat {job.id}`" if why.code is Code.START_FAILED else why.text
            text = f"{len(failed)} jobs in a row could not start on it, the last being {job.id}: {cause}"
            self._core.wiki.post(self._core.inventory.drain, [node], text, replace=False)
