"""Trying a job elsewhere when it cannot start on a node, and draining a node where that keeps happening.

A node is blamed at once for its own errors. What may be the job's or its user's fault, such as a missing directory or
account, is held against a node only if the job then starts on the very next one.

Belongs to the wiki thread. The counts are kept in memory, so a restart forgives them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.jobs.attempt import FailedStart
from raccoon.model import transitions
from raccoon.model.job import Job, Owner
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest
from raccoon.model.rules import NodeLimit
from raccoon.model.states import State

MAX_REFUSALS = 5  # of one job in a row, before it is held
MAX_FAILED_STARTS = 3  # in a row on one node, before it is drained
# A missing directory or program is the job's own fault if this many nodes agree.
_NODES_TRIED = 3
_NODE_FAULTS = (Code.NODE_ERROR, Code.START_TIMEOUT, Code.DISK_FULL)
_REFUSALS = (Code.START_REFUSED, Code.DAMAGED_FILE, Code.INTERNAL_ERROR)
_UNCLEAR_FAULTS = (*_REFUSALS, Code.START_FAILED, Code.OPENING_FILES)


class _Blame(NamedTuple):
    job_id: str
    witness: int | None  # the uid on whose job's word it rests, or None for the node's own error


class FailedStarts:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._refusals: dict[str, int] = {}  # by job
        self._unclear: dict[str, list[FailedStart]] = {}  # by job
        self._blames: dict[str, list[_Blame]] = {}  # by node, since a job last began there
        self._drained_by: dict[int, str] = {}  # by uid: the node that was drained on that user's word alone
        self._all_but = functools.lru_cache(maxsize=256)(self._limit)
        core.inventory.on_configure.append(self._all_but.cache_clear)
        core.rules.node_limits.append(self._nodes_left)

    def _nodes_left(self, owner: Owner, request: JobRequest) -> NodeLimit | None:
        return self._all_but(request.avoided_nodes) if request.avoided_nodes else None

    def _limit(self, avoided: tuple[str, ...]) -> NodeLimit:
        others = frozenset(self._core.inventory.ranges).difference(avoided)
        return NodeLimit(others, f"other than {', '.join(avoided)}, where it could not start")

    def after_refusal(self, job: Job, failed: FailedStart, now: float) -> Job:
        """Queue a job again that a host could not take, or hold it if that keeps happening."""
        count, why = self._refusals.get(job.id, 0) + 1, failed.reason
        if _counts_against_job(failed) and count >= MAX_REFUSALS:
            text = f"its start was refused {count} times, at last because {why.text}"
            return transitions.false_start(job, State.HELD, Reason(Code.START_REFUSED, text), now)
        is_avoided = (
            failed.real_node and why.code in (*_NODE_FAULTS, *_UNCLEAR_FAULTS) and self._fits_without(job, failed)
        )
        reason = Reason(why.code, f"its start was refused: {why.text}")
        return transitions.false_start(job, State.QUEUED, reason, now, failed.real_node if is_avoided else "")

    def after_failure(self, job: Job, failed: FailedStart, now: float) -> Job | None:
        """Queue a job for another node, if its program could not be started on this one. None if it has to fail."""
        is_last = len(self._unclear.get(job.id, ())) + 1 >= _NODES_TRIED
        if is_last or job.request.interactive or not self._fits_without(job, failed):
            return None
        reason = failed.reason._replace(text=f"{failed.reason.text} (on {failed.real_node})")
        return transitions.false_start(job, State.QUEUED, reason, now, failed.real_node)

    def _fits_without(self, job: Job, failed: FailedStart) -> bool:
        # A fault that every node shares, such as a dead file server, must not leave the job with only the last of them.
        if len(job.request.avoided_nodes) >= MAX_REFUSALS - 1:
            return False
        request = job.request._replace(avoided_nodes=(*job.request.avoided_nodes, failed.real_node))
        return not any(any(check(job.owner, request)) for check in self._core.rules.request_checks)

    def note_false_start(self, job: Job, failed: FailedStart) -> None:
        """Count a false start that has been committed."""
        code = failed.reason.code
        if _counts_against_job(failed):
            self._refusals[job.id] = (self._refusals.get(job.id, 0) + 1) % MAX_REFUSALS
        if failed.real_node and code in _UNCLEAR_FAULTS:
            self._unclear.setdefault(job.id, []).append(failed)
        # Local nodes share the master's disk and load, and come back by themselves with it.
        elif code is Code.NODE_ERROR or (failed.real_node and code in _NODE_FAULTS):
            self._blame(failed.nodes, _Blame(job.id, None), failed.reason)

    def note_begin(self, job: Job) -> None:
        nodes = {share.node for share in job.shares}
        for node in nodes:
            self._blames.pop(node, None)
        if len(unclear := self._unclear.get(job.id, [])) == 1 and unclear[0].real_node not in nodes:
            self._blame(unclear[0].nodes, _Blame(job.id, job.owner.uid), unclear[0].reason)
        self.forget(job)

    def forget(self, job: Job) -> None:
        self._refusals.pop(job.id, None)
        self._unclear.pop(job.id, None)

    def _blame(self, nodes: Sequence[str], blame: _Blame, why: Reason) -> None:
        for node in nodes:
            if (known := self._core.inventory.nodes.get(node)) is None or known.drain_reason:
                continue  # it starts with a clean slate when it is resumed
            blames = self._blames[node] = [*self._blames.get(node, [])[1 - MAX_FAILED_STARTS :], blame]
            if len(blames) < MAX_FAILED_STARTS:
                continue
            if blame.witness is not None and all(each.witness == blame.witness for each in blames):
                # A user chooses their jobs' paths, so one user's jobs take at most one node out of service.
                earlier = self._core.inventory.nodes.get(self._drained_by.get(blame.witness, ""))
                if earlier is not None and earlier.drain_reason:
                    continue
                self._drained_by[blame.witness] = node
            del self._blames[node]
            # Anyone may read a node's reason, and a job's own may quote its paths.
            cause = f"see `cmstat {blame.job_id}`" if why.code in (Code.START_FAILED, Code.OPENING_FILES) else why.text
            text = f"{len(blames)} starts in a row failed on it, the last being job {blame.job_id}: {cause}"
            self._core.wiki.post(self._core.inventory.drain, [node], text, replace=False)


def _counts_against_job(failed: FailedStart) -> bool:
    # Where there is no node to drain, only a hold keeps the job from going round for ever.
    return failed.reason.code in _REFUSALS or (failed.reason.code is Code.NODE_ERROR and not failed.nodes)
