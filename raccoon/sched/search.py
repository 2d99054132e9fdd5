"""Finding the earliest time at which a job fits."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from raccoon.model.job import Job, Share
from raccoon.model.rules import Quota
from raccoon.sched.demand import Demand
from raccoon.sched.placement import place
from raccoon.sched.profile import NEVER, UNUSED
from raccoon.sched.timeline import Booking, Timeline

# Later than now, so that jobs that are overdue or being stopped count as gone.
_MOMENT_SECONDS = 0.001
_WORK_PER_LOOK = 4


def earliest(timeline: Timeline, job: Job, demand: Demand, quotas: Sequence[Quota] = ()) -> Booking | None:
    """The first booking after the present that upsets none made so far."""
    seconds = timeline.cluster.seconds_for(job, timeline.now)
    start = max(job.request.begin_at, timeline.now + _MOMENT_SECONDS)
    closures = timeline.closures_against(job, start, NEVER)
    window = _Window(timeline, demand, seconds)
    while (start := quota_opening(timeline, quotas, start, seconds)) != NEVER:
        in_force = [closure for closure in closures if closure.start < start + seconds and closure.end > start]
        window.move(start, {closure.nodes for closure in in_force})
        if shares := window.placement():
            return Booking(job, start, start + seconds, shares)
        start = min([window.next_gain, *(closure.end for closure in in_force)])
    return None


def quota_opening(timeline: Timeline, quotas: Sequence[Quota], start: float, seconds: float) -> float:
    while quotas and start != NEVER:
        latest = max(timeline.pool(quota.key).opening(quota, start, seconds) for quota in quotas)
        if latest == start:
            break
        start = latest
    return start


class _Window:
    """A stretch as long as the job, which slides forward. A node is looked at only when an edge passes a step of it."""

    def __init__(self, timeline: Timeline, demand: Demand, seconds: float) -> None:
        self._timeline, self._demand, self._seconds = timeline, demand, seconds
        self._kinds: dict[str, list[int]] = {}
        for kind, (piece, _) in enumerate(demand):
            for name in timeline.cluster.eligible(piece.where):
                self._kinds.setdefault(name, []).append(kind)
        self._supply: list[dict[str, int]] = [{} for _ in demand]
        self._short = [count for _, count in demand]
        self._unseen = list(self._kinds)
        self._gains: list[tuple[float, str]] = []  # each node's next step after the start
        self._losses: list[tuple[float, str]] = []  # and after the end, if a reservation lies ahead
        self._closed_sets: set[frozenset[str]] = set()
        self._closed: frozenset[str] = frozenset()
        self._changed = False

    @property
    def next_gain(self) -> float:
        return self._gains[0][0] if self._gains else NEVER

    def move(self, start: float, closed_sets: set[frozenset[str]]) -> None:
        end, names, self._unseen = start + self._seconds, self._unseen, []
        while self._gains and self._gains[0][0] <= start:
            names.append(heapq.heappop(self._gains)[1])
        while self._losses and self._losses[0][0] < end:
            names.append(heapq.heappop(self._losses)[1])
        if closed_sets != self._closed_sets:
            closed = frozenset[str]().union(*closed_sets)
            names += sorted((closed ^ self._closed) & self._kinds.keys())
            self._closed_sets, self._closed = closed_sets, closed
        self._timeline.work += _WORK_PER_LOOK * len(names)
        for name in dict.fromkeys(names):
            self._look(name, start, end)

    def _look(self, name: str, start: float, end: float) -> None:
        profile = self._timeline.profiles[name]
        times, room, is_open = profile.times, profile.room(start, end), name not in self._closed
        for kind in self._kinds[name]:
            takes = self._supply[kind]
            count = self._demand[kind][0].fitting(room) if is_open else 0
            if gain := count - takes.get(name, 0):
                takes[name] = count
                self._short[kind] -= gain
                self._changed = True
        if is_open and times[-1] > start:
            heapq.heappush(self._gains, (times[bisect_right(times, start)], name))
        if is_open and profile.last_dip >= end:
            heapq.heappush(self._losses, (times[bisect_left(times, end)], name))

    def placement(self) -> tuple[Share, ...] | None:
        if not self._changed or max(self._short) > 0:
            return None
        self._changed = False
        profiles, nodes = self._timeline.profiles, self._timeline.cluster.nodes

        def rank(name: str) -> tuple[int, int, int]:
            # Reserving the nodes that are busiest now leaves the free ones to backfill.
            return nodes[name].gpus, profiles[name].rooms[0][UNUSED], nodes[name].number

        self._timeline.work += sum(map(len, self._supply))
        supply = [{name: takes[name] for name in sorted(takes, key=rank) if takes[name]} for takes in self._supply]
        return place(self._demand, supply)
