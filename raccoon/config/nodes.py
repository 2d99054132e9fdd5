"""Settings for the nodes that run jobs."""

from typing import Literal

from pydantic import PositiveInt

from raccoon.config.values import NodeNames, Section, Word


class NodeRange(Section):
    names: NodeNames
    """A name, a range such as `n[0-3]`, or a list of them."""
    transport: Literal["ssh", "local"] = "ssh"
    """`local` nodes are shares of the master itself."""
    cpus: PositiveInt | None = None
    """Processors on each node. Left out: as measured."""
    properties: tuple[Word, ...] = ()
    """Words that jobs can ask for."""


class NodeKeys(Section):
    nodes: tuple[NodeRange, ...] = ()
    """The nodes that get jobs. Left out: this machine, or the local nodes of `raccoon up --nodes`."""
