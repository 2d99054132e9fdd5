"""Questions about all the tasks of an array."""

import json
import sqlite3
from typing import NamedTuple


class Span(NamedTuple):
    started_at: float | None
    ended_at: float | None
    nodes: set[str]


def is_over(db: sqlite3.Connection, number: int) -> bool:
    query = "SELECT 1 FROM jobs INDEXED BY live_jobs WHERE live AND number = ? LIMIT 1"
    return db.execute(query, (number,)).fetchone() is None


def span(db: sqlite3.Connection, number: int) -> Span:
    times = db.execute("SELECT min(started_at), max(ended_at) FROM jobs WHERE number = ?", (number,)).fetchone()
    placements = db.execute("SELECT DISTINCT shares FROM jobs WHERE number = ? AND shares IS NOT NULL", (number,))
    return Span(times[0], times[1], {share[0] for (shares,) in placements for share in json.loads(shares)})


def unsuccessful_tasks(db: sqlite3.Connection, number: int, limit: int) -> list[tuple[int, str, str]]:
    """Index, state and reason."""
    query = "SELECT task, state, reason FROM jobs WHERE number = ? AND state != 'completed' ORDER BY task LIMIT ?"
    return db.execute(query, (number, limit)).fetchall()
