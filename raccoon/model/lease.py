"""What the master, the node daemon and bpsh tell each other about a job. Each value travels as a JSON object."""

from enum import StrEnum
from typing import NamedTuple

# In a job's folder, on the master and on each node: the script that mpirun calls in place of ssh. Its last line is the
# job's Allocation, which sh never reaches. One file serves for both, since making files is much of a short job's cost.
AGENT_FILE = "agent"


class Terms(NamedTuple):
    """A job's right to run on the nodes of one node daemon. Sending it again is harmless."""

    id: str  # the attempt's tag
    job: str
    user: str
    uid: int
    cpus: dict[str, int]  # by node
    memory_bytes: int
    cpu_seconds: float
    seconds: float  # from the grant to its expiry, less the time suspended
    grace_seconds: float
    suspended: bool
    folder: str  # the job's folder on the master
    is_stopping: bool = False  # it has been sent TERM, and must be left to run if it is to act on that


class Phase(StrEnum):
    PROLOGUE = "prologue"
    READY = "ready"
    ENDING = "ending"
    EPILOGUE = "epilogue"
    CLEAN = "clean"


class Action(StrEnum):
    """What a node did to a job of its own accord. The first four are what a workstation's settings choose from."""

    KILL = "kill"
    STOP = "stop"
    RENICE = "renice"
    REQUEUE = "requeue"
    REFUSE = "refuse"
    LIMIT = "limit"  # of memory or CPU time
    LOSE = "lose"  # the lease expired, or the node has no record of it


class Report(NamedTuple):
    """All that a node has to say of a lease. The latest replaces the one before."""

    id: str
    phase: str = Phase.PROLOGUE
    action: str = ""
    reason: str = ""
    acted_at: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    drain: tuple[str, str] | None = None  # the node whose prologue or epilogue failed, and why


class Place(NamedTuple):
    """A node as bpsh needs to know it."""

    name: str
    number: int
    transport: str
    state: str = "up"
    gpus: str | None = None  # the job's CUDA_VISIBLE_DEVICES there


class Allocation(NamedTuple):
    """The nodes that bpsh may name, and how to reach them. Outside a job there is no lease, and all are listed."""

    lease: str
    home: str
    python: str  # on the nodes
    master: str
    places: list[Place]
