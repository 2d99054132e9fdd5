"""Choosing the jobs that must make way for a waiting one."""

from collections.abc import Mapping
from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.rules import Displacement
from raccoon.model.states import State
from raccoon.sched.demand import Demand
from raccoon.sched.profile import NOW
from raccoon.sched.timeline import Booking, Timeline


class Victim(NamedTuple):
    booking: Booking
    how: Displacement | None  # None if it is already being stopped

    def leave(self, timeline: Timeline) -> None:
        timeline.cancel(self.booking, processors_only=self.how == "suspend")

    def come_back(self, timeline: Timeline) -> None:
        timeline.restore(self.booking, processors_only=self.how == "suspend")


def candidates(timeline: Timeline, job: Job, resumptions: Mapping[str, Booking]) -> list[Victim]:
    """The cheapest first: those that are leaving anyway, those not yet resumed, and then the youngest."""
    cluster = timeline.cluster
    rule = cluster.rules.preemption
    assert rule is not None
    timeline.work += len(cluster.active)
    leaving, running = [], []
    for other in cluster.active.values():
        if other.state is State.SUSPENDED:
            continue
        if other.outcome is not None:
            leaving.append(Victim(Booking(other, NOW, cluster.end_of(other), other.shares), None))
        elif other.state is State.RUNNING and (how := rule(job, other)):
            running.append(Victim(Booking(other, NOW, cluster.end_of(other), other.shares), how))
    paused = [Victim(booking, "suspend") for booking in resumptions.values() if rule(job, booking.job)]
    running.sort(key=lambda victim: (victim.booking.job.started_at, victim.booking.job.number), reverse=True)
    return leaving + paused + running


def make_way(
    timeline: Timeline, job: Job, demand: Demand, victims: list[Victim]
) -> tuple[tuple[Share, ...], list[Victim]] | None:
    """Take as few victims off the timeline as let the job start. If all are too few, it is left as it was."""
    end = timeline.end_if_started(job)
    gone, shares = 0, None
    while shares is None and gone < len(victims):
        for victim in victims[gone : 2 * gone + 1]:
            victim.leave(timeline)
        gone = 2 * gone + 1
        shares = timeline.place_now(demand, timeline.vacancy(job, end))
    wanted = {share.node: share for share in shares or ()}
    needed = []
    for victim in reversed(victims[:gone]):
        victim.come_back(timeline)
        touched = tuple(wanted[share.node] for share in victim.booking.shares if share.node in wanted)
        if not timeline.has_room(Booking(job, NOW, end, touched)):
            victim.leave(timeline)
            needed.append(victim)
    return None if shares is None else (shares, needed)
