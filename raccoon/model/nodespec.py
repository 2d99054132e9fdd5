"""Node specifications in the language of PBS, such as `4:ppn=2+2:fast#large`."""

from typing import NamedTuple


class NodeGroup(NamedTuple):
    count: int = 1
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
        return sum(group.count for group in self.groups)

    @property
    def total_processors(self) -> int:
        return sum(group.count * group.ppn for group in self.groups)
