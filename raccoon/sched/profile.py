"""What is free on one node, as a step function of time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple

from raccoon.model.job import Share
from raccoon.model.node import Node
from raccoon.model.request import JobRequest

# The start of whatever begins at once. It lies before the ends of jobs that are overdue, which still hold their nodes.
NOW = -math.inf
NEVER = math.inf
_PLENTY = 1 << 62

# What is free, or what a job takes. Every entry adds up over jobs, and the least over a stretch of time is what a job
# of that length can have. A plain tuple, because a pass makes thousands.
Room = tuple[int, ...]
(
    UNUSED,  # processors that no job uses
    UNOWNED,  # processors that no job has to itself
    SLOTS,  # places for the tasks of #shared jobs
    MEMORY,
    GPUS,
    IDLE,  # below 0 if any job uses a processor
    UNPROMISED,  # below 0 if processors are reserved for a job that does not share
) = range(7)


def capacity(node: Node, share_factor: int) -> Room:
    """Memory is not scheduled on a node that does not say how much it has."""
    return node.cpus, node.cpus, node.cpus * share_factor, node.memory_bytes or _PLENTY, node.gpus, 0, 0


def processor_load(request: JobRequest, share: Share, node: Node, share_factor: int, ahead: bool = False) -> Room:
    """What a job takes while it runs, and gives up while it is suspended."""
    if request.shared:
        return share.cpus, 0, share.cpus, 0, 0, 1, 0
    cpus = node.cpus if request.exclusive else share.cpus
    return cpus, cpus, cpus * share_factor, 0, 0, 1, ahead


def with_holdings(load: Room, share: Share) -> Room:
    """Add what a job keeps even while it is suspended."""
    if not share.memory_bytes and not share.gpus:
        return load
    return (*load[:MEMORY], share.memory_bytes, len(share.gpus), *load[IDLE:])


NO_LOAD: Room = (0,) * 7


class Profile(NamedTuple):
    """`rooms[i]` is free from `times[i]` until the next time. The lists are never changed."""

    times: list[float]
    rooms: list[Room]
    last_dip: float = NOW  # after this the room only grows

    @classmethod
    def of(cls, whole: Room, loads: Iterable[tuple[float, Room]]) -> "Profile":
        """A node on which each load lasts from now until its time."""
        times: list[float] = []
        rooms, room = [], whole
        for end, load in sorted(loads, reverse=True):
            if end != NEVER and (not times or end != times[-1]):
                times.append(end)
                rooms.append(room)
            room = tuple(map(sub, room, load))
        return cls([NOW, *reversed(times)], [room, *reversed(rooms)])

    def room(self, start: float, end: float) -> Room:
        first = bisect_right(self.times, start) - 1
        if start >= self.last_dip or end == start:
            return self.rooms[first]
        rooms = self.rooms[first : min(bisect_left(self.times, end), bisect_right(self.times, self.last_dip))]
        return rooms[0] if len(rooms) == 1 else tuple(map(min, *rooms))

    def taking(self, load: Room, start: float, end: float, give_back: bool = False) -> "Profile":
        times, rooms = self.times.copy(), self.rooms.copy()
        first, last = _step_at(times, rooms, start), _step_at(times, rooms, end)
        operation = add if give_back else sub
        rooms[first:last] = [tuple(map(operation, room, load)) for room in rooms[first:last]]
        return Profile(times, rooms, max(self.last_dip, start))


def _step_at(times: list[float], rooms: list[Room], time: float) -> int:
    index = bisect_left(times, time)
    if time != NEVER and (index == len(times) or times[index] != time):
        times.insert(index, time)
        rooms.insert(index, rooms[index - 1])
    return index
