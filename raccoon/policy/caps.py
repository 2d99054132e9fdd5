"""Caps on the running and the waiting jobs of a user, a group or a queue."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raccoon.model.job import Job, Owner
from raccoon.model.request import JobRequest
from raccoon.model.rules import Quota
from raccoon.model.states import WAITING
from raccoon.model.text import counted
from raccoon.policy.footprint import Footprint
from raccoon.policy.site import Caps, Site, prevailing

_UNCAPPED = Caps()


class Pool(NamedTuple):
    whose: str  # such as "user ann in queue debug"; jobs with the same one count together
    caps: Caps


def pools_of(site: Site, owner: Owner, queue_name: str) -> tuple[Pool, ...]:
    """Each has its own count, so a job that two caps cover is still counted once against either."""
    own, *shared = site.grants_of(owner)
    personal = Caps._make(
        prevailing(cap, [grant.per_user[index] for grant in shared], site.per_user[index])
        for index, cap in enumerate(own.caps)
    )
    queue = site.queue(queue_name)
    pools = (
        Pool(f"user {owner.user}", personal),
        *(Pool(f"group {name}", grant.caps) for name, grant in site.groups_of(owner).items()),
        Pool(f"user {owner.user} in queue {queue_name}", queue.per_user),
        Pool(f"queue {queue_name}", queue.caps),
    )
    return tuple(pool for pool in pools if pool.caps != _UNCAPPED)


class Counts:
    def __init__(self, site: Site, footprint: Footprint) -> None:
        self._site, self._footprint = site, footprint
        entries = site.queues_and_grants()
        every = {site.per_user, *(entry.caps for entry in entries), *(entry.per_user for entry in entries)}
        self._has_caps = bool(every - {_UNCAPPED})
        self.counts_waiting = any((caps.max_queued_jobs, caps.max_queued_processors) != (None, None) for caps in every)
        self._pools: dict[tuple[Owner, str], tuple[Pool, ...]] = {}
        self._waiting: dict[str, Job] = {}
        self._jobs: Counter[str] = Counter()
        self._processors: Counter[str] = Counter()

    def _pools_of(self, owner: Owner, queue: str) -> tuple[Pool, ...]:
        if (pools := self._pools.get((owner, queue))) is None:
            pools = self._pools[owner, queue] = pools_of(self._site, owner, queue)
        return pools

    def quotas(self, job: Job) -> list[Quota]:
        if not self._has_caps:
            return []
        request, quotas = job.request, []
        pools = self._pools_of(job.owner, request.queue)
        if request.moved_to:
            pools = tuple(dict.fromkeys(pools + self._pools_of(job.owner, request.moved_to)))
        for whose, (jobs, processors, _, _) in pools:
            if jobs is not None:
                label = f"its turn: {whose} may run {counted(jobs, 'job')} at once"
                quotas.append(Quota(f"jobs of {whose}", 1, jobs, label))
            if processors is not None:
                label = f"its turn: {whose} may use {counted(processors, 'processor')} at once"
                quotas.append(Quota(f"processors of {whose}", self._footprint(request), processors, label))
        return quotas

    def observe(self, job: Job) -> None:
        if earlier := self._waiting.pop(job.id, None):
            self._count(earlier, -1)
        if job.state in WAITING:
            self._waiting[job.id] = job
            self._count(job, 1)

    def _count(self, job: Job, sign: int) -> None:
        for pool in self._pools_of(job.owner, job.request.queue):
            self._jobs[pool.whose] += sign
            self._processors[pool.whose] += sign * job.request.processors

    def queued_faults(self, owner: Owner, request: JobRequest, replaced: Sequence[Job]) -> Iterator[str]:
        """`replaced` are the equal jobs that are altered or requeued. A change that adds nothing always passes."""
        if not self.counts_waiting or request.queue not in self._site.queues:
            return
        count = len(replaced) or (request.array.size if request.array else 1)
        waiting = [job for job in replaced if job.id in self._waiting]
        left = self._pools_of(owner, waiting[0].request.queue) if waiting else ()
        for pool in self._pools_of(owner, request.queue):
            old = waiting if pool in left else ()
            processors = count * request.processors - sum(job.request.processors for job in old)
            for noun, cap, present, more in (
                ("job", pool.caps.max_queued_jobs, self._jobs[pool.whose], count - len(old)),
                ("processor", pool.caps.max_queued_processors, self._processors[pool.whose], processors),
            ):
                if cap is not None and more > 0 and present + more > cap:
                    yield (
                        f"{pool.whose} may have {counted(cap, noun)} queued; it has {present:,}, and this adds "
                        f"{more:,}. Submit fewer, or wait for some to start"
                    )
