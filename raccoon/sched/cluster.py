"""The nodes, and what active jobs hold of them and of the quotas. It is kept up job by job; planning only reads it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from raccoon.model.job import Job, Share
from raccoon.model.node import Node, NodeState
from raccoon.model.rules import StartRules
from raccoon.model.states import ACTIVE, State
from raccoon.sched.demand import Demand, Where
from raccoon.sched.placement import place
from raccoon.sched.pool import Pool
from raccoon.sched.profile import NEVER, NO_LOAD, Profile, Room, capacity, processor_load, with_holdings

PREEMPTION = "preemption"  # in Job.suspended_by
_OVERDUE = -1.0


class Cluster:
    def __init__(
        self,
        nodes: Mapping[str, Node],
        rules: StartRules,
        active: Iterable[Job] = (),
        share_factor: int = 1,
        grace_seconds: float = 0,
    ) -> None:
        self.nodes, self.rules, self.share_factor, self.grace_seconds = nodes, rules, share_factor, grace_seconds
        self.up = dict.fromkeys(name for name, node in nodes.items() if node.state is NodeState.UP)
        # These take no new job, but their suspended jobs may go on, or they would never empty.
        self.drained = frozenset(name for name, node in nodes.items() if node.state is NodeState.DRAINED)
        self.capacities = {name: capacity(nodes[name], share_factor) for name in (*self.up, *sorted(self.drained))}
        self.active: dict[str, Job] = {}
        self.preempted: dict[str, Job] = {}
        self._loads: defaultdict[str, dict[str, tuple[float, Room]]] = defaultdict(dict)
        self._profiles: dict[str, Profile] = {}
        self._outdated = dict.fromkeys(self.capacities)
        self._holders: dict[str, dict[str, tuple[float, int]]] = {}
        self._held: dict[str, Counter[str]] = {}
        self._used: Counter[str] = Counter()
        self._by_word: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.up:
            for word in {name, *nodes[name].properties}:
                self._by_word[word].append(name)
        self.eligible = functools.lru_cache(maxsize=2048)(self._eligible)
        self.place_when_idle = functools.lru_cache(maxsize=1024)(self._place_when_idle)
        for job in active:
            self.update(job)

    def seconds_for(self, job: Job, now: float = 0) -> float:
        """How long a job may yet hold its nodes: one that ignores TERM at its limit has the grace period too."""
        left = max(0.0, job.request.wall_seconds - job.elapsed_seconds(now)) if job.shares else job.request.wall_seconds
        return left + self.grace_seconds

    def end_of(self, job: Job) -> float:
        if job.outcome is not None:
            return _OVERDUE
        if job.state is State.SUSPENDED:
            return NEVER
        return (job.started_at or 0) + job.suspended_seconds + job.request.wall_seconds + self.grace_seconds

    def update(self, job: Job) -> None:
        if earlier := self.active.pop(job.id, None):
            self._remove(earlier)
        if job.state in ACTIVE:
            self._add(job)

    def load_of(self, job: Job, share: Share) -> Room:
        """What an active job has of one node."""
        if job.state is State.SUSPENDED:
            return with_holdings(NO_LOAD, share)
        return with_holdings(processor_load(job.request, share, self.nodes[share.node], self.share_factor), share)

    def _add(self, job: Job) -> None:
        self.active[job.id] = job
        end = self.end_of(job)
        if job.suspended_by == PREEMPTION and job.outcome is None:
            self.preempted[job.id] = job
        for share in job.shares:
            if share.node in self.capacities:
                self._loads[share.node][job.id] = end, self.load_of(job, share)
                self._outdated[share.node] = None
        # Remembered, because a rule may answer otherwise by the time the job ends.
        if quotas := self.rules.quotas_of(job):
            held = self._held[job.id] = Counter({quota.key: quota.amount for quota in quotas})
            self._used.update(held)
            for key, amount in held.items():
                self._holders.setdefault(key, {})[job.id] = end, amount

    def _remove(self, job: Job) -> None:
        self.preempted.pop(job.id, None)
        for share in job.shares:
            if self._loads[share.node].pop(job.id, None):
                self._outdated[share.node] = None
        for key, amount in self._held.pop(job.id, {}).items():
            self._used[key] -= amount
            del self._holders[key][job.id]
            if not self._holders[key]:
                del self._holders[key], self._used[key]

    def profiles(self) -> dict[str, Profile]:
        """Of the nodes that are up or drained. The dictionary is the caller's own."""
        for name in self._outdated:
            self._profiles[name] = Profile.of(self.capacities[name], self._loads[name].values())
        self._outdated.clear()
        return self._profiles.copy()

    def pool(self, key: str) -> Pool:
        return Pool(self._holders.get(key, {}), self._used[key])

    def holders_of(self, key: str) -> Iterable[str]:
        return self._holders.get(key, ())

    def jobs_on(self, name: str) -> list[Job]:
        return [self.active[job_id] for job_id in self._loads.get(name, ())]

    def _eligible(self, where: Where) -> dict[str, None]:
        """The nodes that are up and will do, as an ordered set."""
        names = self._by_word.get(where.words[0], ()) if where.words else self.up
        return dict.fromkeys(name for name in names if where.allows(self.nodes[name]))

    def _place_when_idle(self, demand: Demand) -> tuple[Share, ...] | None:
        supply = [
            {name: count for name in self.eligible(piece.where) if (count := piece.fitting(self.capacities[name]))}
            for piece, _ in demand
        ]
        return place(demand, supply)
