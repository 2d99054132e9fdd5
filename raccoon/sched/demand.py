"""A request as pieces to be put on nodes."""

from typing import NamedTuple

from raccoon.model.node import Node
from raccoon.model.request import JobRequest
from raccoon.model.rules import NodeLimit
from raccoon.sched.profile import Room


class Where(NamedTuple):
    """Which nodes will do."""

    words: tuple[str, ...] = ()
    arch: str = ""
    os: str = ""
    limits: tuple[NodeLimit, ...] = ()

    def allows(self, node: Node) -> bool:
        return (
            all(word == node.name or word in node.properties for word in self.words)
            and self.arch.lower() in ("", node.arch.lower())
            and self.os.lower() in ("", node.os.lower())
            and all(node.name in limit.nodes for limit in self.limits)
        )


class Piece(NamedTuple):
    """What must be together on one node: a node's part of a group, or else one task."""

    where: Where
    cpus: int
    memory_bytes: int = 0
    gpus: int = 0
    shared: bool = False
    exclusive: bool = False
    packs: bool = False  # several may go on one node
    node_memory_bytes: int = 0  # needed once on each node, however many go there

    def needs_all_of(self, other: "Piece") -> bool:
        """Then no room takes more of these than of the other."""
        return (
            self.cpus >= other.cpus
            and self.memory_bytes >= other.memory_bytes
            and self.node_memory_bytes >= other.node_memory_bytes
            and self.gpus >= other.gpus
            and (self.shared, self.exclusive, self.packs) == (other.shared, other.exclusive, other.packs)
        )

    def fitting(self, room: Room) -> int:
        """How many of these a node with this room takes."""
        cpus, unowned, slots, memory, gpus, idle, unpromised = room
        memory -= self.node_memory_bytes
        if self.shared:
            # Crowding the node would keep out a reserved job that needs processors of its own.
            cpus = min(unowned, slots if unpromised >= 0 else cpus)
        if cpus < self.cpus or memory < self.memory_bytes or gpus < self.gpus or (self.exclusive and idle < 0):
            return 0
        if not self.packs:
            return 1
        return min(cpus // self.cpus, memory // self.memory_bytes) if self.memory_bytes else cpus // self.cpus


# Each kind of piece, and how many. Pieces that do not pack land on distinct nodes.
Demand = tuple[tuple[Piece, int], ...]


def memory_for(request: JobRequest, cpus: int) -> int:
    """The memory that goes with this many of a job's processors on one node."""
    if request.memory_scope == "job":
        return -(-request.memory_bytes * cpus // request.processors)
    return request.memory_bytes * (cpus if request.memory_scope == "process" else 1)


def demand_of(request: JobRequest, limits: tuple[NodeLimit, ...]) -> Demand:
    if (spec := request.nodespec) is None:
        cpus = request.cpus_per_task
        memory = memory_for(request, cpus)
        each, once = (0, memory) if request.memory_scope == "node" else (memory, 0)
        where = Where((), request.arch, request.os, limits)
        return ((Piece(where, cpus, each, packs=True, node_memory_bytes=once), request.processors // cpus),)
    pieces = []
    for group in spec.groups:
        where = Where(spec.words(group), request.arch, request.os, limits)
        piece = Piece(where, group.ppn, memory_for(request, group.ppn), group.gpus, spec.shared, spec.exclusive)
        pieces.append((piece, group.nodes))
    return tuple(pieces)
