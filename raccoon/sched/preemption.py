"""Choosing the jobs that must make way for a waiting one."""

from collections.abc import Mapping
from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.rules import Displacement, Preemption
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


class _Prospect(NamedTuple):
    """Whom a job may displace, and the timeline without them all, which rules most jobs out cheaply."""

    victims: list[Victim]
    cleared: Timeline
    displaces_any: bool


class Preemptor:
    """Serves one pass. `resumptions` is the pass's own record of displaced jobs that it plans to resume."""

    def __init__(self, timeline: Timeline, rule: Preemption, resumptions: Mapping[str, Booking]) -> None:
        self._timeline, self._rule, self._resumptions = timeline, rule, resumptions
        self._by_class: dict[tuple[str, str], _Prospect] = {}
        self._by_victims: dict[tuple[tuple[str, Displacement | None], ...], _Prospect] = {}

    def may_help(self, job: Job, has_displaced: bool) -> bool:
        """`has_displaced` says that jobs which are being stopped were stopped for this one."""
        prospect = self._prospect(job)
        if not (prospect.displaces_any or has_displaced):
            return False
        cleared, work = prospect.cleared, prospect.cleared.work
        vacancy = cleared.vacancy(job, cleared.end_if_started(job))
        fits = (job.request.processors <= vacancy.unused or job.request.shared) and cleared.place_now(
            cleared.demand(job), vacancy
        )
        self._timeline.work += cleared.work - work
        return bool(fits)

    def make_way(self, job: Job, demand: Demand) -> tuple[tuple[Share, ...], list[Victim]] | None:
        """Take as few victims off the timeline as let the job start. If all are too few, it is left as it was."""
        timeline, victims = self._timeline, self._prospect(job).victims
        # Whether this works or not, the prospects are out of date.
        self._by_class.clear()
        self._by_victims.clear()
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

    def _prospect(self, job: Job) -> _Prospect:
        key = job.request.queue, job.request.project
        if key not in self._by_class:
            victims = self._candidates(job)
            same = tuple([(victim.booking.job.id, victim.how) for victim in victims])
            if same not in self._by_victims:
                cleared = self._timeline.copy()
                for victim in victims:
                    victim.leave(cleared)
                self._timeline.work = cleared.work
                self._by_victims[same] = _Prospect(victims, cleared, any(victim.how for victim in victims))
            self._by_class[key] = self._by_victims[same]
        return self._by_class[key]

    def _candidates(self, job: Job) -> list[Victim]:
        """The cheapest first: those that are leaving anyway, those not yet resumed, and then the youngest."""
        cluster = self._timeline.cluster
        self._timeline.work += len(cluster.active)
        leaving, running = [], []
        for other in cluster.active.values():
            if other.state is State.SUSPENDED:
                continue
            if other.outcome is not None:
                leaving.append(Victim(Booking(other, NOW, cluster.end_of(other), other.shares), None))
            elif other.state is State.RUNNING and (how := self._rule(job, other)):
                running.append(Victim(Booking(other, NOW, cluster.end_of(other), other.shares), how))
        paused = [Victim(booking, "suspend") for booking in self._resumptions.values() if self._rule(job, booking.job)]
        running.sort(key=lambda victim: (victim.booking.job.started_at, victim.booking.job.number), reverse=True)
        return leaving + paused + running
