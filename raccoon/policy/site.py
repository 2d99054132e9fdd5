"""A site's policy as plain values. None means "no limit" throughout."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from raccoon.model.job import Owner
from raccoon.model.rules import Displacement, NodeLimit

Role = Literal["special", "outside", "normal", "hold", "standby"]
# Every job of one role goes before all of the next.
ROLES: tuple[Role, ...] = ("special", "outside", "normal", "hold", "standby")
LOW_ROLES = ROLES[-2:]


class Caps(NamedTuple):
    max_running_jobs: int | None = None
    max_running_processors: int | None = None
    max_queued_jobs: int | None = None
    max_queued_processors: int | None = None


class Queue(NamedTuple):
    role: Role = "normal"
    priority: int = 0
    nodes: NodeLimit | None = None
    allow: frozenset[str] = frozenset()
    deny: frozenset[str] = frozenset()
    default_seconds: int = 3600
    default_memory_bytes: int = 0
    max_seconds: int | None = None
    min_processors: int = 1
    max_processors: int | None = None
    charge_factor: float = 1
    preempts: Mapping[str, Displacement] = {}
    caps: Caps = Caps()
    per_user: Caps = Caps()


class Grant(NamedTuple):
    """What a user or a group is given."""

    priority: int | None = None
    max_seconds: int | None = None
    max_processors: int | None = None
    in_queues: tuple[str, ...] = ()
    software: tuple[str, ...] = ()
    project: str = ""
    caps: Caps = Caps()
    per_user: Caps = Caps()


class Allocation(NamedTuple):
    hours_30d: float | None = None
    hours_90d: float | None = None
    cut_off: bool = False


class Project(NamedTuple):
    members: frozenset[str] = frozenset()
    division: str = ""
    facility: tuple[str, ...] = ()  # its place in the tree of shares
    shares: float = 1
    hold_queue: str = ""
    allocation: Allocation = Allocation()


class Terms(NamedTuple):
    """What holds for one user in one queue."""

    priority: int
    max_seconds: int | None
    max_processors: int | None


# What a queued job falls back on if a reload has removed its queue or its project.
_NO_QUEUE, _NO_PROJECT = Queue(), Project()


def is_listed(owner: Owner, names: frozenset[str]) -> bool:
    return owner.user in names or any(f"@{group}" in names for group in owner.groups)


class Site(NamedTuple):
    queues: Mapping[str, Queue] = {}
    default_queue: str = ""
    order: str = ""
    half_life_seconds: float = 14 * 86400
    per_user: Caps = Caps()
    users: Mapping[str, Grant] = {}
    groups: Mapping[str, Grant] = {}
    facilities: Mapping[tuple[str, ...], float] = {}
    divisions: Mapping[str, Allocation] = {}
    projects: Mapping[str, Project] = {}
    require_project: bool = False

    def queue(self, name: str) -> Queue:
        return self.queues.get(name, _NO_QUEUE)

    def project(self, name: str) -> Project:
        return self.projects.get(name, _NO_PROJECT)

    def first_queue(self, role: Role) -> str:
        return next((name for name, queue in self.queues.items() if queue.role == role), "")

    def top_shares(self) -> dict[str, float]:
        """Of the facilities at the top of the tree."""
        return {branch[0]: shares for branch, shares in self.facilities.items() if len(branch) == 1}

    def queues_and_grants(self) -> list[Queue | Grant]:
        return [*self.queues.values(), *self.users.values(), *self.groups.values()]

    def groups_of(self, owner: Owner) -> dict[str, Grant]:
        """By membership, not by the group that a job runs under, which its user can choose."""
        return {name: self.groups[name] for name in owner.groups if name in self.groups}

    def grants_of(self, owner: Owner) -> list[Grant]:
        """The user's own comes first."""
        return [self.users.get(owner.user, Grant()), *self.groups_of(owner).values()]

    def terms(self, owner: Owner, queue_name: str) -> Terms:
        """Each is the user's own, or else the most generous of the groups', or else the queue's."""
        queue = self.queue(queue_name)
        own, *shared = (
            grant if not grant.in_queues or queue_name in grant.in_queues else Grant()
            for grant in self.grants_of(owner)
        )
        priority, max_seconds, max_processors = (
            prevailing(getattr(own, key), [getattr(grant, key) for grant in shared], otherwise)
            for key, otherwise in zip(Terms._fields, (0, queue.max_seconds, queue.max_processors), strict=True)
        )
        return Terms(queue.priority + (priority or 0), max_seconds, max_processors)


def prevailing(own: int | None, of_groups: list[int | None], otherwise: int | None) -> int | None:
    return own if own is not None else max((value for value in of_groups if value is not None), default=otherwise)
