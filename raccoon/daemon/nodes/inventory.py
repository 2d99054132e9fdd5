"""The nodes that get jobs: the settings, joined with what was measured and what was stored. Wiki thread only."""

import itertools
import os
import re
import sqlite3
from collections.abc import Callable, Mapping

from raccoon.config.nodes import NodeRange
from raccoon.config.schema import Settings
from raccoon.model.node import Node, NodeFacts, NodeState
from raccoon.store import nodes as stored_nodes
from raccoon.store.database import transaction
from raccoon.store.nodes import StoredNode


class Inventory:
    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db = db
        self._stored = stored_nodes.load(db)
        # Both are replaced whole and never changed, so any thread may read them.
        self.nodes: Mapping[str, Node] = {}
        self.facts: Mapping[str, NodeFacts] = {name: node.facts for name, node in self._stored.items() if node.facts}
        self.on_change: list[Callable[[], None]] = []
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._ranges = {name: entry for entry in settings.nodes for name in entry.names}
        self._rebuild()

    def take_facts(self, facts: Mapping[str, NodeFacts]) -> None:
        """A host that is left out keeps what was last known of it."""
        self.facts = {**self.facts, **facts}
        self._rebuild()

    def _rebuild(self) -> None:
        numbers = self._numbers()
        nodes = {name: _node(name, numbers[name], self._ranges[name], self.facts.get(name)) for name in self._ranges}
        if nodes == self.nodes:
            return
        changed = {
            name: StoredNode(node.number, self.facts.get(name))
            for name, node in nodes.items()
            if node != self.nodes.get(name)
        }
        with transaction(self._db):
            for name, node in changed.items():
                stored_nodes.save(self._db, name, node)
        self._stored |= changed
        self.nodes = dict(sorted(nodes.items(), key=lambda item: item[1].number))
        for listener in self.on_change:
            listener()

    def _numbers(self) -> dict[str, int]:
        numbers = {name: int(name[1:]) for name in self._ranges if re.fullmatch(r"n[0-9]+", name)}
        named = set(numbers.values())
        numbers |= {name: node.number for name, node in self._stored.items() if node.number not in named}
        taken = set(numbers.values())
        free = (number for number in itertools.count() if number not in taken)
        return {name: numbers[name] if name in numbers else next(free) for name in self._ranges}


def _node(name: str, number: int, entry: NodeRange, facts: NodeFacts | None) -> Node:
    if facts is None:
        local = entry.transport == "local"
        facts = NodeFacts(name, local, "" if local else "not heard from yet", len(os.sched_getaffinity(0)) * local)
    return Node(
        name,
        number,
        entry.cpus or facts.cpus,
        NodeState.UP if facts.up else NodeState.DOWN,
        facts.reason,
        facts.memory_bytes,
        facts.swap_bytes,
        facts.gpus,
        frozenset(entry.properties),
        facts.os,
        facts.arch,
        entry.transport,
    )
