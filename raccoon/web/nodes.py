"""Nodes, and hosts that are only monitored, as the pages show them."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raccoon.model.node import Node, NodeState
from raccoon.turns import in_turns
from raccoon.web import wording
from raccoon.web.history import Figures, figures_of
from raccoon.web.snapshot import Snapshot

# Load, in percent of the machine's processors, at which each level of the heat map begins.
_LEVELS = (5, 25, 50, 75, 125)


class NodeRow(NamedTuple):
    name: str
    state: str
    reason: str
    node: Node | None  # None for a host that gets no jobs
    used_cpus: int
    figures: Figures

    @property
    def level(self) -> int | None:
        load = wording.share(self.figures.load, self.figures.cpus)
        return None if math.isnan(load) else bisect.bisect(_LEVELS, load)

    @property
    def summary(self) -> str:
        use = f"{self.used_cpus} of {self.node.cpus} processors in use" if self.node else "monitored only"
        load = "" if math.isnan(self.figures.load) else f", load {wording.number(self.figures.load)}"
        return f"{self.name}: {self.state}, {use}{load}"


class Trouble(NamedTuple):
    state: str
    names: Sequence[str]
    reason: str


def row_of(snapshot: Snapshot, name: str) -> NodeRow:
    node, host = snapshot.nodes.get(name), snapshot.hosts.get(name)
    if node is None:
        assert host is not None
        return NodeRow(name, "up" if host.up else "down", host.reason, None, 0, figures_of(host))
    reason = node.full_reason
    if snapshot.hide_names:
        # Whoever drains a node is named in the reason, or writes it; a workstation's may name its owner.
        reason = node.reason if node.state is NodeState.DOWN else ""
    return NodeRow(name, node.state.value, reason, node, snapshot.used_cpus.get(name, 0), figures_of(host))


def all_rows(snapshot: Snapshot) -> list[NodeRow]:
    names = [*snapshot.nodes, *sorted(snapshot.hosts.keys() - snapshot.nodes.keys())]
    return [row_of(snapshot, name) for name in in_turns(names)]


def matching(rows: Sequence[NodeRow], words: Sequence[str]) -> Sequence[NodeRow]:
    def matches(row: NodeRow) -> bool:
        text = " ".join((row.name, row.state, row.reason, *(row.node.properties if row.node else ()))).casefold()
        return all(word in text for word in words)

    return list(filter(matches, in_turns(rows))) if words else rows


def troubles(rows: Iterable[NodeRow]) -> list[Trouble]:
    """The nodes that are not up, together where the cause is the same. Those that are down come first."""
    names: defaultdict[tuple[str, str], list[NodeRow]] = defaultdict(list)
    for row in in_turns(rows):
        if row.state != "up":
            names[row.state, row.reason].append(row)
    found = [Trouble(state, [row.name for row in alike], reason) for (state, reason), alike in names.items()]
    return sorted(found, key=lambda trouble: (trouble.state, -len(trouble.names)))
