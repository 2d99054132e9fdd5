"""A job as the daemon knows it. Each task of an array is a job."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.node import Node
from raccoon.model.reason import NO_REASON, Reason
from raccoon.model.request import JobRequest
from raccoon.model.states import State

NO_TASK = -1
MASTER_HOST = "(master)"  # as a batch host; no node can have this name
OWNER = "owner"  # in `suspended_by`: a workstation's owner
_ID = re.compile(r"([0-9]{1,18})(?:_([0-9]{1,10}))?")


class Owner(NamedTuple):
    uid: int
    user: str
    gid: int  # the group that the job runs under
    group: str
    groups: tuple[str, ...] = ()  # every group of the user at submission, for site rules


class Share(NamedTuple):
    """What a job was given on one node."""

    node: str
    cpus: int
    memory_bytes: int = 0
    gpus: tuple[int, ...] = ()  # device numbers


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    wall_seconds: float = 0.0  # on a monotonic clock, less the time spent suspended


class Job(NamedTuple):
    id: str
    number: int
    task: int
    owner: Owner
    request: JobRequest
    submitted_at: float
    state: State = State.QUEUED
    reason: Reason = NO_REASON
    hold: str = ""  # who holds it: "user", "admin" or "system"
    awaits_dependencies: bool = False
    attempt: int = 0  # how often it has been started
    shares: tuple[Share, ...] = ()
    started_at: float | None = None
    ended_at: float | None = None
    suspended_by: str = ""
    suspended_at: float | None = None
    suspended_seconds: float = 0.0  # of earlier suspensions in this attempt
    outcome: State | None = None  # the state after cleanup; set sooner, it orders the job to stop
    exit_code: int | None = None
    signal: int | None = None
    usage: Usage = Usage()
    batch_host: str = ""  # the host that has been told to run the program
    false_starts: int = 0  # how many of its attempts never began
    original_shares: tuple[Share, ...] = ()  # in cleanup, once the nodes that are clean have left `shares`

    @property
    def runs(self) -> int:
        """How often its program has been started, counting the present attempt."""
        return self.attempt - self.false_starts

    @property
    def shown_reason(self) -> Reason:
        """Its reason, with what it waits for if an old copy of it may still be running."""
        if not self.original_shares:
            return self.reason
        nodes = ", ".join(share.node for share in self.shares[:3])
        text = f"{self.reason.text}; it runs again once {nodes} is known to be clean, or its lease expires"
        return self.reason._replace(text=text)

    @property
    def task_nodes(self) -> list[str]:
        return [share.node for share in self.shares for _ in range(share.cpus)]

    def cpus_held(self, share: Share, nodes: Mapping[str, Node]) -> int:
        """An `#excl` job keeps its nodes whole, however few of their processors it asked for."""
        node = nodes.get(share.node) if self.request.exclusive else None
        return share.cpus if node is None else max(share.cpus, node.cpus)

    def elapsed_seconds(self, now: float) -> float:
        """The part of the time limit used so far, by the wall clock."""
        if self.started_at is None:
            return 0.0
        if self.ended_at is not None:
            return self.usage.wall_seconds
        return max(0.0, (self.suspended_at or now) - self.started_at - self.suspended_seconds)


def format_id(number: int, task: int) -> str:
    return str(number) if task == NO_TASK else f"{number}_{task}"


def parse_id(text: str) -> tuple[int, int]:
    """The number and task of `12` or `12_3`."""
    match = _ID.fullmatch(text)
    if match is None:
        raise RaccoonError(f"{text[:40]!r} is not a job id; ids look like 12, or 12_3 for a task of an array")
    return int(match[1]), NO_TASK if match[2] is None else int(match[2])
