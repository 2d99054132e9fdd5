"""The messages between the master and a node daemon.

Each is a line of JSON with an `op`. The master's carry the protocol's version, and so does a node's hello.

    master                                   node daemon
    hello: settings, the leases it knows ──▶
                                         ◀── hello: a Report on every lease; and Holdings, for those it does not know
    lease: Orders, with a Grant          ──▶ writes the job's files, runs the prologue, starts a shepherd
                                         ◀── report: ready
    commits the job's batch host
    lease: Orders, with the Program      ──▶ the batch host's shepherd claims the attempt, and runs the program
                                         ◀── report: running; then the Result; then clean
    commits the job's end
    forget                               ──▶ removes the lease, first killing whatever still runs under it
                                         ◀── unavailable: the nodes that their owners have a claim on
                                         ◀── drain: a node whose health check failed
    ping                                 ──▶ pong

Orders are the whole desired state and a Report is the whole status, so either may be repeated, and both are after a
reconnection. A Grant is never sent once the batch host is committed, and a Program runs only under a lease that is
already there. So a node that has lost its records, as one without a disk does when it reboots, cannot start a job
again.
"""

from enum import StrEnum
from typing import NamedTuple

from raccoon.model.job import Usage
from raccoon.model.node_policy import OwnerAction
from raccoon.model.reason import NO_REASON, Reason
from raccoon.model.states import State

VERSION = 2
# How long an interactive job waits for its user.
ATTACH_SECONDS = 30


class Lease(NamedTuple):
    """The right of one attempt at a job to run on one host. What can change is in its Orders."""

    id: str  # the job's id and the attempt's number, as in `12.1`
    tag: str  # marks the attempt's processes
    user: str
    uid: int
    gid: int
    node: str  # the host's name, or empty for the master's host
    cpus: dict[str, int]  # by node: the master's host has any number of local nodes
    directory: str = ""  # of the job's files; the same path on every host
    scratch: str = ""  # likewise
    memory_bytes: int = 0
    cpu_seconds: float = 0
    interactive: bool = False
    start_seconds: float | None = None  # on the batch host alone: how long after the grant the program may start
    stderr: str | None = None  # on the batch host alone: where to say why the job was ended
    submitted_at: float | None = None  # tells jobs apart that two databases gave the same id

    @property
    def job_id(self) -> str:
        return self.id.rpartition(".")[0]

    @property
    def host(self) -> str:
        """The host's name in a sentence."""
        return self.node or "the master"


class Grant(NamedTuple):
    lease: Lease
    files: dict[str, str]  # by name, for the lease's directory
    job: str  # opaque to the node: what a master that has lost its records needs to take the job over


class Ending(NamedTuple):
    """How a job is to end, or has ended, on one host."""

    outcome: State
    reason: Reason
    ordered: bool = False  # by the master
    interrupted: bool = False  # a command of the job was still running there


class Orders(NamedTuple):
    wall_seconds: float  # the job's time limit
    slack_seconds: float = 0  # how much longer a lease lasts on a host that does not run the program
    grace_seconds: float = 0  # between TERM and KILL
    kill_seconds: float = 120  # after KILL, until the host is stuck
    suspended_by: str = ""
    job_is_stopping: bool = False  # it has been sent TERM, and must be left to run if it is to act on that
    stop: Ending | None = None


class Result(NamedTuple):
    ending: Ending
    ended_at: float
    usage: Usage = Usage()
    elapsed_seconds: float | None = None  # from the program's start to its end, if it is known to have started
    never_began: bool = False  # it is certain that nothing of the job ran
    exit_code: int | None = None
    signal: int | None = None
    stuck: str = ""  # what could not be killed


class Phase(StrEnum):
    PREPARING = "preparing"
    PROLOGUE = "prologue"
    READY = "ready"  # for the program and for steps, until their last process has gone
    EPILOGUE = "epilogue"
    CLEAN = "clean"


class Report(NamedTuple):
    """All that a node daemon has to say of a lease. Times are ages, so that the hosts' clocks need not agree."""

    id: str
    phase: Phase
    submitted_at: float | None = None
    wall_seconds: float = 0  # the time limit that it keeps
    waits_for: Reason = NO_REASON  # what delays the start
    started_seconds_ago: float | None = None
    ended_seconds_ago: float = 0
    ending: Ending | None = None  # known before the result is
    result: Result | None = None
    cpu_seconds: float = 0  # so far, and only under a CPU-time limit
    owner_action: OwnerAction | None = None  # what is being done to the job for a workstation's owner
    owner_reason: str = ""
    drain: tuple[str, str] | None = None  # the node whose prologue or epilogue failed, and why
    stuck: str = ""


class Holding(NamedTuple):
    """A lease that the master did not name in its hello."""

    id: str
    nodes: list[str]
    job: str = ""
    orders: Orders | None = None


class Hello(NamedTuple):
    """A node daemon's answer to the master's hello."""

    version: str  # of Raccoon
    pid: int
    protocol: int = 1
    unavailable: dict[str, str] | None = None  # by node: why its owner has a claim on it
    reports: tuple[Report, ...] = ()
    holdings: tuple[Holding, ...] = ()
