"""What is kept of each node across restarts."""

import json
import sqlite3
from typing import NamedTuple

from raccoon.model.node import NodeFacts


class StoredNode(NamedTuple):
    number: int
    facts: NodeFacts | None
    drained: str = ""  # the reason


def load(db: sqlite3.Connection) -> dict[str, StoredNode]:
    return {
        name: StoredNode(number, facts and NodeFacts(**json.loads(facts)), drained)
        for name, number, facts, drained in db.execute("SELECT name, number, facts, drained FROM nodes")
    }


def save(db: sqlite3.Connection, name: str, node: StoredNode) -> None:
    facts = node.facts and json.dumps({key: value for key, value in node.facts._asdict().items() if key != "report"})
    db.execute("INSERT OR REPLACE INTO nodes VALUES (?, ?, ?, ?)", (name, node.number, facts, node.drained))
