"""The nodes that get jobs: the settings, joined with what was measured and what was stored. Wiki thread only."""

import itertools
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from raccoon.config.nodes import NodeRange
from raccoon.config.schema import Settings
from raccoon.model.node import Node, NodeFacts, NodeState
from raccoon.model.text import printable
from raccoon.store import nodes as stored_nodes
from raccoon.store.database import transaction
from raccoon.store.nodes import StoredNode

log = logging.getLogger(__name__)


class LinkState(NamedTuple):
    """What the link to a node's daemon shows."""

    trouble: str = ""
    claim: str | None = None  # why a workstation is not available; None while that is not known
    cleaning: str = ""  # why it takes no job, though it answers


class Inventory:
    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db = db
        self._stored = stored_nodes.load(db)
        self._link_states: dict[str, LinkState] = {}
        # Both are replaced whole and never changed, so any thread may read them.
        self.nodes: Mapping[str, Node] = {}
        self.facts: Mapping[str, NodeFacts] = {name: node.facts for name, node in self._stored.items() if node.facts}
        # Out of reach, and an administrator has vouched that nothing runs there.
        self.powered_off: set[str] = set()
        self.on_change: list[Callable[[], None]] = []
        self.on_configure: list[Callable[[], None]] = []
        self.on_facts: list[Callable[[Mapping[str, NodeFacts]], None]] = []
        self.on_powered_off: list[Callable[[Sequence[str]], None]] = []
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        ranges = {name: entry for entry in settings.nodes for name in entry.names}
        numbers = self._numbers(ranges)
        self._store({name: self._record(name)._replace(number=numbers[name]) for name in ranges})
        self.ranges: Mapping[str, NodeRange] = ranges
        self.local_names = [name for name, entry in ranges.items() if entry.transport == "local"]
        hooks = [entry.hooks or settings.hooks for entry in settings.nodes]
        self.longest_prologue_seconds = max((each.timeout for each in hooks if each.prologue), default=0)
        self.longest_epilogue_seconds = max((each.timeout for each in hooks if each.epilogue), default=0)
        self._publish({name: self._node(name) for name in sorted(ranges, key=numbers.__getitem__)})
        for listener in self.on_configure:
            listener()

    def take_facts(self, facts: Mapping[str, NodeFacts]) -> None:
        """A host that is left out keeps what was last known of it."""
        self.facts = {**self.facts, **facts}
        changed = self._refresh(facts)
        for listener in self.on_facts:
            listener(facts)
        self._store({name: self._stored[name]._replace(facts=facts[name]) for name in changed})

    def take_link_states(self, states: Mapping[str, LinkState]) -> None:
        changed = [name for name, link in states.items() if link != self._link_states.get(name)]
        self._link_states |= states
        self.powered_off -= {name for name in changed if states[name].claim is not None}
        self._refresh(changed)

    def has_claim(self, name: str) -> bool:
        """Whether this is a workstation that is not known to be available."""
        entry = self.ranges.get(name)
        return entry is not None and entry.available is not None and self._link_state(name).claim != ""

    def is_out_of_reach(self, name: str) -> bool:
        return self.nodes[name].state is NodeState.DOWN and self._link_state(name).claim is None

    def drain(self, names: Iterable[str], reason: str, replace: bool = True) -> None:
        """An empty reason resumes them."""
        names = [name for name in names if name in self.nodes and (replace or not self._stored[name].drained)]
        self._store({name: self._stored[name]._replace(drained=printable(reason)) for name in names})
        self._refresh(names)

    def vouch_powered_off(self, names: Sequence[str]) -> None:
        self.powered_off.update(names)
        for listener in self.on_powered_off:
            listener(names)

    def _record(self, name: str) -> StoredNode:
        return self._stored.get(name) or StoredNode(-1, None)

    def _link_state(self, name: str) -> LinkState:
        return self._link_states.get(name, LinkState())

    def _store(self, records: Mapping[str, StoredNode]) -> None:
        if changed := {name: record for name, record in records.items() if record != self._stored.get(name)}:
            with transaction(self._db):
                for name, record in changed.items():
                    stored_nodes.save(self._db, name, record)
            self._stored |= changed

    def _refresh(self, names: Iterable[str]) -> list[str]:
        fresh = (self._node(name) for name in names if name in self.nodes)
        changed = {node.name: node for node in fresh if node != self.nodes[node.name]}
        for name, node in itertools.islice(changed.items(), 20):
            if node.state is not self.nodes[name].state:
                log.info("node %s is %s%s", name, node.state, node.reason and f": {node.reason}")
        if changed:
            self._publish({**self.nodes, **changed})
        return list(changed)

    def _publish(self, nodes: Mapping[str, Node]) -> None:
        if nodes != self.nodes:
            self.nodes = nodes
            for listener in self.on_change:
                listener()

    def _numbers(self, names: Iterable[str]) -> dict[str, int]:
        numbers = {name: int(name[1:]) for name in names if re.fullmatch(r"n[0-9]{1,9}", name)}
        named = set(numbers.values())
        numbers |= {name: node.number for name, node in self._stored.items() if node.number not in named}
        taken = set(numbers.values())
        free = (number for number in itertools.count() if number not in taken)
        return {name: numbers[name] if name in numbers else next(free) for name in names}

    def _node(self, name: str) -> Node:
        entry, facts = self.ranges[name], self.facts.get(name)
        if entry.transport == "local":
            # A local node is this machine, so it is up and has a size before any sample has come.
            cpus = len(os.sched_getaffinity(0))
            facts = (facts or NodeFacts(name, True))._replace(up=True, cpus=facts.cpus or cpus if facts else cpus)
        facts = facts or NodeFacts(name, False, "not heard from yet")
        return Node(
            name,
            self._stored[name].number,
            entry.cpus or facts.cpus,
            *self._state(name, facts),
            memory_bytes=entry.memory or facts.memory_bytes,
            swap_bytes=facts.swap_bytes,
            gpus=facts.gpus if entry.gpus is None else entry.gpus,
            properties=frozenset(entry.properties),
            os=entry.os or facts.os,
            arch=entry.arch or facts.arch,
            transport=entry.transport,
            drain_reason=self._stored[name].drained,
        )

    def _state(self, name: str, facts: NodeFacts) -> tuple[NodeState, str]:
        link, drained = self._link_state(name), self._stored[name].drained
        if link.trouble or not facts.up:
            return NodeState.DOWN, link.trouble or facts.reason
        if drained:
            return NodeState.DRAINED, drained
        if link.cleaning:
            return NodeState.DOWN, link.cleaning
        if self.has_claim(name):
            return NodeState.UNAVAILABLE, link.claim or "it has yet to say whether its owner is using it"
        return NodeState.UP, ""
