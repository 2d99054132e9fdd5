"""The checks that every start and resumption passes, whichever scheduler asks. Belongs to the wiki thread."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from raccoon.daemon.core import Core
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Owner, Share
from raccoon.model.node import NodeState
from raccoon.model.request import JobRequest
from raccoon.model.states import State


class Gate:
    def __init__(self, core: Core) -> None:
        self._core = core
        core.rules.request_checks.append(self._never_fits)

    def free_cpus(self) -> Counter[str]:
        free = Counter(
            {node.name: node.cpus for node in self._core.inventory.nodes.values() if node.state is NodeState.UP}
        )
        for job in self._core.ledger.active.values():
            if job.state is not State.SUSPENDED:
                free.subtract(job.task_nodes)
        return +free

    def start(self, job: Job, task_nodes: Sequence[str]) -> None:
        """Start a job with one processor on each named node, or refuse with the cause."""
        if len(task_nodes) != job.request.processors:
            raise RaccoonError(f"job {job.id} needs {job.request.processors} processors, not {len(task_nodes)}")
        shares = tuple(Share(node, cpus) for node, cpus in Counter(task_nodes).items())
        started = transitions.start(job, shares, time.time())
        self._require_room(started)
        self._core.ledger.put(started)

    def resume(self, job: Job) -> None:
        """A suspended job gives up its processors, so it goes on only if they are free again."""
        if job.state is State.SUSPENDED:
            self._require_room(job)
        self._core.ledger.put(transitions.resume(job, time.time()))

    def _require_room(self, job: Job) -> None:
        free = self.free_cpus()
        for share in job.shares:
            if free[share.node] < share.cpus:
                raise RaccoonError(f"node {share.node} has no room for job {job.id}", Fault.WRONG_STATE)

    def _never_fits(self, owner: Owner, request: JobRequest) -> Iterator[str]:
        total = sum(node.cpus for node in self._core.inventory.nodes.values())
        if request.processors > total:
            yield f"the job asks for {request.processors} processors, but the cluster has {total}; ask for fewer"
