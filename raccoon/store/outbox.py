"""Mail that has yet to be delivered, and which arrays have been mailed about."""

import sqlite3
import uuid
from collections.abc import Iterable
from typing import NamedTuple


class Letter(NamedTuple):
    token: str
    recipient: str
    subject: str
    body: str
    queued_at: float


def add(db: sqlite3.Connection, recipients: Iterable[str], subject: str, body: str, now: float) -> None:
    db.executemany(
        "INSERT INTO outbox (token, recipient, subject, body, queued_at) VALUES (?, ?, ?, ?, ?)",
        (Letter(uuid.uuid4().hex, recipient, subject, body, now) for recipient in recipients),
    )


def due(db: sqlite3.Connection, now: float, limit: int) -> list[Letter]:
    """Those that have not been tried come first."""
    rows = db.execute(
        f"SELECT {', '.join(Letter._fields)} FROM outbox WHERE due_at <= ? ORDER BY due_at, rowid LIMIT ?", (now, limit)
    )
    return list(map(Letter._make, rows))


def next_due_at(db: sqlite3.Connection) -> float | None:
    moment: float | None = db.execute("SELECT min(due_at) FROM outbox").fetchone()[0]
    return moment


def remove(db: sqlite3.Connection, tokens: Iterable[str]) -> None:
    db.executemany("DELETE FROM outbox WHERE token = ?", ((token,) for token in tokens))


def postpone(db: sqlite3.Connection, token: str, due_at: float | None, trouble: str) -> None:
    db.execute("UPDATE outbox SET due_at = ?, trouble = ? WHERE token = ?", (due_at, trouble, token))


def make_all_due(db: sqlite3.Connection) -> None:
    db.execute("UPDATE outbox SET due_at = 0 WHERE due_at IS NOT 0")


def remove_older(db: sqlite3.Connection, before: float) -> int:
    return db.execute("DELETE FROM outbox WHERE queued_at < ?", (before,)).rowcount


def backlog(db: sqlite3.Connection) -> tuple[int, str]:
    """How many messages wait, and the trouble that one of them had."""
    count, trouble = db.execute("SELECT count(*), coalesce(max(trouble), '') FROM outbox").fetchone()
    return count, trouble


def mark_array(db: sqlite3.Connection, number: int, event: str) -> bool:
    """True the first time."""
    return db.execute("INSERT OR IGNORE INTO mailed_arrays VALUES (?, ?)", (number, event)).rowcount == 1


def unmark_array(db: sqlite3.Connection, number: int, event: str) -> None:
    db.execute("DELETE FROM mailed_arrays WHERE number = ? AND event = ?", (number, event))
