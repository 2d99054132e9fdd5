"""Counts of jobs and of the processors that they hold. The wiki thread keeps them, and any thread may read them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from raccoon.daemon.ledger import Ledger, Update
from raccoon.model.job import Job
from raccoon.model.node import Node, NodeState
from raccoon.model.states import State

_COUNTED_AS = {
    State.QUEUED: "queued",
    State.HELD: "held",
    State.STARTING: "running",
    State.RUNNING: "running",
    State.CLEANUP: "running",
    State.SUSPENDED: "suspended",
}


class BatchUse:
    def __init__(self, ledger: Ledger, nodes: Callable[[], Mapping[str, Node]]) -> None:
        self._nodes = nodes
        self._held: dict[str, list[tuple[str, int]]] = {}  # by job, since a node may change size under it
        self._jobs: Counter[tuple[str, str]] = Counter()  # by queue and state
        self._cpus: Counter[str] = Counter()  # by node
        for job in ledger.jobs.values():
            self._count(job, 1)
        self._publish()
        ledger.after_commit.append(self._changed)

    def cluster_values(self, queues: Sequence[str], nodes: Mapping[str, Node]) -> dict[str, int]:
        values = dict.fromkeys((f"batch_jobs_{state}" for state in _COUNTED_AS.values()), 0)
        for (_, state), count in self.jobs.items():
            values[f"batch_jobs_{state}"] += count
        for queue in queues:
            for state in ("queued", "running"):
                values[f"batch_queue_{queue}_{state}"] = self.jobs.get((queue, state), 0)
        usable = (node for node in nodes.values() if node.state is NodeState.UP)
        values["batch_cpus_free"] = sum(max(0, node.cpus - self.cpus.get(node.name, 0)) for node in usable)
        return values

    def _changed(self, updates: Sequence[Update]) -> None:
        for update in updates:
            if update.before:
                self._count(update.before, -1)
            self._count(update.after, 1)
        self._publish()

    def _count(self, job: Job, sign: int) -> None:
        if state := _COUNTED_AS.get(job.state):
            self._jobs[job.request.current_queue, state] += sign
        if state == "running":
            if sign > 0:
                self._held[job.id] = [(share.node, job.cpus_held(share, self._nodes())) for share in job.shares]
            for node, cpus in self._held[job.id] if sign > 0 else self._held.pop(job.id):
                self._cpus[node] += sign * cpus

    def _publish(self) -> None:
        self.jobs: Mapping[tuple[str, str], int] = dict(self._jobs)
        self.cpus: Mapping[str, int] = dict(self._cpus)
