"""What finished runs were charged: by project and hour for allocations, and by project and user for fair shares."""

import sqlite3

from raccoon.policy.allocations import first_hour
from raccoon.policy.usage import Charge, Meter, PastUse


def add(db: sqlite3.Connection, charge: Charge, half_life_seconds: float) -> None:
    if charge.project:
        db.execute("DELETE FROM project_use WHERE hour < ?", (first_hour(charge.until),))
        db.executemany(
            "INSERT INTO project_use VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET seconds = seconds + excluded.seconds",
            ((charge.project, hour, seconds) for hour, seconds in charge.by_hour()),
        )
    if charge.is_shared:
        key = charge.project, charge.user
        row = db.execute("SELECT seconds, as_of FROM faded_use WHERE project = ? AND user = ?", key).fetchone()
        seconds, as_of = row or (0, charge.until)
        seconds = Meter(half_life_seconds, seconds, as_of).read(charge.until) + charge.faded(half_life_seconds)
        db.execute("INSERT OR REPLACE INTO faded_use VALUES (?, ?, ?, ?)", (*key, seconds, max(as_of, charge.until)))


def by_hour(db: sqlite3.Connection) -> list[tuple[str, int, float]]:
    return db.execute("SELECT project, hour, seconds FROM project_use").fetchall()


def faded(db: sqlite3.Connection) -> list[PastUse]:
    return db.execute("SELECT project, user, seconds, as_of FROM faded_use").fetchall()
