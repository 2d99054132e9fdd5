"""Whether a start or a resumption that a scheduler asks for is allowed. Each refusal gives its cause."""

import itertools
from collections import Counter
from collections.abc import Sequence

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Share
from raccoon.sched.placement import place
from raccoon.sched.profile import NOW
from raccoon.sched.timeline import Booking, Timeline


def _refusal(job: Job, cause: str) -> RaccoonError:
    return RaccoonError(f"cannot {'resume' if job.shares else 'start'} job {job.id}: {cause}", Fault.WRONG_STATE)


def shares_on(timeline: Timeline, job: Job, task_nodes: Sequence[str]) -> tuple[Share, ...]:
    """What a job would have with one processor on each named node."""
    if len(task_nodes) != job.request.processors:
        raise _refusal(job, f"it needs {job.request.processors} processors, not {len(task_nodes)}")
    cpus, demand = Counter(task_nodes), timeline.demand(job)
    for name in cpus:
        if name not in timeline.cluster.up:
            node = timeline.cluster.nodes.get(name)
            raise _refusal(job, f"node {name} is {node.state}" if node else f"there is no node {name[:80]!r}")
    suited, roomy = [], []
    for piece, _ in demand:
        eligible = timeline.cluster.eligible(piece.where)
        counts = {name: cpus[name] // piece.cpus for name in cpus if name in eligible and not cpus[name] % piece.cpus}
        suited.append({name: count for name, count in counts.items() if piece.packs or count == 1})
        roomy.append({n: count for n, count in suited[-1].items() if piece.fitting(timeline.profiles[n].rooms[0])})
    # Without room, the shares serve only to name the node that lacks it.
    if (shares := place(demand, roomy) or place(demand, suited)) is None:
        raise _refusal(job, "those nodes are not the kind or the shape that it asks for")
    return shares


class Checks:
    """Takes starts and resumptions one after another, each counting against the next."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._devices: dict[str, set[int]] = {}

    def suspend(self, job: Job) -> None:
        self.timeline.cancel(Booking(job, NOW, self.timeline.cluster.end_of(job), job.shares), processors_only=True)

    def resume(self, job: Job) -> None:
        self.timeline.book(self._with_room(job, job.shares))

    def start(self, job: Job, shares: tuple[Share, ...]) -> tuple[Share, ...]:
        """Returns the shares with their GPUs' real numbers."""
        timeline = self.timeline
        booking, quotas = self._with_room(job, shares), timeline.cluster.rules.quotas_of(job)
        if quota := timeline.lacking(quotas, booking.end):
            raise _refusal(job, f"it waits for {quota.label}")
        for closure in timeline.closures_against(job, NOW, booking.end):
            if closed := next((share.node for share in shares if share.node in closure.nodes), None):
                raise _refusal(job, f"on node {closed} it would run into {closure.label}")
        timeline.book(booking, quotas)
        return tuple(self._with_devices(share) if share.gpus else share for share in shares)

    def _with_room(self, job: Job, shares: tuple[Share, ...]) -> Booking:
        booking = Booking(job, NOW, self.timeline.end_if_started(job), shares)
        for share in shares:
            if not self.timeline.takes_share(booking, share):
                lack = "has no room for it" if self.timeline.is_in_service(job, share.node) else "is not up"
                raise _refusal(job, f"node {share.node} {lack}")
        return booking

    def _with_devices(self, share: Share) -> Share:
        if share.node not in self._devices:
            shares = (other for job in self.timeline.cluster.jobs_on(share.node) for other in job.shares)
            self._devices[share.node] = {gpu for other in shares if other.node == share.node for gpu in other.gpus}
        taken = self._devices[share.node]
        devices = tuple(itertools.islice((gpu for gpu in itertools.count() if gpu not in taken), len(share.gpus)))
        taken.update(devices)
        return share._replace(gpus=devices)
