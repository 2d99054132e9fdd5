"""A node as it is measured, and as the schedulers see it."""

from enum import StrEnum
from typing import NamedTuple

MASTER_NUMBER = -1


class NodeFacts(NamedTuple):
    """What the translate thread last learnt of a host. Zero or empty means that the host did not say."""

    name: str
    up: bool
    reason: str = ""  # why it is not up
    cpus: int = 0
    memory_bytes: int = 0
    free_memory_bytes: int = 0
    swap_bytes: int = 0
    free_swap_bytes: int = 0
    load: float = 0.0
    gpus: int = 0
    os: str = ""
    arch: str = ""
    address: str = ""
    # The fields of the sample's `raccoon` category, which only a node daemon sends.
    report: tuple[tuple[str, tuple[str, ...]], ...] = ()


class NodeState(StrEnum):
    UP = "up"
    DOWN = "down"
    DRAINED = "drained"
    UNAVAILABLE = "unavailable"  # a workstation that its owner has a claim on


class Node(NamedTuple):
    """A node that the settings list. Only one that is up gets jobs."""

    name: str
    number: int
    cpus: int  # 0 until it is either set or measured
    state: NodeState = NodeState.UP
    reason: str = ""
    memory_bytes: int = 0
    swap_bytes: int = 0
    gpus: int = 0
    properties: frozenset[str] = frozenset()
    os: str = ""
    arch: str = ""
    transport: str = "local"
    drain_reason: str = ""  # if it is drained, whatever its state

    @property
    def full_reason(self) -> str:
        """The reason for its state, and that of a drain which the state does not show."""
        if self.state is NodeState.DOWN and self.drain_reason:
            return f"{self.reason}; also drained: {self.drain_reason}"
        return self.reason
