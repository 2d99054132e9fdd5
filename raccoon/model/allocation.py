"""A job's nodes, as the commands that start steps on them need to know them."""

from typing import NamedTuple

# In a job's directory on each host: the script that mpirun calls in place of ssh. Its last line is the job's
# Allocation, which sh never reaches. One file serves for both, since making files is much of a short job's cost.
AGENT_FILE = "agent"


class Place(NamedTuple):
    """A node as bpsh needs to know it."""

    name: str
    number: int
    transport: str
    state: str = "up"
    gpus: str | None = None  # the job's CUDA_VISIBLE_DEVICES there


class Allocation(NamedTuple):
    """The nodes that bpsh may name, and how to reach them. Outside a job there is no lease, and all are listed."""

    lease: str  # its tag
    home: str
    python: str  # on the nodes
    master: str
    places: list[Place]
