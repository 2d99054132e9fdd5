"""Node specifications in the language of PBS, such as `4:ppn=2+2:fast#large`."""

import re
from typing import NamedTuple

from raccoon.model.errors import RaccoonError


class NodeGroup(NamedTuple):
    nodes: int = 1
    host: str | None = None  # the leading word: a node's name or a property
    ppn: int = 1
    gpus: int = 0
    mics: int = 0
    gpu_flags: tuple[str, ...] = ()
    properties: tuple[str, ...] = ()


class NodeSpec(NamedTuple):
    text: str
    groups: tuple[NodeGroup, ...]
    globals: tuple[str, ...] = ()
    shared: bool = False
    exclusive: bool = False

    @property
    def total_nodes(self) -> int:
        return sum(group.nodes for group in self.groups)

    @property
    def total_processors(self) -> int:
        return sum(group.nodes * group.ppn for group in self.groups)


def parse_nodespec(text: str) -> NodeSpec:
    match = re.fullmatch(r"([1-9][0-9]{0,6})(?::ppn=([1-9][0-9]{0,6}))?", text)
    if match is None:
        raise RaccoonError(f"cannot read the node specification {text!r}; write COUNT or COUNT:ppn=N")
    return NodeSpec(text, (NodeGroup(nodes=int(match[1]), ppn=int(match[2] or 1)),))
