"""Settings for the nodes that run jobs."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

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
    node_port: Annotated[int, Field(gt=0, lt=65536)] = 2709
    """The TCP port on which each node's `raccoon node` serves its metrics."""
    wrapper: str | None = None
    """A program that is given every job's command as its arguments, and runs as the user."""
