"""The cluster from now on, with the starts and reservations that one round of planning has made so far."""

import copy
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.rules import Closure, Quota
from raccoon.model.states import State
from raccoon.sched.cluster import Cluster
from raccoon.sched.demand import Demand, Piece, Where, demand_of
from raccoon.sched.placement import place
from raccoon.sched.pool import Pool
from raccoon.sched.profile import GPUS, NO_LOAD, NOW, SLOTS, UNUSED, Room, processor_load, with_holdings


class Booking(NamedTuple):
    """A job on its nodes for a stretch of time."""

    job: Job
    start: float
    end: float
    shares: tuple[Share, ...]


class Vacancy:
    """What is free from now until some time. It serves every job that ends before the next reservation begins."""

    def __init__(self, end: float, closed: frozenset[str]) -> None:
        self.end, self.closed = end, closed
        self.rooms: dict[str, Room] = {}
        self.unused = 0  # processors in all
        # The latest pieces of which too few fitted, and how many did. Room only shrinks, so that stays a bound.
        self.shortages: defaultdict[Where, deque[tuple[Piece, int]]] = defaultdict(lambda: deque(maxlen=16))

    def rules_out(self, piece: Piece, count: int) -> bool:
        return any(most < count and piece.needs_all_of(other) for other, most in self.shortages.get(piece.where, ()))

    def note(self, name: str, room: Room) -> None:
        if earlier := self.rooms.get(name):
            self.unused -= max(0, earlier[UNUSED])
        if room[SLOTS] > 0 and name not in self.closed:
            self.rooms[name] = room
            self.unused += max(0, room[UNUSED])
        elif earlier:
            del self.rooms[name]


class Timeline:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.profiles = cluster.profiles()
        self.closures = cluster.rules.closures_at(now)
        self.work = 0  # roughly, how many nodes have been looked at; planning is bounded by this and not by a clock
        self._pools: dict[str, Pool] = {}
        self._dips = sorted({closure.start for closure in self.closures})
        self._selective = [closure for closure in self.closures if closure.users or closure.projects]
        self._vacancies: dict[tuple[object, ...], Vacancy] = {}

    def copy(self) -> "Timeline":
        """For trying changes to the nodes. The quotas are shared with this one."""
        other = copy.copy(self)
        other.profiles, other._dips, other._vacancies = self.profiles.copy(), self._dips.copy(), {}
        return other

    def demand(self, job: Job) -> Demand:
        return demand_of(job.request, self.cluster.rules.limits_of(job.owner, job.request))

    def end_if_started(self, job: Job) -> float:
        return self.now + self.cluster.seconds_for(job, self.now)

    def pool(self, key: str) -> Pool:
        if key not in self._pools:
            self._pools[key] = self.cluster.pool(key)
        return self._pools[key]

    def lacking(self, quotas: Iterable[Quota], end: float) -> Quota | None:
        """The first quota that cannot be had from now until `end`."""
        for quota in quotas:
            if not self.pool(quota.key).allows_now(quota, end):
                return quota
        return None

    def closures_against(self, job: Job, start: float, end: float) -> list[Closure]:
        return [one for one in self.closures if one.start < end and one.end > start and not one.admits(job)]

    def vacancy(self, job: Job, end: float) -> Vacancy:
        key: tuple[object, ...] = (bisect_left(self._dips, end),)
        if self._selective:
            key += tuple([closure.admits(job) for closure in self._selective])
        if (vacancy := self._vacancies.get(key)) is None:
            closed = self.cluster.drained.union(*{closure.nodes for closure in self.closures_against(job, NOW, end)})
            vacancy = self._survey(key, Vacancy(end, closed))
        return vacancy

    def present(self) -> Vacancy:
        """What is free at this instant, whatever is reserved or closed."""
        return self._vacancies.get(()) or self._survey((), Vacancy(NOW, self.cluster.drained))

    def _survey(self, key: tuple[object, ...], vacancy: Vacancy) -> Vacancy:
        self._vacancies[key] = vacancy
        for name, profile in self.profiles.items():
            if profile.rooms[0][SLOTS] > 0:
                vacancy.note(name, profile.room(NOW, vacancy.end))
                self.work += 3
        return vacancy

    def place_now(self, demand: Demand, vacancy: Vacancy) -> tuple[Share, ...] | None:
        if any(vacancy.rules_out(piece, count) for piece, count in demand):
            return None
        supply = []
        for piece, count in demand:
            takes = self.supply(piece, vacancy.rooms)
            if (most := sum(takes.values())) < count:
                vacancy.shortages[piece.where].appendleft((piece, most))
                return None
            supply.append(_best_first(piece, count, takes, vacancy.rooms))
        return place(demand, supply)

    def supply(self, piece: Piece, rooms: Mapping[str, Room]) -> dict[str, int]:
        eligible = self.cluster.eligible(piece.where)
        fewer, more = (rooms, eligible) if len(rooms) < len(eligible) else (eligible, rooms)
        self.work += len(fewer)
        fitting = piece.fitting
        return {name: count for name in fewer if name in more and (count := fitting(rooms[name]))}

    def book(self, booking: Booking, quotas: Sequence[Quota] = ()) -> None:
        """A start of NOW is a start at once; any other is a reservation."""
        for quota in quotas:
            self.pool(quota.key).take(quota.amount, booking.start, booking.end)
        if booking.shares:
            self._change(booking, booking.job.state is State.SUSPENDED, give_back=False)

    def cancel(self, booking: Booking, processors_only: bool) -> None:
        """Give back nodes that were booked, or that an active job holds. Quotas stay taken."""
        self._change(booking, processors_only, give_back=True)

    def restore(self, booking: Booking, processors_only: bool) -> None:
        """Undo `cancel`."""
        self._change(booking, processors_only, give_back=False)

    def keep_gpus(self, shares: Iterable[Share], until: float) -> None:
        """From now, and without the rest of the shares."""
        self._vacancies.clear()
        for share in shares:
            load = with_holdings(NO_LOAD, share._replace(memory_bytes=0))
            self.profiles[share.node] = self.profiles[share.node].taking(load, NOW, until)

    def _change(self, booking: Booking, processors_only: bool, give_back: bool) -> None:
        job, start, end, shares = booking
        cluster = self.cluster
        if start != NOW:
            insort(self._dips, start)
        if start != NOW or give_back:
            self._vacancies.clear()
        for share in shares:
            if (profile := self.profiles.get(share.node)) is None:
                continue
            load = processor_load(job.request, share, cluster.nodes[share.node], cluster.share_factor, start != NOW)
            load = load if processors_only else with_holdings(load, share)
            profile = self.profiles[share.node] = profile.taking(load, start, end, give_back)
            self.work += len(profile.times) + 3 * len(self._vacancies)
            for vacancy in self._vacancies.values():
                vacancy.note(share.node, profile.room(NOW, vacancy.end))

    def has_room(self, booking: Booking) -> bool:
        return all(self.takes_share(booking, share) for share in booking.shares)

    def takes_share(self, booking: Booking, share: Share) -> bool:
        job, start, end, _ = booking
        return self.is_in_service(job, share.node) and bool(
            piece_of(job, share).fitting(self.profiles[share.node].room(start, end))
        )

    def is_in_service(self, job: Job, name: str) -> bool:
        return name in (self.profiles if job.state is State.SUSPENDED else self.cluster.up)


def piece_of(job: Job, share: Share) -> Piece:
    """What a job needs to take up a share that is already chosen. A suspended one has all but its processors."""
    memory, gpus = (0, 0) if job.state is State.SUSPENDED else (share.memory_bytes, len(share.gpus))
    return Piece(Where((share.node,)), share.cpus, memory, gpus, job.request.shared, job.request.exclusive)


def _best_first(piece: Piece, count: int, takes: dict[str, int], rooms: Mapping[str, Room]) -> dict[str, int]:
    """Spare the GPU nodes, use few nodes, and leave whole nodes for the jobs that need them."""
    if len(takes) == 1:
        return takes
    # Jobs that share do so only once there is nowhere to be alone.
    sign = -1 if piece.shared else 1
    ranks = {name: (rooms[name][GPUS], -min(most, count), sign * rooms[name][UNUSED]) for name, most in takes.items()}
    return {name: takes[name] for name in sorted(ranks, key=ranks.__getitem__)}
