"""What is kept, across restarts, of hosts that are only monitored."""

import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from raccoon.store.database import transaction


class StoredHost(NamedTuple):
    name: str
    up: bool
    reason: str
    address: str
    reported_at: float


def load(db: sqlite3.Connection) -> list[StoredHost]:
    rows = db.execute("SELECT name, up, reason, address, reported_at FROM monitored_hosts")
    return [StoredHost(name, bool(up), *rest) for name, up, *rest in rows]


def save(db: sqlite3.Connection, hosts: Mapping[str, StoredHost | None]) -> None:
    """None forgets a host."""
    with transaction(db):
        db.executemany("DELETE FROM monitored_hosts WHERE name = ?", ([name] for name in hosts if not hosts[name]))
        db.executemany("INSERT OR REPLACE INTO monitored_hosts VALUES (?, ?, ?, ?, ?)", filter(None, hosts.values()))
